"""Reducing gradients: ranks agree on which exist, and then work through them in buckets.

`all_reduce_grads`, `gathered` and the optimizers all start here, and differ in what they do with each sum.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.errors import CollectiveError, check_number
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan
from shardparam.gradients.buckets import Bucket, DenseSum, Route, Weighing
from shardparam.gradients.gradient import Averaged, Gradient
from shardparam.gradients.sparse import SelectedRows, reduce_rows
from shardparam.parameters.parameter import Parameter

# What a rank has for a parameter. The world's flags are the OR of all ranks'.
_LOCAL, _DENSE, _REDUCED, _UNREDUCED, _FROZEN = 1, 2, 4, 8, 16
_KEPT_SCHEDULES = 4


def check_weight(weight: Any) -> float | None:
    return None if weight is None else check_number(weight, "weight, this rank's number of samples,", least=0)


class Schedule:
    """The buckets and sparse gradients of one pattern of present and missing gradients."""

    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self.sparse: list[tuple[int, Weighing, bool]] = []
        self.active: list[int] = []
        self.prepared: Any = None


class Sums(NamedTuple):
    schedule: Schedule
    dense: list[DenseSum]
    sparse: list[tuple[int, SelectedRows]]  # already reduced, merged and cut to the slice's rows
    weights: np.ndarray | None  # by rank of the world


class Reducer:
    def __init__(self, world: Communicator, parameters: list[Parameter], routes: list[Route], details: Details) -> None:
        self._world, self.parameters, self.routes, self._details = world, parameters, routes, details
        self._own = [i for i, p in enumerate(parameters) if p._layerwise]
        self._schedules: dict[Any, Schedule] = {}

    def begin(self, call: str, mean: bool, weight: float | None) -> Sums:
        """Collective over the world: agree on the gradients, and reduce the sparse ones. No parameter changes."""
        weight = check_weight(weight)
        flags, local, reduced, marks = self._survey(ignored=weight == 0)
        for i in self._own:
            flags[i] = 0
        seen, marks, weights = self._world.agree(
            call + (" with a weight" if weight is not None else ""),
            (int.from_bytes(flags), marks, [weight]),
            lambda a, b: (a[0] | b[0], a[1] | b[1], a[2] + b[2]),
            self._details,
        )
        self._check_marks(marks, weight)
        self._check_mixed(seen, flags)
        world_flags = bytearray(seen.to_bytes(len(flags)))
        for i in self._own:
            world_flags[i] = _flags(local[i], reduced[i])
        schedule = self._schedule(bytes(world_flags), marks)
        by_rank = None if weight is None else np.array(weights)
        if by_rank is not None:
            self._check_weights(schedule, by_rank)
        sparse = [
            (i, self._sparse_sum(i, local[i], reduced[i], weighing.factors(mean, by_rank) if pending else None))
            for i, weighing, pending in schedule.sparse
        ]
        dense, some_reduced = [], any(flag & _REDUCED for flag in set(world_flags))
        for bucket in schedule.buckets:
            source, earlier = local if bucket.pending else reduced, None
            arrays = [g if type(g := source[i]) is np.ndarray else self.parameters[i]._dense(g) for i in bucket.indices]
            if bucket.pending and some_reduced and any(reduced[i] is not None for i in bucket.indices):
                earlier = [None if (g := reduced[i]) is None else self.parameters[i]._dense(g) for i in bucket.indices]
            dense.append(DenseSum(bucket, arrays, earlier, bucket.weighing.factors(mean, by_rank)))
        return Sums(schedule, dense, sparse, by_rank)

    def _survey(self, ignored: bool) -> tuple[bytearray, list[Any], list[Any], dict[int, Averaged]]:
        count = len(self.parameters)
        local: list[Any] = []
        reduced: list[Any] = [None] * count
        flags, marks = bytearray([_LOCAL | _DENSE | _UNREDUCED]) * count, {}
        for i, p in enumerate(self.parameters):
            if p._stop_gradient:
                flags[i] = _FROZEN
                local.append(None)
                continue
            gradient = p._local
            if ignored or p._reduced is not None or type(gradient) is not np.ndarray or p._averaged:
                if p._averaged:
                    marks[i] = p._averaged
                if ignored and not (p._layerwise or (p._averaged and p._averaged.scattered)):
                    gradient = None
                reduced[i] = p._reduced
                flags[i] = _flags(gradient, reduced[i])
            local.append(gradient)
        return flags, local, reduced, marks

    def _check_marks(self, marks: dict[int, Averaged], weight: float | None) -> None:
        for i, mark in marks.items():
            if mark.weighted != (weight is not None):
                raise ValueError(
                    f"the gradient of {self.parameters[i].name!r} was averaged by gathered "
                    f"{'with' if mark.weighted else 'without'} a weight; "
                    "give a weight to both gathered and step, or to neither"
                )

    def _check_mixed(self, seen: int, flags: bytearray) -> None:
        """Refuse a parameter that is frozen on some ranks only, or reduced on some replicas only."""
        each = int.from_bytes(b"\x01" * len(flags))
        reduced, unreduced, frozen = (seen // flag & each for flag in (_REDUCED, _UNREDUCED, _FROZEN))
        if not (reduced & unreduced or frozen & (reduced | unreduced)):
            return
        table = np.array([list(row) for row in self._world.collect("the comparison of gradients", bytes(flags))])
        for i in np.flatnonzero(((table ^ table[0]) & (_REDUCED | _FROZEN)).any(axis=0)):
            p, column = self.parameters[i], table[:, i]
            for rank in range(self._world.size):
                for other, flag, what, fix in (
                    (0, _FROZEN, "is frozen", "set requires_grad"),
                    (
                        p._placement.replicas(rank)[0],
                        _REDUCED,
                        "has a reduced gradient",
                        "assign grad or call zero_grad",
                    ),
                ):
                    if (column[rank] ^ column[other]) & flag:
                        has, lacks = (rank, other) if column[rank] & flag else (other, rank)
                        raise CollectiveError(
                            f"ranks disagree: {p.name!r} {what} on rank {has} but not on rank {lacks}; "
                            f"{fix} alike on every rank"
                        )

    def _check_weights(self, schedule: Schedule, weights: np.ndarray) -> None:
        firsts = [(b.indices[0], b.weighing) for b in schedule.buckets] + [entry[:2] for entry in schedule.sparse]
        for i, weighing in firsts:
            if weighing.partial and np.ptp(weights.reshape(weighing.dev_mat), axis=weighing.partial).any():
                p = self.parameters[i]
                raise ValueError(
                    f"{p.name!r} has partial_grad={p.partial_grad}, but the ranks' weights {weights.tolist()} differ "
                    "along those axes; ranks that hold parts of one sum must pass the same weight"
                )

    def _schedule(self, flags: bytes, marks: dict[int, Averaged]) -> Schedule:
        key = (flags, tuple(sorted(marks.items())))
        schedule = self._schedules.pop(key, None) or self._plan(flags, marks)
        self._schedules[key] = schedule
        if len(self._schedules) > _KEPT_SCHEDULES:
            del self._schedules[next(iter(self._schedules))]
        return schedule

    def _plan(self, flags: bytes, marks: dict[int, Averaged]) -> Schedule:
        schedule, buckets = Schedule(), defaultdict(list)
        for i, (p, route, flag) in enumerate(zip(self.parameters, self.routes, flags)):
            if flag & (_LOCAL | _REDUCED):
                dev_mat, even = p._placement.dev_mat if route.partial else (), i in marks and marks[i].scattered
                weighing, pending = Weighing(route.ranks, dev_mat, route.partial, even), bool(flag & _LOCAL)
                schedule.active.append(i)
                if flag & _DENSE:
                    buckets[weighing, p.dtype, pending].append(i)
                else:
                    schedule.sparse.append((i, weighing, pending))
        # Buckets are in the order of their first parameters, which is the same order on every rank.
        for (weighing, dtype, pending), indices in buckets.items():
            edges = [self.routes[i].edges for i in indices]
            plan = Plan(self._world.among(weighing.ranks), dtype, edges)
            schedule.buckets.append(Bucket(indices, plan, weighing, pending, [row[-1] for row in edges]))
        return schedule

    def _sparse_sum(
        self, i: int, local: SelectedRows | None, reduced: SelectedRows | None, factors: tuple[np.ndarray, float] | None
    ) -> SelectedRows:
        p = self.parameters[i]
        nothing = SelectedRows([], np.empty((0, *p.slice_shape[1:]), p.dtype))
        if factors is None:
            return reduced or nothing
        total = reduce_rows(self._world.among(self.routes[i].ranks), (local or nothing).within(p.slices[0]), *factors)
        return reduced.joined(total).merged() if reduced else total


def _flags(local: Gradient | None, reduced: Gradient | None) -> int:
    dense = isinstance(local, np.ndarray) or isinstance(reduced, np.ndarray)
    return _LOCAL * (local is not None) | _DENSE * dense | (_UNREDUCED if reduced is None else _REDUCED)
