"""`ArrayGradient`: the gradient of a parameter that no other library makes."""

from typing import Any

import numpy as np

from shardparam.base import ambient
from shardparam.base.dtypes import FLOATS
from shardparam.comm.lanes import Job
from shardparam.gradients import values
from shardparam.gradients.buffers import Buffer, lies_in_a_buffer
from shardparam.gradients.gradient import Gradient, Mark, Parts, two_axes
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.values import Value
from shardparam.slices.slice import Slice

_GONE = Mark(None, frozenset())  # stands for a part that an exact loop has taken


class ArrayGradient(Gradient):
    """A gradient in NumPy arrays. It writes only to memory that is its own, and that the user has not been shown."""

    __slots__ = ("_arrival", "_edits", "_local", "_mark", "_reduced", "_scattered", "_unseen")

    def __init__(self, slice: Slice) -> None:
        Gradient.__init__(self, slice)
        self.frozen, self._edits = False, 0
        self._local: Value | None = None
        self._scattered: Value | None = None
        self._reduced: Value | None = None
        self._mark: Mark | None = None
        self._unseen: np.ndarray | None = None  # a writable array for the one part that only we refer to
        self._arrival: tuple[Value, Mark, Job | None] | None = None  # from a block; then there is a mark

    def _settle(self) -> None:
        """Add the mean that was on its way."""
        if self._arrival:
            mean, mark, job = self._arrival
            if job:
                job.wait()
            self._arrival = None
            if mark.axis is not None:
                self._scattered = self._plus(self._scattered, mean, is_fresh=True)
            else:
                self._reduced = values.locked(self._plus(self._reduced, mean, is_fresh=True))

    def total(self) -> Value | None:
        self._settle()
        self._unseen = None
        if self._scattered is None and self._reduced is None:
            return self._local
        pending = values.added(self.slice, self._local, self._scattered)
        if self._reduced is None:
            return pending
        return self._reduced if pending is None else values.locked(values.added(self.slice, self._reduced, pending))  # type: ignore[arg-type]

    def assign(self, value: Any) -> None:
        slice = self.slice
        if not (  # the usual case, thousands of times a step, needs no call
            type(value) is np.ndarray
            and slice.array is not None
            and value.shape == slice.array.shape
            and value.dtype is slice.dtype
            and value.dtype in FLOATS
            and value.flags.carray
            and slice.home is ambient.current()
        ):
            if value is None:
                return self.clear()
            value = values.fitted(slice, value)
            if lies_in_a_buffer(value.values if isinstance(value, SelectedRows) else value):
                value = values.copied(value)
        self._edits += 1
        self._local, self._reduced, self._unseen, self._arrival = value, None, None, None
        if self._mark and self._mark.axis is not None:  # as in `p.grad = p.grad * 2`: it speaks for the same ranks
            self._local, self._scattered = None, value
        elif self._mark is _GONE:
            self._mark = None

    def add(self, value: Any, is_fresh: bool = False) -> None:
        self._local = self._plus(self._local, values.fitted(self.slice, value), is_fresh)
        self._edits += 1

    def _plus(self, part: Value | None, addend: Value, is_fresh: bool) -> Value:
        if part is not None and part is self._unseen and isinstance(addend, np.ndarray):
            return np.add(part, addend, out=self._unseen)
        total = values.added(self.slice, part, addend)
        assert total is not None
        return self._keep(values.copied(addend) if part is None and not is_fresh else total)

    def _keep(self, value: Value) -> Value:
        self._unseen = value if isinstance(value, np.ndarray) else None
        return value

    def scale(self, factor: float) -> None:
        self._settle()
        self._mark = None if self._mark is _GONE else self._mark
        unseen, buffer = self._unseen, self._buffer
        if self._reduced is not None and buffer and self._reduced is buffer.view and unseen is buffer.array:
            values.scaled(buffer.array, factor, buffer.array)
        elif self._reduced is not None:
            self._reduced = values.locked(values.scaled(self._reduced, factor))
        self._local, self._scattered = (
            part if part is None else self._keep(values.scaled(part, factor, unseen if part is unseen else None))
            for part in (self._local, self._scattered)
        )

    def clear(self) -> None:
        self._local = self._scattered = self._reduced = self._mark = self._unseen = self._arrival = None

    def parts(self) -> Parts:
        self._settle()
        return Parts(self._local, self._scattered, self._reduced, self._mark)

    def offer(self) -> np.ndarray | Parts | None:
        if self.frozen:
            return None
        local = self._local
        return local if type(local) is np.ndarray and self._reduced is None and self._mark is None else self.parts()

    def edits(self) -> int:
        return self._edits

    def note_gone(self) -> None:
        self._mark = _GONE

    def is_still_gone(self) -> bool:
        return self._mark is _GONE

    def add_from_block(self, mean: Value, mark: Mark, job: Job | None) -> None:
        if self._mark and self._mark.axis is not None and self._mark.axis != mark.axis:
            raise two_axes(self.slice)
        self._mark = mark._replace(weights=mark.weights | self._mark.weights) if self._mark else mark
        self._settle()
        self._arrival, self._edits = (mean, mark, job), self._edits + 1

    def take_mean(self, local: Value | Buffer | None, scattered: Value | Buffer | None, mark: Mark | None) -> None:
        self._local = local.view if isinstance(local, Buffer) else local
        self._scattered = scattered.view if isinstance(scattered, Buffer) else scattered
        self._reduced, self._unseen, self._arrival, self._mark = None, None, None, mark

    def take_reduced(self, reduced: Value | Buffer | None) -> None:
        self._local = self._scattered = self._mark = self._arrival = None
        if type(reduced) is Buffer:
            self._reduced, self._unseen = reduced.view, reduced.array
        else:
            self._reduced, self._unseen = None if reduced is None else values.locked(reduced), None  # type: ignore[arg-type]
