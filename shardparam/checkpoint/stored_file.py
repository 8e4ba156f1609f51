"""A safetensors file that is being read: its header, its mapped bytes, and the blocks still to be checked."""

import contextlib
import errno
import functools
import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
import xxhash

from shardparam.base import pages
from shardparam.base.dtypes import address
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES, Checksums, read_header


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
            head = os.pread(descriptor, self.data_start, 0)
            if sums and (xxhash.xxh3_64_hexdigest(head) != sums.header or len(sums.blocks) != len(self.unchecked)):
                raise CheckpointError(f"{path} is damaged: its header does not match its checksum")
            if pinned:
                self._pinned = os.dup(descriptor)
                weakref.finalize(self, os.close, self._pinned)

    def __deepcopy__(self, memo: object) -> "StoredFile":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a tensor stored in {self.path} cannot be pickled; read() it, or open the checkpoint there")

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

    @functools.cached_property
    def bytes(self) -> np.ndarray:
        with self.opened() as descriptor:
            at = pages.map_pages(self.size, descriptor)
        pages.advise(at, self.size, mmap.MADV_SEQUENTIAL)  # read far ahead, and keep no record of each page's use
        return np.asarray(pages.Pages(at, self.size, read_only=True))

    def fetch(self, span: range) -> None:
        """Bring bytes into memory. Here a failed read is an error; on touching a missing page it would be a SIGBUS."""
        if pages.advise(address(self.bytes) + span.start, len(span), pages.POPULATE) in (errno.EFAULT, errno.EIO):
            raise CheckpointError(f"{self.path} was cut short while it was read, or its disk has failed")

    def release(self, span: range) -> None:
        """Unmap pages, which otherwise count as this process's. They stay in the system's cache."""
        if "bytes" in self.__dict__:
            pages.advise(address(self.bytes) + span.start, len(span), mmap.MADV_DONTNEED)

    def span_of(self, blocks: range) -> range:
        start, stop = (self.data_start + block * BLOCK_BYTES for block in (blocks.start, blocks.stop))
        return range(start, min(stop, self.size))

    def blocks_of(self, span: range) -> range:
        return range((span.start - self.data_start) // BLOCK_BYTES, -(-(span.stop - self.data_start) // BLOCK_BYTES))

    def check(self, span: range) -> None:
        """In a file with checksums: fetch bytes, and compare the blocks that they lie in, each once."""
        if self.sums is None:
            return
        blocks = [block for block in self.blocks_of(span) if block in self.unchecked]
        self.fetch(self.span_of(self.blocks_of(span)) if blocks else span)
        for block in blocks:
            its = self.span_of(range(block, block + 1))
            if xxhash.xxh3_64_hexdigest(self.bytes[its.start : its.stop].data) != self.sums.blocks[block]:
                raise CheckpointError(
                    f"{self.path} is damaged: bytes {its.start} to {its.stop} do not match their checksum"
                )
            self.unchecked.discard(block)
