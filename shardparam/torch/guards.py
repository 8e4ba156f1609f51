"""`Guard`: decides what the program sees of a weight, by giving the tensor another class.

The weight stays the same object, so ties and references hold. A *tracked* class only stands in for `grad`. A *guarded*
one also sees every use of the values: it waits if they are on their way, and refuses if there are none or too few.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardparam.torch.internals import ignoring_subclasses, tree_leaves

_GUARD = "shardparam_guard"
_SHOW_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}  # the properties that do
_BLIND = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "storage_offset", "is_contiguous"),
    *("is_floating_point", "is_complex", "is_signed", "is_inference", "is_shared", "get_device", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
    *("__len__", "__hash__", "__dir__"),
}
MAKE_OTHERS = {
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
_CONVERT = {"to", "cpu", "type", "type_as", "float", "double", "half", "bfloat16"}


def name_of(function: Any) -> str:
    """For a property's getter or setter, the property's."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def is_blind(function: Any) -> bool:
    """Whether a function of PyTorch's neither reads nor writes the values of its tensors, nor hands them out."""
    name = name_of(function)
    return name in _BLIND or (getattr(function, "__name__", "") in ("__get__", "__set__") and name not in _SHOW_VALUES)


def changes_nothing(tensor: Any, function: Any, args: Any, kwargs: Any) -> bool:
    """As `module.to("cpu")`, which converts each weight to itself and assigns that to its `data`."""
    name = name_of(function)
    if name == "data":
        return len(args) == 2 and args[1] is tensor
    if name not in _CONVERT or not args or args[0] is not tensor or kwargs.get("copy"):
        return False
    with ignoring_subclasses():
        # PyTorch takes "cpu:0" for another device than "cpu", and would copy.
        sample = torch.empty((1,) * tensor.dim(), dtype=tensor.dtype)
        converted = function(sample, *args[1:], **kwargs)
        is_alike = isinstance(converted, torch.Tensor) and (converted.dtype, converted.is_cpu) == (sample.dtype, True)
        return is_alike and not any(arg is True for arg in args[3:])


class Guard:
    """What is known of one weight: why it cannot be used just now, and what stands for its gradient."""

    def __init__(self, tensor: Any) -> None:
        self.name = "a weight"
        self.link: Any = None  # of a module that is split
        self.reasons: dict[str, str] = {}  # by kind; each follows "cannot use <name>"
        self.gradient: Any = None  # the `WeightGradient` that stands for `grad`
        self.copy: Callable[[Any], Any] | None = None  # makes the deep copy of a weight that has no values yet
        self.await_values: Callable[[], object] | None = None  # while they are on their way
        self._plain = next(cls for cls in type(tensor).__mro__ if not issubclass(cls, _Tracked))
        setattr(tensor, _GUARD, self)

    @classmethod
    def of(cls, tensor: Any) -> "Guard":
        return find_guard(tensor) or cls(tensor)

    def allow_copies(self, make_copy: Callable[[Any], Any] | None) -> None:
        self.copy = make_copy

    def track(self, tensor: Any, name: str, gradient: Any, link: Any) -> None:
        """For `from_torch`. Only the weights of a module that is split are given its `link`."""
        self.name, self.gradient, self.link, self.copy = name, gradient, link, None
        self._choose_class(tensor)

    def block(self, tensor: Any, kind: str, reason: str) -> None:
        self.reasons[kind] = reason
        self._choose_class(tensor)

    def lift(self, tensor: Any, kind: str) -> str | None:
        """Drops a reason, and returns it."""
        reason = self.reasons.pop(kind, None)
        self._choose_class(tensor)
        return reason

    def delay(self, tensor: Any, await_values: Callable[[], object] | None) -> None:
        """Makes every use of the weight call this first, until it is called with `None`."""
        self.await_values = await_values
        self._choose_class(tensor)

    def _choose_class(self, tensor: Any) -> None:
        if self.reasons or self.await_values:
            tensor.__class__ = _subclass(self._plain, _Guarded)  # type: ignore[arg-type]
        else:
            tensor.__class__ = _subclass(self._plain, _Tracked) if self.gradient else self._plain  # type: ignore[arg-type]

    @contextlib.contextmanager
    def set_aside(self, tensor: Any, use: str) -> Iterator[None]:
        """Inside it the weight is an ordinary one, so that a copy of it is too."""
        self.check(use)
        tensor.__class__ = self._plain
        delattr(tensor, _GUARD)
        try:
            yield
        finally:
            setattr(tensor, _GUARD, self)
            self._choose_class(tensor)

    def check(self, use: str) -> None:
        """Returns once the weight's values may be used, or raises."""
        if self.await_values:
            self.await_values()
        if self.reasons:
            raise self.refusal(use)

    def refusal(self, use: str) -> RuntimeError:
        first = next((self.reasons[kind] for kind in ("lazy", "shard") if kind in self.reasons), None)
        return RuntimeError(f"cannot use {self.name} (in {use}) {first or next(iter(self.reasons.values()))}")


