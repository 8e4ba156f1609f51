"""`Parameter`: MindSpore's `Parameter` and Paddle's `EagerParamBase` in one class."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, Self

from shardparam.base.dtypes import float32
from shardparam.base.errors import WrongTypeError, check_flag, check_number
from shardparam.gradients.gradient import Gradient
from shardparam.layout.layout import Layout
from shardparam.layout.placement import Placement
from shardparam.parameters.names import check_name
from shardparam.parameters.policies import Clip, Regularizer, check_clip, check_regularizer
from shardparam.parameters.variable import Variable, new_slice
from shardparam.slices.interim import Use
from shardparam.slices.slice import Slice


def _check_axes(value: Any, what: str) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise WrongTypeError(f"{what} must be a tuple of axis names, not {value!r}")
    return tuple(dict.fromkeys(names))


class Residence(NamedTuple):
    """When a module's weight is whole."""

    axis: str | None = None  # along which it is sharded
    unit: int = 0  # with whose other weights it is fetched
    is_kept: bool = False  # from its forward to its backward, while other units come and go
    fetches: int = 0  # for each micro-batch


class Settings(NamedTuple):
    """What a parameter asks of its optimizer."""

    learning_rate: float = 1.0
    regularizer: Regularizer | None = None
    need_clip: bool = True
    gradient_clip: Clip | None = None
    do_model_average: bool = True


_DEFAULTS = Settings()
# Each setting's check, in their order. `ParamAttr` uses them too.
SETTING_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "learning_rate": functools.partial(check_number, least=0),
    "regularizer": check_regularizer,
    "need_clip": check_flag,
    "gradient_clip": check_clip,
    "do_model_average": check_flag,
}


def _setting(name: str) -> Any:
    check, index = SETTING_CHECKS[name], Settings._fields.index(name)

    def set_it(self: Parameter, value: Any) -> None:
        settings = list(self.settings)
        settings[index] = check(value, f"{name} of {self.slice.name!r}")
        self.settings = Settings._make(settings)
        (self.slice.stands_in_for or self.slice).report(settings=1)

    return property(lambda self: self.settings[index], set_it)


class _OptimizeAttr(MutableMapping[str, float]):
    """Paddle's `{"learning_rate": ...}`, as a view of the parameter."""

    def __init__(self, parameter: Parameter) -> None:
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


