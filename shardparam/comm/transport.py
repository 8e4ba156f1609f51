"""What a back end must provide: notes and raw bytes between pairs of ranks, each pair's in order."""

import os
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from shardparam.base import allocation, ambient
from shardparam.base.dtypes import address
from shardparam.base.errors import CollectiveError

Span = tuple[int, int, int]  # a peer, an address and a number of bytes above zero

_PACKAGE = str(Path(__file__).parent.parent) + os.sep


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line of a stack that is not shardparam's."""
    frame = frame or sys._getframe()
    while frame.f_back and (frame.f_code.co_filename.startswith(_PACKAGE) or frame.f_code.co_name == "__exit__"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def report_seconds() -> float:
    """How long a wait may last before it is reported."""
    text = os.environ.get("SHARDPARAM_REPORT_SECONDS", "60")
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"SHARDPARAM_REPORT_SECONDS must be a number of seconds above 0, not {text!r}")
    return float(text)


class Transport(ABC):
    """One rank's end of a world. Every group of ranks in that world talks through it."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.home = ambient.current()
        self.call = ""  # the collective under way, for messages
        self.failure: str | None = None  # set once messages may be out of step; no collective runs after that
        self.groups: dict[tuple[int, ...], Any] = {}  # communicators by their ranks
        self.neighbours = tuple(range(size))  # the ranks on this rank's host
        self._scratch = np.empty(0, np.uint8)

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
    def exchange(self, sends: list[Span], receives: list[Span]) -> None:
        """Move all the spans, and wait for that. Spans between two ranks match in order."""

    def fail(self, reason: str) -> NoReturn:
        """Raise here and on the other ranks, and refuse further collectives."""
        self.failure = reason
        raise CollectiveError(reason)

    def scratch(self, size: int) -> int:
        """The address of `size` bytes, good until the next call."""
        if len(self._scratch) < size + 64:
            self._scratch = allocation.zeros((size + 64,), np.dtype(np.uint8))
        return -(-address(self._scratch) // 64) * 64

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


class Alone(Transport):
    """A world of one, which has nobody to talk to."""

    def __init__(self) -> None:
        super().__init__(0, 1)

    def send_note(self, peer: int, note: Any) -> None:
        raise AssertionError("a world of one has no peers")

    def receive_note(self, peer: int) -> Any:
        raise AssertionError("a world of one has no peers")

    def flush_notes(self) -> None:
        pass

    def exchange(self, sends: list[Span], receives: list[Span]) -> None:
        assert not sends and not receives
