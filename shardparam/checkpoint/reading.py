"""Reading boxes of stored tensors, and checking the blocks that they lie in."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from shardparam.base import threads
from shardparam.checkpoint.conversion import Conversion
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES
from shardparam.checkpoint.stored_file import StoredFile
from shardparam.layout.boxes import Box, chunks, overlaps, part, shape_of, shifted

_READ_BYTES = 4 << 20  # the most that one read spans
_MOST_THREADS = 4
Item = TypeVar("Item")
Block = tuple[StoredFile, int]


class Piece(NamedTuple):
    """A box of a tensor, stored row-major from byte `start` of a file."""

    file: StoredFile
    start: int
    box: Box


class Read(NamedTuple):
    """Bytes of a file, which hold `box` of a tensor at these strides. They are converted into `target`."""

    file: StoredFile
    span: range
    strides: tuple[int, ...] | None  # none if they lie side by side
    box: Box
    target: np.ndarray
    conversion: Conversion

    def run(self, room: np.ndarray) -> None:
        target = self.target
        if self.conversion.is_copy and target.flags.c_contiguous and target.nbytes == len(self.span):
            self.file.read_into(target.reshape(-1).view(np.uint8).data, self.span.start)
        else:
            np.copyto(target, self.values(room), casting="unsafe")

    def values(self, room: np.ndarray) -> np.ndarray:
        """What would be written to `target`, which can hold it. It may lie in `room`."""
        self.file.read_into(room[: len(self.span)].data, self.span.start)
        stored = np.ndarray(self.target.shape, self.conversion.source, room, 0, self.strides)
        return self.conversion.checked(stored, self.box)


def _read(piece: Piece, region: Box, target: np.ndarray, conversion: Conversion) -> Read:
    first = last = piece.start
    itemsize = conversion.source.itemsize
    strides = [itemsize]
    for size, side in zip(reversed(shape_of(piece.box)), reversed(region)):
        first, last = first + side.start * strides[0], last + (side.stop - 1) * strides[0]
        strides.insert(0, size * strides[0])
    span = range(first, last + itemsize)
    return Read(piece.file, span, tuple(strides[1:]), shifted(region, piece.box), target, conversion)


def plan_reads(pieces: list[Piece], box: Box, out: np.ndarray, conversion: Conversion) -> Iterator[Read]:
    """The reads that fill `out` with `box` of a tensor."""
    limit = _READ_BYTES // conversion.source.itemsize
    for piece in pieces if 0 < out.size <= limit else ():
        if piece.box == box:  # as when the layout has not changed
            span = range(piece.start, piece.start + out.size * conversion.source.itemsize)
            yield Read(piece.file, span, None, box, out, conversion)
            return
    for piece, place, region in overlaps(box, ((piece, piece.box) for piece in pieces)):
        target, shape = part(out, place), shape_of(piece.box)
        if math.prod(shape) <= limit:
            yield _read(piece, region, target, conversion)
            continue
        start = piece.start
        for stretch in chunks(shape, limit):
            for _, in_region, in_stretch in overlaps(region, [(None, stretch)]):
                smaller = Piece(piece.file, start, shifted(stretch, piece.box))
                yield _read(smaller, in_stretch, part(target, in_region), conversion)
            start += math.prod(shape_of(stretch)) * conversion.source.itemsize


def _each(items: list[Item], work: Callable[[Item, np.ndarray], object], sizes: list[int]) -> None:
    """Call `work(item, room)` on a few threads, where `room` has the largest of the items' `sizes` in bytes."""

    def some(first: int, last: int) -> None:
        room = np.empty(max(sizes[first:last], default=0), np.uint8)
        for item in items[first:last]:
            work(item, room)

    threads.spread(some, 0, len(items), sum(sizes) // 32, _MOST_THREADS)


def check_blocks(blocks: list[Block]) -> None:
    _each(blocks, lambda block, room: block[0].read_block(block[1], room.data), [BLOCK_BYTES] * len(blocks))


def run_reads(reads: list[Read], begin: float = 0, trial: bool = False) -> None:
    """Run them in the files' order. A `trial` raises what they would, and writes nothing.

    Ranks that `begin` at different fractions of the way do not contend for the same files and pages.
    """
    reads, turn = sorted(reads, key=lambda read: (read.file.path, read.span.start)), int(begin * len(reads))
    reads = reads[turn:] + reads[:turn]
    _each(reads, Read.values if trial else Read.run, [len(read.span) for read in reads])
