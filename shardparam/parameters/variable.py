"""`Variable`: a named, sharded value with Paddle's flags. It is the base of `Parameter`."""

import copy
import enum
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from shardparam.base import ambient
from shardparam.base.dtypes import as_dtype
from shardparam.base.errors import check_flag
from shardparam.gradients.sparse import SelectedRows
from shardparam.init.initializer import Initializer
from shardparam.init.meta import MetaTensor, initializer
from shardparam.init.streams import next_stream
from shardparam.layout.boxes import Box, Shape, view_of
from shardparam.layout.layout import Layout
from shardparam.layout.placement import Placement, declared
from shardparam.parameters.names import check_name, check_prefix
from shardparam.runtime.world import world
from shardparam.slices import reshard, tables
from shardparam.slices.interim import Use
from shardparam.slices.slice import Slice


class VarType(enum.StrEnum):
    """What a `Variable` holds: an array, or `SelectedRows`."""

    DENSE = "dense"
    SELECTED_ROWS = "selected_rows"


class CloneInfo(NamedTuple):
    """Links a clone to its source: the clone's `cloned_index` is in the source's `be_cloned_index`."""

    be_cloned: bool
    cloned: bool
    be_cloned_index: list[int]
    cloned_index: int | None


def _arithmetic(op: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def forward(self: Variable, other: Any) -> np.ndarray:
        return op(self.__array__(), other.__array__() if isinstance(other, Variable) else other)

    return forward, lambda self, other: op(other, self.__array__())


def new_slice(name: str | None, unnamed: str, dtype: np.dtype) -> Slice:
    """One that has the next stream of its name, and is yet to be given its value."""
    ranks = world()
    shown = name or unnamed
    return Slice(shown, ranks, next_stream(shown), dtype, declared((), ranks.size), None, name is not None)


class Variable:
    """A named value that is not trained, such as a running mean. It is the base of `Parameter`.

    Args:
        value: `sp.initializer(...)`, an array, `SelectedRows`, or `None` for no value yet.
        name: names it in errors and checkpoints.
        dtype: of a variable that has no value yet.
        persistable: whether it may be in a `ParameterTuple`, and so in a checkpoint.
        type: "dense" or "selected_rows".
        stop_gradient: Paddle's flag, which reads true while it is unset.
        layout: how it is split, from `mesh.layout(...)`.
    """

    __slots__ = ("__dict__", "__weakref__", "slice")
    slice: Slice
    _UNNAMED = "Variable"
    _stop_gradient: bool | None = None
    _rows: SelectedRows | None = None
    _type = VarType.DENSE
    _cloned_index: int | None = None
    _clone_indices: list[int] | None = None

    def __init__(
        self,
        value: Any = None,
        name: str | None = None,
        *,
        dtype: Any = None,
        persistable: bool = False,
        type: str = VarType.DENSE,
        stop_gradient: bool | None = None,
        layout: Any = None,
    ) -> None:
        name = check_name(name)
        self.persistable, self._type = check_flag(persistable, "persistable"), VarType(type)
        dtype = ambient.current().default_dtype if dtype is None else as_dtype(dtype, repr(name or self._UNNAMED))
        self.slice = new_slice(name, self._UNNAMED, dtype)
        if stop_gradient is not None:
            self.stop_gradient = stop_gradient
        self._declare(value, layout)

    def _declare(self, value: Any, layout: Any = None) -> None:
        if value is not None and not isinstance(value, SelectedRows):
            self.slice.declare(value, layout)
            self._type, self._rows = VarType.DENSE, None
            return
        if layout is not None:
            raise ValueError(f"{self.name!r} needs a dense value or sp.initializer(init, shape) to take a layout")
        self.slice.declare_empty(self.dtype if value is None else value.dtype)
        self._rows = value
        if value is not None:
            self._type = VarType.SELECTED_ROWS

    # What it is

    @property
    def name(self) -> str:
        return self.slice.name

    @name.setter
    def name(self, name: str | None) -> None:
        given = check_name(name)
        self.slice.check_use(Use.READ, "rename")
        self.slice.rename(given or self._UNNAMED, given is not None)

    @property
    def type(self) -> VarType:
        return self._type

    @property
    def shape(self) -> Shape:
        """The global shape."""
        return self.slice.placement.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.slice.dtype

    @property
    def layout(self) -> Layout | None:
        """How it is split, or `None` if every rank holds all of it. `reshard` changes it."""
        return self.slice.placement.layout

    @property
    def slices(self) -> Box:
        """This rank's box of the global array."""
        return self.slice.box

    @property
    def slice_shape(self) -> Shape:
        """The shape of this rank's `data`."""
        return self.slice.shape

    @property
    def is_init(self) -> bool:
        """Whether this rank's values are in memory."""
        return self.slice.array is not None

    @property
    def is_local(self) -> bool:
        """False on the ranks that a layout from `mesh.at(...)` leaves out, where `data` has no elements."""
        return self.slice.is_local

    @property
    def sliced(self) -> bool:
        """Whether `data` is a slice that a layout has cut."""
        return self.is_init and self.slice.placement.is_split

    @property
    def is_distributed(self) -> bool:
        """Whether ranks hold different values."""
        return self.slice.placement.is_distributed

    @property
    def init_mode(self) -> Initializer | None:
        """The initializer that is still to run."""
        return self.slice.recipe.init if self.slice.recipe and not self.is_init else None

    @property
    def shard_seed(self) -> int:
        """The seed of the generator that `PerShard` gives this rank's slice."""
        return self.slice.site(self.slice.placement, self.slice.world.rank).shard_seed

    def __repr__(self) -> str:
        state = "no value" if self.slice.is_empty else self.slice.declaration + ("" if self.is_init else ", lazy")
        return f"{self.__class__.__name__}({self.name!r}: {state})"

    # Its values

    @property
    def data(self) -> Any:
        """The `MetaTensor` while lazy, then this rank's slice. Assignment copies into the slice."""
        array = self.slice.lend()
        return array if array is not None else self.slice.recipe or self._rows

    @data.setter
    def data(self, value: Any) -> None:
        if self.slice.is_empty or isinstance(value, MetaTensor):
            self.set_parameter_data(value)
        else:
            self.slice.assign(value)

    @property
    def default_input(self) -> Any:
        """MindSpore's name for `data`."""
        return self.data

    @default_input.setter
    def default_input(self, value: Any) -> None:
        self.data = value

    def set_parameter_data(self, value: Any) -> None:
        """Take this rank's slice of a global array or `MetaTensor`; in place if it is in memory."""
        if self.slice.is_empty:
            self._declare(value)
        else:
            self.slice.assign_global(value)

    def init_data(self, layout: Any = None) -> Self:
        """Make this rank's slice, sending nothing, and return the parameter. An array that is already there is cut."""
        slice = self.slice
        slice.refuse_empty()
        slice.check_home()
        if layout is not None and (chosen := slice.checked_layout(layout)) != self.layout:
            if slice.placed:
                raise ValueError(
                    f"{self.name!r} is already initialized with {self.layout or 'no layout'}; "
                    f"use reshard to move it to {chosen}"
                )
            new = self._moved_to(chosen)
            slice.place(new, None if slice.array is None else view_of(slice.array, slice.box_under(new)).copy())
        slice.materialize()
        return self

    def preview(self, rank: int, layout: Any = None) -> np.ndarray:
        """The slice that `rank` would get, in a world of any size. It needs no other rank."""
        slice, placement = self.slice, self.slice.placement
        if layout is not None:
            placement = placement._replace(layout=slice.checked_layout(layout, rank))
        box = slice.box_under(placement, rank)
        if slice.recipe:
            return slice.make(placement, rank, box)
        if slice.shape != self.shape:
            raise ValueError(f"cannot preview {self.name!r}: only this rank's slice of its array is left; use gather")
        return view_of(slice.values("preview"), box).copy()

    def gather(self) -> np.ndarray:
        """Collective over the world: the global array, on every rank. Layerwise copies are joined along dim 0."""
        return reshard.gather(self.slice)

    def lookup(self, rows: Any) -> np.ndarray:
        """Collective over the ranks that split the first dim: any rows by global number, in this slice's width.

        Each rank asks for its own `rows`, an array of any shape. Only those rows travel.
        """
        return tables.lookup(self.slice, rows)

    def reshard(self, layout: Any) -> Self:
        """Collective over the world: move to another layout, or to none, and return the parameter.

        `data` becomes a new array.
        """
        with self.slice.world.operation:
            self.slice.check_use(Use.UPDATE, "reshard")
            reshard.reshard(self.slice, self._moved_to(None if layout is None else self.slice.checked_layout(layout)))
        return self

    def _moved_to(self, layout: Layout | None) -> Placement:
        """The placement with another layout. Raises if anything besides the values depends on the present one."""
        self.slice.check_movable()
        new = self.slice.placement._replace(layout=layout)
        self.slice.box_under(new)
        return new

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.slice.lend()
        return np.array(self.slice.values("compute with"), dtype, copy=copy)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)

    def _in_place(self, other: Any) -> Any:
        raise TypeError(f"that would replace {self.name!r} with an array; update its data instead: p.data -= ...")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _in_place

    # Whether it is trained

    @property
    def stop_gradient(self) -> bool:
        """True while unset."""
        return self._stop_gradient is not False

    @stop_gradient.setter
    def stop_gradient(self, flag: bool) -> None:
        self._stop_gradient = check_flag(flag, f"stop_gradient of {self.name!r}")

    def suggest_stop_gradient(self, flag: bool) -> None:
        """Set `stop_gradient` only if nobody has."""
        flag = check_flag(flag, f"stop_gradient of {self.name!r}")
        if self._stop_gradient is None:
            self._stop_gradient = flag

    @property
    def requires_grad(self) -> bool:
        """The negation of `stop_gradient`."""
        return not self.stop_gradient

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.stop_gradient = not check_flag(flag, f"requires_grad (trainable) of {self.name!r}")

    @property
    def trainable(self) -> bool:
        """Paddle's name for `requires_grad`."""
        return self.requires_grad

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        self.requires_grad = flag

    # Its copies

    @property
    def clone_info(self) -> CloneInfo:
        """Which clones were made of it, and whether it is one."""
        copies = list(self._clone_indices or ())
        return CloneInfo(bool(copies), self._cloned_index is not None, copies, self._cloned_index)

    def clone(self, prefix: str, init: Any = "same") -> Self:
        """`prefix.name`, with the same layout and flags and storage of its own.

        `"same"` gives the same values, lazy or not. Any other `init` gives a lazy clone of the same global shape.
        """
        name = f"{check_prefix(prefix, repr(self.name))}.{self.name}"
        check_name(name)
        if isinstance(init, str) and init == "same":
            return self.with_slice(self._copied_slice(name), linked=True)
        try:
            recipe = initializer(init, self.shape, self.dtype)
        except ValueError as error:
            raise error.__class__(f"cannot clone {self.name!r}: {error}") from None
        self._check_copyable()
        slice = Slice(
            name, self.slice.world, next_stream(name), self.dtype, self.slice.placement, recipe, self.slice.is_named
        )
        return self.with_slice(slice, linked=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Named `<name>_deepcopy_<n>`, as in Paddle."""
        number = ambient.current().next_deep_copy()
        return self.with_slice(self._copied_slice(f"{self.name}_deepcopy_{number}"))

    def _check_copyable(self) -> None:
        self.slice.check_home()
        self.slice.check_use(Use.READ, "copy")

    def _copied_slice(self, name: str) -> Slice:
        self._check_copyable()
        return self.slice.twin(name, self.data.copy() if self.is_init else None)

    def with_slice(self, slice: Slice, linked: bool = False) -> Self:
        """Another variable with these flags and that slice. If `linked`, `clone_info` makes it a clone of this one."""
        twin, index = object.__new__(self.__class__), None
        if linked:
            index = ambient.current().next_clone()
            self._clone_indices = self._clone_indices or []
            self._clone_indices.append(index)
        vars(twin).update(vars(self), _rows=copy.deepcopy(self._rows), _cloned_index=index, _clone_indices=None)
        twin.show(slice)
        return twin

    def show(self, slice: Slice) -> None:
        """Makes `data` that of another slice, as `gathered` does for a while."""
        self.slice = slice
