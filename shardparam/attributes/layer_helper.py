"""`LayerHelper`: makes a layer's parameters and variables, with Paddle's precedence and names."""

from collections import Counter
from typing import Any

import numpy as np

from shardparam.attributes.param_attr import ParamAttr, WeightNormParamAttr
from shardparam.attributes.weight_norm import WeightNorm
from shardparam.base import ambient
from shardparam.base.dtypes import FLOATS
from shardparam.base.errors import WrongTypeError, check_flag
from shardparam.init.distributions import XavierUniform
from shardparam.init.initializer import FromArray, Zero
from shardparam.init.meta import MetaTensor, as_initializer, initializer
from shardparam.parameters.names import check_name
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.variable import Variable, VarType


def set_global_initializer(weight_init: Any, bias_init: Any = None) -> None:
    """Set this rank's `weight_init` and `bias_init`, for the parameters whose attr has none. `None` clears one."""
    weight, bias = (None if init is None else as_initializer(init) for init in (weight_init, bias_init))
    ambient.current().set_global_initializers(weight, bias)


def _meta(name: str, init: Any, shape: Any, dtype: Any) -> MetaTensor:
    try:
        return initializer(init, shape, ambient.current().default_dtype if dtype is None else dtype)
    except ValueError as error:
        raise type(error)(f"cannot make {name!r}: {error}") from None


class LayerHelper:
    """Paddle's maker of a layer's lazy parameters, which it collects in `parameters`.

    Args:
        name: starts the parameters' names: `<name>.w_0`, `<name>.b_0` and so on.
        layer_type: a label of your own.
    """

    def __init__(self, name: str, layer_type: str | None = None) -> None:
        if (checked := check_name(name)) is None:
            raise ValueError("a LayerHelper needs a name, such as 'fc'")
        self._name, self._layer_type = checked, layer_type
        self._counts: Counter[str] = Counter()
        self._variables: dict[str, Variable] = {}  # parameters, global variables and whatever else persists
        self._tuple = ParameterTuple()

    @property
    def name(self) -> str:
        return self._name

    @property
    def layer_type(self) -> str | None:
        return self._layer_type

    @property
    def parameters(self) -> ParameterTuple:
        """All that persists, in the order made."""
        kept = tuple(v for v in self._variables.values() if v.persistable)
        if kept != self._tuple:  # the same tuple keeps its plans
            self._tuple = ParameterTuple(kept)
        return self._tuple

    def _next_name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{self._name}.{kind}_{self._counts[kind] - 1}"

    def _register(self, *variables: Variable) -> None:
        for v in variables:
            if v.name in self._variables:
                raise ValueError(
                    f"the helper {self._name!r} has already made {v.name!r}; choose another name, "
                    "or use the same object again to share it"
                )
        self._variables.update((v.name, v) for v in variables)

    def create_parameter(
        self,
        attr: Any,
        shape: Any,
        dtype: Any = None,
        is_bias: bool = False,
        default_initializer: Any = None,
        stop_gradient: bool = False,
    ) -> Any:
        """A lazy `Parameter`; a `WeightNorm` for a weight-norm attr; or `None` if `attr` is False.

        The initializer is the attr's, else the global one, else `default_initializer`, else Xavier or zero.
        """
        attr, is_bias = ParamAttr.to_attr(attr), check_flag(is_bias, "is_bias")
        if not attr:
            return None
        if isinstance(attr, list):
            raise WrongTypeError(f"create_parameter takes one attr, not a list of {len(attr)}; call it once for each")
        name = attr.name or self._next_name("b" if is_bias else "w")
        fallback = Zero() if is_bias else XavierUniform()
        choices = (attr.initializer, ambient.current().global_initializers[is_bias], default_initializer, fallback)
        meta = _meta(name, next(init for init in choices if init is not None), shape, dtype)
        options = attr.options() | {"trainable": not check_flag(stop_gradient, "stop_gradient") and attr.trainable}
        if not isinstance(attr, WeightNormParamAttr):
            made = Parameter(meta, name, **options)
            self._register(made)
            return made
        if meta.dtype not in FLOATS:
            raise WrongTypeError(f"the weight norm of {name!r} needs a float dtype, not {meta.dtype}")
        norm = WeightNorm(name, meta, attr.dim, options)
        self._register(norm.g, norm.v)
        return norm

    def _variable(
        self,
        name: str | None = None,
        shape: Any = None,
        dtype: Any = None,
        persistable: bool = False,
        stop_gradient: bool | None = None,
        type: str = VarType.DENSE,
        layout: Any = None,
    ) -> Variable:
        name = check_name(name) or self._next_name("tmp")
        value = None if shape is None or type != VarType.DENSE else _meta(name, "zeros", shape, dtype)
        return Variable(
            value, name, dtype=dtype, persistable=persistable, type=type, stop_gradient=stop_gradient, layout=layout
        )

    def create_variable(self, name: str | None = None, *args: Any, **options: Any) -> Variable:
        """A variable, from `name`, `shape`, `dtype`, `persistable`, `stop_gradient`, `type` and `layout`.

        With a shape it is lazy and zero; without, it has no value yet. The helper keeps it only if it persists.
        """
        made = self._variable(name, *args, **options)
        if made.persistable:
            self._register(made)
        return made

    def create_global_variable(self, persistable: bool = False, **options: Any) -> Variable:
        """As `create_variable`, but the helper always keeps it, for `create_or_get_global_variable`."""
        made = self._variable(persistable=persistable, **options)
        self._register(made)
        return made

    def create_or_get_global_variable(self, name: str, **options: Any) -> tuple[Variable, bool]:
        """The helper's variable of this name, and whether it is new."""
        found = self._variables.get(check_name(name) or "")
        if found is None:
            return self.create_global_variable(name=name, **options), True
        return found, False

    def create_variable_for_type_inference(
        self, dtype: Any, stop_gradient: bool = False, shape: Any = None
    ) -> Variable:
        """A temporary, `<name>.tmp_<n>`."""
        return self._variable(None, shape, dtype, stop_gradient=stop_gradient)

    def set_variable_initializer(self, var: Variable, initializer: Any) -> None:
        """Give a variable its values: lazily, or at once if it is already in memory."""
        init = as_initializer(initializer)
        if var.slice.is_empty and not isinstance(init, FromArray):
            raise ValueError(f"{var.name!r} has no shape to initialize; make it with shape=...")
        shape = init.array.shape if var.slice.is_empty and isinstance(init, FromArray) else var.shape
        var.set_parameter_data(_meta(var.name, init, shape, var.dtype))

    def to_variable(self, value: Any, name: str | None = None) -> Variable:
        """A temporary that holds a copy of an array. A variable passes through."""
        if isinstance(value, Variable):
            return value
        if not isinstance(value, np.ndarray):
            raise WrongTypeError(
                f"to_variable takes an ndarray or a Variable, not {type(value).__name__}; use np.asarray"
            )
        return Variable(value, check_name(name) or self._next_name("tmp"), stop_gradient=True)
