"""`Remote`: a tensor that an earlier stage has made. Its values travel when they are first used."""

from typing import Any, Protocol

import torch

from shardparam.torch.internals import ignoring_subclasses, never_compiled, new_wrapper, tree_map, version_of
from shardparam.torch.uses import MAKE_OTHERS, is_blind, name_of

_NEED_THE_GRAPH = ("register_hook", "retain_grad", "grad_fn", "is_leaf")


class Origin(Protocol):
    """The `Pass` that a remote tensor belongs to."""

    is_in_forward: bool
    skipped_inputs: list[Any]  # this stage's own arguments of the calls that it has skipped

    def pull(self, key: int) -> Any: ...


class _Arrival(torch.autograd.Function):
    """Gives values a remote tensor's place in the graph.

    It also depends on the skipped calls' inputs, so that a gradient which the forward asks for cannot miss them unseen.
    """

    @staticmethod
    def forward(context: Any, origin: Origin, key: int, remote: Any, *skipped_inputs: Any) -> Any:
        context.origin, context.count = origin, len(skipped_inputs)
        return origin.pull(key).clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        if context.origin.is_in_forward:
            raise RuntimeError(
                "loss_of asks for a gradient through the units of an earlier stage, as a gradient penalty does; stages "
                "have only the one backward that sp.torch.backward runs, so split this model by shard= instead"
            )
        return None, None, gradient, *[None] * context.count


class Remote(torch.Tensor):
    """A leaf of this stage's graph, whose gradient goes back to the stage that has made it."""

    _origin: Origin
    _key: int
    _local: Any

    @staticmethod
    def of(shape: tuple[int, ...], dtype: Any, requires_grad: bool, origin: Origin, key: int) -> Remote:
        remote = new_wrapper(Remote, shape, dtype)
        vars(remote).update(_origin=origin, _key=key, _local=None)
        with ignoring_subclasses():
            return remote.requires_grad_(requires_grad)

    def is_unused(self) -> bool:
        return self._local is None

    def edits(self) -> int:
        """How often it has been changed in place on this stage."""
        return 0 if self._local is None else version_of(self._local)

    @never_compiled
    def local(self) -> Any:
        """An ordinary tensor that stands for it from now on, and may be edited in place."""
        if self._local is None:
            with ignoring_subclasses(), torch.inference_mode(False), torch.enable_grad():
                inputs = self._origin.skipped_inputs if self.requires_grad else ()
                self._local = _Arrival.apply(self._origin, self._key, self, *inputs)
        return self._local

    def gradient(self) -> Any:
        with ignoring_subclasses():
            return self.grad

    def leave_graph(self) -> None:
        """The graph refers to it in turn, and the garbage collector cannot follow that."""
        with ignoring_subclasses():
            self._local, self.grad = None if self._local is None else self._local.detach(), None

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        is_unused = args and isinstance(args[0], cls) and args[0].is_unused()
        if is_unused and is_blind(function) and name not in _NEED_THE_GRAPH:
            with ignoring_subclasses():
                return function(*args, **kwargs)
        if is_unused and name in MAKE_OTHERS:
            args = (torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:])
        args, kwargs = with_values((args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For the few functions that do not ask a tensor's class, such as `torch.tensor`."""
        args, kwargs = tree_map(lambda leaf: leaf.local().detach() if isinstance(leaf, cls) else leaf, (args, kwargs))
        return function(*args, **(kwargs or {}))


def with_values(value: Any) -> Any:
    """With ordinary tensors in the places of remote ones."""
    return tree_map(lambda leaf: leaf.local() if isinstance(leaf, Remote) else leaf, value)


@never_compiled
def with_local_arguments(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """For a call of a module. A list or a dict among them stays the same object, since the module may change it."""

    def local(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(local, value))
        return value.local() if isinstance(value, Remote) else value

    return local(args), {key: local(value) for key, value in kwargs.items()}


def edits_of(tensor: Any) -> int:
    """The count of a tensor's edits in place, or 0 if it has none that a stage follows."""
    if isinstance(tensor, Remote):
        return tensor.edits()
    return 0 if isinstance(tensor, torch.nn.Parameter) or tensor.is_inference() else version_of(tensor)
