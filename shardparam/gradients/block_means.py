"""The means of the gradients that were made inside a `gathered` block, in new memory."""

import numpy as np

from shardparam.comm.exchange import Exchange
from shardparam.comm.views import end_to_end
from shardparam.gradients.buckets import DenseTerms
from shardparam.gradients.reduction import Sums
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.values import Value
from shardparam.kernels.table import Table
from shardparam.layout.boxes import piece_of
from shardparam.slices.slice import Slice


def block_means(sums: Sums, inside: list[Slice], outside: list[Slice]) -> dict[int, Value]:
    """Collective over the world: each sum, cut back to the slice that the parameter has `outside` the block."""
    means: dict[int, Value] = {}
    for terms in sums.dense:
        means.update(zip(terms.bucket.indices, _dense_means(terms, inside, outside)))
    for i, rows in sums.sparse:
        slice, values = inside[i], rows.values
        if (cut := slice.placement.undone) and cut.dim:
            values = piece_of(values, cut.dim, len(slice.replicas), slice.replicas.index(slice.world.rank))
        means[i] = SelectedRows(rows.rows, values).within(outside[i].box[0])
    return means


def _dense_means(terms: DenseTerms, inside: list[Slice], outside: list[Slice]) -> list[np.ndarray]:
    plan, indices = terms.bucket.plan, terms.bucket.indices
    out = Table.of([np.empty(outside[i].shape, plan.dtype) for i in indices], written=True)
    if inside[indices[0]].placement.undone is None:
        Exchange(plan, terms.sum_into(plan.mine(out.at)), distribute=out.at).finish()
        return out.arrays
    for k, i in enumerate(indices):
        if cut := inside[i].placement.undone:
            terms.table.replace(k, end_to_end(terms.table.arrays[k], cut.dim, plan.group.size))
    Exchange(plan, terms.sum_into(plan.mine_in_shares(out.at))).finish()
    return out.arrays
