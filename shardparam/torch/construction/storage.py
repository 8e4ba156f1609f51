"""The storages of lazy tensors, which have no memory and no address space until something needs their values."""

import math
import weakref
from typing import Any

import torch

from shardparam.base import pages
from shardparam.init.initializer import Initializer, Site
from shardparam.layout.boxes import Shape, chunks, whole
from shardparam.torch.arrays import numpy_dtype, tensor_over, tensor_without_memory, to_torch
from shardparam.torch.construction.recipes import Recorded, Spool, Spooled, digest_of
from shardparam.torch.internals import ignoring_subclasses, refuse_access, storage_without_memory, swap_memory

_RESIDENT_BYTES = 16 << 20  # beyond this, the tensors that were materialized longest ago go to the spool
_CHUNK_ELEMENTS = 1 << 20
_NO_MEMORY = "a lazy weight has no values in memory, and this function cannot ask for them; pass it weight.clone()"


class LazyStorage:
    """Follows a storage that holds one contiguous tensor. It has either a recipe or, once materialized, memory."""

    def __init__(self, tensor: Any, recipe: Initializer | None) -> None:
        self.shape: Shape = tuple(tensor.shape)
        self.dtype = tensor.dtype
        self.nbytes: int = tensor.nbytes
        self._recipe = recipe
        self._before: tuple[Initializer, int] | None = None  # the recipe that it was read from, and a hash of that
        self._storage = weakref.ref(tensor.untyped_storage())

    @property
    def recipe(self) -> Initializer | None:
        """What it will hold, or None while the values are in memory."""
        return self._recipe

    def is_covered_by(self, view: Any) -> bool:
        """Whether a view is the storage's tensor, with every element in its place."""
        return tuple(view.shape) == self.shape and view.dtype == self.dtype and view.is_contiguous()

    def rows_of(self, view: Any) -> range | None:
        """The rows along the first dim that a view consists of, or None if it is anything else."""
        if not self.shape or view.dtype != self.dtype or not view.is_contiguous():
            return None
        row_length = max(1, math.prod(self.shape[1:]))
        start, stop = view.storage_offset(), view.storage_offset() + view.numel()
        if start % row_length or stop % row_length:
            return None
        return range(start // row_length, stop // row_length)

    def set_recipe(self, recipe: Initializer) -> None:
        """Replace the values, and free the memory if there is any."""
        if self._recipe is None and (storage := self._storage()) is not None:
            pages.discard(storage.data_ptr(), self.nbytes)  # the heap would keep them
            swap_memory(storage, storage_without_memory(self.nbytes))
            refuse_access(storage, _NO_MEMORY)
        self._recipe = recipe

    def made(self) -> Any:
        """A new tensor with the recipe's values."""
        assert self._recipe
        tensor = tensor_over(torch.UntypedStorage(self.nbytes, device="cpu"), self.dtype, self.shape)
        site = Site(self.shape, numpy_dtype(self.dtype, "a lazy tensor"))
        boxes = chunks(self.shape, _CHUNK_ELEMENTS) if isinstance(self._recipe, Recorded) else [whole(self.shape)]
        for box in boxes:
            tensor[(*box, ...)].copy_(to_torch(self._recipe.make(site, box)))
        return tensor

    def materialize(self) -> None:
        """Give it memory, and put the recipe's values there."""
        recipe, storage = self._recipe, self._storage()
        if recipe is None or storage is None:
            return
        tensor = self.made()
        self._before = None if isinstance(recipe, Recorded) else (recipe, digest_of(tensor))
        swap_memory(storage, tensor.untyped_storage())
        self._recipe = None

    def move_to(self, spool: Spool) -> None:
        """If the values are in memory, they wait in the spool from now on, or in the file that still has them."""
        if self._recipe is None and (storage := self._storage()) is not None:
            tensor = tensor_over(storage, self.dtype, self.shape)
            recipe, digest = self._before or (None, None)
            self.set_recipe(recipe if recipe and digest == digest_of(tensor) else Spooled(spool, tensor))

    def make_ordinary(self) -> None:
        """Materialize it for good, and stop following it."""
        self.materialize()
        if (storage := self._storage()) is not None:
            _LAZY_STORAGES.pop(storage, None)


_LAZY_STORAGES: weakref.WeakKeyDictionary[Any, LazyStorage] = weakref.WeakKeyDictionary()


def is_plain_and_dense(tensor: Any) -> bool:
    """Whether it is a strided `Tensor` or `Parameter` that has a shape."""
    is_plain = type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter)
    has_shape = not isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)
    return is_plain and has_shape and tensor.layout == torch.strided


def has_cpu_storage(tensor: Any) -> bool:
    return is_plain_and_dense(tensor) and tensor.device.type == "cpu"


def lazy_storage_of(value: Any) -> LazyStorage | None:
    """That of a lazy tensor or of a view of one, and None for any other value."""
    with ignoring_subclasses():
        return _LAZY_STORAGES.get(value.untyped_storage()) if has_cpu_storage(value) else None


def recipe_of(tensor: Any) -> Initializer | None:
    """What a tensor will hold, if it has no values yet."""
    storage = lazy_storage_of(tensor)
    return storage.recipe if storage else None


def lazy_tensor(shape: Shape, dtype: Any, recipe: Initializer) -> Any:
    """A new tensor that has a recipe in place of memory."""
    tensor = tensor_without_memory(shape, dtype, _NO_MEMORY)
    _LAZY_STORAGES[tensor.untyped_storage()] = LazyStorage(tensor, recipe)
    return tensor


class Tracker:
    """Holds the lazy storages of one `lazy()` block, and keeps all but a few of them out of memory."""

    def __init__(self, spool: Spool) -> None:
        self._storages: weakref.WeakSet[LazyStorage] = weakref.WeakSet()
        self._resident: weakref.WeakKeyDictionary[LazyStorage, None] = weakref.WeakKeyDictionary()  # oldest first
        self._spool = spool

    def storages(self) -> list[LazyStorage]:
        return list(self._storages)

    def create(self, shape: Shape, dtype: Any, recipe: Initializer) -> Any:
        """A new lazy tensor."""
        tensor = lazy_tensor(shape, dtype, recipe)
        self._storages.add(_LAZY_STORAGES[tensor.untyped_storage()])
        return tensor

    def adopt(self, tensor: Any) -> None:
        """Follow a tensor that has just been computed, and has a storage to itself, so that it can be spooled."""
        storage = LazyStorage(tensor, None)
        _LAZY_STORAGES[tensor.untyped_storage()] = storage
        self._storages.add(storage)
        self._resident[storage] = None

    def materialize(self, storages: list[LazyStorage]) -> None:
        """Bring these into memory, and make room by spooling others."""
        for storage in storages:
            self._resident.pop(storage, None)
        self._make_room()
        for storage in storages:
            storage.materialize()
            self._resident[storage] = None

    def _make_room(self) -> None:
        resident_bytes = sum(storage.nbytes for storage in self._resident)
        if resident_bytes <= _RESIDENT_BYTES:
            return
        for storage in list(self._resident):
            self.spool(storage)
            resident_bytes -= storage.nbytes
            if resident_bytes <= _RESIDENT_BYTES // 2:
                return

    def spool(self, storage: LazyStorage) -> None:
        self._resident.pop(storage, None)
        storage.move_to(self._spool)

    def make_ordinary(self, storage: LazyStorage) -> None:
        """Leave it in memory for good."""
        self._resident.pop(storage, None)
        self._storages.discard(storage)
        storage.make_ordinary()
