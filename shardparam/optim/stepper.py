"""`Stepper`: what `Optimizer` and `Combined` have in common, which is the step itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from shardparam.comm.communicator import Communicator
from shardparam.gradients.accumulation import Accumulator
from shardparam.layout.placement import Placement
from shardparam.optim.clipping import Norms
from shardparam.optim.fused import FusedRule
from shardparam.optim.part import Part, state_bytes
from shardparam.optim.state import refuse_copy
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.policies import Clip
from shardparam.parameters.stored_state import StoredState
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Use, torn_by
from shardparam.slices.link import note_written

if TYPE_CHECKING:
    from shardparam.gradients.early import Forecast
    from shardparam.optim.pipeline import Pipeline

Batch = TypeVar("Batch")


class Stepper:
    grad_clip: Clip | None

    def __init__(self, params: ParameterTuple, parts: list[Part]) -> None:
        self.params, self.parts, self._world = params, parts, params.members.world
        params.members.begin("make an optimizer for", Use.READ)
        self.grad_norm: float | None = None
        self._gradients = [p.gradient for p in params.members.parameters]
        self._part_numbers = {gradient: k for k, part in enumerate(parts) for gradient in part.gradients}
        self._accumulator = Accumulator(self._world, self._gradients, self._part_numbers)
        self._slices = [slice for part in parts for slice in part.state.slices]
        self._has_python_rules = not all(isinstance(part.rule, FusedRule) for part in parts)
        self._pipelines: list[Pipeline] = []
        self._norms_key: list[object] = []

    def __reduce__(self) -> NoReturn:
        refuse_copy()

    @property
    def steps(self) -> int:
        """How many steps have been made, those before a checkpoint included."""
        return self.parts[0].steps

    @property
    def current_rate(self) -> float:
        """The learning rate of the next step."""
        return self.parts[0].rate.at(self.steps)

    def _refuse_rules_setting(self, name: str, advice: str) -> None:
        """Assigning here what only a rule reads would do nothing, silently."""
        is_ours = name in vars(self) or name.startswith("_") or name == "name" or hasattr(type(self), name)
        if not is_ours and any(hasattr(part.rule, name) for part in vars(self).get("parts", ())):
            raise AttributeError(f"{name} is a setting of the rule; set {advice}.{name}")

    def _no_lr(self, *_: Any) -> NoReturn:
        raise AttributeError("an optimizer has no `lr`; use `learning_rate`")

    lr = property(_no_lr, _no_lr)  # assigning it would otherwise do nothing, silently

    def stored_state(self) -> list[StoredState]:
        return [part.stored_state() for part in self.parts]

    def state_bytes(self, placements: dict[Variable, Placement]) -> dict[Variable, int]:
        """For `summary`."""
        found: dict[Variable, int] = {}
        for part in self.parts:
            own = set(part.members.variables if len(self.parts) > 1 else placements)
            found |= state_bytes(part.rule, {v: placement for v, placement in placements.items() if v in own})
        return found

    def zero_grad(self) -> None:
        """Set each `grad` to `None`, and drop what `accumulate` has gathered."""
        for p in self.params.members.parameters:
            p.gradient.clear()  # inside `gathered`, the block's
        self._accumulator.reset()

    def accumulate(
        self, batches: Iterable[Batch], weight: Callable[[Batch], Any] | None = None, exact: bool = False,
        over: Communicator | None = None,
    ) -> Iterator[Batch]:  # fmt: skip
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
        with self._world.operation:
            self._check_not_a_part()
            for part in self.parts:
                part.check_loop()
            details, forecast = self.params.members.details, self._forecast() if self._world.overlaps else None
            return self._accumulator.begin(batches, weight, exact, over, details, forecast)

    def _forecast(self) -> "Forecast | None":
        """If the next step will probably be like the last, and a kernel can rehearse it."""
        by_part = [part.forecast() for part in self.parts]
        if not all(by_part):
            return None
        return lambda gradients, *places: by_part[self._part_numbers[gradients[0]]](gradients, *places)  # type: ignore[misc]

    def step(self, weight: float | None = None) -> None:
        """Collective over the world: average the gradients over replicas, clip, regularize, update, and clear them.

        `weight` is this rank's number of samples, for unequal batches.
        """
        with self._world.operation:
            self._check_not_a_part()
            self._prepare()
            try:
                self._step(weight)
            finally:
                for pipeline in self._pipelines:
                    pipeline.release()

    def _check_not_a_part(self) -> None:
        """Raise if this optimizer may only be used through another."""

    def _prepare(self) -> None:
        pipelines = [part.prepare(self.grad_clip) for part in self.parts]
        if pipelines != self._pipelines:
            from shardparam.kernels.table import Written

            self._written: Written = Written([pipeline.data for pipeline in pipelines])
            self._layerwise = np.array([slice.placement.layerwise for slice in self._slices], bool)
            self._pipelines, self._norms_key = pipelines, []
        clips = [pipeline.settings.clips for pipeline in pipelines]
        check_finite = any([part.check_finite for part in self.parts])  # noqa: C419 (a list is faster)
        if (key := [check_finite, *clips]) != self._norms_key:
            self._norms, self._norms_key = (
                Norms(self._slices, self._layerwise, clips, self.grad_clip, check_finite),
                key,
            )
            for pipeline in pipelines:
                pipeline.scale(1.0)

    def _step(self, weight: float | None) -> None:
        members, rates, has_samples = self.params.members, [], True
        samples = members.with_links(self._accumulator.samples(weight))
        for part in self.parts:
            rates.append(part.rate.at(steps := part.steps))
            call = f"{type(self).__name__}.step(learning_rate={rates[-1]})"
            has_samples = part.begin(call + " after an exact loop" * bool(self._accumulator.exact), samples, steps)
        norm = None
        if has_samples:
            for pipeline in self._pipelines:
                pipeline.locate(self._written, self._accumulator.early)
            if self._norms.needed:
                norm = self._clip()
            self._update(rates)
        self.grad_norm = norm
        for gradient in self._gradients:
            gradient.clear()
        self._accumulator.reset()
        if members.links and has_samples:
            note_written(slice for pipeline in self._pipelines for slice in pipeline.active_slices())
            for link in members.links:
                link.stepped()

    def _clip(self) -> float | None:
        pipelines, world = self._pipelines, self._world
        if self._accumulator.exact:
            own = whole = np.concatenate([pipeline.exact_squares() for pipeline in pipelines])
        else:
            own = np.concatenate([pipeline.squares() for pipeline in pipelines])
            whole = world.all_reduce(own)
        factors, norm = self._norms.factors(own, whole)
        for pipeline, part in zip(pipelines, self.parts):
            pipeline.scale(factors[: len(part.gradients)])
            factors = factors[len(part.gradients) :]
        return norm

    def _update(self, rates: list[float]) -> None:
        """The only stretch of a step in which values change. If it does not end well, they are marked as torn."""
        try:
            for part, rate in zip(self.parts, rates):
                part.update(rate)
            outcome = self._agree_on_outcome() if self._has_python_rules else None
            if outcome is None:
                for part in self.parts:
                    part.count_step()
                return
        except BaseException as error:
            self._tear(error)
            raise
        failure, has_changed = outcome
        if has_changed:
            self._tear(failure)
        else:
            for pipeline in self._pipelines:
                pipeline.count(-1)
        raise failure

    def _agree_on_outcome(self) -> tuple[Exception, bool] | None:
        """Collective over the world: if a rule has failed, its error, and whether anything has changed."""
        for part in self.parts:  # only now, since parts may share a rule
            part.overlook_rule_changes()
        updaters = [pipeline.updater for pipeline in self._pipelines]
        mine = next((updater.failure for updater in updaters if updater.failure), None)
        first, has_changed = self._world.agree(
            "the end of a step", (mine, any(u.has_changed for u in updaters)), lambda a, b: (a[0] or b[0], a[1] or b[1])
        )
        return (mine or first, has_changed) if first else None

    def _tear(self, error: BaseException) -> None:
        interim = torn_by("a step", error)
        for slice in self._slices:
            slice.set_interim(interim)
        for part in self.parts:
            part.tear_state(interim)
