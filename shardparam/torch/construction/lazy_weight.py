"""Guarding the weights that are still lazy when a `lazy()` block ends."""

from typing import Any

import torch

from shardparam.torch.construction.recipes import Spool, Spooled
from shardparam.torch.construction.storage import LazyStorage, lazy_storage_of, lazy_tensor
from shardparam.torch.guards import Guard
from shardparam.torch.split_weight import FetchedCopy, stand_in

_NO_VALUES = "before it has values; pass the module to sp.from_torch, and call init_data() or sp.load on the result"


def guard_lazy_weight(weight: Any, spool: Spool | None) -> None:
    """Any use raises. But given a `spool` for what is written to it, as a pretrained model's is, it is made on use."""
    guard = Guard.of(weight)
    guard.allow_copies(lambda original: _copy(original, spool))
    guard.block(weight, "lazy", _NO_VALUES)
    if spool:
        guard.serve_from(MadeOnUse(weight, spool))


def _storage_of(weight: Any) -> LazyStorage:
    storage = lazy_storage_of(weight)
    assert storage
    return storage


def _copy(weight: Any, spool: Spool | None) -> Any:
    storage = _storage_of(weight)
    assert storage.recipe
    copy = torch.nn.Parameter(lazy_tensor(storage.shape, storage.dtype, storage.recipe), weight.requires_grad)
    guard_lazy_weight(copy, spool)
    return copy


class MadeOnUse:
    """The `Source` of a lazy weight that has not been through `from_torch`. Each use gets a whole copy of its own."""

    def __init__(self, weight: Any, spool: Spool) -> None:
        self._weight, self._spool = weight, spool
        self.edition = 0

    def serve(self, tensor: Any, use: str) -> tuple[Any, Any]:
        whole = self.fetch(False, use, torch.is_grad_enabled())
        return whole, FetchedCopy(self, False, 0, whole)

    def fetch(self, is_joined: bool, use: str, with_gradient: bool) -> Any:
        if Guard.of(self._weight).split is not self:
            raise self.refuse(use, "this view was taken before sp.from_torch or before its data was replaced")
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradient):
            return stand_in(self._weight, _storage_of(self._weight).made())

    def store(self, whole: Any, is_joined: bool, use: str) -> None:
        _storage_of(self._weight).set_recipe(Spooled(self._spool, whole))
        self.edition += 1

    def replace(self, tensor: Any, values: Any) -> None:
        """`weight.data = values`, of another shape or dtype."""
        values = values.detach().clone(memory_format=torch.contiguous_format)
        guard = Guard.of(tensor)
        guard.lift(tensor, "lazy")
        tensor.data = lazy_tensor(tuple(values.shape), values.dtype, Spooled(self._spool, values))
        guard_lazy_weight(tensor, self._spool)

    def whole_shape(self, tensor: Any) -> None:
        return None

    def whole_gradient(self, tensor: Any, gradient: Any) -> Any:
        return gradient

    def refuse(self, use: str, reason: str) -> RuntimeError:
        return RuntimeError(f"cannot use a lazy weight (in {use}): {reason}")
