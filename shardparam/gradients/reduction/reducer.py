"""`Reducer`: surveys a group's gradients, deals them into buckets, and hands out their sums.

A step, `all_reduce_grads`, a unit's reduce-scatter, an exact loop and the sums that leave during backward all start
here. They differ in what they do with each sum.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan
from shardparam.gradients import values
from shardparam.gradients.reduction import survey
from shardparam.gradients.reduction.buckets import Bucket, BucketKey
from shardparam.gradients.reduction.stages import Stages
from shardparam.gradients.reduction.sums import Reduction, Schedule
from shardparam.gradients.reduction.survey import DENSE, FROZEN, LATE, PENDING, REDUCED, SPARSE, Findings, Survey
from shardparam.gradients.reduction.weighing import Samples, Weighing
from shardparam.gradients.terms import Offer
from shardparam.layout.placement import piece_edges
from shardparam.slices import comparison
from shardparam.slices.slice import Slice

_KEPT_SCHEDULES = 4
# For buckets that travel while the program computes. None can be used before all of it has arrived.
_OVERLAPPED_BYTES, _OVERLAPPED_BYTES_PER_RANK = 1 << 20, 256 << 10


class Reducer:
    """Reduces the gradients of some slices over the ranks of `group`, which must include their replicas.

    It keeps its plans, so it is good only until a slice is moved. Slices of different `kinds` never share a bucket.
    With `among`, every sum is over those ranks in place of the replicas, and weighing it is left to the caller.
    """

    def __init__(
        self,
        group: Communicator,
        slices: list[Slice],
        kinds: Sequence[Hashable] | None = None,
        among: Communicator | None = None,
    ) -> None:
        self.group, self.slices, self._kinds, self._among = group, slices, kinds or [None] * len(slices), among
        self._unshared = [i for i, slice in enumerate(slices) if not slice.placement.is_averaged]
        self._uncompared = [i for i, slice in enumerate(slices) if not slice.compared and slice.array is not None]
        self._stages = Stages([] if among else slices)
        self._schedules: dict[Hashable, Schedule] = {}

    def survey(
        self,
        offers: list[Offer],
        call: str,
        details: Details,
        samples: Samples,
        turn: int | None = None,
        signals: int = 0,
    ) -> Reduction:
        """Collective over the group: agrees on which gradients exist, and on the ranks' weights. Nothing changes.

        The first survey compares the replicas. One that has a `turn` compares a sample of them, another for each turn.
        `signals` are bits of the caller's, of which the result has every rank's.
        """
        mine = Survey(self.slices, offers, samples)
        flags = self._shared_flags(mine)
        stages = self._stages.presence(mine.flags, PENDING | REDUCED) if samples.weight != 0 else {}
        digest = self._digest(mine, turn)
        answer = (flags, mine.axes, [samples[:2]], mine.fault, digest, stages, tuple(mine.alike), signals)
        call = call if samples.weight is None else f"{call} with a weight"
        found = Findings(*self.group.agree(call, answer, survey.combine, details))
        if found.fault:
            raise found.fault.with_traceback(None)
        self._stages.check(found.stages)
        schedule = self._schedule(found, mine)
        if schedule.may_be_mixed:
            survey.check_mixed(self.group, self.slices, flags)
        self._check_replicas(found)
        weights = None if samples.weight is None else self._checked_weights(schedule, found)
        return Reduction(self.group, self.slices, schedule, mine, weights, found.signals)

    def _shared_flags(self, mine: Survey) -> bytes:
        """A gradient that is never averaged is no other rank's business."""
        flags = mine.flags.copy() if self._unshared else mine.flags
        for i in self._unshared:
            flags[i] = 0
        return bytes(flags)

    # Replicas

    @functools.cached_property
    def _probe(self) -> comparison.ReplicaProbe:
        return comparison.ReplicaProbe(self.slices)

    def _digest(self, mine: Survey, turn: int | None) -> int:
        total = 0 if turn is None else self._probe.digest(turn, mine.flags, FROZEN)
        for i in self._uncompared:
            total += 0 if mine.flags[i] & FROZEN else comparison.digest(self.slices[i], i)
        return total

    def _check_replicas(self, found: Findings) -> None:
        """Collective over the group: raises if the replicas of a parameter that is being trained differ."""
        if not comparison.is_balanced(found.digest):
            mine = {i for i, slice in enumerate(self.slices) if slice.array is None}
            lazy = self.group.agree("the comparison of replicas", mine, set.union)
            chosen = (s for i, s in enumerate(self.slices) if i not in lazy and not found.flags[i] & FROZEN)
            comparison.compare(self.group, chosen, "the comparison of replicas")
        while self._uncompared:
            if not found.flags[i := self._uncompared.pop()] & FROZEN:
                self.slices[i].mark_compared()

    # Weights

    def _checked_weights(self, schedule: Schedule, found: Findings) -> np.ndarray:
        """By rank of the world; 0 outside the group."""
        size, ranks = self.group.transport.size, list(self.group.ranks)
        weights, passes = np.zeros(size), np.zeros(size, np.int64)
        weights[ranks], passes[ranks] = zip(*found.samples)
        for cause, among in found.alike:
            chosen = list(among or ranks)
            if np.ptp(weights[chosen]) or len(set(passes[chosen].tolist())) > 1:
                raise ValueError(
                    f"the weights of ranks {chosen} differ (in all they are {weights[chosen].tolist()}), but {cause} "
                    "before they were known; "
                    + (
                        "use sp.torch.backward(opt, loss_of, batches, weight=...), which weighs each loss first"
                        if among
                        else "make the gradients inside `for batch in opt.accumulate([batch], weight=len):`"
                    )
                )
        firsts = [(bucket.indices[0], bucket.key.weighing) for bucket in schedule.buckets]
        for i, weighing in [*firsts, *schedule.sparse.items()]:
            if weighing.mesh:
                _check_equal_along_axes(self.slices[i], weighing, weights, passes)
        return weights

    # Buckets

    def _schedule(self, found: Findings, mine: Survey) -> Schedule:
        flags = bytearray(found.flags)
        for i in self._unshared:
            flags[i] = mine.flags[i]
        key = (bytes(flags), *sorted(found.axes.items()))
        schedule = self._schedules.pop(key, None) or self._plan(bytes(flags), found.axes)
        self._schedules[key] = schedule
        if len(self._schedules) > _KEPT_SCHEDULES:
            del self._schedules[next(iter(self._schedules))]
        return schedule

    def _plan(self, flags: bytes, axes: dict[int, int]) -> Schedule:
        dense, sparse = [], {}
        for i, (slice, flag) in enumerate(zip(self.slices, flags)):
            if flag & DENSE and flag & SPARSE and slice.placement.routed:
                raise values.mixed_routing(slice)
            if flag & DENSE:
                dense.append((i, self.key_of(i, axes.get(i), bool(flag & PENDING), is_early=not flag & LATE)))
            elif flag & (PENDING | REDUCED):
                sparse[i] = Weighing(self._among.ranks) if self._among else Weighing.of(slice, axes.get(i), True)
        return Schedule(flags, self.buckets(dense), sparse)

    def key_of(self, i: int, axis: int | None = None, is_pending: bool = True, is_early: bool = False) -> BucketKey:
        """For a slice's dense gradient, which may be scattered along an axis."""
        slice = self.slices[i]
        weighing = Weighing(self._among.ranks) if self._among else Weighing.of(slice, axis)
        return BucketKey(weighing, slice.dtype, self._kinds[i], is_pending, is_early)

    def buckets(self, members: Iterable[tuple[int, BucketKey]]) -> list[Bucket]:
        """Deals slices into buckets by their keys. Those that can travel beside the computing are kept small.

        Ranks that share buckets get them in the same order: the full ones first.
        """
        filling: dict[BucketKey, list[int]] = {}
        sizes: dict[BucketKey, int] = defaultdict(int)
        full = []
        for i, key in members:
            filling.setdefault(key, []).append(i)
            if (key.is_early or not key.is_pending) and self.group.overlaps:
                sizes[key] += math.prod(self.slices[i].placement.largest_slice) * key.dtype.itemsize
                if sizes[key] >= max(_OVERLAPPED_BYTES, _OVERLAPPED_BYTES_PER_RANK * len(key.weighing.ranks)):
                    full.append((key, filling.pop(key)))
                    del sizes[key]
        return [self._bucket(key, indices) for key, indices in [*full, *filling.items()]]

    def _bucket(self, key: BucketKey, indices: list[int]) -> Bucket:
        group = self.group.among(key.weighing.ranks)
        return Bucket(key, indices, Plan(group, key.dtype, [self._edges(self.slices[i]) for i in indices]))

    def _edges(self, slice: Slice) -> tuple[int, ...]:
        if self._among:
            return piece_edges((math.prod(slice.shape),), 0, self._among.size)
        return slice.placement.share_edges(slice.world.rank)


def _check_equal_along_axes(slice: Slice, weighing: Weighing, weights: np.ndarray, passes: np.ndarray) -> None:
    placement = slice.placement
    for axes, option, advice in (
        (weighing.partial, f"partial_grad={placement.partial}", "ranks that hold parts of one sum must pass"),
        (weighing.routed, f"routed={placement.routed}", "scale the loss on each rank instead, and pass"),
    ):
        if weighing.differ_along(axes, weights) or weighing.differ_along(axes, passes):
            raise ValueError(
                f"{slice.name!r} has {option}, but the ranks' weights differ along those axes (in all they are "
                f"{weights.tolist()}); {advice} the same weight, in each micro-batch"
            )
