"""`GradTensor`: what `weight.grad` returns. It turns PyTorch's calls into edits, norms and uses of the whole mean."""

import numbers
from collections.abc import Callable
from typing import Any, Protocol

import torch

from shardparam.torch.gradients.mean import Edit
from shardparam.torch.internals import ignoring_subclasses, never_compiled, new_wrapper, tree_leaves, tree_map
from shardparam.torch.uses import MAKE_OTHERS, changes_nothing, is_blind, name_of


class Source(Protocol):
    """The `WeightGradient` behind a `GradTensor`. Each method may be collective."""

    generation: int
    name: str

    def edit(self, edit: Edit) -> None: ...

    def norm(self, order: float) -> float: ...

    def whole(self, use: str) -> Any: ...

    def is_sparse(self) -> bool: ...


class _Unsupported(Exception):
    """A call is not of the form that can do without the whole mean."""


def _number(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not isinstance(value, GradTensor) and value.numel() == 1:
        value = value.item()
    if value is not None and not isinstance(value, numbers.Real):
        raise _Unsupported
    return value if value is None else float(value)


def _clamp(min: Any = None, max: Any = None) -> Edit:
    return Edit("clamp_", (_number(min), _number(max)))


def _nan_to_num(nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Edit:
    return Edit("nan_to_num_", (_number(nan), _number(posinf), _number(neginf)))


# By a method's name, the edit for its other arguments. The forms with `_foreach_` take lists.
_EDITS: dict[str, Callable[..., Edit]] = {
    **dict.fromkeys(("mul_", "multiply_", "__imul__"), lambda other: Edit("mul_", (_number(other),))),
    **dict.fromkeys(
        ("div_", "divide_", "true_divide_", "__idiv__", "__itruediv__"), lambda other: Edit("div_", (_number(other),))
    ),
    **dict.fromkeys(("clamp_", "clip_"), _clamp),
    "clamp_min_": lambda min: _clamp(min=min),
    "clamp_max_": lambda max: _clamp(max=max),
    "neg_": lambda: Edit("mul_", (-1.0,)),
    "zero_": lambda: Edit("zero_"),
    "nan_to_num_": _nan_to_num,
}


def _norm_form(
    p: Any = 2, dim: Any = None, keepdim: bool = False, *, ord: Any = None, out: Any = None, dtype: Any = None
) -> tuple[float, Any]:
    """The order and the result's dtype, for the arguments of `norm` or `vector_norm`."""
    if dim is not None or keepdim or out is not None:
        raise _Unsupported
    order = p if ord is None else ord
    return 2.0 if order in (None, "fro") else _number(order), dtype


_NORMS = (torch.Tensor.norm, torch.norm, torch.linalg.vector_norm)


class GradTensor(torch.Tensor):
    """Stands for a weight's gradient until that is cleared or replaced. It has no memory of its own."""

    @staticmethod
    def __new__(cls, source: Source, weight: Any, has_graph: bool) -> GradTensor:
        shape = weight.shape  # the whole one, for a tensor-parallel weight too
        with ignoring_subclasses(), torch.inference_mode(False):
            return new_wrapper(cls, shape, weight.dtype)

    def __init__(self, source: Source, weight: Any, has_graph: bool) -> None:
        self._source, self._generation, self._has_graph = source, source.generation, has_graph
        self._whole: Any = None  # once the program has used it

    def stands_for(self, source: Source) -> bool:
        return self._source is source and self._generation == source.generation

    @property
    def _is_current(self) -> bool:
        return self._generation == self._source.generation

    def values_for(self, use: str) -> Any:
        """The whole mean, as an ordinary tensor."""
        self._check_graph(use)
        if self._is_current:
            self._whole = self._source.whole(use)
        if self._whole is None:
            raise RuntimeError(
                f"cannot use this gradient of {self._source.name} (in {use}), which has been cleared or replaced; "
                "to keep a gradient beyond its step, take weight.grad.clone()"
            )
        return self._whole

    def _check_graph(self, use: str) -> None:
        if self._has_graph and torch.is_grad_enabled():
            raise RuntimeError(
                f"cannot differentiate the gradient of {self._source.name} (in {use}), since its mean over the ranks "
                "has no graph; use torch.autograd.grad(loss, weights, create_graph=True), or detach() it"
            )

    def answer(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A call that has this as its first argument, if that needs no more than this rank's share."""
        if name in ("data", "detach", "detach_") and len(args) == 1:
            return GradTensor(self._source, self, False) if self._has_graph and self._is_current else self
        if changes_nothing(self, function, args, kwargs):
            return None if name == "data" else self
        if not self._is_current:
            raise _Unsupported
        if name in ("is_sparse", "layout") and self._source.is_sparse():
            raise _Unsupported
        if is_blind(function) or name in MAKE_OTHERS:
            return _of_empty(function, name, self, args, kwargs)
        if name in _EDITS:
            self._source.edit(_called(_EDITS[name], args[1:], kwargs))
            return self
        if function in _NORMS or (function is torch.linalg.norm and len(args) == 1 and not kwargs):
            order, dtype = _called(_norm_form, args[1:], kwargs)
            self._check_graph(name)
            return torch.tensor(self._source.norm(order), dtype=dtype or self.dtype)
        raise _Unsupported

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        try:
            if args and isinstance(args[0], GradTensor):
                return args[0].answer(function, name, args, kwargs)
            if name.startswith(("_foreach_", "_amp_foreach_")) and args:
                return _for_each(name, args, kwargs)
        except _Unsupported:
            pass
        return _with_whole_means(function, name, args, kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For whatever reaches an operator without passing `__torch_function__`."""
        return _with_whole_means(function, str(function), args, kwargs or {})


def _called(form: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return form(*args, **kwargs)
    except TypeError:
        raise _Unsupported from None


def _of_empty(function: Any, name: str, grad: GradTensor, args: Any, kwargs: Any) -> Any:
    with ignoring_subclasses():
        first = torch.empty(grad.shape, dtype=grad.dtype) if name in MAKE_OTHERS else grad
        return function(first, *args[1:], **kwargs)


def _for_each(name: str, args: Any, kwargs: Any) -> Any:
    """PyTorch's operations on lists, as the same on each member."""
    grads, rest, method = list(args[0]), args[1:], name.removeprefix("_foreach_")
    if method == "norm":
        order, dtype = _called(lambda ord=2, dtype=None: (ord, dtype), rest, kwargs)
        return [torch.linalg.vector_norm(grad, order, dtype=dtype) for grad in grads]
    if name == "_amp_foreach_non_finite_check_and_unscale_":  # a `GradScaler`'s
        found_infinity, factor = rest
        if not all(torch.linalg.vector_norm(grad, dtype=torch.float64).isfinite() for grad in grads):
            found_infinity.fill_(1)
        method, rest = "mul_", (factor,)
    if method not in _EDITS or kwargs:
        raise _Unsupported
    columns = [given if isinstance(given, list | tuple) else [given] * len(grads) for given in rest]
    for grad, *arguments in zip(grads, *columns, strict=True):
        getattr(grad, method)(*arguments)
    return None


def _with_whole_means(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, GradTensor)]
    wholes = {id(grad): grad.values_for(name) for grad in given}
    args, kwargs = tree_map(lambda leaf: wholes.get(id(leaf), leaf), (args, kwargs))
    if name == "data" and len(args) == 2:  # the mean must stay where the step will find it
        args[0].copy_(args[1])
        return None
    result = function(*args, **kwargs)
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
    return given[0] if is_in_place and result is wholes[id(given[0])] else result
