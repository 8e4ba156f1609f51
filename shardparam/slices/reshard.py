"""Moving an array from one layout to another, by intersecting boxes."""

from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.comm.group import Group
from shardparam.comm.views import move
from shardparam.layout.boxes import Shape, overlaps, part
from shardparam.layout.layout import Layout, replicated
from shardparam.slices.interim import Use
from shardparam.slices.slice import Sharded


def _move_slice(world: Group, data: np.ndarray, shape: Shape, old: Layout, new: Layout, out: np.ndarray) -> np.ndarray:
    """Collective over the world, once agreed: fill `out`, this rank's slice under `new`, and return it.

    A rank is served by its partners in the old layout, which hold one whole copy between them and include the
    rank itself. So nothing that it already holds travels, and replicas share the sending.
    """
    partners = old.partners(world.rank)
    held, wanted = old.slices(shape, world.rank), new.slices(shape, world.rank)
    sends = overlaps(held, ((peer, new.slices(shape, peer)) for peer in partners))
    receives = overlaps(wanted, ((peer, old.slices(shape, peer)) for peer in partners))
    move(
        world,
        ((peer, part(data, box)) for peer, box, _ in sends),
        ((peer, part(out, box)) for peer, box, _ in receives),
    )
    return out


class Movable(Sharded):
    """A slice that can be gathered or resharded. It is the base of `Variable`."""

    def gather(self) -> np.ndarray:
        """Collective over the world: the global array, on every rank. Layerwise copies are joined along dim 0."""
        data, layout = self._array("gather"), self._placement
        self._world.agree(f"gather({self._name!r}: {self._declaration()})")
        if self._layerwise and self._layout is None:
            return self._world.all_gather(data)
        self._refuse_differing_copies("gather")
        out = allocation.empty(self._shape, self._dtype)
        return _move_slice(self._world, data, self._shape, layout, replicated(layout.size, data.ndim), out)

    def _refuse_differing_copies(self, action: str) -> None:
        if self._layerwise and self._placement.copies > 1:
            raise ValueError(
                f"cannot {action} {self._name!r}: it is layerwise_parallel and {self._placement.copies} ranks own "
                "different copies of each slice; use world().all_gather(p.data) to see them all"
            )

    def reshard(self, layout: Any) -> Any:
        """Collective over the world: move to another layout, or to none, and return the parameter.

        `data` becomes a new array.
        """
        self._check_use(Use.UPDATE, "reshard")
        chosen = None if layout is None else self._checked(layout)
        self._box_in(chosen)
        self._check_movable(chosen)
        self._world.agree(f"reshard({self._name!r}: {self._declaration()}, lazy={not self.is_init}, to {chosen})")
        data = self._data
        if data is not None:
            self._refuse_differing_copies("reshard")
            new = chosen or replicated(self._world.size, data.ndim)
            out = allocation.zeros(new.slice_shape(self._shape, self._world.rank), self._dtype)
            data = _move_slice(self._world, data, self._shape, self._placement, new, out)
            self._placed = True
        self._place(chosen, data)
        return self
