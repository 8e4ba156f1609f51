"""Memory for large arrays."""

import contextlib
import itertools
import math
import mmap

import numpy as np

from shardparam.base.dtypes import address

_HUGE_PAGE = 2 << 20
_NEVER_REUSED = 32 << 20  # from this size, glibc's malloc always asks the system
# Where arrays start in their first page. A step walks four at once, which at equal offsets would compete for the same
# cache sets. None starts a page: from there MPI would copy into NumPy's arrays four times slower on AMD CPUs, which
# stall when the target's offset in its page is 1 to 31 bytes past the source's.
_OFFSETS = itertools.cycle([64 + 1024 * (37 * k % 128) for k in range(128)])


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros whose pages cost nothing until they are written, for arrays that last: slices, state and buffers.

    A large array starts on a cache line, in a huge page. NumPy's lie 16 bytes into a small one, which splits every
    other vector across two cache lines and leaves both ends in small pages, where MPI copies far more slowly.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE:
        return np.zeros(shape, dtype)
    offset = next(_OFFSETS)
    try:
        memory = mmap.mmap(-1, _HUGE_PAGE + offset + nbytes, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes for a {dtype} array of shape {shape}") from None
    start = -address(np.frombuffer(memory, np.uint8)) % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build of it
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return np.ndarray(shape, dtype, memory, start + offset)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """For a result that may be dropped soon. A smaller one reuses freed memory, and so pays for no new pages."""
    return (np.empty if math.prod(shape) * dtype.itemsize < _NEVER_REUSED else zeros)(shape, dtype)


def copied(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous copy in such memory."""
    out = zeros(array.shape, dtype)
    np.copyto(out, array, casting="unsafe")
    return out
