"""`all_reduce_grads`: leave each reduced gradient in `grad`."""

import numpy as np

from shardparam.base import allocation
from shardparam.base.dtypes import read_only
from shardparam.base.errors import check_flag
from shardparam.gradients.buckets import Written, route_over_replicas
from shardparam.gradients.gradient import frozen
from shardparam.gradients.reduction import Reducer, Schedule
from shardparam.parameters.members import Members
from shardparam.parameters.parameter import Parameter


def all_reduce_grads(members: Members, mean: bool, weight: float | None) -> None:
    """Collective over the world: reduce each gradient over its parameter's replicas."""
    members.begin("reduce gradients")
    if not check_flag(mean, "all_reduce_grads' mean") and weight is not None:
        raise ValueError("a weight gives a weighted mean; leave out either weight or mean=False")
    for p in () if mean else members.parameters:
        p._check_summable()
    reducer = members.cached("reducer", lambda: reducer_over_replicas(members, members.parameters))
    reduce_into_buffers(reducer, f"all_reduce_grads(mean={bool(mean)})", mean, weight)


def reducer_over_replicas(members: Members, parameters: list[Parameter]) -> Reducer:
    shared = [p for p in parameters if not p._layerwise]
    return Reducer(members.world, shared, list(map(route_over_replicas, shared)), members.details)


def reduce_into_buffers(reducer: Reducer, call: str, mean: bool, weight: float | None) -> None:
    """Collective over the world: add each local part's sum to the reduced part."""
    parameters = reducer.parameters
    schedule, dense, sparse, _ = reducer.begin(call, mean, weight)
    pending = [total for total in dense if total.bucket.pending]
    if pending:
        schedule.prepared = schedule.prepared or _prepare(schedule, parameters)
    for total in pending:
        total.stay_clear_of(schedule.prepared)
    for total in pending:
        plan, (at, mine, _) = total.bucket.plan, total.bucket.prepared
        terms = total.terms(mine)
        for round in plan.rounds:
            plan.reduce(round, total.at, terms)
            plan.share(round, at)
    for p in parameters:
        if not p._stop_gradient:
            p._local = p._averaged = p._owned = None
    for total in pending:
        for i, view in zip(total.bucket.indices, total.bucket.prepared[2]):
            parameters[i]._reduced = view
    for i, rows in sparse:
        parameters[i]._reduced = frozen(rows)


def _prepare(schedule: Schedule, parameters: list[Parameter]) -> Written:
    """Give each pending bucket its buffers' addresses and read-only views."""
    from shardparam.kernels.table import Table

    pending = [bucket for bucket in schedule.buckets if bucket.pending]
    for bucket in pending:
        buffers = []
        for p in (parameters[i] for i in bucket.indices):
            if p._buffer is None:
                p._buffer = allocation.zeros(p.slice_shape, p.dtype)
            buffers.append(p._buffer)
        at = Table.of(buffers).at
        bucket.prepared = at, bucket.plan.mine(at), list(map(read_only, buffers))
    return Written(np.concatenate([b.prepared[0] for b in pending]), np.concatenate([b.nbytes for b in pending]))
