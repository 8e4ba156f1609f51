"""The life of a process in an MPI job: joining it, leaving it, and ending it after a failure."""

import atexit
import contextlib
import functools
import io
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from threading import _register_atexit  # type: ignore[attr-defined]
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from shardparam.base import ambient, threads
from shardparam.comm.transport import report_seconds, user_line
from shardparam.runtime import launcher, watch

_ELECTION_SECONDS = 0.2
_JOIN_AT_EXIT_SECONDS = 10.0
_LINGER_SECONDS = 1.0
_SAVE_SECONDS = 60.0  # how long a rank that has failed lets a background save go on
_exit = os._exit
_leaving, _has_failed = threading.Event(), threading.Event()
_handled_process: int | None = None  # the process whose failure and exit are handled; a forked child's are not


@contextlib.contextmanager
def _reporting_a_long_start(launch: launcher.Launch | None) -> Iterator[None]:
    """MPI starts only when every rank starts it. A rank that is a shell script may end without doing so."""
    text = f"shardparam: rank {launch and launch.rank} waits at {user_line()} for all ranks to start MPI\n"
    timer = threading.Timer(report_seconds(), sys.stderr.write, [text])
    timer.name, timer.daemon = f"{threads.OWN_PREFIX}starting", True
    with contextlib.suppress(RuntimeError):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@functools.cache
def start_mpi() -> ModuleType:
    """Start MPI if need be, check that it matches the launcher, and return the back end."""
    launch = launcher.launch()
    try:
        with _reporting_a_long_start(launch):
            from shardparam.runtime import mpi
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(launcher.no_library(error)) from None
    if launch and (launch.size not in (None, mpi.WORLD.size) or launch.rank >= mpi.WORLD.size):
        started = f"{launch.size} ranks" if launch.size else f"this as rank {launch.rank}"
        raise RuntimeError(
            f"{launch.launcher} started {started}, but mpi4py loaded {mpi.library()}, which sees a world of "
            f"{mpi.WORLD.size}: the launcher belongs to another MPI. Start the job with `shardparam run -n "
            f"{launch.size or 'N'} ...` or with that library's own mpiexec; under srun, pass the --mpi that it needs"
        )
    if mpi.WORLD.size > 1:
        take_over_exits()
        mpi.before_finalize(_leave)
    return mpi


def take_over_exits() -> None:
    """From now on an uncaught exception ends the job, and an exit tells the other ranks."""
    global _handled_process
    if _handled_process is None:
        _handled_process = os.getpid()
        sys.excepthook = functools.partial(_on_exception, sys.excepthook)
        atexit.register(_leave)
        os._exit = _exit_in_order
        if launcher.is_run_by_a_shell():
            sys.exit = functools.partial(_note_exit, sys.exit)
        # Python joins the program's threads before it runs exit handlers. These hooks come first, latest first, and
        # the one that this import registers waits for thread pools.
        import concurrent.futures.thread  # noqa: F401

        with contextlib.suppress(RuntimeError):  # the program has ended already
            _register_atexit(_end_program)


def _note_exit(exit: Callable[[Any], NoReturn], status: Any = None, /) -> NoReturn:
    if status:
        _has_failed.set()
    exit(status)


def handles_exits() -> bool:
    """Whether this process has called `take_over_exits`, and is still in its job."""
    return _handled_process == os.getpid()


def release() -> None:
    """Say that this process will not join a job, or has left it."""
    global _handled_process
    _handled_process = 0


def finish_at_exit(world: Any, saving: Any) -> None:
    """Note a save that goes on in the background. A simulation or a test finishes those of its own ranks."""
    world.transport.home.saves[world] = saving
    atexit.unregister(_finish_saves)
    atexit.register(_finish_saves)


def failure_of_saves(homes: list[ambient.Ambient]) -> str | None:
    """Wait for the background saves of these ranks, given in order, and return why one has failed."""
    failure = None
    for here in reversed(homes):  # rank 0 waits for the others' reports, which a full disk may not take
        while here.saves:
            found = here.saves.popitem()[1].finish_alone(failure)
            failure = failure or found
    return failure


def _finish_saves() -> None:
    if failure := failure_of_saves([ambient.current()]):
        abort(f"has ended, but its last save has failed: {failure}", 1)


os.register_at_fork(after_in_child=lambda: ambient.current().saves.clear())


