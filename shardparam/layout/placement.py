"""`Placement`: which ranks hold which box of a global array, and how their copies relate.

A *share* is a slice cut further over its replicas, so that every element has one rank to reduce, update and save it.
"""

import functools
import itertools
import math
from typing import NamedTuple

from shardparam.layout.boxes import Box, Shape, cut, shape_of, whole
from shardparam.layout.layout import Layout, only_on, replicated


class Cut(NamedTuple):
    """An axis of the device matrix, and the dim that it cuts."""

    axis: int
    dim: int


class Placement(NamedTuple):
    """Says which box of a global array each rank holds, and along which axes their gradients add up."""

    shape: Shape
    ranks: int  # in the world
    layout: Layout | None = None  # without one, every rank holds it all
    layerwise: bool = False  # each rank's copy is its own
    partial: tuple[str, ...] = ()  # the axes along which the copies' gradients are terms of a sum
    routed: tuple[str, ...] = ()  # the axes that split it although their ranks have different samples
    undone: Cut | None = None  # a cut that `gathered` has undone for now, and whose pieces are the shares

    @property
    def grid(self) -> Layout:
        return self.layout or replicated(self.ranks, len(self.shape))

    def box(self, rank: int) -> Box:
        return whole(self.shape) if self.layout is None else self.layout.slices(self.shape, rank)

    def slice_shape(self, rank: int) -> Shape:
        return shape_of(self.box(rank))

    def replicas(self, rank: int) -> tuple[int, ...]:
        """The ranks whose gradients for `rank`'s slice are summed, and whose values are kept equal."""
        if self.layerwise:
            return (rank,)
        return self.grid.along((self.undone.axis,), rank) if self.undone else self.grid.replicas(rank)

    def sources(self, rank: int) -> tuple[int, ...]:
        """The ranks that serve `rank` when it wants more than it has. Between them they hold one whole copy."""
        return self.grid.partners(rank)

    def served_by(self, rank: int) -> tuple[int, ...]:
        """The ranks that have `rank` among their sources."""
        grid = self.grid
        if grid.part is None:
            return grid.partners(rank)
        partners = set(grid.partners(rank) if grid.holds(rank) else ())
        return tuple(other for other in range(grid.size) if grid.nearest(other) in partners)

    @property
    def largest_slice(self) -> Shape:
        return self.slice_shape(self.grid.nearest(0))

    @property
    def is_distributed(self) -> bool:
        """Whether ranks hold different values."""
        return self.grid.size > (1 if self.layerwise else self.grid.copies)

    @property
    def is_split(self) -> bool:
        """Whether ranks hold different boxes."""
        return self.grid.size > self.grid.copies

    @property
    def is_averaged(self) -> bool:
        """Whether a gradient is reduced over the ranks that hold the same box, rather than left to its own rank."""
        return not self.layerwise

    @property
    def has_special_axes(self) -> bool:
        """Whether a gradient's mean is anything but the plain one over its replicas."""
        return self.is_averaged and bool(self.partial or self.routed)

    @property
    def partial_axes(self) -> tuple[int, ...]:
        return self.grid.axes_named(self.partial) if self.partial else ()

    @property
    def routed_axes(self) -> tuple[int, ...]:
        return self.grid.axes_named(self.routed) if self.routed else ()

    def shares(self) -> Placement:
        """The placement of the shares. A scalar that has any counts as one element, so that it can be cut."""
        if self.layerwise or (self.grid.copies == 1 and (self.shape or not self.grid.part)):
            return self.without_gradient_axes()
        return Placement(self.shape or (1,), self.ranks, _share_layout(self.grid, self.grid.axis_names, self.shape))

    def without_gradient_axes(self) -> Placement:
        """For an array that lies like this one, and has no gradient."""
        return Placement(self.shape, self.ranks, self.layout, self.layerwise)

    def for_a_scalar(self) -> Placement:
        """For a number that every rank keeps about this array, such as a count."""
        return Placement((), self.ranks, None, self.layerwise)

    def for_a_vector(self, shape: Shape) -> Placement:
        """For a vector that lies wherever this scalar does."""
        return Placement(shape, self.ranks, self.grid.with_axes([()]) if self.grid.part else None, self.layerwise)

    def held_whole(self, shape: Shape, holder: int) -> Placement:
        """For an array about this one that lies on one rank; or on each, if each has a tensor of its own."""
        if self.layerwise:
            return Placement(shape, self.ranks, None, True)
        return Placement(shape, self.ranks, only_on(holder, self.ranks, len(shape)))

    def own_tensor_shape(self, rank: int) -> Shape:
        """The shape of the tensor that `rank`'s slice belongs to. A layerwise slice is a tensor by itself."""
        return self.slice_shape(rank) if self.layerwise else self.shape

    def share_edges(self, rank: int) -> tuple[int, ...]:
        """Where each replica's share starts in `rank`'s flattened slice, and where the last one stops."""
        return _share_edges(self, rank)

    def gathered(self, axis: int) -> Placement | None:
        """The placement that is whole along an axis of the device matrix, if that cuts anything."""
        grid = self.grid
        for dim, axes in enumerate(grid.axes_by_dim):
            if axis in axes[:-1]:
                raise ValueError(
                    'of two axes that cut one dim, only the last can be; write it last, as in ("tp", "dp")'
                )
            if axis in axes and (axis in self.routed_axes or (grid.part and grid.part[axis])):
                raise ValueError("it is routed along that axis, or lies on only a part of it")
            if axis in axes:
                rest = grid.with_axes([other for other in axes if other != axis] for axes in grid.axes_by_dim)
                return Placement(self.shape, self.ranks, rest, undone=Cut(axis, dim))
        return None

    def __str__(self) -> str:
        return _describe(self, self.layout and self.layout.axis_names)


