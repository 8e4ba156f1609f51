"""`Accumulator`: weighs an optimizer's micro-batches, one pass at a time.

Only the start of a loop is collective, unless it is exact. What goes wrong later is kept as a fault, which the next
reduction raises on every rank.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from shardparam.base import threads
from shardparam.base.errors import WrongTypeError, check_number
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.comm.transport import Section
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.reduction.weighing import Samples, check_weight
lazy from shardparam.gradients.accumulation.exact_sum import ExactSum
lazy from shardparam.gradients.accumulation.running_mean import RunningMean
lazy from shardparam.gradients.reduction.reducer import Reducer

_END: Any = object()
_PADDING = (
    "Where the body of the loop is collective, ranks need equally many micro-batches; pad with a batch of weight 0"
)


class _State(enum.Enum):
    """Where an accumulator is in its step."""

    IDLE = enum.auto()
    RUNNING = enum.auto()
    BROKEN = enum.auto()  # as by `break`
    FINISHED = enum.auto()


def loop_of(gradients: Iterable[Gradient]) -> Accumulator | None:
    """The accumulator that has any of these in a loop, or waiting for the step after one."""
    return next(filter(None, map(attrgetter("loop"), gradients)), None)


def forget_loops(cleared: list[Gradient]) -> None:
    """After `zero_grad`: resets the loops that have ended, and whose gradients are all among these."""
    for loop in set(map(attrgetter("loop"), cleared)) - {None}:
        loop.forget_cleared(cleared)


def samples_of(gradients: list[Gradient], section: Section | None, weight: float | None, mean: bool = True) -> Samples:
    """What some gradients are the mean of, for a reduction that is not an optimizer's step."""
    if not (loop := loop_of(gradients)):
        return Samples(check_weight(weight), section=section, is_mean=mean)
    if loop.is_running:
        raise RuntimeError("cannot reduce gradients inside accumulate, which weighs them first; do it after the loop")
    samples = loop.samples(weight)
    if not mean or not all(g.loop is loop or g.is_ignored or g.is_empty for g in gradients):
        fault = ValueError("after accumulate, reduce with mean=True, and only the parameters of that optimizer")
        return samples._replace(fault=samples.fault or fault)
    return samples


