"""The memory of a unit's whole weights, which comes with each fetch and goes again.

A unit's weights lie in one storage for good, so the views that autograd has saved are right again after each fetch.
In between, any access to the storage raises.
"""

import types
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from shardparam.base import pages
from shardparam.layout.boxes import Shape
from shardparam.torch.arrays import tensor_over
from shardparam.torch.internals import count_users, refuse_access, storage_without_memory, swap_memory

_NOT_FETCHED = (
    "this rank has only a slice of a sharded weight, and this function cannot ask for the rest; pass it weight.clone()"
)
_NAN_BYTE = 0xFF  # bytes of it are NaN in every float dtype


class MemoryPool:
    """The buffers that one module's units take turns in, so that its address space is that of the units in use.

    Only the buffer that came back last keeps its pages. The others keep their addresses, so that a pointer which the
    program has taken never dangles.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Any]] = defaultdict(list)  # by size
        self._warm: Any = None

    def take(self, size: int) -> Any:
        """A buffer, as a storage of PyTorch's own making."""
        buffer = self._free[size].pop() if self._free[size] else _new_buffer(size)
        if buffer is self._warm:
            self._warm = None
        return buffer

    def give_back(self, buffer: Any) -> None:
        if self._warm is not None:
            pages.discard(self._warm.data_ptr(), self._warm.nbytes())
        self._free[buffer.nbytes()].append(buffer)
        self._warm = buffer


def _new_buffer(size: int) -> Any:
    buffer = torch.UntypedStorage(size, device="cpu")
    pages.advise(buffer.data_ptr(), size, pages.HUGE)
    return buffer


class UnitMemory:
    """A unit's `storage`, under which it swaps a buffer from the pool, and back."""

    def __init__(self, pool: MemoryPool, nbytes: int, weights: list[tuple[Any, Shape, int]]) -> None:
        """`weights` has the dtype, the shape and the first byte of each."""
        step = max(pages.PAGE, (1 << nbytes.bit_length()) // 16)  # units of nearly one size share their buffers
        self._pool, self._size = pool, (nbytes // step + 1) * step
        self._own_users = len(weights) + 1  # the storage's Python object counts too
        self.storage = storage_without_memory(self._size)
        self.storage.shardparam_pool = pool  # the buffers live as long as any view, even if the module does not
        self._tensors = [tensor_over(self.storage, *weight) for weight in weights]
        refuse_access(self.storage, _NOT_FETCHED)
        self._buffer: Any = None  # while attached, it has no memory
        self._address = 0
        self._is_attached = False

    def hand_out_tensors(self) -> list[Any]:
        """The whole weights, once."""
        tensors, self._tensors = self._tensors, []
        return tensors

    def take(self) -> np.ndarray:
        """The bytes that a fetch writes to. They stay the same until `give_back`."""
        if self._buffer is None:
            self._buffer = self._pool.take(self._size)
        self._address = (self.storage if self._is_attached else self._buffer).data_ptr()
        return self._bytes()

    def _bytes(self) -> np.ndarray:
        """Not by `Tensor.numpy`, which would leave the mark that `give_back` looks for."""
        interface = {"data": (self._address, False), "shape": (self._size,), "typestr": "|u1", "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owners=(self.storage, self._buffer)))

    def attach(self) -> None:
        """The fetch is over, so the storage may show those bytes."""
        if not self._is_attached:
            swap_memory(self.storage, self._buffer)
            self._is_attached = True

    def give_back(self) -> None:
        if self._is_attached:
            swap_memory(self.storage, self._buffer)
            self._is_attached = False
        # `Tensor.numpy` makes a storage unresizable. Such an array points at the buffer itself, so no other unit may
        # have that buffer, and it must live as long as the array may.
        if self._buffer.resizable():
            self._pool.give_back(self._buffer)
            self._buffer = None
        elif count_users(self.storage) > self._own_users:
            self.take().fill(_NAN_BYTE)
            self.storage.shardparam_buffer = self._buffer
        else:
            self._buffer = self.storage.shardparam_buffer = None

    def is_intact(self) -> bool:
        """Whether the bytes are still there. PyTorch frees them if it moves the storage, as `share_memory_` does."""
        return not self._is_attached or self.storage.data_ptr() == self._address
