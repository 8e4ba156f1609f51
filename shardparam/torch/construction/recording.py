"""`lazy`: run a module's constructor, and record its initialization in place of doing it."""

import contextlib
import gc
import inspect
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from shardparam.base import ambient
from shardparam.hf.pretrained import opening_with
from shardparam.init.distributions import Law
from shardparam.init.initializer import Initializer
from shardparam.init.streams import mix
from shardparam.torch.arrays import tensors_in, with_subclasses
from shardparam.torch.construction.lazy_weight import guard_lazy_weight
from shardparam.torch.construction.origins import note_flow
from shardparam.torch.construction.pretrained import Pretrained, PretrainedModels
from shardparam.torch.construction.recipes import Edit, Recorded, Spool
from shardparam.torch.construction.storage import (
    LazyStorage,
    Tracker,
    has_cpu_storage,
    is_plain_and_dense,
    lazy_storage_of,
)
from shardparam.torch.uses import Watched, is_blind, name_of

# PyTorch's functions, by what they do. Operators are named without their underscores.
_FACTORIES: dict[str, Law | float] = {
    "empty": 0.0,
    "zeros": 0.0,
    "ones": 1.0,
    "rand": Law(False, 1),
    "randn": Law(True, 1),
}
_VIEWS = {
    "data",
    "detach",
    "detach_",
    "as_subclass",
    "T",
    "mT",
    "t",
    "transpose",
    "permute",
    "view",
    "view_as",
    "squeeze",
    "unsqueeze",
    "expand",
    "select",
    "narrow",
    "chunk",
    "split",
    "unbind",
}
_IGNORE_FIRST_VALUES = {"new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "full_like"}
_ARITHMETIC = {"mul": "mul_", "div": "div_", "add": "add_", "sub": "sub_", "truediv": "div_", "rmul": "mul_"}
_CASTS = {"to", "clone", "contiguous", "cpu", "float", "double", "half", "bfloat16"}
_HAND_OUT_MEMORY = {
    "numpy",
    "array",
    "dlpack",
    "reduce_ex",
    "data_ptr",
    "untyped_storage",
    "storage",
    "share_memory_",
    "set_",
    "resize_",
    "resize_as_",
}

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LEAST_ADOPTED_BYTES = 64 << 10
_NOT_RECORDED: Any = object()


class _Call(NamedTuple):
    """One call of a function of PyTorch's."""

    name: str
    function: Any
    args: Any
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def target(self) -> LazyStorage | None:
        """The storage of a lazy first argument, unless autograd must see the call."""
        storage = lazy_storage_of(self.args[0]) if self.args else None
        if storage and self.args[0].requires_grad and torch.is_grad_enabled():
            return None
        return storage

    def makes_a_view(self) -> bool:
        return self.name in _VIEWS or (self.name == "getitem" and _is_basic_index(self.args[1]))

    def arithmetic(self, is_in_place: bool) -> Edit | None:
        """The edit that it amounts to, if it combines a tensor with one number."""
        name = self.name
        if is_in_place:
            if not (name.startswith("i") or name.endswith("_")):
                return None
            name = name.removeprefix("i").removesuffix("_")
        if name in _ARITHMETIC and len(self.args) == 2 and not self.kwargs and _is_number(self.args[1]):
            return Edit(_ARITHMETIC[name], self.args[1])
        return None

    def overwrites_with(self) -> Law | float | None:
        """What an in-place method puts in place of all of a tensor's values, if that can be made by the slice."""
        options = {key: value for key, value in self.kwargs.items() if key != "generator"}
        given = [*self.args[1:], *options.values()]
        if not all(map(_is_number, given)):
            return None
        if self.name == "zero_":
            return 0.0
        if self.name == "fill_":
            return float(*given)
        if self.name == "normal_":
            named = {"mean": 0.0, "std": 1.0} | dict(zip(("mean", "std"), self.args[1:])) | options
            scale, offset = named["std"], named["mean"]
        elif self.name == "uniform_":
            named = {"from": 0.0, "to": 1.0} | dict(zip(("from", "to"), self.args[1:])) | options
            scale, offset = named["to"] - named["from"], named["from"]
        else:
            return None
        return Law(self.name == "normal_", float(scale), float(offset)) if 0 <= scale < math.inf else None

    def recipe_from(self, start: Law | float, dtype: Any) -> Recorded:
        """A random start takes its seed from the call's generator."""
        if not isinstance(start, Law):
            return Recorded(start, dtype)
        drawn = torch.randint(1 << 62, (), generator=self.kwargs.get("generator"), device="cpu").item()
        return Recorded(start, dtype, seed=mix(ambient.current().seed, drawn))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _is_basic_index(index: Any) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    return all(item is None or item is ... or type(item) in (int, slice) for item in items)


def _can_be_lazy(tensor: Any, device: Any) -> bool:
    """Whether a tensor like this one could, on that device."""
    if not is_plain_and_dense(tensor) or device.type != "cpu":
        return False
    return tensor.dtype in _FLOATS and tensor.is_contiguous() and tensor.numel() > 0


def _preview(call: _Call) -> tuple[Any, Any]:
    """A meta tensor like a factory's result, and that result's device. Even `torch.empty` would take address space."""
    options = {key: value for key, value in call.kwargs.items() if key not in ("generator", "pin_memory")}
    device = options.pop("device", None)
    if not call.name.endswith("_like"):
        return torch.empty(*call.args, **options, device="meta"), torch.empty(0, device=device).device
    source = call.args[0] if call.args else options["input"]
    return torch.empty_like(*call.args, **options, device="meta"), torch.device(
        source.device if device is None else device
    )


def _recipe_after(call: _Call, storage: LazyStorage) -> Initializer | None:
    """What a storage holds after an in-place method, or None if that cannot be recorded."""
    view, start = call.args[0], call.overwrites_with()
    is_covered = storage.is_covered_by(view)
    if is_covered and start is not None:
        return call.recipe_from(start, view.dtype)
    if is_covered and call.name == "copy_" and len(call.args) == 2:
        other = call.args[1]
        source = lazy_storage_of(other)
        if source and source.is_covered_by(other) and storage.is_covered_by(other):
            return source.recipe
    if not isinstance(storage.recipe, Recorded):
        return None
    if isinstance(start, float) and (rows := storage.rows_of(view)) is not None:
        return storage.recipe.then(Edit("fill_", start, rows))
    if is_covered and (edit := call.arithmetic(is_in_place=True)):
        return storage.recipe.then(edit)
    return None


def _has_its_own_memory(result: Any, call: _Call) -> bool:
    memory = result.untyped_storage()
    arguments = filter(has_cpu_storage, tensors_in((call.args, call.kwargs)))
    is_new = all(argument.untyped_storage() is not memory for argument in arguments)
    return is_new and memory.resizable() and memory.nbytes() == result.nbytes


class _Recorder(TorchFunctionMode):
    """Turns the calls that make and initialize tensors into recipes.

    A call that it does not know gets real values, so whatever a constructor does is right, if not lazy.
    """

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        # See what an initializer is made of. It is known by its name, since transformers puts wrappers in its place.
        if inspect.isfunction(function) and hasattr(torch.nn.init, name):
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        call = _Call(name.strip("_") if name.startswith("__") else name, function, args, kwargs)
        if is_blind(function):
            return call.run()
        if call.makes_a_view():
            note_flow(args[:1], args[:1])  # the view does not tell which weight it is of
            return call.run()
        for record in (self._record_factory, self._record_assignment, self._record_edit, self._record_copy):
            if (result := record(call)) is not _NOT_RECORDED:
                return result
        return self._compute(call)

    def _record_factory(self, call: _Call) -> Any:
        """Such as `torch.zeros` or `torch.randn_like`."""
        start = _FACTORIES.get(call.name.removesuffix("_like"))
        if start is None or call.kwargs.keys() & {"out", "names"}:
            return _NOT_RECORDED
        preview, device = _preview(call)
        if not _can_be_lazy(preview, device):
            return call.run()
        tensor = self._tracker.create(tuple(preview.shape), preview.dtype, call.recipe_from(start, preview.dtype))
        return tensor.requires_grad_(preview.requires_grad)

    def _record_assignment(self, call: _Call) -> Any:
        """`tensor[index] = number`."""
        if call.name != "setitem" or not call.target():
            return _NOT_RECORDED
        tensor, index, value = call.args
        if not (_is_basic_index(index) and _is_number(value)):
            return _NOT_RECORDED
        fill = _Call("fill_", torch.Tensor.fill_, (tensor[index], value), {})
        return _NOT_RECORDED if self._record_edit(fill) is _NOT_RECORDED else None

    def _record_edit(self, call: _Call) -> Any:
        """An in-place method."""
        storage = call.target()
        if storage is None or (recipe := _recipe_after(call, storage)) is None:
            return _NOT_RECORDED
        storage.set_recipe(recipe)
        return call.args[0]

    def _record_copy(self, call: _Call) -> Any:
        """A new tensor from one: a clone, a cast, or arithmetic with a number."""
        storage = call.target()
        if storage is None or storage.recipe is None or not storage.is_covered_by(call.args[0]):
            return _NOT_RECORDED
        dtype = storage.dtype
        if call.name in _CASTS:
            sample = torch.empty((2,) * len(storage.shape), dtype=dtype)
            converted = call.function(sample, *call.args[1:], **call.kwargs)
            if converted is sample:
                return call.args[0]
            if not _can_be_lazy(converted, converted.device):
                return _NOT_RECORDED
            if converted.dtype == dtype:
                return self._copy(call, dtype, storage.recipe)
            dtype = converted.dtype
            edit: Edit | None = Edit("to", dtype)
        else:
            edit = call.arithmetic(is_in_place=False)
        if edit is None or not isinstance(storage.recipe, Recorded):
            return _NOT_RECORDED
        return self._copy(call, dtype, storage.recipe.then(edit))

    def _copy(self, call: _Call, dtype: Any, recipe: Initializer) -> Any:
        copy = self._tracker.create(tuple(call.args[0].shape), dtype, recipe)
        note_flow(call.args[:1], [copy])
        return copy

    def _compute(self, call: _Call) -> Any:
        """Run a call on real values."""
        read_args = call.args[1:] if call.name in _IGNORE_FIRST_VALUES else call.args
        read = list(tensors_in((read_args, call.kwargs)))
        self._tracker.materialize(_lazy_storages_of(read))
        result = call.run()
        note_flow(read, read[:1] if call.name == "setitem" else tensors_in(result))
        is_in_a_graph = torch.is_grad_enabled() and any(t.requires_grad and not t.is_leaf for t in tensors_in(result))
        if call.name in _HAND_OUT_MEMORY or is_in_a_graph:
            for storage in _lazy_storages_of(read):  # its memory is now in use where we cannot see
                self._tracker.make_ordinary(storage)
        elif isinstance(result, torch.Tensor) and _can_be_lazy(result, result.device):
            is_large = result.nbytes >= _LEAST_ADOPTED_BYTES
            if is_large and _has_its_own_memory(result, call):
                self._tracker.adopt(result)
        return result


def _lazy_storages_of(tensors: list[Any]) -> list[LazyStorage]:
    """Each one once. The weights of an earlier block are left to their guards."""
    return list(dict.fromkeys(filter(None, (lazy_storage_of(t) for t in tensors if not isinstance(t, Watched)))))


def _finish(tracker: Tracker, spool: Spool, pretrained: list[Any]) -> None:
    """Guard the weights, and materialize whatever else is still wanted, such as buffers."""
    views: dict[LazyStorage, list[Any]] = {storage: [] for storage in tracker.storages()}
    classes = set(with_subclasses(torch.Tensor))
    # A copied module's parameters pass through no hook.
    for found in [found for found in gc.get_objects() if type(found) in classes]:
        if (storage := lazy_storage_of(found)) in views:
            views[storage].append(found)
    made_on_use = set(map(id, pretrained))
    for storage, tensors in views.items():
        # An alias such as `weight.detach()` needs the values where they are.
        if len(tensors) == 1 and isinstance(tensors[0], torch.nn.Parameter) and storage.is_covered_by(tensors[0]):
            tracker.spool(storage)
            is_pretrained = id(tensors[0]) in made_on_use or isinstance(storage.recipe, Pretrained)  # or a copy of one
            guard_lazy_weight(tensors[0], spool if is_pretrained else None)
        else:
            tracker.make_ordinary(storage)


@contextlib.contextmanager
def lazy() -> Iterator[None]:
    """Build modules without memory for their parameters. `sp.from_torch` then has each rank make its slices.

    The values have the distributions that the constructor asks for, and the same bits under every layout. They follow
    `torch.manual_seed` and `sp.set_seed`. What cannot be made by the slice is made whole, one tensor at a time, and
    waits in a temporary file. The weights of transformers' `from_pretrained` stay in their files.
    """
    spool = Spool()
    tracker = Tracker(spool)
    models = PretrainedModels(tracker)
    try:
        with opening_with(models), _Recorder(tracker):
            yield
    finally:
        _finish(tracker, spool, models.weights())
