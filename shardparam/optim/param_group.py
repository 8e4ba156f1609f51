"""`ParamGroup`: some parameters with a rule, its settings and its state. An optimizer has one or several."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.dtypes import float32
from shardparam.comm.group import Details
from shardparam.init.meta import initializer
from shardparam.layout.boxes import Shape
from shardparam.layout.placement import Placement
from shardparam.optim.rules.rule import Attributes, Rule, declared_state, title
from shardparam.optim.schedules import LearningRate, Rate
from shardparam.optim.settings import Defaults, SettingsTable
from shardparam.optim.state import Need, Recipes, State, bytes_on_fullest_rank, count_in, float_parameters
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.policies import Clip, Regularizer
from shardparam.parameters.stored_state import StoredState
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Interim, Use
lazy from shardparam.optim.updaters.segments import Locations
lazy from shardparam.optim.updaters.updater import Updater


def needs_of(rule: Rule, placements: dict[Variable, Placement], rank: int = 0) -> tuple[list[Need], dict[int, str]]:
    """What the rule declares for each variable, with a 16-bit one's master, and by position why it takes some not."""
    needs, refusals, known = list[Need](), dict[int, str](), dict[tuple[Shape, np.dtype], tuple[Recipes, Recipes]]()
    for i, (v, placement) in enumerate(placements.items()):
        shape = placement.own_tensor_shape(rank) if rule.whole else placement.shape
        if (shape, v.dtype) not in known:
            try:
                master = {"master": initializer(0, shape, float32)} if v.dtype.itemsize == 2 else {}
                known[shape, v.dtype] = declared_state(rule, shape, v.dtype) | master, rule.scalar_state(v.dtype)
            except ValueError as error:
                refusals[i] = f"{title(rule)} cannot train {v.name!r}: {error}"
        needs.append(Need(placement, *known.get((shape, v.dtype), ({}, {})), v.requires_grad))
    return needs, refusals


def state_bytes(rule: Rule, placements: dict[Variable, Placement]) -> dict[Variable, int]:
    """For `summary`."""
    return dict(zip(placements, bytes_on_fullest_rank(needs_of(rule, placements)[0], rule.whole)))


class Options(NamedTuple):
    """What a group applies to those of its parameters that have no setting of their own."""

    weight_decay: Regularizer | float | None = None  # a number is AdamW's decay
    apply_decay_param_fun: Callable[[str], bool] | None = None
    grad_clip: Clip | None = None
    check_finite: bool = False


