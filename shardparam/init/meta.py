"""`MetaTensor`: a shape, a dtype and a recipe, with no memory."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from shardparam.base.dtypes import as_dtype
from shardparam.base.errors import WrongTypeError
from shardparam.init import distributions as random
from shardparam.init.initializer import Constant, FromArray, Identity, Initializer, One, Zero
from shardparam.layout.boxes import Shape, as_shape

_BY_NAME: dict[str, Initializer] = {
    "zeros": Zero(),
    "ones": One(),
    "identity": Identity(),
    "uniform": random.Uniform(),
    "normal": random.Normal(),
    "truncated_normal": random.TruncatedNormal(),
    "xavier_uniform": random.XavierUniform(),
    "xavier_normal": random.XavierNormal(),
    "he_uniform": random.HeUniform(),
    "he_normal": random.HeNormal(),
    "variance_scaling": random.VarianceScaling(),
}
_BY_SPELLING = {name.replace("_", ""): init for name, init in _BY_NAME.items()} | {"zero": Zero(), "one": One()}


@dataclass(frozen=True, eq=False)
class MetaTensor:
    """An array that has not been made yet: its `shape`, its `dtype`, and the initializer `init` that will fill it."""

    init: Initializer
    shape: Shape
    dtype: np.dtype
    _FIX = "call init_data() on its parameter or ParameterTuple first"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WrongTypeError(f"this {self.dtype} {self.shape} MetaTensor has no values yet; {self._FIX}")

    __array__ = __getitem__ = __setitem__ = __iter__ = __float__ = __neg__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse

    def __getattr__(self, name: str) -> Any:
        hint = f"; {self._FIX}" if hasattr(np.ndarray, name) else ""
        raise AttributeError(f"a MetaTensor has no {name!r}{hint}")


def as_initializer(init: Any) -> Initializer:
    """An initializer from a name, a number, an array or itself."""
    if isinstance(init, Initializer):
        return init
    if isinstance(init, str):
        if (named := _BY_NAME.get(init) or _BY_SPELLING.get(init.lower().replace("_", ""))) is None:
            raise ValueError(f"there is no initializer {init!r}; use one of {', '.join(_BY_NAME)}, or PerShard")
        return named
    if isinstance(init, MetaTensor):
        return init.init
    if isinstance(init, numbers.Real | np.generic):
        return Constant(init)  # type: ignore[arg-type]
    if isinstance(init, type) and issubclass(init, Initializer):
        raise WrongTypeError(f"pass an initializer, not its class: write {init.__name__}()")
    if isinstance(init, list | tuple) or hasattr(init, "__array__") or hasattr(init, "__dlpack__"):
        return FromArray(init)
    hint = "; wrap a function in sp.init.PerShard" if callable(init) else ""
    raise WrongTypeError(f"an initializer is a name, a number, an array or one of sp.init, not {init!r}{hint}")


def initializer(init: Any, shape: Any = None, dtype: Any = np.float32) -> MetaTensor:
    """Declare a global array without making it, as the value of a `Parameter`.

    Args:
        init: a name such as "normal" or "xavier_uniform", a number, an array, or an initializer from `sp.init`.
        shape: of the whole array. It may be left out for an array.
        dtype: a float dtype, or for constants and arrays an integer or bool one.
    """
    recipe = as_initializer(init)
    if shape is None and not isinstance(init, Initializer):
        shape = recipe.array.shape if isinstance(recipe, FromArray) else getattr(init, "shape", None)
    shape, dtype = as_shape(shape, "the initializer"), as_dtype(dtype, "the initializer")
    recipe.check(shape, dtype)
    return MetaTensor(recipe, shape, dtype)
