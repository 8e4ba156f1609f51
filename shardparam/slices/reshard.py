"""Moving an array from one placement to another, by intersecting boxes."""

import numpy as np

from shardparam.base import allocation
from shardparam.comm.views import move
from shardparam.layout.boxes import overlaps, part
from shardparam.layout.placement import Placement
from shardparam.slices.slice import Slice


def _move(slice: Slice, data: np.ndarray, new: Placement, out: np.ndarray) -> np.ndarray:
    """Collective over the world, once agreed: fill `out`, this rank's slice under `new`, and return it.

    A rank's sources include the rank itself. So nothing that it already holds travels, and all replicas send.
    """
    old, rank = slice.placement, slice.world.rank
    sends = overlaps(old.box(rank), ((peer, new.box(peer)) for peer in old.served_by(rank)))
    receives = overlaps(new.box(rank), ((peer, old.box(peer)) for peer in old.sources(rank)))
    move(
        slice.world,
        ((peer, part(data, box)) for peer, box, _ in sends),
        ((peer, part(out, box)) for peer, box, _ in receives),
    )
    return out


def _refuse_differing_copies(slice: Slice, action: str) -> None:
    if slice.placement.layerwise and (copies := slice.placement.grid.copies) > 1:
        raise ValueError(
            f"cannot {action} {slice.name!r}: it is layerwise_parallel and {copies} ranks own "
            "different copies of each slice; use world().all_gather(p.data) to see them all"
        )


def gather(slice: Slice) -> np.ndarray:
    """Collective over the world: the global array, on every rank. Layerwise copies are joined along dim 0."""
    world, placement = slice.world, slice.placement
    with world.operation:
        data = slice.values("gather")
        world.agree(f"gather({slice.name!r}: {slice.declaration})")
        if placement.layerwise and placement.layout is None:
            return world.all_gather(data)
        _refuse_differing_copies(slice, "gather")
        everywhere = Placement(placement.shape, world.size)
        return _move(slice, data, everywhere, allocation.empty(placement.shape, slice.dtype))


def reshard(slice: Slice, new: Placement) -> None:
    """Collective over the world: move to another placement, in a new array."""
    data, world = slice.array, slice.world
    world.agree(f"reshard({slice.name!r}: {slice.declaration}, lazy={data is None}, to {new.layout})")
    if data is not None:
        _refuse_differing_copies(slice, "reshard")
        data = _move(slice, data, new, allocation.zeros(new.slice_shape(world.rank), slice.dtype))
        slice.placed = True
    slice.place(new, data)
