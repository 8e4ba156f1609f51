"""`Part`: one rule over some parameters, with their state. An optimizer has one, and a `Combined` several."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from shardparam.base.dtypes import float32
from shardparam.comm.group import Details
from shardparam.gradients.samples import Samples
from shardparam.init.meta import initializer
from shardparam.layout.boxes import Shape
from shardparam.layout.placement import Placement
from shardparam.optim.fused import FusedRule
from shardparam.optim.rule import Attributes, Recipes, Rule, declared_state, title
from shardparam.optim.schedules import LearningRate, Rate
from shardparam.optim.state import Need, State, bytes_on_fullest_rank, count_in, float_parameters
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.policies import Clip, Regularizer
from shardparam.parameters.stored_state import StoredState
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Interim, Use

if TYPE_CHECKING:
    from shardparam.gradients.early import Forecast
    from shardparam.optim.pipeline import Pipeline


def needs_of(rule: Rule, placements: dict[Variable, Placement], rank: int = 0) -> tuple[list[Need], dict[int, str]]:
    """What the rule declares for each variable, with a 16-bit one's master, and by position why it takes some not."""
    needs, refusals, known = list[Need](), dict[int, str](), dict[tuple[Shape, np.dtype], Recipes]()
    for i, (v, placement) in enumerate(placements.items()):
        shape = placement.slice_shape(rank) if rule.whole and placement.layerwise else placement.shape
        if (shape, v.dtype) not in known:
            try:
                master = {"master": initializer(0, shape, float32)} if v.dtype.itemsize == 2 else {}
                known[shape, v.dtype] = declared_state(rule, shape, v.dtype) | master
            except ValueError as error:
                refusals[i] = f"{title(rule)} cannot train {v.name!r}: {error}"
        needs.append(Need(placement, known.get((shape, v.dtype), {}), v.requires_grad))
    return needs, refusals


def state_bytes(rule: Rule, placements: dict[Variable, Placement]) -> dict[Variable, int]:
    return dict(zip(placements, bytes_on_fullest_rank(needs_of(rule, placements)[0], rule.whole)))


