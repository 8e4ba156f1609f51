"""Reading boxes of stored tensors through a moving window of mapped memory, and checking their blocks."""

import math
import mmap
import os
import stat
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from shardparam.base import threads
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES, Checksums, read_header
from shardparam.layout.boxes import Box, Shape, chunks, overlaps, part, shape_of

_WINDOW_BYTES = 8 << 20  # mapped pages count as the process's memory, so few are kept
_MOST_THREADS = 4


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class StoredFile:
    """A file whose header has been read. If `pinned`, it stays open, so that replacing its path changes nothing."""

    def __init__(self, path: str, sums: Checksums | None, pinned: bool) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        self.path, self.size, self._sums, self._identity = path, status.st_size, sums, _identity(status)
        if sums and sums.size != self.size:
            raise CheckpointError(f"{path} is damaged: it has {self.size} bytes, but {sums.size} were written")
        self.entries, self.metadata = read_header(path)
        self.data_start = self.size - sum(entry.nbytes for entry in self.entries)
        self._verified: set[int] = set()
        self._descriptor: int | None = None
        if pinned:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        blocks = -(-(self.size - self.data_start) // BLOCK_BYTES)
        head = Window().bytes(self, 0, self.data_start)
        if sums and (xxhash.xxh3_64_hexdigest(head) != sums.header or len(sums.blocks) != blocks):
            raise CheckpointError(f"{path} is damaged: its header does not match its checksum")

    def map(self, start: int, stop: int) -> mmap.mmap:
        descriptor = os.open(self.path, os.O_RDONLY) if self._descriptor is None else self._descriptor
        try:
            if _identity(os.fstat(descriptor)) != self._identity:
                raise CheckpointError(f"{self.path} has changed since it was opened; open it again")
            return mmap.mmap(descriptor, stop - start, offset=start, access=mmap.ACCESS_READ)
        finally:
            if self._descriptor is None:
                os.close(descriptor)

    def verify(self, window: "Window", start: int, stop: int) -> None:
        """Check the blocks that hold these bytes of the file, once."""
        if self._sums is None:
            return
        for block in range((start - self.data_start) // BLOCK_BYTES, -(-(stop - self.data_start) // BLOCK_BYTES)):
            if block not in self._verified:
                first = self.data_start + block * BLOCK_BYTES
                last = min(first + BLOCK_BYTES, self.size)
                if xxhash.xxh3_64_hexdigest(window.bytes(self, first, last)) != self._sums.blocks[block]:
                    raise CheckpointError(
                        f"{self.path} is damaged: bytes {first} to {last} do not match their checksum"
                    )
                self._verified.add(block)


class Window:
    """The one stretch of a file that a reader has mapped."""

    _file: StoredFile | None = None
    _start = _stop = 0

    def bytes(self, file: StoredFile, start: int, stop: int) -> memoryview:
        if file is not self._file or start < self._start or stop > self._stop:
            self._file, self._start = file, start - start % (2 << 20)  # aligned, so that huge pages can map
            self._stop = min(file.size, max(stop, start + _WINDOW_BYTES))
            self._mapped = memoryview(file.map(self._start, self._stop))
        return self._mapped[start - self._start : stop - self._start]


class Piece(NamedTuple):
    """A box of a tensor, stored row-major from byte `start` of a file."""

    file: StoredFile
    start: int
    shape: Shape
    dtype: np.dtype


class Read(NamedTuple):
    """`region` of a piece that fits a window, and where it goes in the box that was asked for."""

    piece: Piece
    region: Box
    place: Box

    def verify(self, window: Window) -> None:
        first = last = 0
        for size, side in zip(self.piece.shape, self.region):
            first, last = first * size + side.start, last * size + side.stop - 1
        start, itemsize = self.piece.start, self.piece.dtype.itemsize
        self.piece.file.verify(window, start + first * itemsize, start + (last + 1) * itemsize)

    def copy(self, window: Window, out: np.ndarray) -> None:
        file, start, shape, dtype = self.piece
        stored = np.ndarray(shape, dtype, window.bytes(file, start, start + math.prod(shape) * dtype.itemsize))
        np.copyto(part(out, self.place), part(stored, self.region), casting="unsafe")


def plan_reads(pieces: list[tuple[Piece, Box]], box: Box) -> Iterator[Read]:
    """The reads that fill `box` of a tensor."""
    for piece, place, region in overlaps(box, pieces):
        limit = _WINDOW_BYTES // 2 // piece.dtype.itemsize
        if math.prod(piece.shape) <= limit:
            yield Read(piece, region, place)
            continue
        start = piece.start
        for stretch in chunks(piece.shape, limit):
            shape = shape_of(stretch)
            for _, in_region, in_stretch in overlaps(region, [(None, stretch)]):
                moved = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(place, in_region))
                yield Read(Piece(piece.file, start, shape, piece.dtype), in_stretch, moved)
            start += math.prod(shape) * piece.dtype.itemsize


def run_reads(reads: list[tuple[Read, np.ndarray | None]], verify: bool) -> None:
    """Check each read's blocks if asked, and copy it if it has an array, in the order of the files."""
    reads.sort(key=lambda item: (item[0].piece.file.path, item[0].piece.start))

    def work(first: int, last: int) -> None:
        window = Window()
        for read, out in reads[first:last]:
            if verify:
                read.verify(window)
            if out is not None:
                read.copy(window, out)

    elements = sum(math.prod(read.piece.shape) for read, _ in reads)
    threads.spread(work, 0, len(reads), elements // 8, _MOST_THREADS)


def verify_whole(file: StoredFile, advance: Callable[[int], object]) -> None:
    window = Window()
    for (side,) in chunks((file.size - file.data_start,), _WINDOW_BYTES):
        file.verify(window, file.data_start + side.start, file.data_start + side.stop)
        advance(side.stop - side.start)
