"""`Guard`: decides what the program sees of a weight, by giving the tensor another class.

The weight stays the same object, so ties and references hold. A *tracked* class only stands in for `grad`. A *guarded*
one also sees every use of the values: it waits if they are on their way, fetches them if this rank has only a slice,
and refuses if there are none. An *open* one sees the uses of a sharded weight in its own unit's forward.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardparam.torch.internals import compiled_only_inline, ignoring_subclasses, never_compiled
from shardparam.torch.uses import Watched, changes_nothing, run

_GUARD = "shardparam_guard"
SLICE_ONLY = "while this rank has only a slice of it; use it inside `with sp.torch.gathered(module):`"


class Guard:
    """What is known of one weight: why it cannot be used as it is just now, and what stands for its gradient."""

    def __init__(self, tensor: Any) -> None:
        self.name = "a weight"
        self.link: Any = None  # of a module that is split
        self.reasons: dict[str, str] = {}  # by kind; each follows "cannot use <name>"
        self.gradient: Any = None  # the `WeightGradient` that stands for `grad`
        self.split: Any = None  # serves its uses while it has reasons: a `SplitWeight`, or a lazy one's `MadeOnUse`
        self._initialize: Callable[[], object] | None = None  # gives a lazy one its values
        self._is_open = False
        self.copy: Callable[[Any], Any] | None = None  # makes the deep copy of a weight that has no values yet
        self.await_values: Callable[[], object] | None = None  # while they are on their way
        self._plain = next(cls for cls in type(tensor).__mro__ if not issubclass(cls, _Tracked))
        setattr(tensor, _GUARD, self)

    @classmethod
    def of(cls, tensor: Any) -> Guard:
        return find_guard(tensor) or cls(tensor)

    def allow_copies(self, make_copy: Callable[[Any], Any] | None) -> None:
        self.copy = make_copy

    def name_as(self, name: str) -> None:
        self.name = name

    def serve_from(self, source: Any) -> None:
        self.split = source

    def initialize_on_use(self, initialize: Callable[[], object]) -> None:
        self._initialize = initialize

    def track(self, tensor: Any, name: str, gradient: Any, link: Any) -> None:
        """For `from_torch`. Only the weights of a module that is split are given its `link`."""
        self.name, self.gradient, self.link, self.copy, self.split = name, gradient, link, None, None
        self._choose_class(tensor)

    @never_compiled
    def block(self, tensor: Any, kind: str, reason: str) -> None:
        self.reasons[kind] = reason
        self._is_open = self._is_open and kind != "shard"
        self._choose_class(tensor)

    @never_compiled
    def lift(self, tensor: Any, kind: str) -> str | None:
        """Drops a reason, and returns it."""
        reason = self.reasons.pop(kind, None)
        self._choose_class(tensor)
        return reason

    def open(self, tensor: Any) -> None:
        """Lifts "shard" for the forward of the weight's unit, which still learns of each use."""
        self._is_open = True
        self.lift(tensor, "shard")

    def delay(self, tensor: Any, await_values: Callable[[], object] | None) -> None:
        """Makes every use of the weight call this first, until it is called with `None`."""
        self.await_values = await_values
        self._choose_class(tensor)

    def _choose_class(self, tensor: Any) -> None:
        if self.reasons or self.await_values:
            tensor.__class__ = _subclass(self._plain, _Guarded)  # type: ignore[arg-type]
        elif self._is_open:
            tensor.__class__ = _subclass(self._plain, _Open)  # type: ignore[arg-type]
        else:
            tensor.__class__ = _subclass(self._plain, _Tracked) if self.gradient else self._plain  # type: ignore[arg-type]

    @contextlib.contextmanager
    def set_aside(self, tensor: Any, use: str) -> Iterator[None]:
        """Inside it the weight is an ordinary one, so that a copy of it is too."""
        self.check(use)
        if self.reasons:
            raise self.refusal(use)
        tensor.__class__ = self._plain
        delattr(tensor, _GUARD)
        try:
            yield
        finally:
            setattr(tensor, _GUARD, self)
            self._choose_class(tensor)

    def check(self, use: str) -> None:
        """Returns once the weight's values are there or can be fetched, or raises."""
        if "stage" in self.reasons:
            raise self.refusal(use)
        self.await_slice(use)

    def await_slice(self, use: str) -> None:
        """Returns once this rank's slice has its values, or raises."""
        if self.await_values:
            self.await_values()
        if "lazy" in self.reasons and self._initialize:
            self._initialize()
        if "lazy" in self.reasons and not self.is_made_on_use:
            raise RuntimeError(f"cannot use {self.name} (in {use}) {self.reasons['lazy']}")

    @property
    def is_made_on_use(self) -> bool:
        """Whether it is a pretrained model's lazy weight, and has not been through `from_torch`."""
        return self.copy is not None and self.split is not None

    def refusal(self, use: str) -> RuntimeError:
        first = next((self.reasons[kind] for kind in ("stage", "lazy", "shard") if kind in self.reasons), None)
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
    if not isinstance(tensor, Watched):
        return _GRAD.__get__(tensor)
    with ignoring_subclasses():
        return _GRAD.__get__(tensor)


def set_own_grad(tensor: Any, grad: Any) -> None:
    if not isinstance(tensor, Watched):
        _GRAD.__set__(tensor, grad)
        return
    with ignoring_subclasses():
        _GRAD.__set__(tensor, grad)


class _Tracked:
    """The members of a tracked weight's class. A tensor that was made from that class, and has no guard, is plain."""

    __slots__ = ()

    @property
    @never_compiled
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


class _Guarded(_Tracked, Watched):
    """The members of a guarded weight's class."""

    __slots__ = ()

    def as_subclass(self, cls: type) -> Any:
        """PyTorch's own does not ask the tensor's class."""
        return torch.Tensor.as_subclass(torch.clone(self), cls)

    def shardparam_source(self, use: str | None) -> Any:
        guard = vars(self)[_GUARD]
        if use is not None:
            guard.check(use)
        return guard.split if isinstance(self, Watched) else None  # the wait may have changed its class


class _Open(_Guarded):
    """The members of an open weight's class. It has its values, so `torch.compile` may put it into a graph."""

    __slots__ = ()

    @classmethod
    @compiled_only_inline
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() and all(other is cls or other is torch.Tensor for other in types):
            with ignoring_subclasses():
                return function(*args, **(kwargs or {}))
        return run(function, types, args, kwargs or {})


@functools.cache
def _subclass(plain: type, members: type) -> type:
    name = plain.__name__ if members is _Tracked else f"{members.__name__.lstrip('_')}{plain.__name__}"
    own = {key: value for cls in reversed(members.__mro__[:-1]) for key, value in vars(cls).items()}
    for key in ("__slots__", "__module__", "__doc__", "__static_attributes__", "__firstlineno__"):
        own.pop(key, None)
    return type(name, (plain, members), own)


def hook_gradient(tensor: Any, hook: Callable[[Any], None]) -> None:
    """Calls `hook` after each accumulation into a weight's gradient, also if the weight is unfrozen only later."""
    is_trained = tensor.requires_grad  # only such a one takes a hook
    tensor.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    tensor.requires_grad_(is_trained)
