"""`Gradient`: what one rank has of a parameter's gradient."""

from typing import Any, Protocol

import numpy as np

from shardparam.base import ambient
from shardparam.base.dtypes import FLOATS
from shardparam.comm.lanes import Job
from shardparam.comm.transport import Section
from shardparam.gradients import values
from shardparam.gradients.buffers import Buffer, lies_in_a_buffer
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.terms import EVERY_AXIS, IGNORED, OVER_REPLICAS, OWN, Offer, Record, Term, Terms
from shardparam.gradients.values import Value
from shardparam.slices.slice import Slice


class Loop(Protocol):
    """What a gradient can see of the `Accumulator` that has it in a loop."""

    @property
    def is_running(self) -> bool: ...


def two_axes(slice: Slice) -> ValueError:
    return ValueError(f"{slice.name!r} was gathered along two axes in one step; gather it along one")


def _values_of(term: Term | None) -> Any:
    return None if term is None else term.values


class Gradient:
    """A slice's gradient, as the sum of up to three terms: its own, a scattered one and a reduced one.

    It writes only to memory that is its own, and that the user has not been shown.
    """

    __slots__ = (
        "_arriving",
        "_buffer",
        "_is_frozen",
        "_own",
        "_private",
        "_record",
        "_reduced",
        "_scattered",
        "loop",
        "rewrites",
        "slice",
    )

    def __init__(self, slice: Slice, is_frozen: bool = False) -> None:
        self.slice, self._is_frozen = slice, is_frozen
        self.loop: Any = None  # from the start of a loop over `accumulate` to its step
        self.rewrites = 0  # how often the program has replaced, scaled or cleared it
        # The own term is kept in two fields, since thousands are assigned in a step.
        self._own: Value | None = None
        self._record = OWN
        self._scattered: Term | None = None
        self._reduced: Term | None = None
        self._arriving: tuple[Term, Job | None] | None = None  # from a block, and the job that is still making it
        self._private: np.ndarray | None = None  # a writable array for the one term that only we refer to
        self._buffer: Buffer | None = None

    # What the program does

    @property
    def is_frozen(self) -> bool:
        return self._is_frozen

    def freeze(self, flag: bool) -> None:
        self._is_frozen = flag

    def total(self) -> Value | None:
        """What the user sees as `grad`."""
        self._receive()
        self._private = None
        pending = values.added(self.slice, self._own, _values_of(self._scattered))
        total = values.added(self.slice, _values_of(self._reduced), pending)
        return total if total is None or self._reduced is None or pending is None else values.locked(total)

    def assign(self, value: Any) -> None:
        """Replaces the values. A reduced term is discarded, while a scattered one keeps its record."""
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
        if self._arriving:
            self._receive()
        self.rewrites += 1
        self._reduced = self._private = None
        if self._scattered:  # as in `p.grad = p.grad * 2`: it speaks for the same ranks
            self._own, self._scattered = None, Term(value, self._scattered.record)
            return None
        self._own = value
        if self._record.made_in is not slice.world.transport.section or self._record.assumed:
            self._record = self._new_record()
        return None

    def add(self, value: Any) -> None:
        """Adds to the own term, and keeps no reference to `value`."""
        before = self._own
        self._own = self._plus(before, values.fitted(self.slice, value), is_ours=False)
        self._record = self._new_record() if before is None else self._record.plus(self._new_record())

    def scale(self, factor: float) -> None:
        self._receive()
        self.rewrites += 1
        private, buffer = self._private, self._buffer
        if self._reduced and buffer and self._reduced.values is buffer.view and private is buffer.array:
            values.scaled(buffer.array, factor, buffer.array)
        elif self._reduced:
            scaled = values.scaled(_values_of(self._reduced), factor)
            self._reduced = Term(values.locked(scaled), self._reduced.record)
        if (own := self._own) is not None:
            self._own = self._keep(values.scaled(own, factor, private if own is private else None))
        if self._scattered:
            old, record = _values_of(self._scattered), self._scattered.record
            self._scattered = Term(self._keep(values.scaled(old, factor, private if old is private else None)), record)

    def clear(self) -> None:
        self._own = self._scattered = self._reduced = self._arriving = self._private = None
        self.rewrites += 1

    # What reductions and loops read

    @property
    def is_empty(self) -> bool:
        return self._own is None and not (self._scattered or self._reduced or self._arriving)

    @property
    def is_ignored(self) -> bool:
        """Whether a step leaves the parameter alone, whatever the gradient is."""
        return self._is_frozen

    def offer(self, section: Section | None) -> Offer:
        """Its array if it is one own term, made in this section and on no assumption; else its terms."""
        if self._is_frozen:
            return IGNORED
        own, record = self._own, self._record
        is_plain = type(own) is np.ndarray and record.made_in is section and not record.assumed
        if is_plain and not (self._scattered or self._reduced or self._arriving):
            return own  # type: ignore[return-value]
        return self.terms()

    def terms(self) -> Terms:
        self._receive()
        own = self._own
        return Terms(None if own is None else Term(own, self._record), self._scattered, self._reduced)

    def buffer(self) -> Buffer:
        """Where `all_reduce_grads` leaves its result."""
        self._buffer = Buffer.fitting(self._buffer, self.slice.shape, self.slice.dtype)
        return self._buffer

    # What reductions and loops leave

    def hand_over(self) -> None:
        """A loop has moved its terms into a mean."""
        Gradient.clear(self)

    def join(self, loop: Loop | None) -> None:
        """Enters a loop, which weighs it until its step, or leaves it."""
        self.loop = loop

    def end_loop(self) -> None:
        """The loop has ended, and its mean waits to be reduced."""

    def add_from_block(self, term: Term, job: Job | None) -> None:
        """Adds what a reduce-scatter has made, or its job will make. The values become ours."""
        self._receive()
        if self._scattered and term.record.axis not in (EVERY_AXIS, self._scattered.record.axis):
            raise two_axes(self.slice)
        self._arriving = term, job

    def take_loop_mean(self, mean: Value | Buffer, record: Record) -> None:
        """Takes a loop's mean over its micro-batches as the own term or, if its record has an axis, the scattered."""
        shown = mean.view if isinstance(mean, Buffer) else mean
        if record.axis is None:
            self._own, self._record = shown, record
        else:
            self._scattered = Term(shown, record)

    def take_reduced(self, reduced: Value | Buffer | None) -> None:
        """Becomes the result of a reduction."""
        self._own = self._scattered = self._arriving = None
        if type(reduced) is Buffer:
            self._reduced, self._private = reduced.as_reduced, reduced.array
        else:
            self._reduced = None if reduced is None else Term(values.locked(reduced), OVER_REPLICAS)  # type: ignore[arg-type]
            self._private = None

    def _new_record(self) -> Record:
        """That of values which the program makes now."""
        section, record = self.slice.world.transport.section, self._record
        return record if record.made_in is section and not record.assumed else Record(made_in=section)

    def _receive(self) -> None:
        """Adds the term that was on its way."""
        if not self._arriving:
            return
        term, job = self._arriving
        if job:
            job.wait()
        self._arriving = None
        before = self._reduced if term.record.axis == EVERY_AXIS else self._scattered
        total = self._plus(_values_of(before), _values_of(term), is_ours=True)
        record = before.record.plus(term.record) if before else term.record
        if record.axis == EVERY_AXIS:
            self._reduced = Term(values.locked(total), record)
        else:
            self._scattered = Term(total, record)

    def _plus(self, before: Value | None, addend: Value, is_ours: bool) -> Value:
        if before is not None and before is self._private and isinstance(addend, np.ndarray):
            return np.add(before, addend, out=self._private)
        total = values.added(self.slice, before, addend)
        assert total is not None
        return self._keep(values.copied(addend) if before is None and not is_ours else total)

    def _keep(self, value: Value) -> Value:
        self._private = value if isinstance(value, np.ndarray) else None
        return value
