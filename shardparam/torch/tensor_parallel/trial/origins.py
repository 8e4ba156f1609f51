"""`Origins`: follows what each tensor of a run has been computed from."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardparam.torch.arrays import tensors_in
from shardparam.torch.uses import MAKE_OTHERS, is_blind, name_of

# The labels that are no weight's name.
SPLIT = "<split>"  # a column's outputs
WHOLE = "<whole>"  # anything else that may need a gradient, and that all ranks have alike

_READ_ONLY_THE_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class Unfit(Exception):
    """The reason why a block must run in the safe form."""


def _has_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


class Origins(TorchFunctionMode):
    """Gives each function's results the labels of its arguments. Labels lie on memory, so that views share them."""

    def __init__(self, has_cache: bool) -> None:
        super().__init__()
        self._has_cache = has_cache  # which may keep its length in a tensor
        self._labels: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()
        self._written: weakref.WeakSet[Any] = weakref.WeakSet()
        self._had_grad_mode = torch.is_grad_enabled()

    def of(self, value: Any) -> frozenset[str]:
        """The labels of all the tensors in a value."""
        return frozenset().union(*(self._labels.get(tensor.untyped_storage(), ()) for tensor in tensors_in(value)))

    def label(self, value: Any, labels: Iterable[str]) -> None:
        for tensor in tensors_in(value):
            self._labels[tensor.untyped_storage()] = self.of(tensor).union(labels)

    def is_written(self, tensor: Any) -> bool:
        """Whether anything has changed it in place."""
        return tensor.untyped_storage() in self._written

    def of_survivors(self, ignored: Iterable[Any]) -> frozenset[str]:
        """The labels of all the tensors that still exist, wherever they are kept."""
        storages = {tensor.untyped_storage() for tensor in ignored}
        return frozenset().union(*(labels for storage, labels in self._labels.items() if storage not in storages))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), name_of(function)
        if is_blind(function) or name in MAKE_OTHERS or name in ("untyped_storage", "result_type"):
            return result
        labels = self.of(args[:1] if name in _READ_ONLY_THE_FIRST else (args, kwargs))
        if self._had_grad_mode and not torch.is_grad_enabled() and labels - {SPLIT}:
            labels |= {WHOLE}  # a reentrant checkpoint will differentiate this later, and out of our sight
        is_read = result is not None and _has_tensors((args, kwargs)) and not _has_tensors(result)
        if is_read and (labels or not self._has_cache):
            raise Unfit(f"what it does may depend on a tensor's values, which it reads in {name}")
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__")) or result is None
        if is_in_place and args and isinstance(args[0], torch.Tensor):
            self._written.add(args[0].untyped_storage())
        if labels:
            self.label(args[:1] if result is None else result, labels)
        return result
