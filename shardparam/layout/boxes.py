"""Boxes: one range per dim, written as a tuple of slices."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from shardparam.base.errors import WrongTypeError, check_integer

Shape = tuple[int, ...]
Box = tuple[slice, ...]


def as_shape(shape: Any, owner: str) -> Shape:
    """A shape from a sequence of sizes, or from one size."""
    if shape is None:
        raise WrongTypeError(f"{owner} needs a shape, such as (4, 8)")
    sizes = tuple(shape) if hasattr(shape, "__iter__") else (shape,)
    for size in sizes:
        if type(size) is not int or size < 0:
            sizes = tuple(check_integer(size, f"{owner}: each size in shape {shape!r}", 0) for size in sizes)
            break
    if math.prod(sizes) >> 63:
        raise ValueError(f"{owner}: shape {sizes} has 2**63 elements or more")
    return sizes


@functools.lru_cache(maxsize=1024)
def whole(shape: Shape) -> Box:
    """The box that covers an array."""
    return tuple([slice(0, size) for size in shape])


def nothing(shape: Shape) -> Box:
    """The box of a rank that holds none of an array. That of a scalar needs a dim to be empty."""
    return whole((0,) * max(1, len(shape)))


def shape_of(box: Box) -> Shape:
    return tuple([side.stop - side.start for side in box])


def size_of(box: Box) -> int:
    return math.prod(shape_of(box))


def cut(length: int, pieces: int, index: int) -> slice:
    """Piece `index` of `length` elements, cut as `numpy.array_split` does."""
    size, longer = divmod(length, pieces)
    start = index * size + min(index, longer)
    return slice(start, start + size + (index < longer))


def along(shape: Shape, dim: int, side: slice) -> Box:
    """The box that has `side` along `dim` and is whole otherwise."""
    return (*whole(shape[:dim]), side, *whole(shape[dim + 1 :]))


def overlaps[Label](box: Box, pieces: Iterable[tuple[Label, Box]]) -> Iterator[tuple[Label, Box, Box]]:
    """For each piece that meets `box`: its label, and the common box as seen from `box` and from the piece."""
    for label, piece in pieces:
        in_box, in_piece = [], []
        for a, b in zip(box, piece):
            start, stop = max(a.start, b.start), min(a.stop, b.stop)
            if start >= stop:
                break
            in_box.append(slice(start - a.start, stop - a.start))
            in_piece.append(slice(start - b.start, stop - b.start))
        else:
            if len(box) == len(piece):  # else one is a scalar, and the other nothing of it
                yield label, tuple(in_box), tuple(in_piece)


def view_of(array: Any, box: Box) -> Any:
    """A view of `box`; plain indexing would turn a scalar's view into a copy."""
    return (array[None] if box and not array.ndim else array)[(*box, ...)]


def piece_of(array: Any, dim: int, pieces: int, index: int) -> Any:
    """A view of piece `index` of an array that is cut along `dim`."""
    return array[(slice(None),) * dim + (cut(array.shape[dim], pieces, index),)]


def chunks(shape: Shape, limit: int) -> Iterator[Box]:
    """Consecutive stretches of a row-major array, each a box of at most `limit` elements."""
    if math.prod(shape) <= limit:
        if all(shape):
            yield whole(shape)
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= limit)
    step, inner = limit // math.prod(shape[dim + 1 :]), whole(shape[dim + 1 :])
    for outer in itertools.product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, min(start + step, shape[dim])), *inner)


def shifted(box: Box, outer: Box) -> Box:
    """A box that is given within `outer`, as seen from the array that `outer` is a box of."""
    return tuple([slice(a.start + b.start, a.stop + b.start) for a, b in zip(box, outer)])
