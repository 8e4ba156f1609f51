"""`Lane`: one ordered stream of data between a rank and its peers, with its own scratch memory.

Data moves by `Work`, a generator that posts messages and yields what it must wait for. The program can run it in line,
or leave it to a lane in the background. Such work starts only once every rank is bound to start it too, so it always
ends; call checks stay with the program's own thread.
"""

import enum
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.addresses import address

Span = tuple[int, int, int]  # a peer, an address and a number of bytes above zero
Work = Iterator[Any]  # it yields what `Lane.post` returns


class Purpose(enum.IntEnum):
    """What each lane is for. All ranks give a lane its work in the same order."""

    IN_LINE = 0
    FETCHES = 1
    MEANS = 2
    EARLY_SUMS = 3
    REQUESTS = 4  # collectives that the program has begun, and will wait for later
    MAIL = 5  # its messages are posted at once, and its jobs only wait for them


class Job:
    """Work in the background. It keeps the memory that the work uses alive."""

    def __init__(self, lane: Lane, call: str, work: Work, kept: Any) -> None:
        self.lane, self.call, self.work, self._kept = lane, call, work, kept
        self.is_done = False

    def wait(self) -> None:
        if not self.is_done:
            self.lane.transport.finish_job(self)

    def end(self) -> None:
        self.is_done, self._kept = True, None


class Lane:
    """Runs jobs one after another, and gives them scratch memory."""

    def __init__(self, purpose: Purpose, transport: Any) -> None:
        self.purpose, self.transport = purpose, transport
        self.jobs: deque[Job] = deque()
        self.posted: Any = None  # what the first job waits for
        self.promised: Callable[[], object] | None = None  # starts the work that peers are counting on
        self._scratch, self._scratch_at = np.empty(0, np.uint8), 0

    def post(self, sends: list[Span], receives: list[Span]) -> Any:
        """Start moving the spans. Those between two ranks match in order."""
        if not (sends or receives):
            return None
        self.transport.count(sends)
        return self.transport.post_spans(self, sends, receives)

    def start(self, call: str, work: Work, kept: Any) -> Job:
        """In the background, after the lane's earlier jobs."""
        self.jobs.append(job := Job(self, call, work, kept))
        self.transport.drive(self)
        return job

    def promise(self, start_the_rest: Callable[[], object]) -> None:
        """Binds this rank to work that all ranks begin in their own time. `keep_promise` calls back to start it."""
        assert self.promised is None
        self.promised = start_the_rest

    def keep_promise(self) -> None:
        start_the_rest, self.promised = self.promised, None
        if start_the_rest and not self.transport.failure:
            start_the_rest()

    def advance(self) -> None:
        """For the transport, once `posted` is complete: go on to the next wait."""
        self.posted = None
        while self.jobs and self.posted is None:
            self.posted = next(self.jobs[0].work, self)
            if self.posted is self:
                self.posted = None
                self.jobs.popleft().end()

    def scratch(self, size: int) -> int:
        """The address of `size` bytes, good until the next call."""
        if len(self._scratch) < size + 64:
            self._scratch = allocation.zeros((size + 64,), np.dtype(np.uint8))
            self._scratch_at = -(-address(self._scratch) // 64) * 64
        return self._scratch_at

    def scratch_array(self, at: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array over the scratch memory at address `at`."""
        return np.ndarray(shape, dtype, self._scratch, at - address(self._scratch))
