"""Memory for arrays that last: slices, state and gradient buffers."""

import contextlib
import math
import mmap

import numpy as np

from shardparam.base.dtypes import address

_HUGE_PAGE = 2 << 20
# From the very start of a page, MPI would copy into NumPy's arrays four times slower on AMD CPUs, which stall when
# the target's offset in its page is 1 to 31 bytes past the source's.
_CACHE_LINE = 64


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros whose pages cost nothing until they are written.

    A large array starts a cache line into a huge page. NumPy's lie 16 bytes into a small one, which splits every
    other vector across two cache lines and leaves both ends in small pages, where MPI copies far more slowly.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE:
        return np.zeros(shape, dtype)
    try:
        memory = mmap.mmap(-1, nbytes + _HUGE_PAGE + _CACHE_LINE, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes for a {dtype} array of shape {shape}") from None
    start = -address(np.frombuffer(memory, np.uint8)) % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build of it
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return np.ndarray(shape, dtype, memory, start + _CACHE_LINE)


def copied(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous copy in such memory."""
    out = zeros(array.shape, dtype)
    np.copyto(out, array, casting="unsafe")
    return out
