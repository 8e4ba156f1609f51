"""Rows of a table by global number, where ranks hold different rows."""

import functools
from typing import Any

import numpy as np

from shardparam.base.dtypes import as_array
from shardparam.base.errors import WrongTypeError
from shardparam.comm.communicator import Communicator
from shardparam.layout.placement import Placement
from shardparam.slices.slice import Slice


def row_owners(slice: Slice) -> Communicator:
    """The ranks that hold all the rows between them, in the order of their rows."""
    grid = slice.placement.grid
    return slice.world.among(grid.along(grid.axes_by_dim[0], slice.world.rank))


@functools.lru_cache(maxsize=256)
def _bounds(placement: Placement, ranks: tuple[int, ...]) -> np.ndarray:
    return np.array([(side.start, side.stop) for side in (placement.box(rank)[0] for rank in ranks)])


def by_owner(slice: Slice, group: Communicator, ascending_rows: np.ndarray) -> list[Any]:
    """For each rank of the group, the stretch of these rows that it holds."""
    return [np.s_[a:b] for a, b in np.searchsorted(ascending_rows, _bounds(slice.placement, group.ranks)).tolist()]


def check_rows(slice: Slice, rows: np.ndarray) -> None:
    height = slice.placement.shape[0]
    if rows.size and not 0 <= rows.min() <= rows.max() < height:
        bad = rows.min() if rows.min() < 0 else rows.max()
        raise ValueError(f"{slice.name!r} has no row {bad}; use global row numbers from 0 to {height - 1}")


def lookup(slice: Slice, given: Any) -> np.ndarray:
    rows = as_array(given, "lookup's rows")
    if rows.size and rows.dtype.kind not in "iu":
        raise WrongTypeError(f"the rows to look up in {slice.name!r} must be integers, not {rows.dtype}")
    if not (slice.placement.shape and slice.is_local):
        raise ValueError(f"{slice.name!r} has no rows to look up{'' if slice.is_local else ' on this rank'}")
    check_rows(slice, rows)
    group, rows = row_owners(slice), rows.astype(np.int64, copy=False)
    with group.operation:
        table = slice.values("look up rows of")
        if group.size == 1:
            return table.take(rows, 0)
        wanted, places = np.unique(rows, return_inverse=True)
        call = f"lookup({slice.name!r}: {slice.declaration})"
        asked = group.exchange_for(call, [wanted[stretch] for stretch in by_owner(slice, group, wanted)])
        found = group.exchange_for(call, [table.take(its - slice.box[0].start, 0) for its in asked])
        return np.concatenate(found).take(places.reshape(rows.shape), 0)
