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
from shardparam.init.meta import MetaTensor, initializer
from shardparam.init.streams import next_stream
from shardparam.layout.layout import Layout
from shardparam.parameters.names import check_name, check_prefix
from shardparam.slices.interim import Use
from shardparam.slices.reshard import Movable
from shardparam.slices.slice import edits


class VarType(enum.StrEnum):
    DENSE = "dense"
    SELECTED_ROWS = "selected_rows"


class CloneInfo(NamedTuple):
    """Links a clone to its source: the clone's `cloned_index` is in the source's `be_cloned_index`."""

    be_cloned: bool
    cloned: bool
    be_cloned_index: list[int]
    cloned_index: int | None


def _arithmetic(op: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def forward(self: "Variable", other: Any) -> np.ndarray:
        return op(self.__array__(), other.__array__() if isinstance(other, Variable) else other)

    return forward, lambda self, other: op(other, self.__array__())


class Variable(Movable):
    """A value that is not trained: an array, a `MetaTensor`, `SelectedRows`, or nothing yet."""

    _stop_gradient: bool | None = None
    _empty = False  # it has been given no value, so its shape is open
    _rows: SelectedRows | None = None
    _type = VarType.DENSE
    _cloned_index: int | None = None
    _clone_indices: list[int] | None = None

    def __init__(
        self, value: Any = None, name: str | None = None, *, dtype: Any = None, persistable: bool = False,
        type: str = VarType.DENSE, stop_gradient: bool | None = None, layout: Any = None,
    ) -> None:  # fmt: skip
        self._rename(name)
        self.persistable = check_flag(persistable, "persistable")
        self._type = VarType(type)
        self._dtype = ambient.current().default_dtype if dtype is None else as_dtype(dtype, repr(self._name))
        if stop_gradient is not None:
            self.stop_gradient = stop_gradient
        super().__init__(value, layout)

    def _declare(self, value: Any, layout: Any) -> None:
        if value is None or isinstance(value, SelectedRows):
            if layout is not None:
                raise ValueError(f"{self._name!r} needs a dense value or sp.initializer(init, shape) to take a layout")
            self._shape, self._empty, self._rows = (), True, value
            if value is not None:
                self._type, self._dtype = VarType.SELECTED_ROWS, value.dtype
        else:
            super()._declare(value, layout)
            self._type, self._empty, self._rows, self._box = VarType.DENSE, False, None, None

    def _rename(self, name: str | None) -> None:
        given = check_name(name)
        self._named, self._name = given is not None, given or self._UNNAMED

    _UNNAMED = "Variable"

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        self._rename(name)
        edits.count += 1

    @property
    def clone_info(self) -> CloneInfo:
        copies = list(self._clone_indices or ())
        return CloneInfo(bool(copies), self._cloned_index is not None, copies, self._cloned_index)

    @property
    def type(self) -> VarType:
        return self._type

    @property
    def data(self) -> Any:
        """The `MetaTensor` while lazy, then this rank's slice. Assignment copies into the slice."""
        self._check_home()
        return self._data if self._data is not None else self._meta or self._rows

    @data.setter
    def data(self, value: Any) -> None:
        if self._empty:
            self._declare(value, None)
        elif isinstance(value, MetaTensor):
            self.set_parameter_data(value)
        else:
            self._assign(value)

    @property
    def default_input(self) -> Any:
        """MindSpore's name for `data`."""
        return self.data

    @default_input.setter
    def default_input(self, value: Any) -> None:
        self.data = value

    def set_parameter_data(self, value: Any) -> None:
        if self._empty:
            self._declare(value, None)
        else:
            super().set_parameter_data(value)

    def _follow(self) -> None:
        """Catch up with another library that shares the memory. Collectives call it before they touch `data`."""

    def _refuse_empty(self) -> None:
        if self._empty:
            raise ValueError(f"{self._name!r} has no dense value; assign its `data` or give it an initializer first")

    def init_data(self, layout: Any = None) -> Self:
        self._refuse_empty()
        return super().init_data(layout)

    @property
    def stop_gradient(self) -> bool:
        """True while unset."""
        return self._stop_gradient is not False

    @stop_gradient.setter
    def stop_gradient(self, flag: bool) -> None:
        self._stop_gradient = check_flag(flag, f"stop_gradient of {self._name!r}")

    def suggest_stop_gradient(self, flag: bool) -> None:
        """Set `stop_gradient` only if nobody has."""
        flag = check_flag(flag, f"stop_gradient of {self._name!r}")
        if self._stop_gradient is None:
            self._stop_gradient = flag

    @property
    def requires_grad(self) -> bool:
        """The negation of `stop_gradient`."""
        return not self.stop_gradient

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self._stop_gradient = not check_flag(flag, f"requires_grad (trainable) of {self._name!r}")

    @property
    def trainable(self) -> bool:
        """Paddle's name for `requires_grad`."""
        return self.requires_grad

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        self.requires_grad = flag

    def __repr__(self) -> str:
        state = "no value" if self._empty else self._declaration() + ("" if self.is_init else ", lazy")
        return f"{self.__class__.__name__}({self._name!r}: {state})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array("compute with"), dtype, copy=copy)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)

    def _in_place(self, other: Any) -> Any:
        raise TypeError(f"that would replace {self._name!r} with an array; update its data instead: p.data -= ...")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _in_place

    def _blank(self) -> Any:
        """A shallow copy without what belongs to this object alone."""
        twin = object.__new__(self.__class__)
        twin.__dict__ = self.__dict__.copy()
        twin._cloned_index = twin._clone_indices = None
        return twin

    def _twin(self, name: str, meta: MetaTensor | None = None, layout: Layout | None = None) -> Self:
        """A copy with storage of its own: of the same values, or lazy with `meta` and `layout`."""
        self._check_home()
        self._check_use(Use.READ, "copy")
        twin = self._blank()
        twin._interim = None
        twin._name = name
        if meta is None:
            twin._data, twin._rows = None if self._data is None else self._data.copy(), copy.deepcopy(self._rows)
        else:
            twin._meta, twin._shape, twin._dtype, twin._layout = meta, meta.shape, meta.dtype, layout
            twin._data = twin._box = None
            twin._stream, twin._placed, twin._synced = next_stream(name), False, False
        return twin

    def _link(self, clone: Self) -> Self:
        here = ambient.current()
        clone._cloned_index = here.clones
        self._clone_indices = self._clone_indices or []
        self._clone_indices.append(here.clones)
        here.clones += 1
        return clone

    def clone(self, prefix: str, init: Any = "same") -> Self:
        """`prefix.name`, with the same layout and flags and storage of its own.

        `"same"` gives the same values, lazy or not. Any other `init` gives a lazy clone of the same global shape.
        """
        name = f"{check_prefix(prefix, repr(self._name))}.{self._name}"
        check_name(name)
        if isinstance(init, str) and init == "same":
            return self._link(self._twin(name))
        try:
            meta = initializer(init, self._shape, self._dtype)
        except ValueError as error:
            raise error.__class__(f"cannot clone {self._name!r}: {error}") from None
        return self._link(self._twin(name, meta, self._layout))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Named `<name>_deepcopy_<n>`, as in Paddle."""
        here = ambient.current()
        here.deep_copies += 1
        return self._twin(f"{self._name}_deepcopy_{here.deep_copies - 1}")
