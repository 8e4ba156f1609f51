"""What an initializer is, and those that draw no counter-based values."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardparam.base import allocation
from shardparam.base.casts import check_values
from shardparam.base.dtypes import FLOATS, as_array, as_global_array
from shardparam.base.errors import WrongTypeError, check_integer
from shardparam.init.streams import mix
from shardparam.layout.boxes import Box, Shape, shape_of, view_of


class Site(NamedTuple):
    """What an initializer knows of the global array whose box it fills."""

    shape: Shape
    dtype: np.dtype
    key: int = 0
    slice_index: int = 0

    @property
    def shard_seed(self) -> int:
        return mix(self.key, "shard", self.slice_index)


def _own_copy(made: Any, shape: Shape, dtype: np.dtype, maker: str) -> np.ndarray:
    values = as_array(made, f"the result of {maker}")
    if values.shape != shape:
        raise ValueError(f"{maker} returned shape {values.shape}; it must return slice_shape {shape}")
    check_values(values, dtype, "the parameter")
    return allocation.copied(values, dtype)


class Initializer:
    """An immutable recipe for any box of a global array. It is no `ABC`, whose `isinstance` is several times slower."""

    seed: int | None = None
    source: str = ""  # for values from a checkpoint, what tells that save from another
    # Whether a parameter may keep the recipe after using it. Those that hold memory or files are let go.
    light: ClassVar[bool] = True
    keyed: ClassVar[bool] = True  # whether it needs a site's key and slice index

    def make(self, site: Site, box: Box) -> np.ndarray:
        """The values of `box`."""
        raise WrongTypeError(f"{type(self).__name__} defines no `make`; for NumPy code of your own, use PerShard")

    def values(self, site: Site, box: Box) -> np.ndarray:
        """What `make` returns, as an array that kernels may write to. A user's class may return anything."""
        made = self.make(site, box)
        if type(self).make.__module__.startswith("shardparam."):
            return made
        return _own_copy(made, shape_of(box), site.dtype, f"{type(self).__name__}.make")

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        """Raise if the recipe cannot make such an array."""

    @functools.cached_property
    def signature(self) -> str:
        """What ranks must agree on: everything but the seed, which they take from rank 0."""
        names: list[str] = [item.name for item in dataclasses.fields(self)] if dataclasses.is_dataclass(self) else []
        shown = [f"{name}={getattr(self, name)!r}" for name in names if name not in ("seed", "fn")]
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True)
class Seeded(Initializer):
    """An initializer whose own `seed`, if given, stands in for that of `set_seed`."""

    seed: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.seed is not None:
            self.__dict__["seed"] = check_integer(self.seed, "an initializer's seed")


@dataclass(frozen=True)
class Constant(Initializer):
    """Gives every element one `value`."""

    value: float = 0
    keyed = False

    def __post_init__(self) -> None:
        value = as_array(self.value, "Constant")
        if value.ndim:
            raise WrongTypeError("Constant takes one number; pass an array itself as the initializer")
        self.__dict__["value"] = value.item()

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        if dtype in FLOATS:
            if abs(self.value) > 60000:  # below that, every float holds it
                check_values(np.array(float(self.value)), dtype, "the Constant's array")
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not (low <= self.value <= high and self.value == int(self.value)):
                raise ValueError(f"{dtype} cannot hold {self.value}; use a float dtype or another value")

    def make(self, site: Site, box: Box) -> np.ndarray:
        out = allocation.zeros(shape_of(box), site.dtype)
        if repr(self.value) not in ("0", "0.0"):
            out[...] = self.value
        return out


@dataclass(frozen=True)
class Zero(Constant):
    """Fills with zeros."""

    value: float = field(default=0, init=False, repr=False)


@dataclass(frozen=True)
class One(Constant):
    """Fills with ones."""

    value: float = field(default=1, init=False, repr=False)


@dataclass(frozen=True)
class Identity(Initializer):
    """Ones on the diagonal of a matrix, which need not be square."""

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        if len(shape) != 2:
            raise ValueError(f"Identity needs a shape of 2 dims, not {shape}")

    def make(self, site: Site, box: Box) -> np.ndarray:
        rows, columns = shape_of(box)
        return np.eye(rows, columns, box[0].start - box[1].start, site.dtype)


@dataclass(frozen=True)
class PerShard(Seeded):
    """MindSpore's scheme: `fn(rng, slice_shape)` draws each slice from a generator seeded by the slice's index.

    Replicas agree and shards differ, but the values depend on the layout.
    """

    fn: Callable[[Any, Shape], Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.fn):
            raise WrongTypeError(f"PerShard takes a function of (rng, slice_shape), not {self.fn!r}")

    def make(self, site: Site, box: Box) -> np.ndarray:
        shape = shape_of(box)
        return _own_copy(
            self.fn(np.random.default_rng(site.shard_seed), shape), shape, site.dtype, "PerShard's function"
        )


class FromArray(Initializer):
    """A global array that is already in memory. It takes a copy."""

    light = False

    def __init__(self, value: Any) -> None:
        self.array = np.array(as_global_array(value, "an initializer"))

    def __repr__(self) -> str:
        return f"FromArray({self.array.dtype} {self.array.shape})"

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        if self.array.shape != shape:
            raise ValueError(f"the array has shape {self.array.shape}, not {shape}; pass the whole, global array")
        check_values(self.array, dtype, "the dtype")

    def make(self, site: Site, box: Box) -> np.ndarray:
        return allocation.copied(view_of(self.array, box), site.dtype)
