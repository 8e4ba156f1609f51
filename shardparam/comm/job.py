"""The life of a process in an MPI job: joining it, leaving it, and ending it after a failure."""

import atexit
import contextlib
import functools
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from shardparam.comm import launcher, watch

_ELECTION_SECONDS = 0.2
_JOIN_AT_EXIT_SECONDS = 10.0
_guarded: int | None = None  # the process whose failure and exit are handled; a forked child's are not


@functools.cache
def start_mpi() -> ModuleType:
    """Start MPI if need be, check that it matches the launcher, and return the back end."""
    launch = launcher.launch()
    try:
        from shardparam.comm import mpi
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(launcher.NO_LIBRARY) from error
    if launch and launch.size not in (None, mpi.WORLD.size):
        raise RuntimeError(
            f"{launch.launcher} started {launch.size} ranks, but mpi4py loaded {mpi.library()}, which sees a world of "
            f"{mpi.WORLD.size}: the launcher belongs to another MPI. Start the job with `shardparam run -n "
            f"{launch.size} ...` or with that library's own mpiexec; under srun, pass the --mpi option that it needs"
        )
    if mpi.WORLD.size > 1:
        guard()
        mpi.before_finalize(_leave)
    return mpi


def guard() -> None:
    """From now on an uncaught exception ends the job, and an exit tells the other ranks."""
    global _guarded
    if _guarded is None:
        _guarded = os.getpid()
        sys.excepthook = functools.partial(_on_exception, sys.excepthook)
        atexit.register(_leave)


def guard_if_launched() -> None:
    """Called on import, since a rank that fails before it joins would leave the others waiting in `MPI_Init`."""
    launch = launcher.launch()
    if launch and launch.size != 1:
        guard()


def is_guarded() -> bool:
    return _guarded == os.getpid()


def release() -> None:
    """Say that this process will not join a job, or has left it."""
    global _guarded
    _guarded = 0


def _on_exception(
    show: Callable[..., Any], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if not is_guarded():
        show(kind, error, trace)
    else:
        abort("failed", 130 if kind is KeyboardInterrupt else 1, lambda: show(kind, error, trace))


def abort(what: str, status: int, show: Callable[[], Any]) -> NoReturn:
    """End the whole job. Of the ranks that fail together, only the first speaks."""
    launch, running = launcher.launch(), launcher.mpi_is_running()
    comm = sys.modules["mpi4py.MPI"].COMM_WORLD if running else None
    rank = launch.rank if launch else comm.rank if comm else 0
    try:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.stdout.flush()
        if running and watch.live:
            _wait_for_turn(watch.live[0])
        elif rank:  # with no way to talk, lower ranks get a head start
            time.sleep(1 + rank.bit_length() / 2)
        sys.stderr.write(f"shardparam: rank {rank} {what}; ending the job\n")
        show()
        sys.stderr.flush()
        unlink_shared_memory()
        time.sleep(0.1)  # launchers drop output that they have not forwarded when a rank aborts
    finally:
        if comm and (launch is None or launch.size in (None, comm.size)):
            comm.Abort(status)
        if launch and "PMI_FD" in os.environ:
            # MPICH's launcher overlooks the exit status of a rank that never joined. This is how MPI_Abort tells it.
            with contextlib.suppress(OSError):
                os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=%d\n" % status)
                time.sleep(2)
        if launch and launch.launcher.startswith("a PMI "):
            os.kill(os.getpid(), signal.SIGKILL)  # no launcher overlooks a signal
        os._exit(status)


def unlink_shared_memory() -> None:
    """Remove the names of the files in /dev/shm that MPICH has mapped here. Else killed jobs leave them to fill it."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in set(re.findall(rb" (/dev/shm/mpich_shm_\w+)$", maps.read(), re.MULTILINE)):
            os.unlink(path)


def _wait_for_turn(transport: watch.WatchedTransport) -> None:
    watch.serve_until(lambda: False, 0.01)
    if not transport.crashed:
        transport.tell_all("crashed")
        watch.serve_until(lambda: False, _ELECTION_SECONDS)
        if transport.rank < min(transport.crashed, default=transport.size):
            return
    time.sleep(5)  # the rank that speaks ends this one long before


def _leave() -> None:
    """Stay until every rank has finished, and tell any that waits for this one that it will not come."""
    started_by_program = "mpi4py.MPI" in sys.modules
    if not is_guarded() or (started_by_program and not launcher.mpi_is_running()):
        return
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()  # another rank's failure may end this one while it stays
    try:
        mpi = start_mpi()
    except RuntimeError:  # ranks that need MPI fail in the same way, and say so
        return
    try:
        # Others may be waiting for this rank to join. In a program that starts MPI itself they may also never have
        # imported shardparam, so there the offer does not stand for ever.
        waiting = {transport: transport.finish() for transport in list(watch.live)}  # type: ignore[attr-defined]
        if not mpi.attached(mpi.WORLD):
            patience = _JOIN_AT_EXIT_SECONDS if started_by_program else float("inf")
            if watch.serve_until(mpi.start_attaching(mpi.WORLD), patience):
                waiting[mpi.attached(mpi.WORLD)] = mpi.attached(mpi.WORLD).finish()
        watch.serve_until(lambda: all([done() for done in waiting.values()]))  # noqa: C419 (each must be polled)
        for transport in waiting:
            transport.close()  # type: ignore[attr-defined]
    except KeyboardInterrupt:
        abort("was interrupted", 130, lambda: None)
    release()
