"""The memory of a unit's whole weights, which comes with each fetch and goes again.

A unit's weights lie in one storage for good, so the views that autograd has saved are right again after each fetch.
In between, the storage reads as NaN.
"""

import abc
import types
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from shardparam.base import allocation, pages
from shardparam.torch.arrays import storage_of_nans
from shardparam.torch.internals import CAN_SWAP_MEMORY, count_users, swap_memory


class UnitMemory(abc.ABC):
    """A unit's `storage`, and the memory under it."""

    storage: Any

    @abc.abstractmethod
    def take(self) -> np.ndarray:
        """The bytes that a fetch writes to. They stay the same until `give_back`."""

    @abc.abstractmethod
    def attach(self) -> None:
        """The fetch is over, so the storage may show those bytes."""

    @abc.abstractmethod
    def give_back(self) -> None:
        """The storage reads as NaN again."""

    @abc.abstractmethod
    def is_intact(self) -> bool:
        """Whether the bytes are still there. PyTorch frees them if it moves the storage, as `share_memory_` does."""


class MemoryPool:
    """The buffers that one module's units take turns in, so that its address space is that of the units in use.

    Only the buffer that came back last keeps its pages. The others keep their addresses, so that a pointer which the
    program has taken never dangles.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Any]] = defaultdict(list)  # by size
        self._warm: Any = None
        self._spare: list[allocation.Reservation] = []

    def memory_for(self, nbytes: int, weight_count: int) -> UnitMemory:
        """For a unit that will put so many weights into the storage."""
        if not CAN_SWAP_MEMORY:
            return _ReservedMemory(allocation.Reservation(nbytes, self._spare))
        step = max(pages.PAGE, (1 << nbytes.bit_length()) // 16)  # units of nearly one size share their buffers
        return _PooledMemory(self, (nbytes // step + 1) * step, weight_count)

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


class _PooledMemory(UnitMemory):
    """Swaps the storage's NaNs with a buffer from the pool, and back."""

    def __init__(self, pool: MemoryPool, size: int, weight_count: int) -> None:
        self._pool, self._size = pool, size
        self._own_users = weight_count + 1  # the storage's Python object counts too
        self.storage = storage_of_nans(size)
        self.storage.shardparam_pool = pool  # the buffers live as long as any view, even if the module does not
        self._buffer: Any = None  # while attached, it holds the NaNs
        self._address = 0
        self._is_attached = False

    def take(self) -> np.ndarray:
        if self._buffer is None:
            self._buffer = self._pool.take(self._size)
        self._address = (self.storage if self._is_attached else self._buffer).data_ptr()
        return self._bytes()

    def _bytes(self) -> np.ndarray:
        """Not by `Tensor.numpy`, which would leave the mark that `give_back` looks for."""
        interface = {"data": (self._address, False), "shape": (self._size,), "typestr": "|u1", "version": 3}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owners=(self.storage, self._buffer)))

    def attach(self) -> None:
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
            self.take().fill(allocation.NAN_BYTE)
            self.storage.shardparam_buffer = self._buffer
        else:
            self._buffer = self.storage.shardparam_buffer = None

    def is_intact(self) -> bool:
        return not self._is_attached or self.storage.data_ptr() == self._address


class _ReservedMemory(UnitMemory):
    """For a PyTorch that cannot swap a storage's memory: each unit keeps its addresses, and only the pages go."""

    def __init__(self, reservation: allocation.Reservation) -> None:
        self._reservation = reservation
        self.storage = torch.from_numpy(reservation.array).untyped_storage()

    def take(self) -> np.ndarray:
        self._reservation.renew()
        self._reservation.array.fill(allocation.NAN_BYTE)  # a view would show what the pages held, during a prefetch
        return self._reservation.array

    def attach(self) -> None:
        pass

    def give_back(self) -> None:
        self._reservation.release()

    def is_intact(self) -> bool:
        return True
