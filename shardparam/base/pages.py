"""Pages straight from the system.

Python's `mmap` cannot give back a part of a mapping, holds a descriptor for each file, and waits with the GIL held.
"""

import ctypes
import mmap
import os
import sys
import weakref
from typing import NoReturn

PAGE = mmap.PAGESIZE
# Advice by number, since some builds of Python lack the names. A system without huge pages answers EINVAL.
FREE = 8 if sys.platform == "linux" else 5  # MADV_FREE
HUGE = 14  # Linux's MADV_HUGEPAGE

_libc = ctypes.CDLL(None, use_errno=True)
_REGION = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = (*_REGION, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = _REGION
_libc.madvise.argtypes = (*_REGION, ctypes.c_int)
_libc.memcmp.argtypes = (ctypes.c_void_p, *_REGION)


def map_pages(size: int, descriptor: int | None = None) -> int:
    """The address of new zeros, or of a file's bytes, which are read-only."""
    if size >> 62:
        raise OverflowError(size)
    if descriptor is None:
        at = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    else:
        at = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if at == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return at


def unmap(at: int, size: int) -> None:
    if size:
        _libc.munmap(at, size)


def advise(at: int, size: int, advice: int) -> int:
    """`madvise` for every page that the bytes touch. Returns the error number, or 0."""
    return _libc.madvise(at - at % PAGE, size + at % PAGE, advice) and ctypes.get_errno()


def discard(at: int, size: int) -> None:
    """Give back the pages that lie wholly within the bytes, whose values are then lost."""
    start, stop = at + -at % PAGE, (at + size) // PAGE * PAGE
    if start < stop:
        advise(start, stop - start, mmap.MADV_DONTNEED)


def are_equal(first: int, second: int, size: int) -> bool:
    return not _libc.memcmp(first, second, size)


class Pages:
    """Owns mapped bytes, which `np.asarray` views. They are unmapped when the last view goes."""

    def __init__(self, at: int, size: int) -> None:
        self.__array_interface__ = {"data": (at, False), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, unmap, at, size).atexit = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("an address cannot be copied or pickled")