class Parameter(Variable):
    """A trainable array of which each rank holds a slice: `data`, with its gradient in `grad`.

    Args:
        default_input: `sp.initializer(...)`, which is lazy, or the global array or a number, which is copied.
        name: it decides the random values, and names the parameter in errors and checkpoints.
        requires_grad: if false, it is frozen. `trainable` is Paddle's name for the same.
        layerwise_parallel: if true, every rank has a copy of its own, which is never averaged with the others.
        layout: how it is split, from `mesh.layout(...)`. By default every rank holds all of it.
        learning_rate: a factor on the optimizer's rate. `optimize_attr={"learning_rate": ...}` sets it too.
        regularizer: `sp.L1Decay` or `sp.L2Decay`, in place of the optimizer's.
        need_clip: if false, its gradient is never clipped.
        gradient_clip: a clip in place of the optimizer's.
        do_model_average: whether `EMA` and `ModelAverage` cover it.
        partial_grad: the mesh axes along which the ranks' gradients are parts of a sum, to be added and not averaged.
        routed: the mesh axes that split it although their ranks have different samples, as with experts.
    """

    __slots__ = ("gradient",)
    gradient: Gradient
    settings = _DEFAULTS
    residence: Residence | None = None  # of a PyTorch module's weight, for `summary`
    persistable = True
    _UNNAMED = "Parameter"
    _stop_gradient = False  # it is always set, so no suggestion is taken

    learning_rate = _setting("learning_rate")
    regularizer = _setting("regularizer")
    need_clip = _setting("need_clip")
    gradient_clip = _setting("gradient_clip")
    do_model_average = _setting("do_model_average")

    def __init__(
        self,
        default_input: Any,
        name: str | None = None,
        requires_grad: bool = True,
        layerwise_parallel: bool = False,
        *,
        layout: Any = None,
        learning_rate: float = _DEFAULTS.learning_rate,
        regularizer: Any = None,
        need_clip: bool = True,
        gradient_clip: Any = None,
        do_model_average: bool = True,
        partial_grad: tuple[str, ...] = (),
        trainable: bool | None = None,
        optimize_attr: Mapping[str, float] | None = None,
        routed: tuple[str, ...] = (),
    ) -> None:
        self.slice = new_slice(check_name(name), self._UNNAMED, float32)
        self.gradient = Gradient(self.slice)
        if requires_grad is not True:
            self.requires_grad = requires_grad
        if trainable is not None:
            if trainable is True and not requires_grad:
                raise ValueError(f"{self.name!r} is given requires_grad=False and trainable=True; they are one flag")
            self.trainable = trainable
        if layerwise_parallel is not False:
            self.layerwise_parallel = layerwise_parallel
        given = (learning_rate, regularizer, need_clip, gradient_clip, do_model_average)
        if not all(map(operator.is_, given, _DEFAULTS, strict=False)):
            for setting, value in zip(Settings._fields, given):
                setattr(self, setting, value)
        if optimize_attr is not None:
            self.optimize_attr = optimize_attr
            if learning_rate not in (1.0, self.learning_rate):
                raise ValueError(f"{self.name!r} is given two rates; pass learning_rate or optimize_attr, not both")
        if type(default_input) is tuple and self.requires_grad and all(type(n) is int for n in default_input):
            raise WrongTypeError(
                f"{self.name!r} takes a value, and {default_input} looks like a shape; "
                f"write sp.initializer('zeros', {default_input}), or pass an array"
            )
        self.slice.declare(default_input, layout)  # unlike a variable, it always has a dense value
        if partial_grad != ():
            self.partial_grad = partial_grad
        if routed != ():
            self.routed = routed

    @property
    def grad(self) -> Any:
        """`None`, or the gradient of this rank's slice: an array or `SelectedRows`. A reduced one is read-only."""
        return self.gradient.total()

    @grad.setter
    def grad(self, value: Any) -> None:
        self.gradient.assign(value)

    def accumulate_grad(self, gradient: Any) -> None:
        """Add to `grad`, keeping no reference to `gradient`."""
        self.gradient.add(gradient)

    def zero_grad(self) -> None:
        """Set `grad` to `None`."""
        self.gradient.clear()

    @property
    def stop_gradient(self) -> bool:
        """Whether it is frozen."""
        return self.gradient.is_frozen

    @stop_gradient.setter
    def stop_gradient(self, flag: bool) -> None:
        self.gradient.freeze(check_flag(flag, f"stop_gradient of {self.name!r}"))

    @property
    def layerwise_parallel(self) -> bool:
        """Every rank owns its copy: it is never broadcast, and its gradient is neither summed nor divided."""
        return self.slice.placement.layerwise

    @layerwise_parallel.setter
    def layerwise_parallel(self, flag: bool) -> None:
        if check_flag(flag, f"layerwise_parallel of {self.name!r}") != self.layerwise_parallel:
            self._relate_copies(layerwise=bool(flag))

    def _relate_copies(self, **change: Any) -> None:
        placement = self.slice.placement._replace(**change)
        self._check_named_axes(placement)
        self.slice.check_use(Use.READ, "change")
        self.slice.place(placement, self.slice.array)

    @property
    def optimize_attr(self) -> Any:
        return _OptimizeAttr(self)

    @optimize_attr.setter
    def optimize_attr(self, attr: Mapping[str, float]) -> None:
        if not isinstance(attr, Mapping) or set(attr) != {"learning_rate"}:
            raise WrongTypeError(f"optimize_attr of {self.name!r} must be {{'learning_rate': number}}, not {attr!r}")
        self.learning_rate = attr["learning_rate"]

    @property
    def partial_grad(self) -> tuple[str, ...]:
        """The axes along which replicas hold parts of a sum, which are added and not averaged."""
        return self.slice.placement.partial

    @partial_grad.setter
    def partial_grad(self, axes: Any) -> None:
        self._relate_copies(partial=_check_axes(axes, f"partial_grad of {self.name!r}"))

    @property
    def routed(self) -> tuple[str, ...]:
        """The axes that split it although their ranks have different samples, as with experts and large tables."""
        return self.slice.placement.routed

    @routed.setter
    def routed(self, axes: Any) -> None:
        self._relate_copies(routed=_check_axes(axes, f"routed of {self.name!r}"))

    def _check_named_axes(self, placement: Placement) -> None:
        layout = placement.layout
        for option, names, must_split in ("partial_grad", placement.partial, False), ("routed", placement.routed, True):
            if not names:
                continue
            what = f"{option}={names} of {self.name!r}"
            if layout is None or layout.axis_names is None:
                entries = [repr(names[0]) if must_split and not dim else "None" for dim in range(self.ndim)]
                raise ValueError(f"{what} needs a layout from a mesh, such as mesh.layout({', '.join(entries)})")
            axes = layout.split_axes if must_split else layout.replica_axes
            if not set(names) <= {layout.axis_names[axis] for axis in axes}:
                verb = "split" if must_split else "do not split"
                raise ValueError(f"{what} must name axes of {layout.axis_names} that {verb} the parameter")
        if placement.routed and placement.layerwise:
            raise ValueError(f"{self.name!r} cannot be both routed and layerwise_parallel, which is never reduced")

    def _moved_to(self, layout: Layout | None) -> Placement:
        new = super()._moved_to(layout)
        if layout != self.layout and self.grad is not None:
            raise ValueError(f"cannot move {self.name!r} to {layout} while it has a gradient; step or zero_grad first")
        self._check_named_axes(new)
        return new

    def with_slice(self, slice: Slice, linked: bool = False) -> Self:
        twin = super().with_slice(slice, linked)
        twin.use_gradient(Gradient(slice, self.gradient.is_frozen))
        return twin

    def use_gradient(self, gradient: Gradient) -> None:
        """Keeps `grad` in another object, as one that a library fills, or a block's."""
        self.gradient = gradient
