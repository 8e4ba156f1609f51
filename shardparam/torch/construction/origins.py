"""Which weights a constructor has computed from others, as DoRA's magnitudes are from the weights that they adapt.

A load that replaced only those others would leave them stale.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from shardparam.torch.construction.storage import has_cpu_storage, lazy_storage_of
from shardparam.torch.internals import ignoring_subclasses

_Weights = weakref.WeakValueDictionary[int, Any]  # by their ids, since tensors compare by their values
_BY_STORAGE: weakref.WeakKeyDictionary[Any, _Weights] = weakref.WeakKeyDictionary()


def _storages(tensors: Iterable[Any]) -> list[Any]:
    with ignoring_subclasses():
        return [tensor.untyped_storage() for tensor in tensors if has_cpu_storage(tensor)]


def note_flow(arguments: list[Any], results: Iterable[Any]) -> None:
    """The results' values depend on those of the arguments."""
    found = {id(t): t for t in arguments if isinstance(t, torch.nn.Parameter) and lazy_storage_of(t)}
    for storage in _storages(arguments):
        found.update(_BY_STORAGE.get(storage, ()))
    for storage in _storages(results) if found else ():
        _BY_STORAGE.setdefault(storage, _Weights()).update(found)


def origins_of(tensor: Any) -> list[Any]:
    """The other lazy weights from which a tensor's values were computed."""
    found = (weight for storage in _storages([tensor]) for weight in _BY_STORAGE.get(storage, _Weights()).values())
    return [weight for weight in found if weight is not tensor]
