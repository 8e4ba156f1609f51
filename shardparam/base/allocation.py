"""Memory for large arrays.

They lie side by side in huge pages, which the system provides five times faster than small ones, and from which MPI
copies faster. NumPy's own start 16 bytes into a small page, which also splits every other vector across cache lines.
"""

import contextlib
import itertools
import math
import mmap
import threading
import weakref

import numpy as np

from shardparam.base.dtypes import address

_LINE, _PAGE, _HUGE_PAGE = 64, mmap.PAGESIZE, 2 << 20
_LEAST_BYTES, _ARENA_BYTES = 128 << 10, 64 << 20
_NEVER_REUSED = 32 << 20  # from this size, glibc's malloc always asks the system
# A step walks four arrays at once, which at equal offsets in their pages would compete for the same cache sets.
_GAPS = itertools.cycle([1024 * (37 * k % 128) for k in range(128)])


def _round_up(offset: int, unit: int) -> int:
    return offset + -offset % unit


class _Arena:
    """A mapping that is handed out from front to back. No byte is handed out twice, so all start as zero."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, _HUGE_PAGE + size, mmap.MAP_PRIVATE)
        self._base = address(np.frombuffer(self._memory, np.uint8))
        self.free = _round_up(self._base, _HUGE_PAGE)
        self.end = self.free + size
        self.advise("MADV_HUGEPAGE", self.free, self.end)

    def advise(self, advice: str, start: int, stop: int) -> None:
        """For the whole pages between two addresses."""
        start, stop = _round_up(start, _PAGE), stop - stop % _PAGE
        if start < stop:
            with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build of it
                self._memory.madvise(getattr(mmap, advice), start - self._base, stop - start)

    def take(self, gap: int, nbytes: int) -> "_Block":
        start = _round_up(self.free, _LINE) + gap
        # From the very start of a page, MPI would copy into NumPy's arrays four times slower on AMD CPUs, which
        # stall when the target's offset in its page is 1 to 31 bytes past the source's.
        start += _LINE * (start % _PAGE == 0)
        self.free = start + nbytes
        return _Block(self, start, nbytes)

    def close(self) -> None:
        """Make the unused rest of the last huge page cost nothing."""
        self.advise("MADV_NOHUGEPAGE", self.free - self.free % _HUGE_PAGE, self.end)
        self.advise("MADV_DONTNEED", self.free, self.end)


class _Block:
    """One array's bytes. They go back to the system with its last view."""

    def __init__(self, arena: _Arena, start: int, nbytes: int) -> None:
        self.__array_interface__ = {"data": (start, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, arena.advise, "MADV_DONTNEED", start, start + nbytes).atexit = False


_arena: _Arena | None = None
_lock = threading.Lock()


def _block(nbytes: int) -> _Block:
    global _arena
    gap = next(_GAPS) % (4096 * max(1, nbytes >> 21))
    room = 2 * _LINE + gap + nbytes
    if room > _ARENA_BYTES // 2:
        own = _Arena(room)
        block = own.take(gap, nbytes)
        own.close()
        return block
    with _lock:
        if _arena is None or _arena.free + room > _arena.end:
            full, _arena = _arena, _Arena(_ARENA_BYTES)
            if full:
                full.close()
        return _arena.take(gap, nbytes)


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros whose pages cost nothing until they are written, for arrays that last: slices, state and buffers."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LEAST_BYTES:
        return np.zeros(shape, dtype)
    try:
        return np.ndarray(shape, dtype, np.asarray(_block(nbytes)))
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {nbytes:,} bytes for a {dtype} array of shape {shape}") from None


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """For a result that may be dropped soon. A smaller one reuses freed memory, and so pays for no new pages."""
    return (np.empty if math.prod(shape) * dtype.itemsize < _NEVER_REUSED else zeros)(shape, dtype)


def copied(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous copy in such memory."""
    out = zeros(array.shape, dtype)
    np.copyto(out, array, casting="unsafe")
    return out
