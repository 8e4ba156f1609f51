"""`lazy`: run a module's constructor, and record its initialization in place of doing it."""

import contextlib
import gc
import inspect
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardparam.base import ambient, versions
from shardparam.init.distributions import Law
from shardparam.init.streams import mix
from shardparam.torch.arrays import tensors_in
from shardparam.torch.construction.recipes import Recorded
from shardparam.torch.construction.storage import FLOATS, Pending, Storages, is_trackable, pending_of, untrack
from shardparam.torch.guards import Guard, is_blind, name_of

NO_VALUES = "before it has values; pass the module to sp.from_torch, and then call init_data() or sp.load on the result"
_FACTORIES: dict[str, Law | float] = {
    "empty": 0.0,
    "zeros": 0.0,
    "ones": 1.0,
    "rand": Law(False, 1),
    "randn": Law(True, 1),
}
_VIEWS = {
    "data", "T", "mT", "detach", "detach_", "view", "view_as", "t", "transpose", "permute", "squeeze", "unsqueeze",
    "select", "narrow", "chunk", "split", "unbind", "expand", "as_subclass",
}  # fmt: skip
_SHAPES_ONLY = {"new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "full_like"}
_ARITHMETIC = {"mul": "mul_", "div": "div_", "add": "add_", "sub": "sub_", "truediv": "div_", "rmul": "mul_"}
_CASTS = {"to", "clone", "contiguous", "cpu", "float", "double", "half", "bfloat16"}
_HAND_OUT_MEMORY = {"numpy", "data_ptr", "untyped_storage", "storage", "share_memory_", "set_", "resize_", "resize_as_"}
_HAND_OUT_MEMORY |= {"array", "dlpack", "reduce_ex"}
_LEAST_TRACKED_BYTES = 64 << 10
_NOT_RECORDED: Any = object()


def _is_number(*values: Any) -> bool:
    return all(isinstance(value, numbers.Real) for value in values)


def _is_basic(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(item is None or item is ... or type(item) in (int, slice) for item in items)


def _overwriting(name: str, *args: Any, generator: Any = None, **named: Any) -> Law | float | None:
    """What an in-place method puts in place of all of a tensor's values, if that can be made by the slice."""
    if not _is_number(*args, *named.values()):
        return None
    if name == "zero_":
        return 0.0
    if name == "fill_":
        return float(*args, *named.values())
    if name in ("normal_", "uniform_"):
        keys = ("mean", "std") if name == "normal_" else ("from", "to")
        first, second = (dict(zip(keys, (0.0, 1.0))) | dict(zip(keys, args)) | named).values()
        law = Law(True, second, first) if name == "normal_" else Law(False, second - first, first)
        return Law(law.normal, float(law.scale), float(law.offset)) if 0 <= law.scale < math.inf else None
    return None


class _Recorder(TorchFunctionMode):
    """A call that it does not know gets real values, so whatever a constructor does is right, if not lazy."""

    def __init__(self) -> None:
        super().__init__()
        self.storages = Storages()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        # See what an initializer is made of. It is known by its name, since transformers puts wrappers in its place.
        if inspect.isfunction(function) and hasattr(torch.nn.init, name):
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        name = name.strip("_") if name.startswith("__") else name
        if is_blind(function) or name in _VIEWS or (name == "getitem" and _is_basic(args[1])):
            return function(*args, **kwargs)
        for record in (self._create, self._change, self._derive):
            if (result := record(name, function, args, kwargs)) is not _NOT_RECORDED:
                return result
        return self._compute(name, function, args, kwargs)

    def _recipe(self, start: Law | float, dtype: Any, generator: Any) -> Recorded:
        seed = None
        if isinstance(start, Law):
            seed = mix(ambient.current().seed, torch.randint(1 << 62, (), generator=generator, device="cpu").item())
        return Recorded(start, dtype, seed=seed)

    def _create(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        kind = name.removesuffix("_like")
        if kind not in _FACTORIES or kwargs.keys() & {"out", "names"}:
            return _NOT_RECORDED
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        tensor = (torch.empty if kind == name else torch.empty_like)(*args, **options)
        if not _can_be_lazy(tensor):
            return function(*args, **kwargs)
        return self.storages.track(tensor, self._recipe(_FACTORIES[kind], tensor.dtype, kwargs.get("generator")))

    def _change(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """An in-place method."""
        if not args or not isinstance(args[0], torch.Tensor) or not (pending := pending_of(tensor := args[0])):
            return _NOT_RECORDED
        if tensor.requires_grad and torch.is_grad_enabled():
            return _NOT_RECORDED  # PyTorch will object
        if name == "setitem" and _is_basic(args[1]) and _is_number(args[2]):
            return (
                _NOT_RECORDED if self._change("fill_", None, (tensor[args[1]], args[2]), {}) is _NOT_RECORDED else None
            )
        old, start = pending.recipe, _overwriting(name, *args[1:], **kwargs)
        is_all, method = pending.is_all_of(tensor), _ARITHMETIC.get(name.removeprefix("i").removesuffix("_"))
        source = pending_of(args[1]) if name == "copy_" and isinstance(args[-1], torch.Tensor) else None
        if is_all and start is not None:
            new = self._recipe(start, tensor.dtype, kwargs.get("generator"))
        elif is_all and source and source.recipe and source.is_all_of(args[1]) and pending.is_all_of(args[1]):
            new = source.recipe  # type: ignore[assignment]
        elif not isinstance(old, Recorded):
            return _NOT_RECORDED
        elif isinstance(start, float) and (rows := pending.rows_of(tensor)) is not None:
            new = old.then("fill_", start, rows)
        elif is_all and method and (name[0] == "i" or name[-1] == "_") and _is_scalar_call(args, kwargs):
            new = old.then(method, args[1])
        else:
            return _NOT_RECORDED
        pending.forget_values(new)
        return tensor

    def _derive(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """A copy, a cast, or arithmetic with a number."""
        if not args or not isinstance(args[0], torch.Tensor) or not (pending := pending_of(tensor := args[0])):
            return _NOT_RECORDED
        recipe, dtype = pending.recipe, tensor.dtype
        if not (recipe and pending.is_all_of(tensor)) or (tensor.requires_grad and torch.is_grad_enabled()):
            return _NOT_RECORDED
        if name in _CASTS:
            sample = torch.empty((2,) * tensor.dim(), dtype=dtype)
            if (converted := function(sample, *args[1:], **kwargs)) is sample:
                return tensor
            if not _can_be_lazy(converted) or (converted.dtype != dtype and not isinstance(recipe, Recorded)):
                return _NOT_RECORDED
            if converted.dtype != dtype and isinstance(recipe, Recorded):
                recipe, dtype = recipe.then("to", converted.dtype), converted.dtype
        elif name in _ARITHMETIC and isinstance(recipe, Recorded) and _is_scalar_call(args, kwargs):
            recipe = recipe.then(_ARITHMETIC[name], args[1])
        else:
            return _NOT_RECORDED
        return self.storages.track(torch.empty(pending.shape, dtype=dtype, device="cpu"), recipe)

    def _compute(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        given = list(tensors_in((args[name in _SHAPES_ONLY :], kwargs)))
        self.storages.make_whole(list({pending: None for tensor in given if (pending := pending_of(tensor))}))
        result = function(*args, **kwargs)
        is_in_a_graph = torch.is_grad_enabled() and any(t.requires_grad and not t.is_leaf for t in tensors_in(result))
        if name in _HAND_OUT_MEMORY or is_in_a_graph:
            for tensor in given:  # its memory is now in use where we cannot see
                self.storages.release(untrack(tensor))
        elif isinstance(result, torch.Tensor) and _can_be_lazy(result) and result.nbytes >= _LEAST_TRACKED_BYTES:
            storage = result.untyped_storage()
            is_new = all(not is_trackable(t) or t.untyped_storage() is not storage for t in tensors_in((args, kwargs)))
            if is_new and storage.resizable() and storage.nbytes() == result.nbytes:
                self.storages.track(result, None)
        return result


def _is_scalar_call(args: Any, kwargs: Any) -> bool:
    return len(args) == 2 and not kwargs and _is_number(args[1])


def _can_be_lazy(tensor: Any) -> bool:
    return is_trackable(tensor) and tensor.dtype in FLOATS and tensor.is_contiguous() and tensor.numel() > 0


def _guard(weight: Any) -> Any:
    guard = Guard.of(weight)
    guard.allow_copies(_copy)
    guard.block(weight, "lazy", NO_VALUES)
    return weight


def _copy(weight: Any) -> Any:
    pending = pending_of(weight)
    assert pending
    tensor = Storages().track(torch.empty(pending.shape, dtype=pending.dtype), pending.recipe)
    return _guard(torch.nn.Parameter(tensor, weight.requires_grad))


def _finish(storages: Storages) -> None:
    """Guard the parameters, and compute whatever else is still wanted, such as buffers."""
    users: dict[Pending, list[Any]] = {pending: [] for pending in storages.all}
    for found in gc.get_objects():  # a copied module's parameters pass through no hook
        if issubclass(type(found), torch.Tensor) and (pending := pending_of(found)) in users:
            users[pending].append(found)
    for pending, tensors in users.items():
        # An alias such as `weight.detach()` needs the values where they are.
        if len(tensors) == 1 and isinstance(tensors[0], torch.nn.Parameter) and pending.is_all_of(tensors[0]):
            storages.spool(pending)
            _guard(tensors[0])
        else:
            pending.fill()
            if (tensor := pending.tensor()) is not None:
                untrack(tensor)


@contextlib.contextmanager
def lazy() -> Iterator[None]:
    """Build modules without touching their parameters' memory. `sp.from_torch` then has each rank make its slices.

    The values have the distributions that the constructor asks for, and the same bits under every layout. They follow
    `torch.manual_seed` and `sp.set_seed`. What cannot be made by the slice is made whole, one tensor at a time, and
    waits in a temporary file.
    """
    versions.require("torch", "2.13", "sp.torch.lazy()")  # for `redispatch_function`
    recorder = _Recorder()
    try:
        with recorder:
            yield
    finally:
        _finish(recorder.storages)
