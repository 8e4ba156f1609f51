"""Moving an array from one placement to another, by intersecting boxes."""

import functools

import numpy as np

from shardparam.base import allocation
from shardparam.comm.views import move, spread
from shardparam.layout.boxes import overlaps, view_of
from shardparam.layout.layout import Layout, only_on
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
        ((peer, view_of(data, box)) for peer, box, _ in sends),
        ((peer, view_of(out, box)) for peer, box, _ in receives),
    )
    return out


def _refuse_differing_copies(slice: Slice, action: str) -> None:
    if slice.placement.layerwise and (copies := slice.placement.grid.copies) > 1:
        raise ValueError(
            f"cannot {action} {slice.name!r}: it is layerwise_parallel and {copies} ranks own "
            "different copies of each slice; use world().all_gather(p.data) to see them all"
        )


@functools.lru_cache(maxsize=256)
def _copies_cross_hosts(grid: Layout, hosts: tuple[int, ...]) -> bool:
    return len(set(hosts)) > 1 and any(hosts[rank] != hosts[grid.partners(rank)[0]] for rank in range(len(hosts)))


def _from_shares(slice: Slice, data: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Each element has one rank that spreads it, so that it crosses to each host once."""
    world, shares = slice.world, slice.placement.shares()
    views = [[view_of(out, shares.box(rank))] for rank in range(world.size)]
    first, last = slice.placement.share_edges(world.rank)[slice.replicas.index(world.rank) :][:2]
    spread(world, [data.reshape(-1)[first:last].reshape(views[world.rank][0].shape)], views)
    return out


def gather(slice: Slice) -> np.ndarray:
    """Collective over the world: the global array, on every rank. Layerwise copies are joined along dim 0."""
    world, placement = slice.world, slice.placement
    with world.operation:
        data = slice.values("gather")
        world.agree(f"gather({slice.name!r}: {slice.declaration})")
        if placement.layerwise and placement.layout is None:
            return world.all_gather(data)
        _refuse_differing_copies(slice, "gather")
        out = allocation.empty(placement.shape, slice.dtype)
        if _copies_cross_hosts(placement.grid, world.transport.hosts):
            return _from_shares(slice, data, out)
        return _move(slice, data, Placement(placement.shape, world.size), out)


def gather_on_first(slice: Slice) -> np.ndarray:
    """Collective over the world, once agreed: a copy of the global array on rank 0, and nothing on the others."""
    shape, ranks = slice.placement.shape, slice.world.size
    first = Placement(shape, ranks, only_on(0, ranks, len(shape)))
    out = allocation.zeros(first.slice_shape(slice.world.rank), slice.dtype)
    return _move(slice, slice.values("gather"), first, out)


def reshard(slice: Slice, new: Placement) -> None:
    """Collective over the world: move to another placement, in a new array."""
    data, world = slice.array, slice.world
    world.agree(f"reshard({slice.name!r}: {slice.declaration}, lazy={data is None}, to {new.layout})")
    if data is not None:
        _refuse_differing_copies(slice, "reshard")
        data = _move(slice, data, new, allocation.zeros(new.slice_shape(world.rank), slice.dtype))
    slice.place(new, data)
    if data is not None:
        slice.mark_placed()
