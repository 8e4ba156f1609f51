"""`Accumulator`: an optimizer's loop over micro-batches.

Only its start is collective. Whatever goes wrong later is kept as a fault, which the step then raises on every rank.
"""

import enum
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from shardparam.base.ambient import Ambient
from shardparam.base.errors import WrongTypeError, check_number
from shardparam.comm.communicator import Communicator
from shardparam.comm.transport import Setting
from shardparam.gradients.gradient import Gradient, Mark
from shardparam.gradients.samples import Samples, check_weight

if TYPE_CHECKING:
    from shardparam.gradients.mean import Mean

Batch = TypeVar("Batch")
_END: Any = object()
_SETTING = Setting(
    "accumulate",
    "Where the body of the loop is collective, ranks need equally many micro-batches; pad with a batch of weight 0",
)


class _Stage(enum.Enum):
    IDLE = enum.auto()
    RUNNING = enum.auto()
    BROKEN = enum.auto()
    FINISHED = enum.auto()


# By rank: the accumulators of all its optimizers, and those that are not idle.
_ALL: "weakref.WeakKeyDictionary[Ambient, weakref.WeakSet[Accumulator]]" = weakref.WeakKeyDictionary()
_BUSY: "weakref.WeakKeyDictionary[Ambient, weakref.WeakSet[Accumulator]]" = weakref.WeakKeyDictionary()


def busy_with(home: Ambient, gradients: list[Gradient]) -> "list[Accumulator]":
    """The accumulators that have any of these gradients in a loop, or waiting for the step after one."""
    return [loop for loop in _BUSY.get(home) or () if not loop.gradients.keys().isdisjoint(gradients)]


def samples_of(home: Ambient, gradients: list[Gradient], mean: bool, weight: float | None) -> Samples:
    """What some gradients are the mean of, for a reduction that is not an optimizer's."""
    loops = busy_with(home, gradients)
    if not loops:
        return Samples(check_weight(weight))
    if loops[0].is_running:
        raise RuntimeError("cannot reduce gradients inside accumulate, which weighs them first; do it after the loop")
    samples = loops[0].samples(weight)
    if not mean or any(not (g in loops[0].gradients or g.frozen or g.parts().is_empty) for g in gradients):
        fault = ValueError("after accumulate, reduce with mean=True, and only the parameters of that optimizer")
        return samples._replace(fault=samples.fault or fault)
    return samples


