"""`BaseOptimizer`: what all optimizers do with their parameter groups, however they have come by them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from shardparam.base import threads
from shardparam.base.errors import WrongTypeError, check_flag
from shardparam.comm.communicator import Communicator
from shardparam.gradients.accumulation.accumulator import Accumulator, forget_loops
from shardparam.layout.placement import Placement
from shardparam.optim.param_group import ParamGroup, state_bytes
from shardparam.optim.state import refuse_copy
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.policies import Clip
from shardparam.parameters.stored_state import StoredState
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Use
lazy from shardparam.optim.step import StepPlan


class BaseOptimizer:
    """Steps some parameter groups together, with one loop over micro-batches and one global norm."""

    grad_clip: Clip | None = None

    def __init__(self, params: ParameterTuple, groups: list[ParamGroup]) -> None:
        self.params, self.groups, self._world = params, groups, params.members.world
        params.members.begin("make an optimizer for", Use.READ)
        self.grad_norm: float | None = None
        self._gradients = [p.gradient for p in params.members.parameters]
        self._accumulator = Accumulator(self._world, self._gradients)
        self._plan: StepPlan | None = None
        self._planned_at = -1

    def __reduce__(self) -> NoReturn:
        refuse_copy()

    def regroup(self, groups: list[ParamGroup]) -> None:
        """Takes other groups for the same parameters."""
        if groups != self.groups:
            self.groups, self._plan = groups, None

    @property
    def steps(self) -> int:
        """How many steps have been made, those before a checkpoint included."""
        return self.groups[0].steps

    @property
    def current_rate(self) -> float:
        """The learning rate of the next step."""
        return self.groups[0].rate.at(self.steps)

    def _refuse_rules_setting(self, name: str, advice: str) -> None:
        """Assigning here what only a rule reads would do nothing, silently."""
        is_ours = name in vars(self) or name.startswith("_") or name == "name" or hasattr(type(self), name)
        if not is_ours and any(hasattr(group.rule, name) for group in vars(self).get("groups", ())):
            raise AttributeError(f"{name} is a setting of the rule; set {advice}.{name}")

    def _no_lr(self, *_: Any) -> NoReturn:
        raise AttributeError("an optimizer has no `lr`; use `learning_rate`")

    lr = property(_no_lr, _no_lr)  # assigning it would otherwise do nothing, silently

    def stored_state(self) -> list[StoredState]:
        """For `save` and `load`."""
        return [group.stored_state() for group in self.groups]

    def state_bytes(self, placements: dict[Variable, Placement]) -> dict[Variable, int]:
        """For `summary`."""
        found: dict[Variable, int] = {}
        for group in self.groups:
            own = set(group.members.variables if len(self.groups) > 1 or group.members.links else placements)
            found |= state_bytes(group.rule, {v: placement for v, placement in placements.items() if v in own})
        return found

    def zero_grad(self) -> None:
        """Set each `grad` to `None`, and drop what `accumulate` has gathered."""
        for p in self.params.members.parameters:
            p.gradient.clear()  # inside `gathered`, the block's
        self._accumulator.reset()
        forget_loops(self._gradients)

    def accumulate[Batch](
        self,
        batches: Iterable[Batch],
        weight: Callable[[Batch], Any] | None = None,
        exact: bool = False,
        over: Communicator | None = None,
    ) -> Iterator[Batch]:
        """Collective over the world: loop over this rank's micro-batches for one step, and then call `step()`.

        In each pass, make the gradient of the mean loss over the batch. The step uses `sum(n * g) / sum(n)` over all
        replicas' micro-batches.

        Args:
            batches: this rank's micro-batches. It is read one item ahead.
            weight: a function that gives a batch's `n`, its number of samples or tokens. Without it, `n` is 1.
            exact: if true, the result has the same bits on any number of data-parallel ranks, provided that rank `r`
                of `R` takes `all_batches[r::R]`. Every pass then ends in a reduction.
            over: with `exact`, the data-parallel ranks, such as `mesh["dp"]`. By default, the world.
        """
        if weight is not None and not callable(weight):
            raise WrongTypeError(f"accumulate's weight is a function of a batch, such as len, not {weight!r}")
        members, items = self.params.members, iter(batches)
        with self._world.operation:
            self._check_alone()
            members.check("start a loop over accumulate for", Use.UPDATE)
            for group in self.groups:
                group.check_placements()
            self._accumulator.begin(members.details, check_flag(exact, "exact"), over)
            return self._accumulator.passes(items, weight)

    def step(self, weight: float | None = None) -> None:
        """Collective over the world: average the gradients over replicas, clip, regularize, update, and clear them.

        `weight` is this rank's number of samples, for unequal batches.
        """
        with self._world.operation:
            self._check_alone()
            plan, rates = self._refreshed_plan(), [group.rate.at(group.steps) for group in self.groups]
            step, is_exact, norm = plan.new_step(rates), self._accumulator.exact is not None, None
            call = f"{type(self).__name__}.step(learning_rate={', '.join(map(str, rates))})"
            if step.reduce(f"{call} after an exact loop" if is_exact else call, self._accumulator.samples(weight)):
                if plan.norms.are_needed:
                    factors, norm = plan.norms.factors(*step.norm(is_exact))
                    step.scale(factors)
                with threads.reproducible(is_exact):  # a rule may multiply matrices, as Muon does
                    step.apply()
            self.grad_norm = norm
            for gradient in self._gradients:
                gradient.clear()
            self._accumulator.reset()

    def _check_alone(self) -> None:
        """Raises if this optimizer may only be used through another."""

    def _refreshed_plan(self) -> StepPlan:
        members = self.params.members
        members.begin("step", Use.UPDATE)
        for group in self.groups:
            group.refresh(self.grad_clip)
        if self._plan is None or self._planned_at != members.changes.places:
            self._plan, self._planned_at = StepPlan(members, self.groups), members.changes.places
        self._plan.refresh(self.grad_clip)
        return self._plan
