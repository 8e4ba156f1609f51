"""Memory for large arrays.

They lie side by side in huge pages, which the system provides five times faster than small ones, and from which MPI
copies faster. NumPy's own start 16 bytes into a small page, which also splits every other vector across cache lines.
"""

import itertools
import math
import os
import threading

import numpy as np

from shardparam.base import pages

_HUGE_PAGE = 2 << 20
_LEAST_BYTES, _ARENA_BYTES = 128 << 10, 64 << 20
_NEVER_REUSED = 32 << 20  # from this size, glibc's malloc always asks the system
# From the very start of a page, MPI would copy into NumPy's arrays four times slower on AMD CPUs, which stall when
# the target's offset in its page is 1 to 31 bytes past the source's.
_CACHE_LINE = 64
# A step walks four arrays at once, which at equal offsets in their pages would compete for the same cache sets.
_GAPS_IN_KIB = itertools.cycle([37 * k % 128 for k in range(128)])


def _map_huge(size: int) -> int:
    spare = pages.map_pages(size + _HUGE_PAGE)
    at = spare + -spare % _HUGE_PAGE
    pages.unmap(spare, at - spare)
    pages.unmap(at + size, spare + _HUGE_PAGE - at)
    pages.advise(at, size, pages.HUGE)
    return at


class _Arena:
    """Pages that are mapped together and handed out from front to back. Whoever takes some unmaps them."""

    def __init__(self) -> None:
        self._free = self._end = 0
        self._lock = lock = threading.Lock()
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def take(self, size: int) -> int:
        if size > _ARENA_BYTES // 2:
            return _map_huge(size)
        with self._lock:
            if self._free + size > self._end:
                at, rest = _map_huge(_ARENA_BYTES), (self._free, self._end - self._free)
                self._free, self._end = at, at + _ARENA_BYTES
                pages.unmap(*rest)
            self._free += size
            return self._free - size


_ARENA = _Arena()


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros whose pages cost nothing until they are written, for arrays that last: slices, state and buffers."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LEAST_BYTES:
        return np.zeros(shape, dtype)
    gap = _CACHE_LINE + 1024 * (next(_GAPS_IN_KIB) % (1 + (nbytes >> 20)))
    size = -(-(gap + nbytes) // pages.PAGE) * pages.PAGE
    try:
        at = _ARENA.take(size)
    except OSError, OverflowError:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes for a {dtype} array of shape {shape}") from None
    return np.ndarray(shape, dtype, np.asarray(pages.Pages(at, size)), gap)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """For a result that may be dropped soon. A smaller one reuses freed memory, and so pays for no new pages."""
    return (np.empty if math.prod(shape) * dtype.itemsize < _NEVER_REUSED else zeros)(shape, dtype)


def lend_back(array: np.ndarray) -> None:
    """For one from `zeros` whose values are done with: the system may take its pages, and if not they stay cheap."""
    if array.nbytes >= _LEAST_BYTES:
        pages.advise(array.ctypes.data, array.nbytes, pages.FREE)


def copied(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous copy in such memory."""
    out = zeros(array.shape, dtype)
    np.copyto(out, array, casting="unsafe")
    return out
