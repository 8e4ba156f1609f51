"""What a back end must provide: notes and raw bytes between pairs of ranks, each pair's in order."""

import contextlib
import inspect
import os
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardparam.base import allocation, ambient
from shardparam.base.addresses import address
from shardparam.base.errors import CollectiveError

Span = tuple[int, int, int]  # a peer, an address and a number of bytes above zero

_PACKAGE = str(Path(__file__).parent.parent) + os.sep


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line of a stack that is not shardparam's."""
    frame = frame or inspect.currentframe()
    assert frame
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def report_seconds() -> float:
    """How long a wait may last before it is reported."""
    text = os.environ.get("SHARDPARAM_REPORT_SECONDS", "60")
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"SHARDPARAM_REPORT_SECONDS must be a number of seconds above 0, not {text!r}")
    return float(text)


class Setting(NamedTuple):
    """A part of the program that ranks must all be in, or all outside, when they call together."""

    name: str
    advice: str  # for when they are not


class Transport(ABC):
    """One rank's end of a world. Every group of ranks in that world talks through it."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.home = ambient.current()
        self.call = ""  # the collective under way, for messages
        self.failure: str | None = None  # set once messages may be out of step; no collective runs after that
        self.refusal: str | None = None  # why this process may not use the transport at all
        self.groups: dict[tuple[int, ...], Any] = {}  # communicators by their ranks
        self.neighbours = tuple(range(size))  # the ranks on this rank's host
        self.setting: Setting | None = None
        self.messages = self.bytes_sent = 0  # of the data that this rank has sent
        self._scratch, self._scratch_at = np.empty(0, np.uint8), 0
        if size > 1:
            _CONNECTED.add(self)

    @abstractmethod
    def send_note(self, peer: int, note: Any) -> None:
        """Start sending a small Python value."""

    @abstractmethod
    def receive_note(self, peer: int) -> Any:
        """Wait for `peer`'s next note."""

    @abstractmethod
    def flush_notes(self) -> None:
        """Wait until no sent note needs this rank's attention."""

    @abstractmethod
    def transfer(self, sends: list[Span], receives: list[Span]) -> None:
        """Move all the spans, and wait for that. Spans between two ranks match in order."""

    def exchange(self, sends: list[Span], receives: list[Span]) -> None:
        """`transfer`, counted."""
        self.messages += len(sends)
        for span in sends:
            self.bytes_sent += span[2]
        self.transfer(sends, receives)

    def fail(self, reason: str) -> NoReturn:
        """Raise here and on the other ranks, and refuse further collectives."""
        self.failure = reason
        raise CollectiveError(reason)

    def scratch(self, size: int) -> int:
        """The address of `size` bytes, good until the next call."""
        if len(self._scratch) < size + 64:
            self._scratch = allocation.zeros((size + 64,), np.dtype(np.uint8))
            self._scratch_at = -(-address(self._scratch) // 64) * 64
        return self._scratch_at

    def scratch_array(self, at: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array over the scratch memory at address `at`."""
        return np.ndarray(shape, dtype, self._scratch, at - address(self._scratch))

    def check_home(self, what: str) -> None:
        here = ambient.current()
        if here is not self.home and here.sealed:
            raise RuntimeError(
                f"{what} was made outside this simulated rank or multi-rank test, as in a fixture or a shared module; "
                "make meshes and parameters inside the function that each rank runs"
            )


_CONNECTED: weakref.WeakSet[Transport] = weakref.WeakSet()
_IN_A_WORKER = (
    "this is a worker process of rank {}, which knows the rank's number but cannot speak for it; make collective "
    "calls in the rank itself, or give the worker a world of its own with sp.simulate(fn, ranks=1)"
)


def _disconnect() -> None:
    for transport in _CONNECTED:
        transport.refusal = _IN_A_WORKER.format(transport.rank)


os.register_at_fork(after_in_child=_disconnect)


class Alone(Transport):
    """A process with nobody to talk to: a world of one, or a rank's worker, which only knows who the rank is."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        super().__init__(rank, size)
        if size > 1:
            self.refusal = _IN_A_WORKER.format(rank)

    def send_note(self, peer: int, note: Any) -> None:
        raise AssertionError("it has no peers")

    def receive_note(self, peer: int) -> Any:
        raise AssertionError("it has no peers")

    def flush_notes(self) -> None:
        pass

    def transfer(self, sends: list[Span], receives: list[Span]) -> None:
        assert not sends and not receives
