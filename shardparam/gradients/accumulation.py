"""`Accumulator`: an optimizer's loop over micro-batches.

Only its start is collective, unless it is exact. What goes wrong later is kept as a fault, which the step
then raises on every rank.
"""

import enum
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from shardparam.base import threads
from shardparam.base.ambient import Ambient
from shardparam.base.errors import WrongTypeError, check_flag, check_number
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.comm.transport import Setting
from shardparam.gradients.gradient import Gradient, another_optimizers
from shardparam.gradients.luck import Luck
from shardparam.gradients.samples import Samples, check_weight

if TYPE_CHECKING:
    from shardparam.gradients.early import EarlySums, Forecast, Order
    from shardparam.gradients.exact import ExactSums
    from shardparam.gradients.pass_means import PassMeans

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


class _Start(NamedTuple):
    """What some ranks bring to the start of a loop."""

    fault: Exception | None
    order: list[int]  # in which a library made the gradients last time
    will_bet: bool  # on sums that begin early: none is bound to send another loop's, or has lately lost
    has_forecast: bool
    overs: list[tuple[int, ...]]  # for an exact loop, by rank

    def combine(self, other: "_Start") -> "_Start":
        return _Start(
            self.fault or other.fault, self.order or other.order, self.will_bet and other.will_bet,
            self.has_forecast and other.has_forecast, self.overs + other.overs,
        )  # fmt: skip


# By rank: the accumulators of all its optimizers, and those that have a loop or a fault.
_ALL: "weakref.WeakKeyDictionary[Ambient, weakref.WeakSet[Accumulator]]" = weakref.WeakKeyDictionary()
_BUSY: "weakref.WeakKeyDictionary[Ambient, weakref.WeakSet[Accumulator]]" = weakref.WeakKeyDictionary()


def busy_with(home: Ambient, gradients: list[Gradient]) -> "list[Accumulator]":
    """The accumulators that have any of these gradients in a loop, or waiting for the step after one."""
    return [loop for loop in _BUSY.get(home) or () if not loop.gradients.keys().isdisjoint(gradients)]


def pass_weight(home: Ambient) -> float | None:
    """The weight of the micro-batch that this rank is working on, if it is inside a loop."""
    return next((loop.pass_weight for loop in _BUSY.get(home) or () if loop.is_running), None)


def samples_of(home: Ambient, gradients: list[Gradient], mean: bool, weight: float | None) -> Samples:
    """What some gradients are the mean of, for a reduction that is not an optimizer's."""
    loops = busy_with(home, gradients)
    if not loops:
        return Samples(check_weight(weight))
    if loops[0].is_running:
        raise RuntimeError("cannot reduce gradients inside accumulate, which weighs them first; do it after the loop")
    samples = loops[0].samples(weight)._replace(have_left=())
    if not mean or any(not (g in loops[0].gradients or g.frozen or g.total() is None) for g in gradients):
        fault = ValueError("after accumulate, reduce with mean=True, and only the parameters of that optimizer")
        return samples._replace(fault=samples.fault or fault)
    return samples


