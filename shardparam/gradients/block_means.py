"""The means of the gradients that were made inside a `gathered` block, in new memory."""

from collections.abc import Iterator

import numpy as np

from shardparam.comm.exchange import Exchange
from shardparam.comm.lanes import Job, Purpose
from shardparam.comm.views import end_to_end
from shardparam.gradients.buckets import DenseTerms
from shardparam.gradients.reduction import Sums
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.values import Value
from shardparam.kernels.table import Table
from shardparam.layout.boxes import piece_of
from shardparam.slices.slice import Slice


def block_means(
    call: str, sums: Sums, inside: list[Slice], outside: list[Slice], are_ours: bool
) -> list[tuple[int, Value, Job | None]]:
    """Collective over the world: each sum, cut back to the slice `outside` the block, and the job that is making it."""
    dense = [found for terms in sums.dense for found in _dense_means(call, terms, inside, outside, are_ours)]
    return [*dense, *((i, cut_rows(rows, inside[i], outside[i]), None) for i, rows in sums.sparse)]


def cut_rows(rows: SelectedRows, inside: Slice, outside: Slice) -> SelectedRows:
    values = rows.values
    if (cut := inside.placement.undone) and cut.dim:
        values = piece_of(values, cut.dim, len(inside.replicas), inside.replicas.index(inside.world.rank))
    return SelectedRows(rows.rows, values).within(outside.box[0])


def by_shares(array: np.ndarray, slice: Slice) -> np.ndarray:
    """The gradient of a stand-in, with each rank's piece in one stretch of memory."""
    cut = slice.placement.undone
    return end_to_end(array, cut.dim, len(slice.replicas)) if cut else array


def _dense_means(
    call: str, terms: DenseTerms, inside: list[Slice], outside: list[Slice], are_ours: bool
) -> Iterator[tuple[int, np.ndarray, Job | None]]:
    plan, indices, job = terms.bucket.plan, terms.bucket.indices, None
    for k, (i, given) in enumerate(zip(indices, terms.table.arrays)):
        array = by_shares(given, inside[i])
        is_exposed = plan.group.overlaps and not are_ours and np.may_share_memory(array, given)
        terms.table.replace(k, array.copy() if is_exposed else array)
    out = Table.of([np.empty(outside[i].shape, plan.dtype) for i in indices], written=True)
    if inside[indices[0]].placement.undone:
        exchange = Exchange(plan, terms.sum_into(plan.mine_in_shares(out.at)))
    else:
        exchange = Exchange(plan, terms.sum_into(plan.mine(out.at)), distribute=out.at)
    if plan.group.overlaps:
        job = exchange.start(Purpose.MEANS, call, (terms, out))
    else:
        exchange.finish()
    return ((i, mean, job) for i, mean in zip(indices, out.arrays))
