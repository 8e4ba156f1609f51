"""`AllReduce`: leave each reduced gradient in `grad`."""

import weakref
from typing import NamedTuple

import numpy as np

from shardparam.comm.communicator import Communicator
from shardparam.comm.exchange import Exchange
from shardparam.comm.group import Details
from shardparam.gradients.buckets import Bucket
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.reduction import Reducer, Schedule
from shardparam.gradients.samples import Samples
from shardparam.kernels.table import Table, Written


class _Target(NamedTuple):
    """Where a bucket's sums go."""

    takers: list[tuple[Gradient, Buffer]]
    table: Table
    mine: np.ndarray


class _Targets(NamedTuple):
    by_bucket: dict[Bucket, _Target]
    written: Written
    others: list[Gradient]  # those that get no dense sum


class AllReduce:
    """For gradients whose slices stay where they are."""

    def __init__(self, world: Communicator, gradients: list[Gradient], details: Details) -> None:
        self._gradients = [gradient for gradient in gradients if not gradient.slice.placement.layerwise]
        self._reducer, self._details = Reducer(world, [gradient.slice for gradient in self._gradients]), details
        self._targets: weakref.WeakKeyDictionary[Schedule, _Targets] = weakref.WeakKeyDictionary()

    def run(self, mean: bool, samples: Samples) -> None:
        """Collective over the world: add each pending part's sum over the replicas to the reduced part."""
        for gradient in () if mean else self._gradients:
            gradient.check_summable()
        call = f"all_reduce_grads(mean={mean})"
        schedule, dense, sparse, _ = self._reducer.begin(self._gradients, call, self._details, samples, mean)
        targets = self._targets.get(schedule) or self._targets.setdefault(schedule, self._plan(schedule))
        pending = [(terms, targets.by_bucket[terms.bucket]) for terms in dense if terms.bucket.pending]
        for terms, _ in pending:
            terms.stay_clear_of(targets.written)
        for terms, target in pending:
            Exchange(terms.bucket.plan, terms.sum_into(target.mine), distribute=target.table.at).finish()
            for gradient, buffer in target.takers:
                gradient.take_reduced(buffer)
        for gradient in targets.others:
            if not gradient.frozen:
                gradient.take_reduced(gradient.parts().reduced)
        for i, rows in sparse:
            self._gradients[i].take_reduced(rows)

    def _plan(self, schedule: Schedule) -> _Targets:
        by_bucket, others = {}, dict(enumerate(self._gradients))
        for bucket in schedule.buckets:
            if bucket.pending:
                takers = [(gradient, gradient.buffer()) for gradient in map(others.pop, bucket.indices)]
                table = Table([buffer.array for _, buffer in takers], bucket.expected, written=True)
                by_bucket[bucket] = _Target(takers, table, bucket.plan.mine(table.at))
        return _Targets(by_bucket, Written([target.table for target in by_bucket.values()]), list(others.values()))
