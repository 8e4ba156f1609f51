"""The storages of lazy tensors. They are real, but their pages are untouched until something needs the values."""

import mmap
import weakref
from typing import Any

import torch

from shardparam.base import pages
from shardparam.init.initializer import Initializer, Site
from shardparam.layout.boxes import chunks, whole
from shardparam.torch.arrays import numpy_dtype, to_torch
from shardparam.torch.construction.recipes import Recorded, Spool, Spooled
from shardparam.torch.internals import ignoring_subclasses

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_RESIDENT_BYTES = 16 << 20  # beyond this, the tensors that were made whole longest ago go to the spool
_CHUNK_ELEMENTS = 1 << 20


class Pending:
    """A storage that holds one contiguous tensor: by `recipe`, or if that is `None`, in its memory."""

    def __init__(self, tensor: Any, recipe: Initializer | None) -> None:
        self.shape, self.dtype, self.recipe = tuple(tensor.shape), tensor.dtype, recipe
        self._storage = weakref.ref(tensor.untyped_storage())

    def is_all_of(self, tensor: Any) -> bool:
        return tuple(tensor.shape) == self.shape and tensor.dtype == self.dtype and tensor.is_contiguous()

    def rows_of(self, tensor: Any) -> range | None:
        """The rows along the first dim that a view is, if it is."""
        row = max(1, torch.Size(self.shape[1:]).numel())
        first, size = tensor.storage_offset(), tensor.numel()
        is_rows = self.shape and tensor.dtype == self.dtype and tensor.is_contiguous() and not first % row + size % row
        return range(first // row, (first + size) // row) if is_rows else None

    def tensor(self) -> Any:
        """Over the storage, if that is still alive."""
        storage = self._storage()
        return None if storage is None else torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape)

    def forget_values(self, recipe: Initializer) -> None:
        """Take a recipe, and give the whole pages back to the system."""
        self.recipe, storage = recipe, self._storage()
        if storage is not None:
            start = storage.data_ptr() + -storage.data_ptr() % pages.PAGE
            size = (storage.data_ptr() + storage.nbytes() - start) // pages.PAGE * pages.PAGE
            if size > 0:
                pages.advise(start, size, mmap.MADV_DONTNEED)

    def fill(self) -> None:
        recipe, self.recipe, tensor = self.recipe, None, self.tensor()
        if recipe is None or tensor is None:
            return
        site = Site(self.shape, numpy_dtype(self.dtype, "a lazy tensor"))
        for box in chunks(self.shape, _CHUNK_ELEMENTS) if isinstance(recipe, Recorded) else [whole(self.shape)]:
            tensor[(*box, ...)].copy_(to_torch(recipe.make(site, box)))


_PENDING: "weakref.WeakKeyDictionary[Any, Pending]" = weakref.WeakKeyDictionary()


def pending_of(tensor: Any) -> Pending | None:
    with ignoring_subclasses():
        return _PENDING.get(tensor.untyped_storage()) if is_trackable(tensor) else None


def is_trackable(tensor: Any) -> bool:
    is_plain = type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter)
    is_made = not isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)
    return is_plain and is_made and tensor.device.type == "cpu" and tensor.layout == torch.strided


def untrack(tensor: Any) -> Pending | None:
    with ignoring_subclasses():
        return _PENDING.pop(tensor.untyped_storage(), None) if is_trackable(tensor) else None


class Storages:
    """Those of one `lazy()` block."""

    def __init__(self) -> None:
        self.all: weakref.WeakSet[Pending] = weakref.WeakSet()
        self._resident: weakref.WeakKeyDictionary[Pending, int] = weakref.WeakKeyDictionary()  # oldest first
        self._spool = Spool()

    def track(self, tensor: Any, recipe: Initializer | None) -> Any:
        """Note a new tensor that has a storage to itself."""
        pending = _PENDING[tensor.untyped_storage()] = Pending(tensor, None)
        self.all.add(pending)
        if recipe is None:
            self._resident[pending] = tensor.nbytes
        else:
            pending.forget_values(recipe)
        return tensor

    def make_whole(self, pendings: list[Pending]) -> None:
        """Bring these into memory, and make room by spooling others."""
        for pending in pendings:
            self._resident.pop(pending, None)
        resident = sum(self._resident.values())
        for pending in list(self._resident) if resident > _RESIDENT_BYTES else ():
            resident -= self._resident[pending]
            self.spool(pending)
            if resident <= _RESIDENT_BYTES // 2:
                break
        for pending in pendings:
            pending.fill()
            self._resident[pending] = torch.Size(pending.shape).numel() * pending.dtype.itemsize

    def release(self, pending: Pending | None) -> None:
        """Leave one in memory for good."""
        if pending:
            self._resident.pop(pending, None)
            self.all.discard(pending)

    def spool(self, pending: Pending) -> None:
        self._resident.pop(pending, None)
        if pending.recipe is None and (tensor := pending.tensor()) is not None:
            pending.forget_values(Spooled(self._spool, tensor))
