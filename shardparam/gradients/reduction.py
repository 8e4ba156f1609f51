"""Reducing gradients: ranks agree on which exist, and then work through them in buckets.

`all_reduce_grads`, `gathered` and the optimizers all start here, and differ in what they do with each sum.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan
from shardparam.gradients import rows, survey, values
from shardparam.gradients.buckets import Bucket, DenseTerms, Weighing
from shardparam.gradients.gradient import Gradient, Parts
from shardparam.gradients.samples import Samples
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.stages import Stages
from shardparam.gradients.survey import DENSE, FROZEN, LATE, PENDING, REDUCED, SPARSE, Findings, Survey
from shardparam.gradients.values import Value
from shardparam.slices import comparison
from shardparam.slices.slice import Slice

_KEPT_SCHEDULES = 4


class Schedule:
    """The buckets and sparse gradients of one pattern of present and missing gradients."""

    def __init__(self, may_be_mixed: bool) -> None:
        self.may_be_mixed = may_be_mixed
        self.buckets: list[Bucket] = []
        self.sparse: list[tuple[int, Weighing, bool]] = []  # each with whether it is pending
        self.active: list[int] = []  # all that have a gradient on any rank


class Sums(NamedTuple):
    schedule: Schedule
    dense: list[DenseTerms]
    sparse: list[tuple[int, SelectedRows]]  # already reduced, merged and cut to the slice's rows
    weights: np.ndarray | None  # by rank of the world


class Reducer:
    """For slices that stay where they are. Those of different `kinds` never go into one bucket."""

    def __init__(self, world: Communicator, slices: list[Slice], kinds: Sequence[Hashable] | None = None) -> None:
        self._world, self.slices, self._kinds = world, slices, kinds or [None] * len(slices)
        self._layerwise = [i for i, slice in enumerate(slices) if slice.placement.layerwise]
        self._schedules: dict[Hashable, Schedule] = {}
        self._uncompared = [i for i, slice in enumerate(slices) if not slice.compared and slice.array is not None]
        self._stages = Stages(slices)
        self._sample: comparison.Sample | None = None

    def begin(
        self, gradients: list[Gradient], call: str, details: Details, samples: Samples, mean: bool = True,
        turn: int | None = None,
    ) -> Sums:  # fmt: skip
        """Collective over the world: agree on the gradients, and reduce the sparse ones. Nothing changes.

        The first call compares the replicas. One that has a `turn` compares a sample of them, another for each turn.
        """
        mine = Survey(gradients, samples)
        found = self._agree(mine, call + " with a weight" * (samples.weight is not None), details, samples, turn)
        schedule = self._schedule(found, mine)
        if schedule.may_be_mixed:
            survey.check_mixed(self._world, self.slices, self._without_layerwise(mine.flags))
        self._check_replicas(found)
        weights = None
        if samples.weight is not None:
            weights = np.array([count for count, _ in found.samples])
            if samples.unweighted and weights.min() != weights.max():
                raise ValueError(
                    f"the ranks' weights {weights.tolist()} differ, but {samples.unweighted} before they were known; "
                    "make the gradients inside `for batch in opt.accumulate([batch], weight=len):`"
                )
            self._check_weights(schedule, weights, np.array([passes for _, passes in found.samples]))
        sparse = [(entry[0], self._sparse_sum(*entry, mine, mean, weights)) for entry in schedule.sparse]
        return Sums(
            schedule, [self._terms(bucket, mine, mean, weights) for bucket in schedule.buckets], sparse, weights
        )

    def _without_layerwise(self, flags: bytearray) -> bytes:
        """A layerwise gradient is no other rank's business."""
        if self._layerwise:
            flags = flags.copy()
            for i in self._layerwise:
                flags[i] = 0
        return bytes(flags)

    def _agree(self, mine: Survey, call: str, details: Details, samples: Samples, turn: int | None) -> Findings:
        digest = 0
        for i in self._uncompared:
            digest += 0 if mine.flags[i] == FROZEN else comparison.digest(self.slices[i], i)
        if turn is not None:
            self._sample = self._sample or comparison.Sample(self.slices)
            digest += self._sample.digest(turn, mine.flags, FROZEN)
        stages = self._stages.presence(mine.flags, PENDING | REDUCED) if samples.weight != 0 else {}
        findings = (self._without_layerwise(mine.flags), mine.axes, [samples[:2]], mine.fault, digest, stages)
        found = Findings(*self._world.agree(call, findings, survey.combine, details))
        if found.fault:
            raise found.fault.with_traceback(None)
        self._stages.check(found.stages)
        return found

    def _check_replicas(self, found: Findings) -> None:
        """Collective over the world: raise if the replicas of a parameter that is being trained differ."""
        if not comparison.is_balanced(found.digest):
            mine = {i for i, slice in enumerate(self.slices) if slice.array is None}
            lazy = self._world.agree("the comparison of replicas", mine, set.union)
            chosen = (s for i, s in enumerate(self.slices) if i not in lazy and found.flags[i] != FROZEN)
            comparison.compare(self._world, chosen, "the comparison of replicas")
        while self._uncompared:
            i = self._uncompared.pop()
            self.slices[i].compared = found.flags[i] != FROZEN

    def _check_weights(self, schedule: Schedule, weights: np.ndarray, passes: np.ndarray) -> None:
        firsts = [(b.indices[0], b.weighing) for b in schedule.buckets] + [entry[:2] for entry in schedule.sparse]
        for i, weighing in firsts:
            name, placement = self.slices[i].name, self.slices[i].placement
            for axes, option, advice in (
                (weighing.partial, f"partial_grad={placement.partial}", "ranks that hold parts of one sum must pass"),
                (weighing.routed, f"routed={placement.routed}", "scale the loss on each rank instead, and pass"),
            ):
                if weighing.differ_along(axes, weights) or weighing.differ_along(axes, passes):
                    raise ValueError(
                        f"{name!r} has {option}, but the ranks' weights differ along those axes (in all they are "
                        f"{weights.tolist()}); {advice} the same weight, in each micro-batch"
                    )

    def _schedule(self, found: Findings, mine: Survey) -> Schedule:
        flags = bytearray(found.flags)
        for i in self._layerwise:
            flags[i] = mine.flags[i]
        key = (bytes(flags), *sorted(found.axes.items()))
        schedule = self._schedules.pop(key, None) or self._plan(bytes(flags), found.axes)
        self._schedules[key] = schedule
        if len(self._schedules) > _KEPT_SCHEDULES:
            del self._schedules[next(iter(self._schedules))]
        return schedule

    def _plan(self, flags: bytes, axes: dict[int, int]) -> Schedule:
        schedule, buckets, rank = Schedule(survey.may_be_mixed(flags)), defaultdict(list), self._world.rank
        for i, (slice, flag) in enumerate(zip(self.slices, flags)):
            if flag & (PENDING | REDUCED):
                weighing = Weighing.of(slice, axes.get(i), is_sparse=not flag & DENSE)
                if flag & DENSE and flag & SPARSE and slice.placement.routed:
                    raise values.mixed_routing(slice)
                schedule.active.append(i)
                if flag & DENSE:
                    buckets[weighing, slice.dtype, bool(flag & PENDING), not flag & LATE, self._kinds[i]].append(i)
                else:
                    schedule.sparse.append((i, weighing, bool(flag & PENDING)))
        # Buckets are in the order of their first parameters, which is the same order on every rank.
        for (weighing, dtype, pending, is_early, _), indices in buckets.items():
            edges = [self.slices[i].placement.share_edges(rank) for i in indices]
            plan = Plan(self._world.among(weighing.ranks), dtype, edges)
            schedule.buckets.append(Bucket(indices, plan, weighing, pending, is_early))
        return schedule

    def _term(self, i: int, parts: Parts, weighing: Weighing, weights: np.ndarray | None) -> Value | None:
        """What this rank adds to the sum: its local and scattered parts, as the mean of the samples that it weighs."""
        scattered = parts.scattered
        if weights is not None and weighing.scattered is not None:
            if not (samples := weighing.samples(weights)[self._world.rank]):
                return None
            if scattered is not None and parts.mark and parts.mark.samples not in (None, samples):
                scattered = values.scaled(scattered, (parts.mark.samples or 0) / samples)
        return values.added(self.slices[i], parts.local, scattered)

    def _terms(self, bucket: Bucket, mine: Survey, mean: bool, weights: np.ndarray | None) -> DenseTerms:
        offers, earlier = mine.offers, None
        arrays = offers.copy() if len(bucket.indices) == len(offers) else [offers[i] for i in bucket.indices]
        for k, i in enumerate(bucket.indices) if mine.unusual else ():
            if (parts := mine.unusual.get(i)) is not None:
                term = self._term(i, parts, bucket.weighing, weights) if bucket.pending else parts.reduced
                arrays[k] = values.as_dense(self.slices[i], term)
                if bucket.pending and parts.reduced is not None:
                    earlier = earlier or list[np.ndarray | None]([None]) * len(arrays)
                    earlier[k] = values.as_dense(self.slices[i], parts.reduced)
        factors = bucket.unweighted[mean] if weights is None else bucket.weighing.factors(mean, weights)
        return DenseTerms(bucket, arrays, earlier, factors)

    def _sparse_sum(
        self, i: int, weighing: Weighing, pending: bool, mine: Survey, mean: bool, weights: np.ndarray | None
    ) -> SelectedRows:
        slice, parts = self.slices[i], mine.unusual[i]
        nothing = values.no_rows(slice)
        reduced, term = parts.reduced, self._term(i, parts, weighing, weights) or nothing
        assert isinstance(term, SelectedRows) and not isinstance(reduced, np.ndarray)
        if not pending:
            return reduced or nothing
        total = rows.reduce(slice, self._world.among(weighing.ranks), term, *weighing.factors(mean, weights))
        return reduced.joined(total).merged() if reduced else total