class ParamGroup:
    """Keeps a rule's state for some float parameters, and the tables with which a step updates them."""

    def __init__(self, rule: Rule, rate: Rate) -> None:
        self.rule, self.rate, self.options = rule, LearningRate(rate), Options()
        self._attributes, self._whole = Attributes(rule), rule.whole
        self._located_at = -1
        self._details: tuple[tuple[object, ...], Details] | None = None

    def configure(self, **options: Any) -> None:
        self.options = self.options._replace(**options)

    def start(self, params: ParameterTuple) -> None:
        """Collective over the world: checks what the rule declares, and then makes the parameters' values."""
        self.members = members = params.members
        members.begin("make an optimizer for", Use.READ)
        parameters = float_parameters(members)
        needs, self._refusals = needs_of(self.rule, {p: p.slice.placement for p in parameters}, members.world.rank)
        self._agree_on_state(parameters, needs)
        params.init_data()
        self.state = State(members, needs, counted=True, whole=self.rule.whole)
        self.gradients, self._steps = [p.gradient for p in parameters], self.state.counter("steps")

    def _agree_on_state(self, parameters: list[Parameter], needs: list[Need]) -> None:
        members, rule = self.members, self.rule
        first = next((text for i, text in self._refusals.items() if parameters[i].requires_grad), None)
        if refusal := members.world.agree("making an optimizer", first, lambda a, b: a or b, members.details):
            raise ValueError(refusal)
        shared = [(p, need) for p, need in zip(parameters, needs) if need.placement.is_averaged]
        lines = [
            f"{p.name!r} with the state {need.describe()}"
            for p, need in {id(need.recipes): (p, need) for p, need in reversed(shared)}.values()
        ]
        if rule.whole:  # which rank holds a tensor's state depends on this
            lines += [f"{p.name!r} frozen" for p, need in shared if not need.is_trained]
        members.world.agree(f"making an optimizer of {title(rule)}, whole={rule.whole}", details=Details.of(lines))

    # Before a step

    @property
    def steps(self) -> int:
        return count_in(self._steps)

    def check_placements(self) -> None:
        """Raises if a parameter has moved away from its state."""
        if self._located_at != self.members.changes.places:
            self.state.check_placements()

    def refresh(self, clip: Clip | None) -> None:
        """Checks that a step can be made, and brings the tables up to date. `clip` is the last default."""
        self._steps.slice.check_use(Use.UPDATE, "go on from the optimizer's")
        changes, options = self.members.changes, self.options
        if self._located_at != changes.places:
            self._locate()
            self._located_at = changes.places
        self.rule.check_settings()
        if self.rule.whole is not self._whole:
            raise RuntimeError(f"`whole` of {title(self.rule)} has changed, but it decides how the state is laid out")
        given = options.weight_decay
        penalty, decay = (None, given) if isinstance(given, float) else (given, 0.0)
        defaults = Defaults(penalty, options.grad_clip or clip, decay, options.apply_decay_param_fun)
        self.settings.refresh(defaults, changes.settings)

    def _locate(self) -> None:
        self.state.check_placements()
        self.locations: Locations = Locations(self.state)
        self.settings = SettingsTable(self.state.parameters, self.state.keys)
        self.updater: Updater = self.rule.make_updater(self.state)

    @property
    def details(self) -> Details:
        """The settings that all ranks must have."""
        key = (self.settings.details, self._attributes.text(), self.options.check_finite)
        if self._details is None or self._details[0] != key:
            own = Details.of([f"the settings of {key[1]} and check_finite={key[2]}"])
            self._details = key, own + self.settings.details
        return self._details[1]

    def refusal(self) -> Exception | None:
        """Why the rule cannot train a parameter that was frozen when the optimizer was made, and no longer is."""
        reasons = (reason for i, reason in self._refusals.items() if not self.gradients[i].is_ignored)
        return next(map(ValueError, reasons), None) if self._refusals else None

    # After it

    def count_step(self) -> None:
        steps = self._steps.slice
        array = steps.materialize() if steps.array is None else steps.array
        array[()] = array.item() + 1

    def overlook_rule_changes(self) -> None:
        """What the rule's own `update` has done to its attributes need not agree between ranks."""
        self._attributes.overlook_changes()

    def tear(self, interim: Interim) -> None:
        """Marks the parameters and the state as half updated."""
        self._steps.slice.materialize()  # the next step looks at this one alone
        for slice in self.state.slices:
            slice.set_interim(interim)
        self.state.tear(interim)

    # Its state

    def used_state(self) -> list[Parameter]:
        """That of the parameters that are trained, or have been, and the count of steps."""
        state = self.state
        used = (i for i, gradient in enumerate(self.gradients) if not gradient.is_frozen or state.has_been_used(i))
        return [*state.clones(used), self._steps]

    def dormant_state(self) -> list[Parameter]:
        """That of the frozen parameters."""
        return self.state.clones(i for i, gradient in enumerate(self.gradients) if gradient.is_frozen)

    def stored_state(self) -> StoredState:
        rate, dormant = self.state.number("learning_rate", self.rate.to_store), self.dormant_state()

        def after_load(missing: set[Variable]) -> None:
            self.state.restart(missing)
            self.rate.restore(None if rate in missing else float(rate.data))

        trained = self.state.clones(i for i, gradient in enumerate(self.gradients) if not gradient.is_frozen)
        return StoredState(self.rule.name, [*trained, self._steps], [*dormant, rate], after_load)
