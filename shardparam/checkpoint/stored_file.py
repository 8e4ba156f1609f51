"""A safetensors file that is being read: its header, its mapped bytes, and the blocks still to be checked."""

import contextlib
import ctypes
import errno
import mmap
import os
import stat
import weakref
from collections.abc import Iterator

import numpy as np
import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES, Checksums, read_header

_MADV_POPULATE_READ = 22  # Linux 5.14 and later
_libc = ctypes.CDLL(None, use_errno=True)
_REGION = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes, _libc.mmap.restype = (*_REGION, *[ctypes.c_int] * 3, ctypes.c_int64), ctypes.c_ssize_t
_libc.munmap.argtypes, _libc.madvise.argtypes = _REGION, (*_REGION, ctypes.c_int)


class _Mapping:
    """Python's `mmap` would hold a descriptor for each of a thousand ranks' files, and the GIL while pages are read."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._at = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if self._at == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, self._at, size).atexit = False
        self.__array_interface__ = {"data": (self._at, True), "shape": (size,), "typestr": "|u1", "version": 3}

    def advise(self, span: range, advice: int) -> int:
        """The error number, or 0."""
        first = span.start - span.start % mmap.PAGESIZE
        return _libc.madvise(self._at + first, span.stop - first, advice) and ctypes.get_errno()


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class StoredFile:
    """If `pinned`, it stays open, so that replacing its path changes nothing."""

    def __init__(self, path: str, sums: Checksums | None, pinned: bool, listing: bool) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        self.path, self.size, self.sums, self._identity = path, status.st_size, sums, _identity(status)
        if sums and sums.size != self.size:
            raise CheckpointError(f"{path} is damaged: it has {self.size} bytes, but {sums.size} were written")
        self.entries, self.metadata = read_header(path, listing)
        self.data_start = self.size - sum(entry.nbytes for entry in self.entries)
        self.unchecked = set(range(-(-(self.size - self.data_start) // BLOCK_BYTES)) if sums else ())  # blocks
        self._pinned: int | None = None
        with self.opened() as descriptor:
            self._mapping = _Mapping(descriptor, self.size)
            if pinned:
                self._pinned = os.dup(descriptor)
                weakref.finalize(self, os.close, self._pinned)
        self.bytes = np.asarray(self._mapping)
        head = self.fetch(range(self.data_start)).data
        if sums and (xxhash.xxh3_64_hexdigest(head) != sums.header or len(sums.blocks) != len(self.unchecked)):
            raise CheckpointError(f"{path} is damaged: its header does not match its checksum")
        self.release(range(self.data_start))

    def __deepcopy__(self, memo: object) -> "StoredFile":
        return self

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor of the file, which is known to be as it was."""
        descriptor = os.open(self.path, os.O_RDONLY) if self._pinned is None else os.dup(self._pinned)
        try:
            if _identity(os.fstat(descriptor)) != self._identity:
                raise CheckpointError(f"{self.path} has changed since it was opened; open it again")
            yield descriptor
        finally:
            os.close(descriptor)

    def fetch(self, span: range) -> np.ndarray:
        """Bytes of the file. Asking for their pages first makes a failed read an error, and not a SIGBUS."""
        if self._mapping.advise(span, _MADV_POPULATE_READ) in (errno.EFAULT, errno.EIO):
            raise CheckpointError(f"{self.path} was cut short while it was read, or its disk has failed")
        return self.bytes[span.start : span.stop]

    def release(self, span: range) -> None:
        """Unmap pages, which otherwise count as this process's. They stay in the system's cache."""
        self._mapping.advise(span, mmap.MADV_DONTNEED)

    def block_span(self, block: int) -> range:
        start = self.data_start + block * BLOCK_BYTES
        return range(start, min(start + BLOCK_BYTES, self.size))

    def blocks_of(self, span: range) -> range:
        return range((span.start - self.data_start) // BLOCK_BYTES, -(-(span.stop - self.data_start) // BLOCK_BYTES))

    def check(self, block: int) -> None:
        """Compare a block with its checksum, once."""
        if self.sums and block in self.unchecked:
            span = self.block_span(block)
            if xxhash.xxh3_64_hexdigest(self.fetch(span).data) != self.sums.blocks[block]:
                raise CheckpointError(
                    f"{self.path} is damaged: bytes {span.start} to {span.stop} do not match their checksum"
                )
            self.unchecked.discard(block)
