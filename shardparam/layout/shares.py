"""Shares: a slice cut further over its replicas, so that every element has one owner."""

import functools
import math

from shardparam.layout.boxes import Shape
from shardparam.layout.layout import Layout


def share_layout(layout: Layout, shape: Shape) -> tuple[Layout, Shape]:
    """The layout of the shares, and the shape that it applies to: a scalar counts as one element.

    The first dim that is longer than 1 in a slice is cut, so a share is one stretch of its slice's memory.
    """
    if layout.copies == 1:
        return layout, shape
    return _share_layout(layout, layout.axis_names, shape)


@functools.lru_cache(maxsize=4096)
def _share_layout(layout: Layout, names: tuple[str, ...] | None, shape: Shape) -> tuple[Layout, Shape]:
    """`names` is part of the cache key only: layouts compare equal without them."""
    if not shape:
        return layout.with_axes([layout.replica_axes]), (1,)
    dim = next((dim for dim, size in enumerate(layout.slice_shape(shape, 0)) if size > 1), 0)
    axes = list(layout.axes_by_dim)
    axes[dim] += layout.replica_axes
    return layout.with_axes(axes), shape


@functools.lru_cache(maxsize=4096)
def share_edges(layout: Layout, shape: Shape, rank: int) -> tuple[int, ...]:
    """Where each replica's share starts in `rank`'s flattened slice, and where the last one stops."""
    shares, shape = share_layout(layout, shape)
    edges = [0]
    for replica in layout.replicas(rank):
        edges.append(edges[-1] + math.prod(shares.slice_shape(shape, replica)))
    return tuple(edges)