class Accumulator:
    def __init__(self, world: Communicator, gradients: list[Gradient]) -> None:
        self._world, self._home, self._stage = world, world.transport.home, _Stage.IDLE
        # For each gradient, once a loop has had several passes, the means of its local and scattered parts.
        self.gradients: dict[Gradient, tuple[Mean, Mean] | None] = dict.fromkeys(gradients)
        self.pass_weight = 0.0
        self._weights: list[float] = []
        self._axes: dict[Gradient, int | None] = {}
        self._edits: list[int] = []  # of the gradients, at the end of the loop
        self._fault: Exception | None = None
        self._loop: object = None
        _ALL.setdefault(self._home, weakref.WeakSet()).add(self)

    @property
    def is_running(self) -> bool:
        return self._stage is _Stage.RUNNING

    def begin(self, batches: Iterable[Batch], weight: Callable[[Batch], Any] | None) -> Iterator[Batch]:
        """Collective over the world: start a loop."""
        if weight is not None and not callable(weight):
            raise WrongTypeError(f"accumulate's weight is a function of a batch, such as len, not {weight!r}")
        items, fault = iter(batches), self._fault
        if self._stage is not _Stage.IDLE:
            fault = RuntimeError(
                "this step already has a loop over accumulate; give all its micro-batches to one loop, "
                "or call step() or zero_grad() first"
            )
        elif early := next((g for g in self.gradients if not g.frozen and not g.parts().is_empty), None):
            fault = RuntimeError(
                f"{early.slice.name!r} has a gradient from before the loop over accumulate, whose weight is unknown; "
                "make it inside the loop, or call zero_grad() first"
            )
        self._leave_setting()
        if fault := self._world.agree("accumulate()", fault, lambda a, b: a or b):
            raise fault
        self.reset()
        self._stage, self._loop = _Stage.RUNNING, object()
        _BUSY.setdefault(self._home, weakref.WeakSet()).add(self)
        return self._passes(items, weight, self._loop)

    def _passes(self, items: Iterator[Batch], weight: Callable[[Batch], Any] | None, loop: object) -> Iterator[Batch]:
        others = [(other, g) for other in _ALL[self._home] for g in other.gradients if g not in self.gradients]
        foreign = [(other, gradient, gradient.edits()) for other, gradient in others]
        try:
            self._check_still(loop)
            batch = next(items, _END)
            while batch is not _END:
                count = 1.0 if weight is None else weight(batch)
                self.pass_weight = check_number(count, "the weight of a micro-batch", least=0)
                self._weights.append(self.pass_weight)
                following = next(items, _END)
                self._world.transport.setting = _SETTING
                yield batch
                self._check_still(loop)
                self._leave_setting()
                if following is not _END or len(self._weights) > 1 or not self.pass_weight:
                    self._collect()  # else the only pass's gradients are the mean, where they lie
                batch = following
            self._finish(foreign)
        finally:
            if self._loop is loop and self.is_running:
                self._stage = _Stage.BROKEN
                self._leave_setting()

    def _check_still(self, loop: object) -> None:
        if self._loop is not loop:
            raise RuntimeError(
                "zero_grad() was called inside the loop over accumulate, and dropped the earlier micro-batches; "
                "leave it out, since each pass starts without gradients"
            )

    def _leave_setting(self) -> None:
        self._world.transport.setting = None

    def _collect(self) -> None:
        """Move a pass's gradients into the means."""
        from shardparam.gradients.mean import Mean

        for gradient, means in self.gradients.items():
            local, scattered, _, mark = parts = gradient.parts()
            if not (gradient.frozen or parts.is_empty):
                means = self.gradients[gradient] = means or (Mean(gradient.slice), Mean(gradient.slice))
                means[0].add(local, self.pass_weight)
                if mark:
                    means[1].add(scattered, mark.samples or 0.0)
                self._axes[gradient] = mark.axis if mark else self._axes.get(gradient)
            gradient.clear()

    def _finish(self, foreign: list[tuple["Accumulator", Gradient, int]]) -> None:
        total = sum(self._weights)
        for gradient, axis in self._axes.items():
            local, scattered = self.gradients[gradient]  # type: ignore[misc]
            mark = None if axis is None else Mark(axis, frozenset(), scattered.samples)
            gradient.take_mean(local.result(total), scattered.result(scattered.samples), mark)
        for other, gradient, edits in foreign:
            if gradient.edits() != edits and not (gradient.frozen or gradient.parts().is_empty):
                fault = RuntimeError(
                    f"{gradient.slice.name!r} got a gradient inside another optimizer's accumulate, which does not "
                    "weigh it; step both as sp.optim.Combined([a, b]) and use its accumulate, or freeze the parameter"
                )
                self.spoil(fault)
                other.spoil(fault)
        self._edits, self._stage = [gradient.edits() for gradient in self.gradients], _Stage.FINISHED

    def spoil(self, fault: Exception) -> None:
        """Make the next step raise, on every rank."""
        self._fault = self._fault or fault

    def samples(self, weight: float | None) -> Samples:
        """What the gradients are the mean of, for a reduction that the user has given `weight`."""
        if self._stage is _Stage.IDLE:
            return Samples(check_weight(weight), 0, self._fault)
        self._leave_setting()
        weights = self._weights.copy()
        while weights and not weights[-1]:  # padding
            weights.pop()
        return Samples(float(sum(weights)), hash(tuple(weights)), self._fault or self._misuse(weight))

    def _misuse(self, weight: float | None) -> Exception | None:
        if self._stage is not _Stage.FINISHED:
            return RuntimeError(
                f"the loop over accumulate has not run to its end on rank {self._world.rank}, as after a break or an "
                "exception, or with step() inside it; call zero_grad() on every rank to drop its micro-batches"
            )
        if weight is not None:
            return ValueError("after accumulate the micro-batches have their weights; leave out weight=")
        for gradient, edits in zip(self.gradients, self._edits):
            if gradient.edits() != edits and not (gradient.frozen or gradient.parts().is_empty):
                return RuntimeError(
                    f"{gradient.slice.name!r} got a gradient after the loop over accumulate, whose weight is unknown; "
                    "make it inside the loop. To scale the mean, use params.scale_grads"
                )
        return None

    def reset(self) -> None:
        """Forget the loop and its faults. The gradients are the caller's to clear."""
        self._fault = None
        if self._stage is not _Stage.IDLE:
            for gradient in self._axes:
                for mean in self.gradients[gradient] or ():
                    mean.clear()
            self._stage, self._loop, self._weights, self._axes = _Stage.IDLE, None, [], {}
            self._leave_setting()
            _BUSY[self._home].discard(self)
