"""`Mesh`: a device matrix with named axes."""

import copy
import math
from typing import Any, Self

from shardparam.base.errors import WrongTypeError, check_integer
from shardparam.comm.communicator import Communicator
from shardparam.layout.layout import Layout, Part
from shardparam.runtime.world import world


class Mesh:
    """Arranges the world's ranks in a grid with named axes, which they fill with the last axis changing fastest.

    `mesh["tp"]` is the communicator along an axis, and `mesh.layout(None, "tp")` says how an array is split.

    Args:
        **sizes: each axis and its number of ranks, as in `Mesh(dp=-1, tp=2)`. One may be -1, for all that are left.
    """

    _has_ranks = True

    def __init__(self, /, **sizes: int) -> None:
        self._arrange(sizes, world() if self._has_ranks else None)

    @staticmethod
    def abstract(**sizes: int) -> Mesh:
        """A mesh with no ranks behind it, whose layouts serve `preview` and `summary`."""
        return _AbstractMesh(**sizes)

    def _arrange(self, sizes: dict[str, int], over: Communicator | None) -> None:
        asked = "Mesh(" + ", ".join(f"{name}={size!r}" for name, size in sizes.items()) + ")"
        for name, size in sizes.items():
            if check_integer(size, f"{asked}: {name}") < 1 and (size != -1 or over is None):
                allowed = "at least 1" if over is None else "at least 1, or -1"
                raise ValueError(f"{asked}: {name} must be {allowed}")
        if not sizes or list(sizes.values()).count(-1) > 1:
            raise ValueError(f"{asked}: name at least one axis, and give at most one the size -1")
        if over and -1 in sizes.values():
            fixed = -math.prod(sizes.values())
            if over.size % fixed:
                raise ValueError(
                    f"{asked} needs a multiple of {fixed} ranks, but the world has {over.size}; "
                    f"run with -n {-(-over.size // fixed) * fixed} or change the sizes"
                )
            sizes = {name: over.size // fixed if size == -1 else size for name, size in sizes.items()}
        self._world, self._grid = over, Layout(sizes.values(), (), tuple(sizes))
        self._along: dict[Any, Communicator] = {}
        self.axis_names, self.dev_mat, self.size = tuple(sizes), self._grid.dev_mat, self._grid.size
        if over:
            self._grid.check_fills(over.size)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in zip(self.axis_names, self.dev_mat))
        text = f"Mesh({sizes})" if self._world else f"Mesh.abstract({sizes})"
        return f"{text}.at({self._grid.where})" if self.is_part else text

    def at(self, /, **coordinates: int | tuple[int, ...]) -> Self:
        """The part of the mesh at one or several coordinates of some axes, such as `at(pp=0)` or `at(pp=(0, -1))`.

        Its layouts leave the other ranks nothing. Negative coordinates count from the end.
        """
        part = list(self._grid.part or [None] * len(self.dev_mat))
        for axis, (name, given) in zip(self._axes(tuple(coordinates)), coordinates.items()):
            among = part[axis] or range(self.dev_mat[axis])
            listed = list(given) if isinstance(given, tuple | list | range) else [given]
            indices = [check_integer(index, f"a coordinate along {name!r}") for index in listed]
            if not indices or not all(-len(among) <= index < len(among) for index in indices):
                raise ValueError(f"{self} has coordinates 0 to {len(among) - 1} along {name!r}, not {given!r}")
            part[axis] = tuple(sorted({among[index] for index in indices}))
        return copy.copy(self)._lie_on(tuple(part) if any(part) else None)  # noqa: SLF001 (of its own class)

    def _lie_on(self, part: Part | None) -> Self:
        self._grid, self._along = Layout(self.dev_mat, (), self.axis_names, part), {}
        return self

    @property
    def is_local(self) -> bool:
        """Whether this rank lies in it. Only a part from `at` leaves any out."""
        return self._world is not None and self._grid.holds(self._world.rank)

    @property
    def is_abstract(self) -> bool:
        return self._world is None

    @property
    def is_part(self) -> bool:
        return self._grid.part is not None

    def _axes(self, names: Any) -> tuple[int, ...]:
        names = () if names is None else (names,) if isinstance(names, str) else names
        if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
            raise WrongTypeError(f"{self} takes an axis name or a tuple of names, not {names!r}")
        return self._grid.axes_named(names)

    def __getitem__(self, names: str | tuple[str, ...]) -> Communicator:
        """The communicator along an axis, or along several with the first outermost."""
        if self._world is None:
            raise ValueError(f"{self} has no ranks behind it; use sp.Mesh(...) to communicate")
        self._world.transport.check_home("this mesh")
        if names not in self._along:
            axes = self._axes(names)
            if len(set(axes)) != len(axes):
                raise ValueError(f"mesh[{names!r}] names an axis twice")
            if not self.is_local:
                raise ValueError(f"rank {self._world.rank} is not in {self}; take the whole mesh's communicator")
            self._along[names] = self._world.among(self._grid.along(axes, self._world.rank))
        return self._along[names]

    def layout(self, *entries: str | tuple[str, ...] | None) -> Layout:
        """A layout from one entry per dim: an axis name, a tuple of names, or `None` for a whole dim."""
        return self._grid.with_axes(map(self._axes, entries))


class _AbstractMesh(Mesh):
    """A mesh with no ranks behind it, which makes layouts but no communicators."""

    _has_ranks = False