@functools.lru_cache(maxsize=1024)
def _describe(placement: Placement, names: object) -> str:
    """Ranks compare this text. It shows the axes' `names`, which equal layouts need not share."""
    shape, _, layout, layerwise, partial, routed, _ = placement
    text = f"{'of any shape' if layerwise and layout is None else shape}, {layout or 'no layout'}"
    if layerwise:
        text += ", layerwise"
    if partial:
        text += f", partial_grad={partial}"
    if routed:
        text += f", routed={routed}"
    return text


@functools.lru_cache(maxsize=4096)
def _share_layout(layout: Layout, names: tuple[str, ...] | None, shape: Shape) -> Layout:
    """The first dim that is longer than 1 in a slice is cut, so a share is one stretch of its slice's memory.

    `names` is part of the cache key only: layouts compare equal without them.
    """
    if not shape:
        return layout.with_axes([layout.replica_axes])
    dim = next((dim for dim, size in enumerate(layout.slice_shape(shape, layout.nearest(0))) if size > 1), 0)
    axes = list(layout.axes_by_dim)
    axes[dim] += layout.replica_axes
    return layout.with_axes(axes)


@functools.lru_cache(maxsize=4096)
def _share_edges(placement: Placement, rank: int) -> tuple[int, ...]:
    replicas = placement.replicas(rank)
    if placement.undone:
        return piece_edges(placement.slice_shape(rank), placement.undone.dim, len(replicas))
    shares = placement.shares()
    return (0, *itertools.accumulate(math.prod(shares.slice_shape(replica)) for replica in replicas))


@functools.lru_cache(maxsize=1024)
def piece_edges(shape: Shape, dim: int, pieces: int) -> tuple[int, ...]:
    """Where an array's pieces along `dim` start if they are laid end to end, and where the last stops."""
    rest = math.prod(shape[:dim] + shape[dim + 1 :])
    return (0, *(cut(shape[dim], pieces, index).stop * rest for index in range(pieces)))


def declared(shape: Shape, ranks: int, layout: Layout | None = None, layerwise: bool = False) -> Placement:
    """A placement, of which parameters that are alike get the same one: a model may have many thousands."""
    return _declared(shape, ranks, layout, layerwise, layout and layout.axis_names)


@functools.lru_cache(maxsize=1024)
def _declared(shape: Shape, ranks: int, layout: Layout | None, layerwise: bool, names: object) -> Placement:
    return Placement(shape, ranks, layout, layerwise)