def find_guard(tensor: Any) -> Guard | None:
    return vars(tensor).get(_GUARD)


def gradient_of(tensor: Any) -> Any:
    """The `WeightGradient` of a weight that has been through `from_torch`, or `None`."""
    guard = find_guard(tensor)
    return guard and guard.gradient


_GRAD = torch.Tensor.grad


def own_grad(tensor: Any) -> Any:
    """What PyTorch keeps, whatever a guard shows."""
    if not isinstance(tensor, _Guarded):
        return _GRAD.__get__(tensor)
    with ignoring_subclasses():
        return _GRAD.__get__(tensor)


def set_own_grad(tensor: Any, grad: Any) -> None:
    if not isinstance(tensor, _Guarded):
        _GRAD.__set__(tensor, grad)
        return
    with ignoring_subclasses():
        _GRAD.__set__(tensor, grad)


class _Tracked:
    """The members of a tracked weight's class. A tensor that was made from that class, and has no guard, is plain."""

    __slots__ = ()

    @property
    def grad(self) -> Any:
        gradient = gradient_of(self)
        return gradient.read() if gradient else own_grad(self)

    @grad.setter
    def grad(self, grad: Any) -> None:
        if gradient := gradient_of(self):
            gradient.write(grad)
        else:
            set_own_grad(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def to(self, *args: Any, **kwargs: Any) -> Any:
        is_same = changes_nothing(self, torch.Tensor.to, (self, *args), kwargs)
        return self if is_same else torch.Tensor.to(self, *args, **kwargs)

    def __repr__(self) -> str:
        tensor: Any = self
        guard = Guard.of(self)
        if guard.reasons:
            return f"Parameter({tuple(tensor.shape)}, {tensor.dtype}, values held by shardparam)"
        with guard.set_aside(self, "repr"):
            return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        guard = Guard.of(self)
        if guard.copy:
            return memo.setdefault(id(self), guard.copy(self))
        with guard.set_aside(self, "deepcopy"):
            return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with Guard.of(self).set_aside(self, "pickle"):
            rebuild, arguments, *rest = self.__reduce_ex__(protocol)
            # The tensor's `__dict__` may be among them, and is about to have the guard again.
            return rebuild, tuple(dict(a) if a is vars(self) else a for a in arguments), *rest


class _Guarded(_Tracked):
    """The members of a guarded weight's class."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        with ignoring_subclasses():
            # In `x.type_as(weight)` only the weight's dtype counts.
            is_model = name in ("type_as", "to") and not isinstance(args[0], _Guarded)
            if is_blind(function) or name in MAKE_OTHERS or is_model:
                return function(*args, **kwargs)
        weights = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Guarded)]
        if changes_nothing(weights[0], function, args, kwargs):
            return None if name == "data" else weights[0]
        for weight in weights:
            vars(weight)[_GUARD].check(name)
        return function(*args, **kwargs)


@functools.cache
def _subclass(plain: type, members: type) -> type:
    name = plain.__name__ if members is _Tracked else f"Guarded{plain.__name__}"
    own = {key: value for cls in reversed(members.__mro__[:-1]) for key, value in vars(cls).items()}
    for key in ("__slots__", "__module__", "__doc__", "__static_attributes__", "__firstlineno__"):
        own.pop(key, None)
    return type(name, (plain, members), own)
