"""`Layout`: how the dims of an array are cut by the axes of a device matrix."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardparam.base.errors import WrongTypeError, check_integer
from shardparam.layout.boxes import Box, Shape, as_shape, cut, nothing, shape_of

Entry = int | tuple[int, ...]
Part = tuple[tuple[int, ...] | None, ...]  # by axis: the chosen coordinates, ascending, or `None` for all


def coordinate(dev_mat: Shape, rank: int) -> list[int]:
    """A rank's place in a device matrix, which ranks fill row-major."""
    if not 0 <= rank < math.prod(dev_mat):
        raise ValueError(f"rank {rank} is outside dev_mat {dev_mat}, which has ranks 0 to {math.prod(dev_mat) - 1}")
    place = []
    for size in reversed(dev_mat):
        rank, index = divmod(rank, size)
        place.append(index)
    return place[::-1]


@functools.lru_cache(maxsize=4096)
def ranks_along(dev_mat: Shape, axes: tuple[int, ...], rank: int, part: Part | None = None) -> tuple[int, ...]:
    """The ranks that differ from `rank` only along `axes` (counted from the left), the first axis outermost."""
    place, ranks = coordinate(dev_mat, rank), [rank]
    for axis in axes:
        stride, indices = math.prod(dev_mat[axis + 1 :]), (part and part[axis]) or range(dev_mat[axis])
        ranks = [start + (index - place[axis]) * stride for start in ranks for index in indices]
    return tuple(ranks)


@functools.lru_cache(maxsize=4096)
def _place_in(dev_mat: Shape, part: Part | None, rank: int) -> list[int] | None:
    """A rank's place among the chosen coordinates, if it has one."""
    place = coordinate(dev_mat, rank)
    for axis, chosen in enumerate(part or ()):
        if chosen:
            if place[axis] not in chosen:
                return None
            place[axis] = chosen.index(place[axis])
    return place


@functools.lru_cache(maxsize=4096, typed=True)
def _box(layout: Layout, shape: Shape, rank: int) -> Box:
    place, box = _place_in(layout.dev_mat, layout.part, rank), []
    if place is None:
        return nothing(shape)
    for length, axes in zip(shape, layout.axes_by_dim):
        start = 0
        for axis in axes:
            side = cut(length, layout.sizes[axis], place[axis])
            start, length = start + side.start, side.stop - side.start
        box.append(slice(start, start + length))
    return tuple(box)


def _items(value: Any, what: str) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise WrongTypeError(f"{what} must be a sequence of integers, not {value!r}")
    return tuple(value)


