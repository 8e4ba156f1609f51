"""`Parameter`: MindSpore's `Parameter` and Paddle's `EagerParamBase` in one class."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from shardparam.base.errors import WrongTypeError, check_flag, check_number
from shardparam.gradients.gradient import Differentiable
from shardparam.layout.layout import Layout
from shardparam.parameters.policies import check_clip, check_regularizer
from shardparam.slices.slice import Sharded, edits


def _check_axes(value: Any, what: str) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise WrongTypeError(f"{what} must be a tuple of axis names, not {value!r}")
    return tuple(dict.fromkeys(names))


_UNIT_RATE = 1.0
# Each setting's check and default. `ParamAttr` shares them.
SETTINGS: dict[str, tuple[Callable[[Any, str], Any], Any]] = {
    "learning_rate": (functools.partial(check_number, least=0), _UNIT_RATE),
    "regularizer": (check_regularizer, None),
    "need_clip": (check_flag, True),
    "gradient_clip": (check_clip, None),
    "do_model_average": (check_flag, True),
}
_DEFAULTS = tuple(default for _, default in SETTINGS.values())


def _setting(name: str) -> Any:
    check = SETTINGS[name][0]

    def set_it(self: "Parameter", value: Any) -> None:
        self._settings = {**self._settings, name: check(value, f"{name} of {self._name!r}")}  # clones share the old
        edits.count += 1

    return property(lambda self: self._settings[name], set_it)


class _OptimizeAttr(MutableMapping[str, float]):
    """Paddle's `{"learning_rate": ...}`, as a view of the parameter."""

    def __init__(self, parameter: "Parameter") -> None:
        self._parameter = parameter

    def __getitem__(self, key: str) -> float:
        return {"learning_rate": self._parameter.learning_rate}[key]

    def __setitem__(self, key: str, value: float) -> None:
        self._parameter.optimize_attr = {key: value}

    def __delitem__(self, key: str) -> None:
        raise TypeError("optimize_attr always has a learning_rate")

    def __iter__(self) -> Iterator[str]:
        return iter(["learning_rate"])

    def __len__(self) -> int:
        return 1

    def __repr__(self) -> str:
        return repr(dict(self))


class Parameter(Differentiable):
    """A trainable array of which each rank holds a slice.

    `default_input` is a `MetaTensor`, or the global array or a number, which is copied.
    """

    _UNNAMED = "Parameter"
    persistable = True
    _partial_grad: tuple[str, ...] = ()
    _settings: Mapping[str, Any] = dict(zip(SETTINGS, _DEFAULTS))

    learning_rate = _setting("learning_rate")
    regularizer = _setting("regularizer")
    need_clip = _setting("need_clip")
    gradient_clip = _setting("gradient_clip")
    do_model_average = _setting("do_model_average")

    def __init__(
        self, default_input: Any, name: str | None = None, requires_grad: bool = True,
        layerwise_parallel: bool = False, *, layout: Any = None, learning_rate: float = _UNIT_RATE,
        regularizer: Any = None, need_clip: bool = True, gradient_clip: Any = None, do_model_average: bool = True,
        partial_grad: tuple[str, ...] = (), trainable: bool | None = None,
        optimize_attr: Mapping[str, float] | None = None,
    ) -> None:  # fmt: skip
        self._rename(name)
        self._stop_gradient = False
        if requires_grad is not True:
            self.requires_grad = requires_grad
        if trainable is not None:
            if trainable is True and not requires_grad:
                raise ValueError(f"{self._name!r} is given requires_grad=False and trainable=True; they are one flag")
            self.trainable = trainable
        if layerwise_parallel is not False:
            self._layerwise = check_flag(layerwise_parallel, f"layerwise_parallel of {self._name!r}")
        given = (learning_rate, regularizer, need_clip, gradient_clip, do_model_average)
        if not all(map(operator.is_, given, _DEFAULTS)):
            self._settings = {
                setting: check(value, f"{setting} of {self._name!r}")
                for (setting, (check, _)), value in zip(SETTINGS.items(), given)
            }
        if optimize_attr is not None:
            self.optimize_attr = optimize_attr
            if learning_rate not in (1.0, self.learning_rate):
                raise ValueError(f"{self._name!r} is given two rates; pass learning_rate or optimize_attr, not both")
        if type(default_input) is tuple and self.requires_grad and all(type(n) is int for n in default_input):
            raise WrongTypeError(
                f"{self._name!r} takes a value, and {default_input} looks like a shape; "
                f"write sp.initializer('zeros', {default_input}), or pass an array"
            )
        Sharded.__init__(self, default_input, layout)  # unlike a variable, it always has a dense value
        if partial_grad != ():
            self.partial_grad = partial_grad

    _declare = Sharded._declare

    @property
    def layerwise_parallel(self) -> bool:
        """Every rank owns its copy: it is never broadcast, and its gradient is neither summed nor divided."""
        return self._layerwise

    @layerwise_parallel.setter
    def layerwise_parallel(self, flag: bool) -> None:
        if check_flag(flag, f"layerwise_parallel of {self._name!r}") != self._layerwise:
            self._layerwise, self._synced = bool(flag), False
        edits.count += 1

    @property
    def optimize_attr(self) -> Any:
        return _OptimizeAttr(self)

    @optimize_attr.setter
    def optimize_attr(self, attr: Mapping[str, float]) -> None:
        if not isinstance(attr, Mapping) or set(attr) != {"learning_rate"}:
            raise WrongTypeError(f"optimize_attr of {self._name!r} must be {{'learning_rate': number}}, not {attr!r}")
        self.learning_rate = attr["learning_rate"]

    @property
    def partial_grad(self) -> tuple[str, ...]:
        """The axes along which replicas hold parts of a sum, which are added and not averaged."""
        return self._partial_grad

    @partial_grad.setter
    def partial_grad(self, axes: Any) -> None:
        names = _check_axes(axes, f"partial_grad of {self._name!r}")
        self._partial_axes(names, self._layout)
        self._partial_grad = names
        edits.count += 1

    def _partial_axes(self, names: tuple[str, ...], layout: Layout | None) -> tuple[int, ...]:
        if not names:
            return ()
        what = f"partial_grad={names} of {self._name!r}"
        if layout is None or layout.axis_names is None:
            raise ValueError(
                f"{what} needs a layout from a mesh, such as mesh.layout({', '.join(['None'] * len(self._shape))})"
            )
        if not set(names) <= {layout.axis_names[axis] for axis in layout.replica_axes}:
            raise ValueError(f"{what} must name axes of {layout.axis_names} that do not split the parameter")
        return layout.axes_named(names)

    def _check_movable(self, layout: Layout | None) -> None:
        super()._check_movable(layout)
        self._partial_axes(self._partial_grad, layout)

    def _declaration(self) -> str:
        return super()._declaration() + (f", partial_grad={self._partial_grad}" if self._partial_grad else "")
