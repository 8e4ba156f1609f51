"""Reducing sparse gradients over ranks."""

import numpy as np

from shardparam.comm.communicator import Communicator
from shardparam.gradients.sparse import SelectedRows
from shardparam.layout.boxes import piece_of
from shardparam.slices import tables
from shardparam.slices.comparison import hash_of
from shardparam.slices.slice import Slice


def everyones_rows(group: Communicator, mine: SelectedRows, weights: np.ndarray) -> tuple[SelectedRows, np.ndarray]:
    """Collective over `group`: the ranks' rows one after another, and each row's weight. Only touched rows travel."""
    if mine.dtype.itemsize > 2:  # 16-bit rows are rounded only once, at the end
        mine = mine.merged()
    rows = group.collect("the reduction of SelectedRows", mine.rows.tobytes())
    everyone = SelectedRows(np.frombuffer(b"".join(rows), np.int64), group.all_gather(mine.values))
    return everyone, np.repeat(weights, [len(raw) // 8 for raw in rows])


def add_up(group: Communicator, mine: SelectedRows, weights: np.ndarray, divisor: float) -> SelectedRows:
    """Collective over `group`: the ranks' weighted sum over `divisor`, merged."""
    if group.size == 1:
        return mine.merged(None, divisor)
    everyone, by_row = everyones_rows(group, mine, weights)
    return everyone.merged(by_row, divisor)


def reduce(slice: Slice, group: Communicator, mine: SelectedRows, weights: np.ndarray, divisor: float) -> SelectedRows:
    """Collective over `group`: `add_up`, for the slice's own rows. A routed table's come from the whole group."""
    if not slice.placement.routed:
        return add_up(group, mine.within(slice.box[0]), weights, divisor)
    if mine.dtype.itemsize > 2:
        mine = mine.merged()
    else:
        order = np.argsort(mine.rows, kind="stable")
        mine = SelectedRows(mine.rows[order], mine.values[order])
    stretches, call = tables.by_owner(slice, group, mine.rows), f"the routing of the rows of {slice.name!r}"
    rows, values = (group.exchange_for(call, [array[s] for s in stretches]) for array in (mine.rows, mine.values))
    arrived = SelectedRows(np.concatenate(rows), np.concatenate(values))
    return arrived.merged(np.repeat(weights, list(map(len, rows))), divisor)


def refuse_strays(slice: Slice, mine: SelectedRows, everyone: Communicator) -> None:
    """Collective over `everyone`: raises if a rank has a row of another shard that would be lost.

    Ranks with the same samples, as under tensor parallelism, may each be given all the rows.
    """
    placement, grid = slice.placement, slice.placement.grid
    unrouted = [axis for axis in grid.axes_by_dim[0] if axis not in placement.routed_axes]
    if not placement.is_averaged or grid.count(unrouted) == 1:
        return
    group, stray = slice.world.among(grid.along(tuple(unrouted), slice.world.rank)), None
    call = f"the check of the rows of {slice.name!r}"
    if len(set(group.collect(call, hash_of(mine.rows)))) > 1:
        given = np.unique(mine.rows)
        reach = [_reach(slice, rank) for rank in group.ranks]
        pieces = [given[np.searchsorted(edges, given, "right") % 2 == 1] for edges in reach]
        for rank, rows in zip(group.ranks, group.exchange_for(call, pieces)):
            if stray is None and len(lost := np.setdiff1d(rows, given, assume_unique=True)):
                stray = f"rank {rank} gives {slice.name!r} a gradient for row {lost[0]}, but rank {slice.world.rank}"
    if stray := everyone.agree(call, stray, lambda a, b: a or b):
        names = tuple(grid.axis_names[axis] for axis in unrouted) if grid.axis_names else "(the axes of its rows)"
        raise ValueError(
            f"{stray}, which has that row, was not given it, so it would be lost; for ranks with different samples, "
            f"declare the table with routed={names}"
        )


def _reach(slice: Slice, rank: int) -> list[int]:
    """The starts and stops of the rows that a rank holds or routes."""
    placement = slice.placement
    sides = (placement.box(other)[0] for other in placement.grid.along(placement.routed_axes, rank))
    return sorted(edge for side in sides for edge in (side.start, side.stop))


def cut_back(whole: SelectedRows, inside: Slice, outside: Slice) -> SelectedRows:
    """What a slice holds of the sparse gradient of the stand-in that was gathered from it."""
    values = whole.values
    if (cut := inside.placement.undone) and cut.dim:
        values = piece_of(values, cut.dim, len(inside.replicas), inside.replicas.index(inside.world.rank))
    return SelectedRows(whole.rows, values).within(outside.box[0])
