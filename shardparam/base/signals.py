"""Holding back Python's signal handlers, Ctrl-C's too, until an operation is over."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, which costs a small step half
import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

_CATCHABLE = tuple(sorted(int(n) for n in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP} if n < 32))
_INSISTING_SECONDS = 1.0
Handler = Callable[[int, FrameType | None], Any]

_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # room for any system's `struct sigaction`


class Disposition:
    """What a signal does at present: Python's handler, and the system's action.

    `signal.signal` overwrites the action, which may be another library's that calls Python's, as `faulthandler`'s does.
    """

    def __init__(self, number: int) -> None:
        self._number, self._handler, self._action = number, _signal.getsignal(number), _Action()
        _sigaction(number, None, self._action)

    def restore(self) -> None:
        _signal.signal(self._number, _signal.SIG_DFL if self._handler is None else self._handler)
        _sigaction(self._number, self._action, None)


def _swap_handler(number: int, handler: Handler) -> None:
    """Replace one Python handler with another, and keep the system's action."""
    action = _Action()
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)


class _Holder:
    """Stands in for a handler. One that is left behind, by an exception at the wrong moment, only passes on."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        since = _pending.setdefault(number, (self.handler, frame, now))[2] if _holding else now
        if not _holding or (number == signal.SIGINT and now - since > _INSISTING_SECONDS):
            _pending.pop(number, None)
            self.handler(number, frame)


_holding = False
_pending: dict[int, tuple[Handler, FrameType | None, float]] = {}
_seen: tuple[Any, ...] = ()
_holders: list[tuple[int, _Holder]] = []


def hold() -> bool:
    """In the main thread: hold back handlers until `release`. Returns false if they are held already.

    A second Ctrl-C, a second or more after the first, gets through.
    """
    global _holding, _seen, _holders
    if _holding:
        return False
    handlers = tuple(map(_signal.getsignal, _CATCHABLE))
    if handlers != _seen:
        _holders = [(number, _Holder(handler)) for number, handler in zip(_CATCHABLE, handlers) if callable(handler)]
        _seen = handlers
    for number, holder in _holders:
        _swap_handler(number, holder)
    _holding = True
    return True


def release() -> None:
    """Put the handlers back, and run those whose signals came meanwhile."""
    global _holding
    try:
        for number, holder in _holders:
            if _signal.getsignal(number) is holder:
                _swap_handler(number, holder.handler)
    finally:
        _holding = False
        if _pending:
            run_pending()


def run_pending() -> None:
    with contextlib.ExitStack() as calls:  # each runs, even if one before it raises
        while _pending:
            number, (handler, frame, _) = _pending.popitem()
            calls.callback(handler, number, frame)


def _forget() -> None:
    global _holding
    _holding = False
    _pending.clear()


os.register_at_fork(after_in_child=_forget)
