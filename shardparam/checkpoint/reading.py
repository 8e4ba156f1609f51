"""Reading boxes of stored tensors, and checking the blocks that they lie in."""

import math
import mmap
import os
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from shardparam.base import threads
from shardparam.base.dtypes import address
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES, Checksums, read_header
from shardparam.layout.boxes import Box, Shape, chunks, overlaps, part, shape_of

_WINDOW_BYTES = 8 << 20  # mapped pages count as the process's memory, so few are kept
_MOST_THREADS = 4


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class StoredFile:
    """A file whose header has been read. If `pinned`, it stays open, so that replacing its path changes nothing."""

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
        with open(self.open(), "rb") as file:
            head = file.read(self.data_start)
            if sums and (xxhash.xxh3_64_hexdigest(head) != sums.header or len(sums.blocks) != len(self.unchecked)):
                raise CheckpointError(f"{path} is damaged: its header does not match its checksum")
            if pinned:
                self._pinned = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._pinned)

    def open(self) -> int:
        """A descriptor, which the caller closes."""
        descriptor = os.open(self.path, os.O_RDONLY) if self._pinned is None else os.dup(self._pinned)
        if _identity(os.fstat(descriptor)) != self._identity:
            os.close(descriptor)
            raise CheckpointError(f"{self.path} has changed since it was opened; open it again")
        return descriptor


class Reader:
    """One thread's open file, mapped window and block buffer."""

    _file: StoredFile | None = None
    _block: np.ndarray | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._file:
            os.close(self._descriptor)
            self._file = None

    def _open(self, file: StoredFile) -> int:
        if file is not self._file:
            self.__exit__()
            self._descriptor: int = file.open()
            self._file, self._window = file, range(0)
        return self._descriptor

    def read_into(self, file: StoredFile, start: int, out: np.ndarray) -> None:
        rest = out.reshape(-1).view(np.uint8).data
        while len(rest):
            if not (count := os.preadv(self._open(file), [rest], start)):
                raise CheckpointError(f"{file.path} was cut short while it was read")
            rest, start = rest[count:], start + count

    def mapped(self, file: StoredFile, start: int, stop: int) -> memoryview:
        descriptor = self._open(file)
        if start not in self._window or stop - 1 not in self._window:
            first = start - start % (2 << 20)  # aligned, so that huge pages can map
            self._window = range(first, min(file.size, max(stop, start + _WINDOW_BYTES)))
            self._mapped = memoryview(mmap.mmap(descriptor, len(self._window), offset=first, access=mmap.ACCESS_READ))
        return self._mapped[start - self._window.start : stop - self._window.start]

    def check(self, file: StoredFile, block: int) -> None:
        """Compare a block with its checksum, once."""
        if file.sums and block in file.unchecked:
            if self._block is None:
                self._block = np.empty(BLOCK_BYTES + 64, np.uint8)
            first = file.data_start + block * BLOCK_BYTES
            # Aligned like the source, to stay clear of the stall that `base.allocation` describes.
            raw = self._block[(first - address(self._block)) % 64 :][: min(BLOCK_BYTES, file.size - first)]
            self.read_into(file, first, raw)
            if xxhash.xxh3_64_hexdigest(raw.data) != file.sums.blocks[block]:
                raise CheckpointError(
                    f"{file.path} is damaged: bytes {first} to {first + len(raw)} do not match their checksum"
                )
            file.unchecked.discard(block)


class Piece(NamedTuple):
    """A box of a tensor, stored row-major from byte `start` of a file."""

    file: StoredFile
    start: int
    shape: Shape
    dtype: np.dtype


class Read(NamedTuple):
    """`region` of a piece that fits a window, the bytes that it spans, and its place in the box that was asked for."""

    piece: Piece
    region: Box
    span: range
    place: Box

    def blocks(self) -> range:
        skipped = self.piece.file.data_start
        return range((self.span.start - skipped) // BLOCK_BYTES, -(-(self.span.stop - skipped) // BLOCK_BYTES))

    def copy(self, reader: Reader, out: np.ndarray) -> None:
        (file, start, shape, dtype), target = self.piece, part(out, self.place)
        if target.dtype == dtype and target.flags.c_contiguous and target.nbytes == len(self.span):
            reader.read_into(file, self.span.start, target)
        else:
            stored = np.ndarray(shape, dtype, reader.mapped(file, start, start + math.prod(shape) * dtype.itemsize))
            np.copyto(target, part(stored, self.region), casting="unsafe")


def _read(piece: Piece, region: Box, place: Box) -> Read:
    first = last = 0
    for size, side in zip(piece.shape, region):
        first, last = first * size + side.start, last * size + side.stop - 1
    itemsize = piece.dtype.itemsize
    return Read(piece, region, range(piece.start + first * itemsize, piece.start + (last + 1) * itemsize), place)


def plan_reads(pieces: list[tuple[Piece, Box]], box: Box) -> Iterator[Read]:
    """The reads that fill `box` of a tensor."""
    for piece, place, region in overlaps(box, pieces):
        limit = _WINDOW_BYTES // 2 // piece.dtype.itemsize
        if math.prod(piece.shape) <= limit:
            yield _read(piece, region, place)
            continue
        start = piece.start
        for stretch in chunks(piece.shape, limit):
            shape = shape_of(stretch)
            for _, in_region, in_stretch in overlaps(region, [(None, stretch)]):
                moved = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(place, in_region))
                yield _read(Piece(piece.file, start, shape, piece.dtype), in_stretch, moved)
            start += math.prod(shape) * piece.dtype.itemsize


def _each(items: list[Any], nbytes: int, work: Callable[..., None]) -> None:
    def run(first: int, last: int) -> None:
        with Reader() as reader:
            for item in items[first:last]:
                work(reader, *item)

    threads.spread(run, 0, len(items), nbytes // 32, _MOST_THREADS)


def check_blocks(blocks: Iterable[tuple[StoredFile, int]]) -> None:
    listed = list(blocks)
    _each(listed, len(listed) * BLOCK_BYTES, Reader.check)


def run_reads(reads: list[tuple[Read, np.ndarray]], check: bool) -> None:
    """Copy each read into its array, in the order of the files. With `check`, check its blocks just before."""

    def work(reader: Reader, read: Read, out: np.ndarray) -> None:
        for block in read.blocks() if check else ():
            reader.check(read.piece.file, block)
        read.copy(reader, out)

    reads.sort(key=lambda item: (item[0].piece.file.path, item[0].piece.start))
    _each(reads, sum(len(read.span) for read, _ in reads), work)
