"""`Step`: one step of an optimizer, as `reduce`, `norm`, `scale` and `apply`.

If nobody asks for the `norm`, `apply` makes each sum just before it is used, while it is in the cache.
"""

import itertools
import weakref
from typing import NamedTuple

import numpy as np

from shardparam.base.activity import Activity, doing
from shardparam.comm.group import Details
from shardparam.gradients.reduction.buckets import Bucket
from shardparam.gradients.reduction.reducer import Reducer
from shardparam.gradients.reduction.sums import Schedule
from shardparam.gradients.reduction.weighing import Samples
from shardparam.kernels.table import Expected, Table, Written
from shardparam.optim.clipping import Norms
from shardparam.optim.param_group import ParamGroup
from shardparam.optim.state import COUNTER
from shardparam.optim.updaters import kernels
from shardparam.optim.updaters.segments import Segments
from shardparam.optim.updaters.updater import Update
from shardparam.parameters.members import Members
from shardparam.parameters.policies import Clip
from shardparam.slices.interim import torn_by
from shardparam.slices.link import note_written
from shardparam.slices.slice import Slice


class _Active(NamedTuple):
    """What one group updates under one schedule."""

    indices: np.ndarray  # among the group's parameters
    counters: Table  # of their steps
    dense: list[tuple[Bucket, Segments]]
    sparse: list[int]
    linked: list[Slice]  # those that belong to another library's model


class StepPlan:
    """What an optimizer keeps from step to step, until a parameter is moved or renamed.

    It numbers all the groups' parameters in one row, so that one survey covers them.
    """

    def __init__(self, members: Members, groups: list[ParamGroup]) -> None:
        self.members, self.groups = members, groups
        self.gradients = [gradient for group in groups for gradient in group.gradients]
        self.starts = [0, *itertools.accumulate(len(group.gradients) for group in groups)]
        kinds = [(k, need.slots) for k, group in enumerate(groups) for need in group.state.needs]
        self.reducer = Reducer(members.world, [gradient.slice for gradient in self.gradients], kinds)
        self.written = Written([group.locations.data for group in groups])
        self._active: weakref.WeakKeyDictionary[Schedule, list[_Active]] = weakref.WeakKeyDictionary()
        self._norms_key: list[object] = []
        self._details_key: list[Details] = []

    def refresh(self, reported: Clip | None) -> None:
        """Follows the groups' settings. The norm that the step reports is that of this clip."""
        groups = self.groups
        check_finite = any([group.options.check_finite for group in groups])  # noqa: C419 (a list is faster)
        clips = [group.settings.clips for group in groups]
        if (key := [check_finite, *clips]) != self._norms_key:
            self.norms, self._norms_key = Norms(self.reducer.slices, clips, reported, check_finite), key
            for group in groups:
                group.settings.scale(1.0)
        if (details := [group.details for group in groups]) != self._details_key:
            self.details, self._details_key = sum(details, self.members.details), details

    def new_step(self, rates: list[float]) -> Step:
        return Step(self, rates)

    def active(self, schedule: Schedule) -> list[_Active]:
        """By group. The first call for a schedule makes the state that it needs."""
        if (found := self._active.get(schedule)) is None:
            found = self._active[schedule] = [self._locate(schedule, k) for k in range(len(self.groups))]
        return found

    def _locate(self, schedule: Schedule, k: int) -> _Active:
        group, (start, stop) = self.groups[k], self.starts[k : k + 2]
        indices = [i - start for i in schedule.active if start <= i < stop]
        arrays = [group.state.begin_using(i) for i in indices]
        counters = Table(arrays, Expected([COUNTER.dtype] * len(arrays), [1] * len(arrays)), written=True)
        buckets = (bucket for bucket in schedule.buckets if start <= bucket.indices[0] < stop)
        dense = [
            (bucket, group.locations.segments(bucket.plan, np.array(bucket.indices) - start)) for bucket in buckets
        ]
        linked = [slice for slice in map(group.state.slices.__getitem__, indices) if slice.link]
        return _Active(
            np.array(indices, np.int64), counters, dense, [i for i in schedule.sparse if start <= i < stop], linked
        )


