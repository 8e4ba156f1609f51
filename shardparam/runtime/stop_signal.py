"""`StopSignal`: a request to stop, which any rank may get and all ranks see at the same step."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

from shardparam.base import ambient
from shardparam.base.signals import Disposition
from shardparam.runtime.shield import STOP_SIGNALS, shield_workers
from shardparam.runtime.world import world

_listeners: set[StopSignal] = set()
_dispositions_before: dict[int, Disposition] = {}


def _on_signal(number: int, frame: FrameType | None) -> None:
    for listener in list(_listeners):
        listener.request()


def _listen(listener: StopSignal) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("make a StopSignal in the main thread, the only one that Python lets handle signals")
    shield_workers()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not _on_signal:
            _dispositions_before[number] = Disposition(number)
            signal.signal(number, _on_signal)
    _listeners.add(listener)


def _restore_handlers() -> None:
    _listeners.clear()
    while _dispositions_before:
        _dispositions_before.popitem()[1].restore()


def _stop_listening(listener: StopSignal) -> None:
    _listeners.discard(listener)
    if not _listeners:
        _restore_handlers()


os.register_at_fork(after_in_child=_restore_handlers)  # a pool ends its workers with SIGTERM


class StopSignal:
    """Catches SIGTERM and SIGUSR1, with which schedulers warn a job, so that it can save and end between two steps.

    The signals then end neither the process nor its `multiprocessing` workers, such as a data loader's, until
    `close()`, or the end of a `with` block.
    """

    def __init__(self) -> None:
        self._home, self._is_requested = ambient.current(), False
        self._home.in_main_thread(lambda: _listen(self))
        self._home.at_end.callback(self.close)
        self._world = world()

    def request(self) -> None:
        """Act as if this rank had been sent the signal."""
        self._is_requested = True

    def received(self) -> bool:
        """Collective over the world: whether any rank has had one of the signals, now or earlier."""
        with self._world.operation:
            mine = self._home.in_main_thread(lambda: self._is_requested)  # which first runs the handlers that are due
            return self._world.agree("StopSignal.received()", mine, bool.__or__)

    def close(self) -> None:
        """Give the signals their earlier handlers again."""
        ambient.current().in_main_thread(lambda: _stop_listening(self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