def _entry(entry: Any) -> Entry:
    if isinstance(entry, Iterable) and not isinstance(entry, str):
        inner = tuple(check_integer(k, "a nested tensor_map entry") for k in entry if k != -1)
        return inner if len(inner) > 1 else inner[0] if inner else -1
    return check_integer(entry, "a tensor_map entry (-1 leaves a dim whole; for names use mesh.layout)")


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """How an array is split, in MindSpore's numbers. `mesh.layout(...)` makes one from names.

    Args:
        dev_mat: the shape of the grid of ranks.
        tensor_map: an entry for each dim of the array. `k` cuts it by axis `k` counted from the right, -1 leaves it
            whole, and a tuple cuts it by several axes, the first outermost. The other axes hold replicas.
        axis_names: the mesh's, if it comes from one.
        part: from `mesh.at(...)`, the coordinates outside which ranks hold nothing.
    """

    dev_mat: Shape
    tensor_map: tuple[Entry, ...]
    part: Part | None
    axis_names: tuple[str, ...] | None = field(compare=False)
    # The rest is derived, and counts axes from the left.
    size: int = field(compare=False)
    sizes: Shape = field(compare=False)  # of the part
    axes_by_dim: tuple[tuple[int, ...], ...] = field(compare=False)
    split_axes: tuple[int, ...] = field(compare=False)
    replica_axes: tuple[int, ...] = field(compare=False)

    def __init__(
        self, dev_mat: Any, tensor_map: Any, axis_names: Sequence[str] | None = None, part: Part | None = None
    ) -> None:
        sizes = tuple(check_integer(n, f"each size in dev_mat {dev_mat!r}", 1) for n in _items(dev_mat, "dev_mat"))
        entries = tuple(map(_entry, _items(tensor_map, "tensor_map")))
        nested = [entry if isinstance(entry, tuple) else () if entry == -1 else (entry,) for entry in entries]
        used = [k for entry in nested for k in entry]
        for k in used:
            if not 0 <= k < len(sizes):
                raise ValueError(
                    f"tensor_map {entries} names axis {k}, but dev_mat {sizes} has only axes 0 to {len(sizes) - 1}, "
                    "counted from the right; use one of those, or -1 to leave a dim whole"
                )
            if used.count(k) > 1:
                axis = repr(axis_names[-1 - k]) if axis_names else k
                raise ValueError(f"tensor_map {entries} uses axis {axis} twice; an axis can cut only one dim, once")
        by_dim = tuple(tuple(len(sizes) - 1 - k for k in entry) for entry in nested)
        split = tuple(sorted(axis for axes in by_dim for axis in axes))
        self.__dict__.update(
            dev_mat=sizes,
            tensor_map=entries,
            axis_names=None if axis_names is None else tuple(axis_names),
            part=part,
            size=math.prod(sizes),
            sizes=tuple(len(chosen) if chosen else n for n, chosen in zip(sizes, part)) if part else sizes,
            axes_by_dim=by_dim,
            split_axes=split,
            replica_axes=tuple(axis for axis in range(len(sizes)) if axis not in split),
        )

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        text = f"Layout({self.dev_mat}, {self.tensor_map})"
        return f"{text}.at({self.where})" if self.part else text

    @property
    def where(self) -> str:
        """The part of the mesh that it lies on, as in `pp=1`."""
        names = self.axis_names or [f"axis{axis}" for axis in range(len(self.dev_mat))]
        return ", ".join(f"{name}={at if len(at) > 1 else at[0]}" for name, at in zip(names, self.part or ()) if at)

    @functools.cached_property
    def copies(self) -> int:
        """How many ranks hold each slice."""
        return self.count(self.replica_axes)

    def count(self, axes: Iterable[int]) -> int:
        """How many ranks lie along some axes."""
        return math.prod(self.sizes[axis] for axis in axes)

    def holds(self, rank: int) -> bool:
        """Whether `rank` lies in the part."""
        return self.part is None or _place_in(self.dev_mat, self.part, rank) is not None

    def nearest(self, rank: int) -> int:
        """`rank`, moved into the part. For rank 0 that is the part's first, which has the largest slice."""
        nearest = 0
        for size, index, chosen in zip(
            self.dev_mat, coordinate(self.dev_mat, rank), self.part or itertools.repeat(None)
        ):
            nearest = nearest * size + (index if not chosen or index in chosen else chosen[index % len(chosen)])
        return nearest

    def along(self, axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
        """The ranks of the part that differ from `rank` only along these axes. A rank outside it is alone."""
        return ranks_along(self.dev_mat, axes, rank, self.part) if self.holds(rank) else (rank,)

    def slices(self, shape: Sequence[int], rank: int) -> Box:
        """The box of a `shape` array that `rank` holds."""
        if len(shape) != len(self.tensor_map):
            raise ValueError(
                f"tensor_map {self.tensor_map} has length {len(self.tensor_map)}, but shape {tuple(shape)} has "
                f"length {len(shape)}; give one entry per dim, with -1 (None in mesh.layout) for a whole dim"
            )
        return _box(self, as_shape(shape, "a layout"), rank)

    def slice_shape(self, shape: Sequence[int], rank: int) -> Shape:
        """The shape of `rank`'s slice."""
        return shape_of(self.slices(shape, rank))

    def slice_index(self, rank: int) -> int:
        """The number of `rank`'s slice: its piece numbers, ravelled in dim order."""
        place, index = _place_in(self.dev_mat, self.part, self.nearest(rank)) or [], 0
        for axes in self.axes_by_dim:
            for axis in axes:
                index = index * self.sizes[axis] + place[axis]
        return index

    def replicas(self, rank: int) -> tuple[int, ...]:
        """The ranks that hold the same slice as `rank`, itself included, ascending."""
        return self.along(self.replica_axes, rank)

    def partners(self, rank: int) -> tuple[int, ...]:
        """The ranks that hold one whole copy together with `rank`, or with the nearest that holds any, ascending."""
        return self.along(self.split_axes, self.nearest(rank) if self.part else rank)

    def with_axes(self, axes_by_dim: Iterable[Iterable[int]]) -> Layout:
        """Another layout over the same device matrix, given by axes counted from the left."""
        return _from_axes(self.dev_mat, tuple(map(tuple, axes_by_dim)), self.axis_names, self.part)

    def axes_named(self, names: Iterable[str]) -> tuple[int, ...]:
        """The positions of a mesh's axes."""
        if self.axis_names is None:
            raise ValueError(f"{self} has no axis names; build it with mesh.layout(...)")
        for name in names:
            if name not in self.axis_names:
                raise ValueError(f"the mesh has no axis {name!r}; its axes are {self.axis_names}")
        return tuple(map(self.axis_names.index, names))

    def check_fills(self, ranks: int) -> None:
        if self.size != ranks:
            rest = math.prod(self.dev_mat[1:])
            other = f" or use dev_mat {(ranks // rest, *self.dev_mat[1:])}" if self.dev_mat and not ranks % rest else ""
            raise ValueError(
                f"dev_mat {self.dev_mat} needs {self.size} ranks, but the world has {ranks}; "
                f"run with -n {self.size}{other}"
            )


@functools.lru_cache(maxsize=1024)
def _from_axes(
    dev_mat: Shape, axes_by_dim: tuple[tuple[int, ...], ...], names: tuple[str, ...] | None, part: Part | None
) -> Layout:
    return Layout(dev_mat, [[len(dev_mat) - 1 - axis for axis in axes] for axes in axes_by_dim], names, part)


@functools.cache
def replicated(ranks: int, ndim: int) -> Layout:
    """What no layout means: whole on every rank."""
    return Layout((ranks,), (-1,) * ndim)


def only_on(rank: int, ranks: int, ndim: int) -> Layout:
    """Whole on one rank."""
    return _from_axes((ranks,), ((),) * ndim, None, ((rank,),))


def as_layout(spec: Any, shape: Shape, rank: int) -> Layout:
    """A `Layout` or MindSpore's `[dev_mat, tensor_map, slice_shape]`, checked against `shape`."""
    if isinstance(spec, Layout):
        if len(shape) != len(spec.tensor_map):
            spec.slices(shape, 0)
        return spec
    if (
        not isinstance(spec, list | tuple)
        or len(spec) != 3
        or any(item is None or isinstance(item, str) for item in spec)
    ):
        raise WrongTypeError(
            "a layout is mesh.layout(...), a Layout, or MindSpore's three items [dev_mat, tensor_map, slice_shape], "
            f"not {spec!r}"
        )
    layout = Layout(spec[0], spec[1])
    allowed = [layout.slice_shape(shape, rank if rank < layout.size else 0), layout.slice_shape(shape, 0)]
    if _items(spec[2], "slice_shape") not in allowed:
        raise ValueError(f"slice_shape {tuple(spec[2])} is wrong for {layout}; use {allowed[0]}")
    return layout
