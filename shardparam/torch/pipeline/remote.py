"""`Remote`: a tensor that an earlier stage has made. Its values travel when they are first used."""

from collections.abc import Callable
from typing import Any

import torch

from shardparam.torch.internals import ignoring_subclasses, never_compiled, new_wrapper, tree_map
from shardparam.torch.split_weight import stand_in
from shardparam.torch.uses import MAKE_OTHERS, is_blind, name_of


class Remote(torch.Tensor):
    """A leaf of this stage's graph, whose gradient goes back to the stage that has made it."""

    _pull: Callable[[], Any]
    _local: Any

    @staticmethod
    def of(shape: tuple[int, ...], dtype: Any, requires_grad: bool, pull: Callable[[], Any]) -> "Remote":
        remote = new_wrapper(Remote, shape, dtype)
        vars(remote).update(_pull=pull, _local=None)
        with ignoring_subclasses():
            return remote.requires_grad_(requires_grad)

    def local(self) -> Any:
        """An ordinary tensor that stands for it from now on, and may be edited in place."""
        if self._local is None:
            with ignoring_subclasses(), torch.inference_mode(False), torch.enable_grad():
                self._local = stand_in(self, self._pull().clone())
        return self._local

    def gradient(self) -> Any:
        with ignoring_subclasses():
            return self.grad

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        is_unused = args and isinstance(args[0], cls) and args[0]._local is None  # noqa: SLF001 (of its own class)
        if is_unused and is_blind(function) and name not in ("register_hook", "retain_grad", "grad_fn", "is_leaf"):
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


def with_local_arguments(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """For a call of a module. A list or a dict among them stays the same object, since the module may change it."""

    def local(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(local, value))
        return value.local() if isinstance(value, Remote) else value

    return local(args), {key: local(value) for key, value in kwargs.items()}
