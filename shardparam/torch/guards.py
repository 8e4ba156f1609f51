"""Weights that must not be used just now: they have no values yet, or only a part of them.

A guarded weight stays the same object, so ties and references hold. Only its class changes, to one that answers
questions such as `shape` and refuses all else. Without a reason it has its own class again, and costs nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardparam.torch.internals import ignoring_subclasses

_GUARD = "shardparam_guard"
_SHOW_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}  # the properties that do
_BLIND = {
    "size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "storage_offset", "is_contiguous",
    "is_floating_point", "is_complex", "is_signed", "is_inference", "is_shared", "get_device", "requires_grad_",
    "register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type", "__len__", "__hash__",
    "__dir__",
}  # fmt: skip
_MAKE_OTHERS = {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor", "empty_like", "zeros_like", "ones_like"}
_CONVERT = {"to", "cpu", "type", "type_as", "float", "double", "half", "bfloat16"}


def name_of(function: Any) -> str:
    """For a property's getter or setter, the property's."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def is_blind(function: Any) -> bool:
    """Whether a function of PyTorch's neither reads nor writes the values of its tensors, nor hands them out."""
    name = name_of(function)
    return name in _BLIND or (getattr(function, "__name__", "") in ("__get__", "__set__") and name not in _SHOW_VALUES)


class Guard:
    def __init__(self, tensor: Any) -> None:
        self.name = "a weight"
        self.link: Any = None  # of a module that is split
        self.reasons: dict[str, str] = {}  # by kind; each follows "cannot use <name>"
        self.gradient: Any = None  # ours, where that and not the tensor's own is what `grad` should stand for
        self.copy: Callable[[Any], Any] | None = None  # makes the weight's deep copy, where there can be one
        self._plain = type(tensor)
        setattr(tensor, _GUARD, self)

    @classmethod
    def of(cls, tensor: Any) -> "Guard":
        return find_guard(tensor) or cls(tensor)

    def block(self, tensor: Any, kind: str, reason: str) -> None:
        self.reasons[kind], tensor.__class__ = reason, _guarded_class(self._plain)  # type: ignore[arg-type]

    def lift(self, tensor: Any, kind: str) -> str | None:
        """Drop a reason, and return it."""
        reason = self.reasons.pop(kind, None)
        if not self.reasons:
            tensor.__class__ = self._plain
        return reason

    def remove(self, tensor: Any) -> None:
        tensor.__class__ = self._plain
        delattr(tensor, _GUARD)

    def refusal(self, name: str) -> RuntimeError:
        first = next((self.reasons[kind] for kind in ("lazy", "shard") if kind in self.reasons), None)
        return RuntimeError(f"cannot use {self.name} (in {name}) {first or next(iter(self.reasons.values()))}")


def find_guard(tensor: Any) -> Guard | None:
    return vars(tensor).get(_GUARD)


_GRAD = torch.Tensor.grad


def own_grad(tensor: Any) -> Any:
    """What PyTorch keeps, whatever a guard shows."""
    if not isinstance(tensor, _Guarded):
        return tensor.grad
    with ignoring_subclasses():
        return _GRAD.__get__(tensor)


def set_own_grad(tensor: Any, grad: Any) -> None:
    if not isinstance(tensor, _Guarded):
        tensor.grad = grad
        return
    with ignoring_subclasses():
        _GRAD.__set__(tensor, grad)


def _changes_nothing(tensor: Any, function: Any, args: Any, kwargs: Any) -> bool:
    """As `module.to("cpu")`, which converts each weight to itself and assigns that to its `data`."""
    if name_of(function) == "data":
        return len(args) == 2 and args[1] is tensor
    with ignoring_subclasses():
        sample = torch.empty(0, dtype=tensor.dtype)
        return name_of(function) in _CONVERT and args[0] is tensor and function(sample, *args[1:], **kwargs) is sample


class _Guarded:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        with ignoring_subclasses():
            # In `x.type_as(weight)` only the weight's dtype counts.
            is_model = name in ("type_as", "to") and not isinstance(args[0], _Guarded)
            if is_blind(function) or name in _MAKE_OTHERS or is_model:
                return function(*args, **kwargs)
            flat = [item for given in (*args, *kwargs.values()) for item in _items(given)]
            tensor = next(item for item in flat if isinstance(item, _Guarded))
        if _changes_nothing(tensor, function, args, kwargs):
            return None if name == "data" else tensor
        raise vars(tensor)[_GUARD].refusal(name)

    @property
    def grad(self) -> Any:
        guard = vars(self)[_GUARD]
        if guard.gradient is None:
            return own_grad(self)
        return None if guard.gradient.total() is None else _ScatteredGrad.standing_for(guard)

    @grad.setter
    def grad(self, grad: Any) -> None:
        guard = vars(self)[_GUARD]
        if guard.gradient is None:
            set_own_grad(self, grad)
        elif grad is None:
            guard.gradient.clear()
        else:
            raise guard.refusal("the assignment of grad")

    def __repr__(self) -> str:
        tensor: Any = self
        return f"Parameter({tuple(tensor.shape)}, {tensor.dtype}, values held by shardparam)"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        guard = vars(self)[_GUARD]
        if guard.copy is None:
            raise guard.refusal("deepcopy")
        return memo.setdefault(id(self), guard.copy(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise vars(self)[_GUARD].refusal("pickle")


def _items(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


@functools.cache
def _guarded_class(plain: type) -> type:
    members = {name: vars(_Guarded)[name] for name in ("__torch_function__", "grad", "__repr__", "__deepcopy__")}
    return type(f"Guarded{plain.__name__}", (plain, _Guarded), members | {"__reduce_ex__": _Guarded.__reduce_ex__})


class _ScatteredGrad(torch.Tensor):
    """What a sharded weight shows as `grad`: enough for `zero_grad`. Clipping it would see one rank's part only."""

    guard: Guard

    @staticmethod
    def standing_for(guard: Guard) -> "_ScatteredGrad":
        grad = torch.empty(0).as_subclass(_ScatteredGrad)
        grad.guard = guard
        return grad

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_blind(function):
            with ignoring_subclasses():
                return function(*args, **(kwargs or {}))
        grad = next(item for given in args for item in _items(given) if isinstance(item, cls))
        if name_of(function) == "zero_":
            return grad.guard.gradient.clear()
        raise RuntimeError(
            f"cannot use the gradient of {grad.guard.name} (in {name_of(function)}), which is split over the ranks; "
            "clip with the optimizer's grad_clip=, and read this rank's part as params[name].grad"
        )
