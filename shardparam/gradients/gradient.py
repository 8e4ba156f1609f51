"""`Gradient`: what one rank has of a parameter's gradient, in up to three parts that add up.

The *local* part is for this rank's samples. The *scattered* part comes from `gathered`: it is the mean over the ranks
along one axis. The *reduced* part is finished, and equal on all replicas.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardparam.comm.lanes import Job
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.values import Value
from shardparam.slices.slice import Slice


class Mark(NamedTuple):
    """What `gathered` has done to a gradient. It stays until that is reduced or cleared."""

    axis: int | None  # along which the slice now speaks for all ranks' samples, if the parameter is split there
    weights: frozenset[float | None]  # what the blocks were given, outside `accumulate`: the step's must be the same
    samples: float | None = None  # inside `accumulate`, how many samples the scattered part is the mean of


def another_optimizers(slice: Slice) -> RuntimeError:
    return RuntimeError(
        f"{slice.name!r} got a gradient inside another optimizer's accumulate, which does not weigh it; step both as "
        "sp.optim.Combined([a, b]) and use its accumulate, or freeze the parameter"
    )


def two_axes(slice: Slice) -> ValueError:
    return ValueError(f"{slice.name!r} was gathered along two axes in one step; gather it along one")


class Parts(NamedTuple):
    local: Value | None = None
    scattered: Value | None = None
    reduced: Value | None = None
    mark: Mark | None = None


class Gradient(ABC):
    """Only its own methods change it. A value is given as the user has it, unless it is called a `Value`."""

    __slots__ = ("_buffer", "frozen", "slice")
    frozen: bool

    def __init__(self, slice: Slice) -> None:
        self.slice = slice
        self._buffer: Buffer | None = None

    @abstractmethod
    def total(self) -> Value | None:
        """What the user sees as `grad`."""

    @abstractmethod
    def assign(self, value: Any) -> None: ...

    @abstractmethod
    def add(self, value: Any, is_fresh: bool = False) -> None:
        """Add to the local part. A value that `is_fresh` is used by nobody else, and may be kept."""

    @abstractmethod
    def scale(self, factor: float) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def parts(self) -> Parts: ...

    @abstractmethod
    def edits(self) -> int:
        """How often the program has assigned or added to it."""

    @abstractmethod
    def add_from_block(self, mean: Value, mark: Mark, job: Job | None) -> None:
        """Take what `gathered` has averaged, or a job will: a scattered part if the mark has an axis, else reduced."""

    @abstractmethod
    def take_mean(self, local: Value | Buffer | None, scattered: Value | Buffer | None, mark: Mark | None) -> None:
        """Become the mean over micro-batches."""

    @abstractmethod
    def take_reduced(self, reduced: Value | Buffer | None) -> None:
        """Become the sum over replicas."""

    def offer(self) -> np.ndarray | Parts | None:
        """For a reduction: the array if it is all local and dense, as usual, else the parts, or `None` if frozen."""
        if self.frozen:
            return None
        parts = self.parts()
        is_plain = isinstance(parts.local, np.ndarray) and parts.reduced is None and parts.mark is None
        return parts.local if is_plain else parts  # type: ignore[return-value]

    def when_made(self, callback: Callable[[], object]) -> Callable[[], object] | None:
        """If a library makes it and can tell: call back each time that it has, until the result is called."""
        return None

    def note_gone(self) -> None:  # noqa: B027
        """An exact loop has taken a scattered part, which can no longer be scaled, replaced or cleared."""

    def is_still_gone(self) -> bool:
        """Whether the program has tried none of those since."""
        return True

    def check_summable(self) -> None:  # noqa: B027
        """Raise if the local part cannot be told from what is already reduced."""

    def buffer(self) -> Buffer:
        """Where reductions leave their result."""
        self._buffer = Buffer.fitting(self._buffer, self.slice.shape, self.slice.dtype)
        return self._buffer
