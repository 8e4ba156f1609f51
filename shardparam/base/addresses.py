"""The gate between arrays and whatever takes their addresses: kernels, MPI and the system.

Only an array whose elements lie side by side has an address. `kernels.table.Table` is the same gate for many at once.
"""

import ctypes

import numpy as np

from shardparam.base import allocation

# In NumPy's C ABI the data pointer is the first field after the object header.
DATA_POINTER_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def dense(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """The array itself if it has an address and this dtype, and else a copy that has."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and (dtype is None or array.dtype == dtype):
        return array
    return allocation.copied(array, dtype or array.dtype)


def address(array: np.ndarray) -> int:
    """Where the elements lie, for as long as the caller keeps the array. It is faster than `array.ctypes.data`."""
    if not array.flags.c_contiguous:
        raise ValueError(f"an array of shape {array.shape} and strides {array.strides} has no single address")
    return _pointer_at(id(array) + DATA_POINTER_OFFSET).value
