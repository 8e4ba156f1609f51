"""`AllReduce`: leaves each reduced gradient, whole, in `grad`."""

import weakref
from typing import NamedTuple

from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.reduction.buckets import Bucket
from shardparam.gradients.reduction.reducer import Reducer
from shardparam.gradients.reduction.sums import Schedule
from shardparam.gradients.reduction.weighing import Samples
from shardparam.kernels.table import Table, Written


class _Target(NamedTuple):
    """Where a bucket's sums go."""

    bucket: Bucket
    takers: list[tuple[Gradient, Buffer]]
    table: Table


class _Targets(NamedTuple):
    """Those of all of a schedule's pending buckets."""

    listed: list[_Target]
    written: Written
    others: list[Gradient]  # which get no new dense sum


class AllReduce:
    """Runs `all_reduce_grads` for a tuple, and keeps the buffers that the results lie in."""

    def __init__(self, world: Communicator, gradients: list[Gradient], details: Details) -> None:
        self._gradients = [gradient for gradient in gradients if gradient.slice.placement.is_averaged]
        self._reducer, self._details = Reducer(world, [gradient.slice for gradient in self._gradients]), details
        self._targets: weakref.WeakKeyDictionary[Schedule, _Targets] = weakref.WeakKeyDictionary()

    def run(self, samples: Samples) -> None:
        """Collective over the world: adds the sum of each gradient's pending terms to its reduced one."""
        section = samples.section
        offers = [gradient.offer(section) for gradient in self._gradients]
        reduction = self._reducer.survey(offers, f"all_reduce_grads(mean={samples.is_mean})", self._details, samples)
        schedule, sparse = reduction.schedule, list(reduction.sparse_sums())
        targets = self._targets.get(schedule) or self._targets.setdefault(schedule, self._plan(schedule))
        sums = [reduction.dense_sum(target.bucket, targets.written) for target in targets.listed]
        for total, target in zip(sums, targets.listed):
            total.all_gather(target.table)
            for gradient, buffer in target.takers:
                gradient.take_reduced(buffer)
        for gradient in targets.others:
            if not gradient.is_ignored:
                term = gradient.terms().reduced
                gradient.take_reduced(term and term.values)  # type: ignore[arg-type]
        for i, rows in sparse:
            self._gradients[i].take_reduced(rows)

    def _plan(self, schedule: Schedule) -> _Targets:
        listed, others = [], dict(enumerate(self._gradients))
        for bucket in schedule.buckets:
            if bucket.key.is_pending:
                takers = [(gradient, gradient.buffer()) for gradient in map(others.pop, bucket.indices)]
                table = Table([buffer.array for _, buffer in takers], bucket.expected, written=True)
                listed.append(_Target(bucket, takers, table))
        return _Targets(listed, Written([target.table for target in listed]), list(others.values()))
