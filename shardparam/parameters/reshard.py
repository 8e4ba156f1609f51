"""Moving an array from one layout to another, by intersecting boxes."""

import numpy as np

from shardparam.base import allocation
from shardparam.comm.group import Group
from shardparam.comm.views import move
from shardparam.layout.boxes import Shape, overlaps, part
from shardparam.layout.layout import Layout


def reshard(world: Group, moves: list[tuple[np.ndarray, Shape, Layout, Layout]]) -> list[np.ndarray]:
    """Collective over the world, once agreed: for each `(slice, shape, old, new)`, this rank's new slice.

    A rank is served by its partners in the old layout, which hold one whole copy between them and include the
    rank itself. So nothing that it already holds travels, and replicas share the sending.
    """
    sends, receives, results = [], [], []
    for data, shape, old, new in moves:
        partners = old.partners(world.rank)
        held, wanted = old.slices(shape, world.rank), new.slices(shape, world.rank)
        out = allocation.empty(new.slice_shape(shape, world.rank), data.dtype)
        for peer, box, _ in overlaps(held, ((peer, new.slices(shape, peer)) for peer in partners)):
            sends.append((peer, part(data, box)))
        for peer, box, _ in overlaps(wanted, ((peer, old.slices(shape, peer)) for peer in partners)):
            receives.append((peer, part(out, box)))
        results.append(out)
    move(world, sends, receives)
    return results