class Part:
    """The optimizer sets the attributes that stand here, before it calls `start`."""

    weight_decay: Regularizer | float | None = None  # a number is AdamW's decay
    apply_decay_param_fun: Callable[[str], bool] | None = None
    grad_clip: Clip | None = None
    check_finite = False

    def __init__(self, rule: Rule, rate: Rate) -> None:
        self.rule, self.rate, self._attributes = rule, LearningRate(rate), Attributes(rule)
        self.is_combined, self._whole = False, rule.whole
        self._planned_at = -1
        self._details: tuple[tuple[object, ...], Details] | None = None

    def start(self, params: ParameterTuple) -> None:
        """Collective over the world: check what the rule declares, and then make the parameters' values."""
        self.members = members = params.members
        members.begin("make an optimizer for", Use.READ)
        parameters = float_parameters(members)
        needs, self._refusals = needs_of(self.rule, {p: p.slice.placement for p in parameters}, members.world.rank)
        if not isinstance(self.rule, FusedRule):
            self._agree_on_state(parameters, needs)
        params.init_data()
        self.state = State(members, needs, counted=True, whole=self.rule.whole)
        self.gradients, self._steps = [p.gradient for p in parameters], self.state.counter("steps")

    def _agree_on_state(self, parameters: list[Parameter], needs: list[Need]) -> None:
        members, rule = self.members, self.rule
        first = next((text for i, text in self._refusals.items() if parameters[i].requires_grad), None)
        if refusal := members.world.agree("making an optimizer", first, lambda a, b: a or b, members.details):
            raise ValueError(refusal)
        lines = (
            f"{p.name!r}{'' if need.is_trained else ', frozen,'} with the state "
            + str({slot: (r.shape, r.dtype.name, r.init.signature) for slot, r in need.recipes.items()})
            for p, need in zip(parameters, needs)
            if not need.placement.layerwise
        )
        members.world.agree(f"making an optimizer of {title(rule)}, whole={rule.whole}", details=Details.of(lines))

    @property
    def steps(self) -> int:
        return count_in(self._steps)

    def count_step(self) -> None:
        steps = self._steps.slice
        array = steps.materialize() if steps.array is None else steps.array
        array[()] = array.item() + 1

    def check_loop(self) -> None:
        """Raise if a step could not follow a loop over `accumulate` that starts here."""
        self.members.begin("start a loop over accumulate for", Use.UPDATE)
        if self._planned_at != self.members.changes.places:
            self.state.check_placements()

    def forecast(self) -> "Forecast | None":
        is_planned = self._planned_at == self.members.changes.places and isinstance(self.rule, FusedRule)
        return self._pipeline.forecast(self.rate.at(self.steps)) if is_planned and self.rate.is_known else None

    def prepare(self, clip: Clip | None) -> "Pipeline":
        """Check that a step can be made, and bring its plans and settings up to date. `clip` is the last default."""
        self.members.begin("step", Use.UPDATE)
        self._steps.slice.check_use(Use.UPDATE, "go on from the optimizer's")
        changes = self.members.changes
        if self._planned_at != changes.places:
            from shardparam.optim.pipeline import Pipeline

            self.state.check_placements()
            self._pipeline, self._planned_at = Pipeline(self.rule, self.state), changes.places
        if isinstance(self.rule, FusedRule):
            self.rule.kernel_arguments()
        elif self.rule.whole is not self._whole:
            raise RuntimeError(f"`whole` of {title(self.rule)} has changed, but it decides how the state is laid out")
        penalty, decay = (None, self.weight_decay) if isinstance(self.weight_decay, float) else (self.weight_decay, 0.0)
        defaults = penalty, self.grad_clip or clip, decay, self.apply_decay_param_fun
        self._pipeline.settings.refresh(defaults, changes.settings)
        return self._pipeline

    def begin(self, call: str, samples: Samples, steps: int) -> bool:
        """Collective over the world: agree on the gradients. Returns false if no rank had any samples."""
        for i, refusal in self._refusals.items():
            if not (samples.fault or self.gradients[i].frozen):
                samples = samples._replace(fault=ValueError(refusal))
        key = (self._planned_at, self._pipeline.settings.details, self._attributes.text(), self.check_finite)
        if self._details is None or self._details[0] != key:
            own = Details.of([f"the settings of {key[2]} and check_finite={self.check_finite}"])
            self._details = key, self.members.details + own + self._pipeline.settings.details
        return self._pipeline.begin(self.gradients, call, self._details[1], samples, steps)

    def update(self, rate: float) -> None:
        self._pipeline.update(rate)

    def overlook_rule_changes(self) -> None:
        if not isinstance(self.rule, FusedRule):
            self._attributes.overlook_changes()

    def tear_state(self, interim: Interim) -> None:
        self._steps.slice.materialize()  # the next step looks at this one alone
        self.state.tear(interim)

    def used_state(self) -> list[Parameter]:
        """That of the parameters that are trained, or have been, and the count of steps."""
        state = self.state
        used = (i for i, gradient in enumerate(self.gradients) if not gradient.frozen or state.has_been_used(i))
        return [*state.clones(used), self._steps]

    def dormant_state(self) -> list[Parameter]:
        return self.state.clones(i for i, gradient in enumerate(self.gradients) if gradient.frozen)

    def stored_state(self) -> StoredState:
        rate, dormant = self.state.number("learning_rate", self.rate.to_store), self.dormant_state()

        def after_load(missing: set[Variable]) -> None:
            self.state.restart(missing)
            self.rate.restore(None if rate in missing else float(rate.data))

        trained = self.state.clones(i for i, gradient in enumerate(self.gradients) if not gradient.frozen)
        return StoredState(self.rule.name, [*trained, self._steps], [*dormant, rate], after_load)
