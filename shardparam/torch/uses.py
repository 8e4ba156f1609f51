"""Runs a function of PyTorch's that is given a watched weight, or a view of one.

Each such argument is replaced by a tensor that has its values. What the function writes there goes back to the slices,
and a result that lies in the same memory is watched in turn.
"""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch

from shardparam.torch.arrays import tensors_in
from shardparam.torch.internals import ignoring_subclasses, is_being_traced, never_compiled, tree_map, version_of

_SHOW_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}  # the properties that do
_SHOW_SHAPE = {"shape", "size", "numel", "nelement", "nbytes", "stride", "__len__"}
_BLIND = {
    *_SHOW_SHAPE,
    *("dim", "ndimension", "element_size", "storage_offset", "is_contiguous", "is_floating_point", "is_complex"),
    *("is_signed", "is_inference", "is_shared", "get_device", "requires_grad_", "detach_", "retain_grad"),
    *("register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
    *("__hash__", "__dir__"),
}
_MAKE_ALIKE = {"empty_like", "zeros_like", "ones_like", "full_like"}
MAKE_OTHERS = {"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor", *_MAKE_ALIKE}
_CONVERT = {"to", "cpu", "type", "type_as", "float", "double", "half", "bfloat16"}
WHOLE_ADVICE = "use it inside `with sp.torch.gathered(module):`, or export the model by sp.hf.save_pretrained"
# What these return or move cannot be watched.
_TAKE_MEMORY = {"data_ptr", "const_data_ptr", "storage", "untyped_storage", "__dlpack__", "share_memory_", "set_"}


def name_of(function: Any) -> str:
    """For a property's getter or setter, the property's."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def is_blind(function: Any) -> bool:
    """Whether a function of PyTorch's neither reads nor writes the values of its tensors, nor hands them out."""
    name = getattr(function, "__name__", "")
    return name_of(function) not in _SHOW_VALUES if name in ("__get__", "__set__") else name in _BLIND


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


class Source(Protocol):
    """Memory that has one split weight's values, at least for a while."""

    def serve(self, tensor: Any, use: str) -> tuple[Any, Source]:
        """The watched tensor itself if it has its values now, or else a stand-in; and where those lie."""

    def whole_shape(self, tensor: Any) -> tuple[int, ...] | None:
        """The shape that the program sees, if it is not the tensor's own."""

    def whole_gradient(self, tensor: Any, gradient: Any) -> Any:
        """One that autograd has made for the tensor, in that shape."""

    def holds(self, tensor: Any) -> bool:
        """Whether a tensor lies in this memory."""

    def note_results(self, results: list[Any]) -> None:
        """These were computed from the memory, so their backward may read it."""

    def write_back(self, use: str) -> None:
        """Gives the slices what has been written to the memory."""

    def replace(self, tensor: Any, values: Any) -> None:
        """`tensor.data = values`, of another shape, dtype or device."""

    def refuse(self, use: str, reason: str) -> RuntimeError:
        """The error for a use that cannot be served, and may have spoilt the memory."""


class Watched:
    """The base of the classes whose every use is seen."""

    __slots__ = ()

    def shardparam_source(self, use: str | None) -> Source | None:
        """Where its values come from, if it is split. Given a `use`, it first waits for values, or raises."""
        raise NotImplementedError

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run(function, types, args, kwargs or {})


class WeightView(Watched, torch.Tensor):
    """A view of a split weight. If it outlives the values that it was made of, each use fetches the present ones."""

    source: Source

    def shardparam_source(self, use: str | None) -> Source:
        return self.source

    def _plain_copy(self) -> Any:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._plain_copy(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)


class _Served(NamedTuple):
    """One watched argument of a call, and what the function gets in its place."""

    given: Any
    passed: Any
    source: Source
    version: int
    form: tuple[Any, ...] | None  # of a stand-in


def _watched_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Watched):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _watched_in(value)
    return found


def _replaced(value: Any, stand_ins: dict[int, Any]) -> Any:
    return tree_map(lambda leaf: stand_ins.get(id(leaf), leaf), value)