class Step:
    """One step. Its methods are collective over the world, and are called in the order given here."""

    def __init__(self, plan: StepPlan, rates: list[float]) -> None:
        self._plan, self._groups, self._rates, self._world = plan, plan.groups, rates, plan.members.world
        self._active: list[_Active] = []
        self._updates: list[list[Update]] = []  # by group

    def reduce(self, call: str, samples: Samples) -> bool:
        """Agrees on which gradients exist, and how they are weighed. Returns false if no rank had any samples."""
        plan, section = self._plan, samples.section
        for group in self._groups:
            if fault := group.refusal():
                samples = samples._replace(fault=samples.fault or fault)
        plan.members.before_reduction(samples.weight)
        offers = [gradient.offer(section) for gradient in plan.gradients]
        reduction = plan.reducer.survey(offers, call, plan.details, samples, turn=self._groups[0].steps)
        if not reduction.has_samples:
            return False
        rows = dict(reduction.sparse_sums())
        self._active = plan.active(reduction.schedule)
        for group, active, start in zip(self._groups, self._active, plan.starts):
            updates = [Update(segments, reduction.dense_sum(bucket, plan.written)) for bucket, segments in active.dense]
            for i in active.sparse:
                rows_only = group.updater.moves_rows_only(group.settings.rows[i - start])
                updates.append(Update(*group.locations.for_rows(i - start, rows[i], rows_only)))
            self._updates.append(updates)
        return True

    def norm(self, exact: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Finishes the sums. Returns each parameter's sum of squares in this rank's shares, and in all ranks'."""
        if exact:
            total = np.concatenate([self._exact_squares(*pair) for pair in zip(self._groups, self._updates)])
            return total, total
        own = np.zeros(self._plan.starts[-1])
        for updates, (start, stop) in zip(self._updates, itertools.pairwise(self._plan.starts)):
            for update in updates:
                own[start:stop] += update.squares(stop - start)
        return own, self._world.all_reduce(own)

    def _exact_squares(self, group: ParamGroup, updates: list[Update]) -> np.ndarray:
        """Their bits do not depend on the split: each square is cut to a fixed point below the largest, an integer."""
        tops = np.zeros(len(group.gradients))
        for update in updates:
            update.measure(kernels.largest, tops)
        tops, digits = self._world.all_reduce(tops, "max"), np.zeros((len(tops), kernels.DIGITS), np.int64)
        exponents = np.frexp(np.where(np.isfinite(tops), tops, 0))[1].clip(-1000, 1000)
        for update in updates:
            update.measure(kernels.square_digits, np.ldexp(1.0, -exponents), digits)
        values = self._world.all_reduce(digits) * 0.5 ** (kernels.DIGIT_BITS * np.arange(1, kernels.DIGITS + 1))
        with np.errstate(over="ignore"):
            return np.where(np.isfinite(tops), np.ldexp(values.sum(axis=1), 2 * exponents), np.inf)

    def scale(self, factors: np.ndarray) -> None:
        """Has each parameter's gradient multiplied by its factor. It sends nothing."""
        for group, (start, stop) in zip(self._groups, itertools.pairwise(self._plan.starts)):
            group.settings.scale(factors[start:stop])

    def apply(self) -> None:
        """The only stretch of a step in which values change. If it does not end well, they are marked as torn."""
        try:
            self._count(1)
            with doing(Activity.UPDATING, "update"):
                for group, updates, rate in zip(self._groups, self._updates, self._rates):
                    group.updater.run(updates, group.settings.rows, rate)
            if self._plan.members.links:
                self._tell_models()
            outcome = self._agree_on_outcome()
            if outcome is None:
                for group in self._groups:
                    group.count_step()
                return
        except BaseException as error:
            self._tear(error)
            raise
        failure, has_changed = outcome
        if has_changed:
            self._tear(failure)
        else:
            self._count(-1)
        raise failure

    def _count(self, steps: int) -> None:
        for group, active in zip(self._groups, self._active):
            kernels.advance(COUNTER.dtype, active.indices, active.counters.at, group.settings.rows, steps)

    def _tell_models(self) -> None:
        """The values that are still to travel leave in the order in which a forward pass will need them."""
        late = [update for updates in self._updates for update in updates if update.is_undistributed]
        note_written(slice for active in self._active for slice in active.linked)
        for update in sorted(late, key=lambda update: update.segments.place_in_model):
            update.distribute_in_background()

    def _agree_on_outcome(self) -> tuple[Exception, bool] | None:
        """If a rule has failed on any rank, its error, and whether anything has changed."""
        fallible = [group for group in self._groups if group.updater.runs_user_code]
        if not fallible:
            return None
        for group in fallible:  # only now, since groups may share a rule
            group.overlook_rule_changes()
        mine = next(filter(None, (group.updater.failure for group in fallible)), None)
        outcome = mine, any(group.updater.has_changed for group in self._groups)
        first, has_changed = self._world.agree("the end of a step", outcome, lambda a, b: (a[0] or b[0], a[1] or b[1]))
        return (mine or first, has_changed) if first else None

    def _tear(self, error: BaseException) -> None:
        for group in self._groups:
            group.tear(torn_by("a step", error))
