"""`Table`: the addresses of many arrays, checked, and good for as long as the table lives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardparam.base.addresses import DATA_POINTER_OFFSET, address, dense
from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import pointer

# The words of NumPy's `PyArrayObject` from its data pointer on, and its flags, which its ABI fixes.
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS = 0, 1, 2, 5, 6
_CONTIGUOUS_AND_ALIGNED, _WRITABLE = 0x101, 0x400
_INT32 = np.empty(0, np.int32)
_INT64 = np.dtype(np.int64)


@Kernel
def _look_up(like: Any, objects: np.ndarray, sizes: np.ndarray, dtypes: np.ndarray, flags: int) -> int:
    """Replace each array object by its address, or by 0 if it is not plainly as wanted. Returns how many are not."""
    doubtful = 0
    for i in range(len(objects)):
        start = objects[i] + DATA_POINTER_OFFSET
        words, halves, size = pointer(like, start), pointer(_INT32, start), 1
        for dim in range(halves[2 * _NDIM]):
            size *= pointer(like, words[_SHAPE])[dim]
        sound = size == sizes[i] and words[_DTYPE] == dtypes[i] and halves[2 * _FLAGS] & flags == flags
        objects[i] = words[_DATA] if sound else 0
        doubtful += not sound
    return doubtful


class Expected:
    """The dtypes and numbers of elements that a kernel takes some arrays to have."""

    def __init__(self, dtypes: Sequence[np.dtype], sizes: Sequence[int]) -> None:
        self.dtypes, self.sizes = dtypes, np.array(sizes, _INT64)
        self.dtype_objects = np.fromiter(map(id, dtypes), _INT64, len(sizes))


class Table:
    """`at[i]` is the address of `arrays[i]`, an ndarray that is as expected. The table takes the list over.

    An array that is only to be read is copied if it is strided or of another dtype. Anything else that is wrong raises.
    """

    __slots__ = ("arrays", "at")

    def __init__(self, arrays: list[np.ndarray], expected: Expected, written: bool = False) -> None:
        self.arrays, self.at = arrays, np.fromiter(map(id, arrays), _INT64, len(expected.sizes))
        flags = _CONTIGUOUS_AND_ALIGNED | (_WRITABLE if written else 0)
        if _look_up(_INT64, self.at, expected.sizes, expected.dtype_objects, flags):
            for i in np.flatnonzero(self.at == 0).tolist():
                given, dtype, size = arrays[i], expected.dtypes[i], expected.sizes[i]
                array = dense(given, dtype)
                if array.size != size or (written and not (array is given and array.flags.writeable)):
                    also = ", or read-only" if written else ""
                    raise ValueError(
                        f"an array that had {size} {dtype} elements is now {given.dtype} {given.shape}"
                        f"{also}; never change the dtype, size or flags of `data` or `grad`"
                    )
                self.replace(i, array)

    @classmethod
    def of(cls, arrays: list[np.ndarray], written: bool = False) -> Table:
        """For arrays that are taken as they are."""
        return cls(arrays, Expected([array.dtype for array in arrays], [array.size for array in arrays]), written)

    def replace(self, i: int, array: np.ndarray) -> None:
        self.arrays[i], self.at[i] = array, address(array)


@Kernel
def _first_overlap(
    like: Any, starts: np.ndarray, stops: np.ndarray, at: np.ndarray, nbytes: np.ndarray, first: int
) -> int:
    """`starts` is sorted and ends with a sentinel, and `stops` holds how far the spans up to each one reach."""
    span = 0
    for k in range(first, len(at)):
        if (span and stops[span - 1] > at[k]) or (span < len(stops) and stops[span] <= at[k]):  # else the last serves
            span = np.searchsorted(stops, at[k], "right")
        if starts[span] < at[k] + nbytes[k]:
            return k
    return -1


class Written:
    """The memory that an operation writes while it still reads other arrays."""

    def __init__(self, tables: list[Table]) -> None:
        at = np.concatenate([np.zeros(0, _INT64), *(table.at for table in tables)])
        stops = at + np.array([array.nbytes for table in tables for array in table.arrays], _INT64)
        order = np.argsort(at)
        self._starts = np.append(at[order], np.iinfo(_INT64).max)
        self._stops = np.maximum.accumulate(stops[order])

    def first_overlap(self, at: np.ndarray, nbytes: np.ndarray, first: int) -> int:
        """Of the arrays that lie `at` these addresses, the first from `first` on that is written to, or -1."""
        return _first_overlap(_INT64, self._starts, self._stops, at, nbytes, first)