@never_compiled
def run(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Collective along the axes that split a weight which this rank does not hold whole just now."""
    name = name_of(function)
    # In `x.type_as(weight)` only the weight's dtype counts.
    is_model = name in ("type_as", "to") and not isinstance(args[0], Watched)
    if is_blind(function) or name in MAKE_OTHERS or is_model or is_being_traced():
        return _run_without_values(function, name, args, kwargs)
    watched = _watched_in((*args, *kwargs.values()))
    if changes_nothing(watched[0], function, args, kwargs):
        return None if name == "data" else watched[0]
    if function is torch.autograd.grad:
        return _gradients(*args, **kwargs)
    if function is torch.autograd.backward:
        inputs = kwargs.pop("inputs")
        return function(_with_values(args[0]), inputs=inputs and _edges(inputs), **kwargs)
    split = {id(tensor): (tensor, source) for tensor in watched if (source := tensor.shardparam_source(name))}
    if not split:
        return function(*args, **kwargs)
    if name in ("numpy", "__array__"):
        array = function(args[0].clone(), *args[1:], **kwargs)
        array.flags.writeable = False
        return array
    if name == "data" and len(args) == 2:
        return _assign(*args)
    with ignoring_subclasses():
        served = [_serve(tensor, source, name) for tensor, source in split.values()]
    result = _call(function, types, args, kwargs, served)
    with ignoring_subclasses():
        for one in served:
            if version_of(one.passed) != one.version:
                _write_back(one, name)
        return _watch_results(result, served)


def _run_without_values(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    with ignoring_subclasses():
        if (name in _SHOW_SHAPE or name in _MAKE_ALIKE) and args and isinstance(first := args[0], Watched):
            source = first.shardparam_source(None)
            if source and (shape := source.whole_shape(first)) and not is_being_traced():
                args = (torch.empty(shape, dtype=args[0].dtype, device="cpu"), *args[1:])
        return function(*args, **kwargs)


def _with_values(tensors: Iterable[Any]) -> list[Any]:
    return [torch.clone(tensor) if isinstance(tensor, Watched) else tensor for tensor in tensors]


def _edges(tensors: Iterable[Any]) -> list[Any]:
    """To find the gradient for a watched tensor, autograd needs its place in the graph, and not its values."""
    with ignoring_subclasses():
        return [torch.autograd.graph.get_gradient_edge(t) if isinstance(t, Watched) else t for t in tensors]


def _gradients(outputs: Any, inputs: Any, **options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`, whose results have the shapes that the program sees."""
    wants_zeros = options.pop("materialize_grads", False)  # which PyTorch cannot make for an edge
    found = []
    for tensor, gradient in zip(inputs, torch.autograd.grad(_with_values(outputs), _edges(inputs), **options)):
        if gradient is None:
            gradient = torch.zeros_like(tensor, requires_grad=options["create_graph"]) if wants_zeros else None
        elif isinstance(tensor, Watched) and (source := tensor.shardparam_source(None)):
            gradient = source.whole_gradient(tensor, gradient)
        found.append(gradient)
    return tuple(found)


def _assign(tensor: Any, values: Any) -> None:
    """`tensor.data = values`, as a copy, since the weight must stay where it is."""
    if (values.shape, values.dtype, values.device) != (tensor.shape, tensor.dtype, tensor.device):
        tensor.shardparam_source(None).replace(tensor, values)
    else:
        tensor.detach().copy_(values.detach())


def _serve(tensor: Any, source: Source, use: str) -> _Served:
    passed, source = source.serve(tensor, use)
    if use in _TAKE_MEMORY and passed is not tensor:
        raise source.refuse(use, f"this rank does not hold it whole; {WHOLE_ADVICE}")
    return _Served(tensor, passed, source, version_of(passed), None if passed is tensor else _form_of(passed, tensor))


def _call(function: Any, types: Any, args: Any, kwargs: Any, served: list[_Served]) -> Any:
    """Calls the function without coming back here, but so that another subclass among the arguments has its say."""
    stand_ins = {id(one.given): one.passed for one in served if one.passed is not one.given}
    if len(stand_ins) < len(served) and not all(cls is torch.Tensor or issubclass(cls, Watched) for cls in types):
        with ignoring_subclasses():
            stand_ins = {id(one.given): one.passed.as_subclass(torch.Tensor) for one in served}
    if stand_ins:
        args, kwargs = _replaced((args, kwargs), stand_ins)
    if len(stand_ins) == len(served):
        return function(*args, **kwargs)
    with ignoring_subclasses():
        return function(*args, **kwargs)


def _form_of(stand_in: Any, given: Any) -> tuple[Any, ...]:
    """What an edit in place may change besides the values, and what the watched tensor could not follow.

    The graph of `weight.data += delta` is nothing to the weight.
    """
    is_detached = isinstance(given, WeightView) and not given.requires_grad
    return None if is_detached else stand_in.grad_fn, stand_in.shape, stand_in.stride()


def _write_back(one: _Served, use: str) -> None:
    if one.form and one.form != _form_of(one.passed, one.given):
        reason = "only its values can change in place, not its shape, and only under torch.no_grad()"
        raise one.source.refuse(use, reason)
    one.source.write_back(use)


def _watch_results(result: Any, served: list[_Served]) -> Any:
    results = [result] if type(result) is torch.Tensor else list(tensors_in(result))
    for given, passed, source, *_ in served:
        if result is passed:  # as from an edit in place
            return given
        source.note_results(results)
        for tensor in results:
            if type(tensor) is torch.Tensor and source.holds(tensor):
                tensor.__class__ = WeightView
                vars(tensor)["source"] = source
    return result