def _on_exception(
    show: Callable[..., Any], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if not handles_exits():
        show(kind, error, trace)
    else:
        if isinstance(sys.stderr, io.StringIO):  # torch.distributed's hook collects the text, to print it too late
            sys.stderr = sys.__stderr__
        abort("failed", 130 if kind is KeyboardInterrupt else 1, lambda: show(kind, error, trace))


def abort(what: str, status: int, show: Callable[[], Any] = lambda: None) -> NoReturn:
    """End the whole job. Of the ranks that fail together, only the first speaks."""
    launch, running = launcher.launch(), launcher.mpi_is_running()
    comm = sys.modules["mpi4py.MPI"].COMM_WORLD if running else None
    rank = launch.rank if launch else comm.rank if comm else 0
    try:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.stdout.flush()
        if running and watch.live:
            _elect_speaker(watch.live[0])
        elif rank:  # with no way to talk, lower ranks get a head start
            time.sleep(1 + rank.bit_length() / 2)
        sys.stderr.write(f"shardparam: rank {rank} {what}; ending the job\n")
        show()
        sys.stderr.flush()
        _give_saves_time()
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
        _exit(status)


def _give_saves_time() -> None:
    deadline = time.monotonic() + _SAVE_SECONDS
    while not all(saving.done() for saving in ambient.current().saves.values()) and time.monotonic() < deadline:
        time.sleep(0.02)


def unlink_shared_memory() -> None:
    """Remove the names of the files in /dev/shm that MPICH has mapped here. Else killed jobs leave them to fill it."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in set(re.findall(rb" (/dev/shm/mpich_shm_\w+)$", maps.read(), re.MULTILINE)):
            os.unlink(path)


def _elect_speaker(transport: watch.WatchedTransport) -> None:
    """Return at once on the lowest of the ranks that fail together, and late on the others."""
    watch.serve_until(lambda: False, 0.01)
    if not transport.crashed:
        transport.tell_all("crashed")
        watch.serve_until(lambda: False, _ELECTION_SECONDS)
        if transport.rank < min(transport.crashed, default=transport.size):
            return
    _give_saves_time()
    time.sleep(5)  # the rank that speaks ends this one long before


def _end_program() -> None:
    """The main thread has left the script. While other threads keep the process alive, one answers in its place."""
    watch.program_ended.set()
    if handles_exits() and any(not thread.daemon for thread in ambient.current().owner.threads()[1:]):
        threading.Thread(target=_linger, name=f"{threads.OWN_PREFIX}lingering", daemon=True).start()


def _linger() -> None:
    _leaving.wait(_LINGER_SECONDS)
    while not _leaving.wait(0.05):
        with ambient.current().owner.lock:
            if _leaving.is_set() or not (mpi := _running_mpi()):
                return
            mpi.attaching(mpi.WORLD)
            watch.serve()


def _running_mpi() -> ModuleType | None:
    """The back end, started if need be, since other ranks may be waiting for this one to join."""
    if not handles_exits() or ("mpi4py.MPI" in sys.modules and not launcher.mpi_is_running()):
        return None
    # MPI starts once for each rank, and a shell's next command may be the one that wants it.
    if "mpi4py.MPI" not in sys.modules and launcher.is_run_by_a_shell() and not _has_failed.is_set():
        return None
    try:
        return start_mpi()
    except RuntimeError:  # ranks that need MPI fail in the same way, and say so
        return None


def _leave(seconds: float = float("inf")) -> bool:
    """Stay until every rank has finished, and tell any that waits for this one that it will not come.

    Returns false if that took more than `seconds`.
    """
    _finish_saves()
    _leaving.set()
    with contextlib.suppress(Exception):  # JAX reports it by itself
        ambient.current().owner.catch_up()
    started_by_program, lock = "mpi4py.MPI" in sys.modules, ambient.current().owner.lock
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()  # another rank's failure may end this one while it stays
    try:
        if handles_exits() and not lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return False
        if not (mpi := _running_mpi()):
            return True
        waiting = {transport: transport.finish() for transport in list(watch.live)}  # type: ignore[attr-defined]
        # In a program that starts MPI itself, others may never have imported shardparam, so the offer to join them
        # does not stand for ever.
        patience = _JOIN_AT_EXIT_SECONDS if started_by_program else seconds
        if not mpi.attached(mpi.WORLD) and watch.serve_until(lambda: mpi.attaching(mpi.WORLD), patience):
            waiting[mpi.attached(mpi.WORLD)] = mpi.attached(mpi.WORLD).finish()
        if not watch.serve_until(lambda: all([done() for done in waiting.values()]), seconds):  # noqa: C419 (poll each)
            return False
        for transport in waiting:
            if transport.undelivered:  # type: ignore[attr-defined]
                abort(f"has ended, but {transport.undelivered}", 1)  # type: ignore[attr-defined]
            transport.close()  # type: ignore[attr-defined]
    except KeyboardInterrupt:
        abort("was interrupted", 130)
    release()
    with contextlib.suppress(RuntimeError):  # a process outside the job has not taken it
        lock.release()  # after MPI.Finalize() the program may go on
    return True


def _exit_in_order(status: int) -> NoReturn:
    """Stands in for `os._exit`, after which a launcher kills the other ranks, and may call that a success."""
    if handles_exits():
        if status:
            abort(f"called os._exit({status})", status)
        if not _leave(_JOIN_AT_EXIT_SECONDS):
            abort("called os._exit(0) while other ranks were at work", 1)
        if launcher.mpi_is_running():
            sys.modules["mpi4py.MPI"].Finalize()
    _exit(status)