class Accumulator:
    """Makes some gradients the weighted mean over a step's micro-batches: a running mean, or an exact sum.

    A loop is `begin`, then `begin_pass` and `end_pass` for each micro-batch, then `finish`. The step asks for its
    `samples`, and calls `reset`.
    """

    def __init__(self, world: Communicator, gradients: list[Gradient]) -> None:
        self._world, self._gradients, self._state = world, gradients, _State.IDLE
        self._section = Section("accumulate", _PADDING)  # by which gradients know the loop that they were made in
        self._outer: list[Section | None] = []  # during a pass, the section that the program was in
        self._weights: list[float] = []  # of the passes so far
        self._is_last_pass = False
        self._fault: Exception | None = None
        self._loop: object = None  # new for each loop
        self._mean: RunningMean | None = None
        self._reducers: dict[tuple[int, ...], Reducer] = {}  # for exact loops, by their `over`
        self.exact: ExactSum | None = None

    @property
    def is_running(self) -> bool:
        return self._state is _State.RUNNING

    @property
    def pass_weight(self) -> float:
        return self._weights[-1] if self._weights else 0.0

    def begin(self, details: Details, exact: bool = False, over: Any = None) -> None:
        """Collective over the world: starts a loop."""
        if over is not None and not (isinstance(over, Communicator) and over.transport is self._world.transport):
            raise WrongTypeError(f'accumulate\'s over is a communicator of its world, such as mesh["dp"], not {over!r}')
        self._leave_section()
        mine = (self._fault or self._obstacle(), [(over or self._world).ranks] if exact else [])
        call = "accumulate(exact=True)" if exact else "accumulate()"
        fault, overs = self._world.agree(call, mine, lambda a, b: (a[0] or b[0], a[1] + b[1]), details)
        if fault:
            raise fault
        self.reset()
        if exact:
            self.exact = self._exact_sum(overs, details)
        for gradient in self._gradients:
            if gradient.is_ignored:
                gradient.clear()  # a pass may unfreeze it
            gradient.join(self)
        self._state, self._loop = _State.RUNNING, object()

    def _obstacle(self) -> Exception | None:
        if self._state is not _State.IDLE:
            return RuntimeError(
                "this step already has a loop over accumulate; give all its micro-batches to one loop, "
                "or call step() or zero_grad() first"
            )
        if early := next((g for g in self._gradients if not (g.is_empty or g.is_ignored)), None):
            return RuntimeError(
                f"{early.slice.name!r} has a gradient from before the loop over accumulate, whose weight is unknown; "
                "make it inside the loop, or call zero_grad() first"
            )
        return None

    def _exact_sum(self, overs: list[tuple[int, ...]], details: Details) -> ExactSum:
        world, ranks = self._world, overs[self._world.rank]
        if ranks not in self._reducers:
            self._reducers[ranks] = Reducer(world, [g.slice for g in self._gradients], among=world.among(ranks))
        return ExactSum(self._reducers[ranks], self._gradients, overs, details)

    def begin_pass(self, weight: Any, is_last: bool) -> None:
        """The gradients that are made from now on are the mean of so many samples."""
        self._weights.append(check_number(weight, "the weight of a micro-batch", least=0))
        self._is_last_pass = is_last
        self._outer.append(self._world.transport.enter(self._section))

    def end_pass(self) -> None:
        """Takes the pass's gradients. It is collective over the world if the loop is exact."""
        self._leave_section()
        if self.exact:
            self.exact.add_pass(self.pass_weight, self._is_last_pass)
        elif not (self._is_only_pass and self.pass_weight):  # else its gradients are the mean, where they lie
            if not self._mean:
                self._mean = RunningMean(self._gradients, self._section)
            self.spoil(self._mean.add_pass(self.pass_weight))

    @property
    def _is_only_pass(self) -> bool:
        return self._is_last_pass and len(self._weights) == 1

    def finish(self) -> None:
        """Makes the means the gradients. It is collective over the world if the loop is exact."""
        if self.exact:
            self.exact.publish()
        else:
            if self._mean:
                self._mean.publish(sum(self._weights))
            for gradient in self._gradients:
                gradient.end_loop()
        self._state = _State.FINISHED

    def passes[Batch](self, batches: Iterator[Batch], weight: Callable[[Batch], Any] | None) -> Iterator[Batch]:
        """After `begin`: yields each batch inside a pass, and then finishes the loop. It reads one batch ahead."""
        return self._passes(batches, weight, self._loop)

    def _passes[Batch](
        self, batches: Iterator[Batch], weight: Callable[[Batch], Any] | None, loop: object
    ) -> Iterator[Batch]:
        try:
            self._check_still(loop)
            batch = next(batches, _END)
            while batch is not _END:
                count, following = 1.0 if weight is None else weight(batch), next(batches, _END)
                self.begin_pass(count, following is _END)
                with threads.reproducible(self.exact is not None):
                    yield batch
                self._check_still(loop)
                self.end_pass()
                batch = following
            self.finish()
        finally:
            if self._loop is loop and self.is_running:
                self._state = _State.BROKEN
                self._leave_section()

    def _check_still(self, loop: object) -> None:
        if self._loop is not loop:
            raise RuntimeError(
                "zero_grad() was called inside the loop over accumulate, and dropped the earlier micro-batches; "
                "leave it out, since each pass starts without gradients"
            )

    def _leave_section(self) -> None:
        if self._outer:
            self._world.transport.enter(self._outer.pop())

    @property
    def final_weight(self) -> float | None:
        """In a last pass whose gradients could be reduced as soon as they are made: the weight of the whole loop."""
        is_open = self.is_running and self._is_last_pass and self.pass_weight and not self.exact
        return float(sum(self._weights)) if is_open else None

    def preview(self, gradient: Gradient, term: np.ndarray) -> np.ndarray | None:
        """In the last pass: what a gradient with this own term will be after the loop, if that is dense."""
        if self._is_only_pass or not self._mean:
            return term
        return self._mean.preview(self._numbers[gradient], term, self.pass_weight, sum(self._weights))

    @functools.cached_property
    def _numbers(self) -> dict[Gradient, int]:
        return {gradient: i for i, gradient in enumerate(self._gradients)}

    def spoil(self, fault: Exception | None) -> None:
        """Makes the next reduction raise, on every rank."""
        self._fault = self._fault or fault

    def samples(self, weight: float | None) -> Samples:
        """What the gradients are the mean of, for a reduction that the user has given `weight`."""
        if self._state is _State.IDLE:
            section = self._world.transport.section
            return Samples(check_weight(weight), 0, section, True, True, self._rivalry() if section else None)
        self._leave_section()
        weights = self._weights.copy()
        while weights and not weights[-1]:  # padding
            weights.pop()
        fault = self._fault or self._misuse(weight)
        return Samples(float(sum(weights)), hash(tuple(weights)) | 1, self._section, is_strict=True, fault=fault)

    def _rivalry(self) -> Exception | None:
        if loop_of(self._gradients):
            return RuntimeError(
                "these gradients are made inside another optimizer's accumulate, which alone knows their weights; "
                "loop and step with the same optimizer"
            )
        return None

    def _misuse(self, weight: float | None) -> Exception | None:
        if self._state is not _State.FINISHED:
            return RuntimeError(
                f"the loop over accumulate has not run to its end on rank {self._world.rank}, as after a break or an "
                "exception, or with step() inside it; call zero_grad() on every rank to drop its micro-batches"
            )
        if weight is not None:
            return ValueError("after accumulate the micro-batches have their weights; leave out weight=")
        return None

    def forget_cleared(self, cleared: list[Gradient]) -> None:
        """Resets it if it has ended, and all its gradients are gone."""
        if not self.is_running and set(cleared).issuperset(self._gradients):
            self.reset()

    def reset(self) -> None:
        """Forgets the loop and its faults. The gradients are the caller's to clear."""
        if self._state is not _State.IDLE:
            for gradient in self._gradients:
                gradient.join(None)
            if self._mean:
                self._mean.clear()
            self._state, self._weights = _State.IDLE, []
            self._loop = self._fault = self.exact = None
            self._leave_section()
