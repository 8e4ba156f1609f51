"""Shielding a rank's worker processes from the stop signals that are meant for the rank.

Schedulers and launchers signal every process of a job. A data loader's worker would die of it, and its rank would
raise before it has saved. A handler in the worker cannot help: PyTorch replaces it, and a spawned worker has none for
its first seconds. But a blocked signal stays blocked across fork and exec. So `multiprocessing` starts workers with the
stop signals blocked, and a thread in each takes them and looks at who sent them.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from shardparam.base import processes
from shardparam.base.threads import OWN_PREFIX

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.2
_WAKING_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # seconds


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_in_data_loader() -> bool:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


class _Shield:
    """Wraps a worker's `run`, and holds back the stop signals that the worker's starter handles until that has ended.

    The starter's own signals, as from `terminate()`, act at once. So do those for which the worker sets a handler.
    """

    def __init__(self, run: Callable[[], None], is_daemon: bool) -> None:
        self._run, self._is_daemon, self._starter = run, is_daemon, os.getpid()
        self._is_awake = False

    def __call__(self) -> None:
        import subprocess

        # The worker's own subprocesses, such as a download's, inherit the mask, so only SIGKILL ends them.
        subprocess.Popen.terminate = subprocess.Popen.kill  # type: ignore[method-assign]
        signal.signal(signal.SIGURG, self._note_awake)
        self._inherited: dict[int, Any] = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a fork server may be older than the shield
        threading.Thread(target=self._take_signals, name=f"{OWN_PREFIX}shield", daemon=True).start()
        self._run()

    def _take_signals(self) -> None:
        # A starter ends its daemons at exit, but not if it is killed. Open MPI's launcher would then wait for them.
        held: set[int] = {signal.SIGTERM} if self._is_daemon else set()
        while True:
            taken = signal.sigtimedwait(STOP_SIGNALS, _POLL_SECONDS) if held else signal.sigwaitinfo(STOP_SIGNALS)
            if taken is None:
                while held and not processes.is_alive(self._starter):
                    self._deliver(held.pop())
            elif signal.getsignal(taken.si_signo) is not self._inherited[taken.si_signo]:
                self._deliver(taken.si_signo)
            elif taken.si_pid not in (self._starter, os.getpid()) and processes.catches(self._starter, taken.si_signo):
                held.add(taken.si_signo)
            elif taken.si_pid == self._starter and taken.si_signo == signal.SIGTERM and _is_in_data_loader():
                os._exit(0)  # as PyTorch's handler does for this sender, which it would not see
            else:
                self._deliver(taken.si_signo)

    def _deliver(self, number: int) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        self._wake_main_thread()

    def _wake_main_thread(self) -> None:
        """It runs Python's handlers. A signal just before it enters a system call interrupts nothing, so repeat it."""
        self._is_awake = False
        for pause in _WAKING_PAUSES:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            time.sleep(pause)
            if self._is_awake:
                return

    def _note_awake(self, *_: object) -> None:
        self._is_awake = True


@functools.cache
def shield_workers() -> None:
    """From now on, shield the processes that `multiprocessing` starts. Only Linux tells a signal's sender."""
    if sys.platform != "linux":
        return
    from multiprocessing import process, util

    start = process.BaseProcess.start

    @functools.wraps(start)
    def start_shielded(worker: Any) -> None:
        worker.run = _Shield(worker.run, worker.daemon)
        try:
            with _stop_signals_blocked():
                start(worker)
        finally:
            del worker.run

    process.BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]
    # This starts spawned workers, the fork server and the resource tracker, whose start unblocks SIGTERM again.
    util.spawnv_passfds = _stop_signals_blocked()(util.spawnv_passfds)
