"""`Optimizer`: what SGD and Adam share. It turns attributes into the tables that a step runs on."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shardparam.base.dtypes import float32
from shardparam.base.errors import check_flag, check_number
from shardparam.comm.group import Details
from shardparam.optim import columns as c
from shardparam.optim.clipping import Norms, clip_of
from shardparam.optim.state import Slots, State, count_in, counter
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.parameters.policies import ClipGradByValue, L1Decay, L2Decay, Regularizer, check_clip
from shardparam.slices.interim import Use
from shardparam.slices.slice import edits

if TYPE_CHECKING:
    from shardparam.optim.pipeline import Pipeline

Rate = float | Callable[[int], float]


def hyperparameter(name: str, check: Callable[[Any, str], Any]) -> Any:
    """An attribute that is checked when set, and counts from the next step."""

    def set_it(self: "Optimizer", value: Any) -> None:
        self._hyperparameters[name] = check(value, f"{type(self).__name__}'s {name}")
        self._planned_at = None

    return property(lambda self: self._hyperparameters[name], set_it)


def check_decay(value: Any, what: str) -> Regularizer | None:
    """A number means L2."""
    return value if value is None or isinstance(value, Regularizer) else L2Decay(check_number(value, what, least=0))


check_fraction = functools.partial(check_number, least=0, below=1)


class Optimizer(ABC):
    """Making one is collective over the world: it calls `params.init_data()`."""

    kind: ClassVar[str]  # names its state in a checkpoint
    grad_clip = hyperparameter("grad_clip", check_clip)
    check_finite = hyperparameter("check_finite", check_flag)
    weight_decay = hyperparameter("weight_decay", check_decay)

    def __init__(self, params: Iterable[Any], learning_rate: Rate, **hyperparameters: Any) -> None:
        self._hyperparameters: dict[str, Any] = {}
        self._planned_at: int | None = None
        self.learning_rate = learning_rate
        for name, value in hyperparameters.items():
            setattr(self, name, value)
        self._rule()
        self.params = as_tuple(params)
        self.params.init_data()
        self.grad_norm: float | None = None
        self._state = State(self.params._members, self.own_slots, counted=True)
        self._steps = counter(self.params._members, "steps")

    @classmethod
    def slots(cls, dtype: np.dtype) -> dict[str, np.dtype]:
        """The arrays of state for a parameter of this dtype."""
        return {"master": float32} if dtype.itemsize == 2 else {}

    @property
    def own_slots(self) -> Slots:
        """Those of `slots` that these settings need. A bound method would keep a dropped optimizer's state alive."""
        return self.slots

    @abstractmethod
    def _rule(self) -> c.Rule: ...

    @abstractmethod
    def _moves_rows_only(self, settings: list[float]) -> bool:
        """Whether a sparse gradient leaves the other rows as they are."""

    def _penalties(self, p: Parameter) -> tuple[Regularizer | None, float]:
        """A parameter's regularizer, and its decoupled decay."""
        return p.regularizer or self.weight_decay, 0.0

    @property
    def learning_rate(self) -> Rate:
        """A number, or a function of the number of steps made so far."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        self._learning_rate = rate if callable(rate) else check_number(rate, "learning_rate", least=0)

    @property
    def steps(self) -> int:
        """How many steps have been made, those before a checkpoint included."""
        return count_in(self._steps)

    @property
    def state(self) -> ParameterTuple:
        """Clones of the trainable parameters, cut further over their replicas, and the step counts."""
        used = filter(self._state.is_used, range(len(self._state.parameters)))
        return ParameterTuple([*self._state.clones(used), self._steps])

    @property
    def dormant_state(self) -> list[Parameter]:
        """That of the frozen parameters, which a checkpoint holds only if they were trained before."""
        return self._state.clones(i for i, p in enumerate(self._state.parameters) if not p.requires_grad)

    def _no_lr(self, *_: Any) -> None:
        raise AttributeError("an optimizer has no `lr`; use `learning_rate`")

    lr = property(_no_lr, _no_lr)  # assigning it would otherwise do nothing, silently

    def zero_grad(self) -> None:
        self.params.zero_grad()

    def step(self, weight: float | None = None) -> None:
        """Collective over the world: average the gradients over replicas, clip, regularize, update, and clear them.

        `weight` is this rank's number of samples, for unequal batches.
        """
        with self.params._members.world.operation:
            self._step(weight)

    def _step(self, weight: float | None) -> None:
        self.params._members.begin("step", Use.UPDATE)
        rate = self._learning_rate
        if callable(rate):
            rate = check_number(rate(self.steps), f"the learning rate of step {self.steps}", least=0)
        if self._planned_at != edits.count:
            self._pipeline, self._planned_at = self._plan(), edits.count
        stepped, self.grad_norm = self._pipeline.run(f"{type(self).__name__}.step(learning_rate={rate})", weight, rate)
        if stepped:
            self._steps._materialize()[()] += 1
        self.zero_grad()

    def _settings(self, p: Parameter) -> list[float]:
        row, clip, (regularizer, decay) = list(c.NEUTRAL), clip_of(p, self.grad_clip), self._penalties(p)
        row[c.RATE], row[c.DECAY] = p.learning_rate, decay
        if regularizer:
            row[c.L1 if isinstance(regularizer, L1Decay) else c.L2] = regularizer.coeff
        if isinstance(clip, ClipGradByValue):
            row[c.LOW], row[c.HIGH] = clip.min, clip.max
        return row

    def _plan(self) -> "Pipeline":
        from shardparam.optim.pipeline import Pipeline

        state, members, rule = self._state, self.params._members, self._rule()
        state.refresh_if_edited()
        rows = list(map(self._settings, state.parameters))
        shown = {name: value for name, value in self._hyperparameters.items() if not callable(value)}
        attributes = (
            f"{key!r} with rate, L1, L2 and decay {row[: c.LOW]} and clip {clip_of(p, self.grad_clip)}"
            for key, p, row in zip(state.keys, state.parameters, rows)
        )
        return Pipeline(
            members.world,
            state,
            Details([*members.details.lines, f"the settings {shown}", *attributes]),
            rule,
            np.array(rows).reshape(-1, len(c.NEUTRAL)),
            Norms(state.parameters, self.grad_clip, self.check_finite),
            list(map(self._moves_rows_only, rows)),
        )