class Accumulator:
    def __init__(self, world: Communicator, gradients: list[Gradient], kinds: dict[Gradient, int]) -> None:
        self._kinds = kinds
        self._world, self._home, self._stage = world, world.transport.home, _Stage.IDLE
        self.gradients, self._listed = dict.fromkeys(gradients), gradients
        self._means: PassMeans | None = None  # once a loop needs them
        self.pass_weight = 0.0
        self._weights: list[float] = []
        self._edits: list[int] = []  # of the gradients, at the end of the loop
        self._fault: Exception | None = None
        self._loop: object = None
        self.exact: ExactSums | None = None
        self.early: EarlySums | None = None
        self._luck = Luck()
        self._seen: list[int] = []
        self._order: Order | None = None
        _ALL.setdefault(self._home, weakref.WeakSet()).add(self)

    @property
    def is_running(self) -> bool:
        return self._stage is _Stage.RUNNING

    @property
    def is_unfinished(self) -> bool:
        return self._stage in (_Stage.RUNNING, _Stage.BROKEN)

    def begin(
        self, batches: Iterable[Batch], weight: Callable[[Batch], Any] | None, exact: bool, over: Any, details: Details,
        forecast: "Forecast | None",
    ) -> Iterator[Batch]:  # fmt: skip
        """Collective over the world: start a loop."""
        transport = self._world.transport
        if over is not None and not (isinstance(over, Communicator) and over.transport is transport):
            raise WrongTypeError(f'accumulate\'s over is a communicator of its world, such as mesh["dp"], not {over!r}')
        if weight is not None and not callable(weight):
            raise WrongTypeError(f"accumulate's weight is a function of a batch, such as len, not {weight!r}")
        items, fault = iter(batches), self._fault
        if self._stage is not _Stage.IDLE:
            fault = RuntimeError(
                "this step already has a loop over accumulate; give all its micro-batches to one loop, "
                "or call step() or zero_grad() first"
            )
        elif early := next((g for g in self.gradients if not (g.frozen or g.total() is None)), None):
            fault = RuntimeError(
                f"{early.slice.name!r} has a gradient from before the loop over accumulate, whose weight is unknown; "
                "make it inside the loop, or call zero_grad() first"
            )
        self._leave_setting()
        overs = [(over or self._world).ranks] if check_flag(exact, "exact") else []
        mine = _Start(fault, self._seen, self._luck.is_due() and not transport.promises, forecast is not None, overs)
        start: _Start = self._world.agree(f"accumulate({'exact=True' * exact})", mine, _Start.combine, details)
        if start.fault:
            raise start.fault
        self.reset()
        for gradient in (gradient for gradient in self._listed if gradient.frozen):
            gradient.clear()  # a pass may unfreeze it
        if exact:
            from shardparam.gradients.exact import ExactSums

            self.exact = ExactSums(self._world, start.overs, self._listed, details)
        elif self._world.overlaps and start.will_bet:
            self._expect(start.order, forecast if start.has_forecast else None)
        self._stage, self._loop = _Stage.RUNNING, object()
        _BUSY.setdefault(self._home, weakref.WeakSet()).add(self)
        return self._passes(items, weight, self._loop)

    def _expect(self, order: list[int], forecast: "Forecast | None") -> None:
        from shardparam.gradients.early import EarlySums, Order

        gradients = [self._listed[i] for i in order]
        if self._order is None or self._order.gradients != gradients:
            self._order = Order(self._world, gradients, self._kinds)
        self.early = EarlySums(self._world, self._listed, self._order, forecast)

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
                if self.early and following is _END and self.pass_weight:
                    self.early.watch(sum(self._weights), self._preview)
                self._world.transport.setting = _SETTING
                with threads.reproducible(self.exact is not None):
                    yield batch
                self._check_still(loop)
                self._leave_setting()
                if self.exact:
                    self.exact.end_pass(self.pass_weight, following is not _END)
                elif following is not _END or len(self._weights) > 1 or not self.pass_weight:
                    self._collect()  # else the only pass's gradients are the mean, where they lie
                batch = following
            self._finish(foreign)
        finally:
            if self._loop is loop and self.is_running:
                self._stage = _Stage.BROKEN
                self._leave_setting()

    def _preview(self, i: int, term: np.ndarray) -> np.ndarray:
        return self._means.local.preview(i, term, self.pass_weight) if self._means else term.copy()

    def _check_still(self, loop: object) -> None:
        if self._loop is not loop:
            raise RuntimeError(
                "zero_grad() was called inside the loop over accumulate, and dropped the earlier micro-batches; "
                "leave it out, since each pass starts without gradients"
            )

    def _leave_setting(self) -> None:
        self._world.transport.setting = None

    def _collect(self) -> None:
        from shardparam.gradients.pass_means import PassMeans

        self._means = self._means or PassMeans(self._listed)
        if fault := self._means.collect(self.pass_weight):
            self.spoil(fault)

    def _finish(self, foreign: list[tuple["Accumulator", Gradient, int]]) -> None:
        if self.exact:
            self.exact.publish()
        elif self._means:
            self._means.publish(sum(self._weights))
        if self.early:
            self.early.finish(sum(self._weights))
            self._seen = list(self.early.seen)
        for other, gradient, edits in foreign:
            if gradient.edits() != edits and not (gradient.frozen or gradient.total() is None):
                fault = another_optimizers(gradient.slice)
                self.spoil(fault)
                other.spoil(fault)
        self._edits, self._stage = [gradient.edits() for gradient in self.gradients], _Stage.FINISHED

    def spoil(self, fault: Exception) -> None:
        """Make the next step raise, on every rank."""
        self._fault = self._fault or fault
        _BUSY.setdefault(self._home, weakref.WeakSet()).add(self)

    def samples(self, weight: float | None) -> Samples:
        """What the gradients are the mean of, for a reduction that the user has given `weight`."""
        if self._stage is _Stage.IDLE:
            return Samples(check_weight(weight), fault=self._fault or self._rivalry())
        self._leave_setting()
        weights = self._weights.copy()
        while weights and not weights[-1]:  # padding
            weights.pop()
        total, fault = float(sum(weights)), self._fault or self._misuse(weight)
        have_left: set[Gradient] = set()
        if self.early and not fault:
            have_left = self.early.unchanged(total)
            self._luck.note(2 * len(have_left) >= len(self._order.gradients) if self._order else True)
        return Samples(total, hash(tuple(weights)) | 1, fault=fault, have_left=have_left)

    def _rivalry(self) -> Exception | None:
        for other in busy_with(self._home, self._listed):
            for gradient in other.gradients.keys() & self.gradients.keys():
                if other.is_unfinished or not (gradient.frozen or gradient.total() is None):
                    return RuntimeError(
                        "these gradients were made inside another optimizer's accumulate, which alone knows their "
                        "weights; loop and step with the same optimizer"
                    )
        return None

    def _misuse(self, weight: float | None) -> Exception | None:
        if self._stage is not _Stage.FINISHED:
            return RuntimeError(
                f"the loop over accumulate has not run to its end on rank {self._world.rank}, as after a break or an "
                "exception, or with step() inside it; call zero_grad() on every rank to drop its micro-batches"
            )
        if weight is not None:
            return ValueError("after accumulate the micro-batches have their weights; leave out weight=")
        for gradient, edits in zip(self._listed, self._edits):
            if gradient.edits() != edits and not (gradient.frozen or gradient.total() is None):
                return RuntimeError(
                    f"{gradient.slice.name!r} got a gradient after the loop over accumulate, whose weight is unknown; "
                    "make it inside the loop. To scale the mean, use params.scale_grads"
                )
        return None

    def reset(self) -> None:
        """Forget the loop and its faults. The gradients are the caller's to clear."""
        if self._stage is not _Stage.IDLE or self._fault:
            if self.early:
                self.early.abandon()
            self._fault = self.exact = self.early = None
            if self._means:
                self._means.clear()
            self._stage, self._loop, self._weights = _Stage.IDLE, None, []
            self._leave_setting()
            _BUSY[self._home].discard(self)
