"""Memory that holds a gradient now, and is overwritten with a later one."""

import weakref
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.dtypes import read_only
from shardparam.gradients.terms import OVER_REPLICAS, Term
from shardparam.layout.boxes import Shape

_BY_BASE: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()


def _base(array: Any) -> int:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)


class Buffer:
    """An array that each reduction overwrites. Users only ever see its read-only `view`."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.array = allocation.zeros(shape, dtype)
        self.view = read_only(self.array)
        self.as_reduced = Term(self.view, OVER_REPLICAS)  # made once, since a step takes thousands
        _BY_BASE[_base(self.array)] = self

    @classmethod
    def fitting(cls, buffer: Buffer | None, shape: Shape, dtype: np.dtype) -> Buffer:
        """`buffer` if there is one and it still fits, else a new one."""
        return buffer if buffer and buffer.array.shape == shape else cls(shape, dtype)


def lies_in_a_buffer(array: np.ndarray) -> bool:
    return not array.flags.writeable and _base(array) in _BY_BASE
