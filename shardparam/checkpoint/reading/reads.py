"""`Read`: a span of a file on its way into an array. Reads are planned first, so that all can be checked before any."""

import math
import os
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardparam.base import threads
from shardparam.base.casts import can_lose, first_lost
from shardparam.base.dtypes import widened
from shardparam.base.errors import CheckpointError
from shardparam.base.progress import Advance, ignore
from shardparam.checkpoint.format.safetensors_file import BLOCK_BYTES
from shardparam.checkpoint.reading.checked_file import CheckedFile
from shardparam.comm.group import Group
from shardparam.hf.quantization import Scale
from shardparam.layout.boxes import Box, chunks, overlaps, shape_of, shifted, view_of

_READ_BYTES = 4 << 20  # the most that one read spans
_MOST_THREADS = 4
_RUN_BLOCKS = 2  # that a rank checks in a row. Longer runs divide a load less evenly
Block = tuple[CheckedFile, int]


class Piece(NamedTuple):
    """A box of a tensor, stored row-major from byte `start` of a file."""

    file: CheckedFile
    start: int
    box: Box


class Conversion:
    """How a tensor's values get another dtype: copied, cast by the rule of `base.casts`, or times their scale."""

    def __init__(self, name: str, source: np.dtype, target: np.dtype, scale: Scale | None = None) -> None:
        self.source, self._name, self._target, self._scale = source, name, target, scale
        self.is_copy = source == target and scale is None
        self.can_fail = scale is not None or can_lose(source, target, True)

    def checked(self, stored: np.ndarray, box: Box) -> np.ndarray:
        """The values of `box`, scaled. Raises unless the target's dtype holds them."""
        if self._scale:
            stored = stored.astype(widened(self._target)) * self._scale.over(box)
        if self.can_fail and (lost := first_lost(stored, self._target, exact=True)) is not None:
            raise CheckpointError(
                f"the stored {self._name!r} holds {lost}, which {self._target} cannot; load it into a wider dtype"
            )
        return stored


class Read(NamedTuple):
    """Bytes of a file, which hold `box` of a tensor at these strides. They are converted into `target`."""

    file: CheckedFile
    span: range
    strides: tuple[int, ...] | None  # none if they lie side by side
    box: Box
    target: np.ndarray
    conversion: Conversion

    def run(self, buffer: np.ndarray) -> None:
        """Fill the target: straight from the file if the bytes are the same, and else by way of `buffer`."""
        target = self.target
        if self.conversion.is_copy and target.flags.c_contiguous and target.nbytes == len(self.span):
            self.file.read_into(target.reshape(-1).view(np.uint8).data, self.span.start)
        else:
            np.copyto(target, self.values(buffer), casting="unsafe")

    def values(self, buffer: np.ndarray) -> np.ndarray:
        """What would be written to `target`, which can hold it. It may lie in `buffer`."""
        self.file.read_into(buffer[: len(self.span)].data, self.span.start)
        stored = np.ndarray(self.target.shape, self.conversion.source, buffer, 0, self.strides)
        return self.conversion.checked(stored, self.box)


def _strided_read(piece: Piece, region: Box, target: np.ndarray, conversion: Conversion) -> Read:
    """The read of a region of a piece, from its first byte to its last."""
    first = last = piece.start
    itemsize = conversion.source.itemsize
    strides = [itemsize]
    for size, side in zip(reversed(shape_of(piece.box)), reversed(region)):
        first, last = first + side.start * strides[0], last + (side.stop - 1) * strides[0]
        strides.insert(0, size * strides[0])
    span = range(first, last + itemsize)
    return Read(piece.file, span, tuple(strides[1:]), shifted(region, piece.box), target, conversion)


def plan_reads(pieces: list[Piece], box: Box, out: np.ndarray, conversion: Conversion) -> Iterator[Read]:
    """The reads that fill `out` with `box` of a tensor, from the pieces that meet it."""
    limit = _READ_BYTES // conversion.source.itemsize
    if len(pieces) == 1 and pieces[0].box == box and out.size <= limit:  # as when the layout has not changed
        file, start, _ = pieces[0]
        yield Read(file, range(start, start + out.size * conversion.source.itemsize), None, box, out, conversion)
        return
    for piece, place, region in overlaps(box, ((piece, piece.box) for piece in pieces)):
        target, shape = view_of(out, place), shape_of(piece.box)
        if math.prod(shape) <= limit:
            yield _strided_read(piece, region, target, conversion)
            continue
        start = piece.start
        for stretch in chunks(shape, limit):
            for _, in_region, in_stretch in overlaps(region, [(None, stretch)]):
                smaller = Piece(piece.file, start, shifted(stretch, piece.box))
                yield _strided_read(smaller, in_stretch, view_of(target, in_region), conversion)
            start += math.prod(shape_of(stretch)) * conversion.source.itemsize


def _in_threads[Item](items: list[Item], work: Callable[[Item, np.ndarray], object], sizes: list[int]) -> None:
    """Call `work(item, buffer)` on a few threads, where `buffer` has the largest of the items' `sizes` in bytes."""

    def some(first: int, last: int) -> None:
        buffer = np.empty(max(sizes[first:last], default=0), np.uint8)
        for item in items[first:last]:
            work(item, buffer)

    threads.spread(some, 0, len(items), sum(sizes) // 32, _MOST_THREADS)


def _in_file_order(reads: list[Read], begin: float) -> list[Read]:
    """Ranks that `begin` at different fractions of the way do not contend for the same files and pages."""
    reads, first = sorted(reads, key=lambda read: (read.file.path, read.span.start)), int(begin * len(reads))
    return reads[first:] + reads[:first]


def run_reads(reads: list[Read], begin: float = 0, advance: Advance = ignore) -> None:
    """Fill the reads' targets, beginning at this fraction of the way through the files."""

    def run(read: Read, buffer: np.ndarray) -> None:
        read.run(buffer)
        advance(read.target.nbytes)

    reads = _in_file_order(reads, begin)
    _in_threads(reads, run, [len(read.span) for read in reads])


def check_reads(reads: list[Read], begin: float = 0) -> None:
    """Raise what `run_reads` would, and write nothing."""
    reads = _in_file_order(reads, begin)
    _in_threads(reads, Read.values, [len(read.span) for read in reads])


def check_blocks(blocks: list[Block], advance: Advance = ignore) -> None:
    """Raise if a block does not match its checksum."""

    def check(block: Block, buffer: np.ndarray) -> None:
        advance(len(block[0].read_block(block[1], buffer.data)))

    _in_threads(blocks, check, [BLOCK_BYTES] * len(blocks))


def divide_blocks(host: Group, reads: list[Read]) -> list[Block]:
    """Collective over the host, whose ranks see the same bytes: the blocks that this rank checks for all of them.

    Each block of anyone's reads goes to one of the ranks that need it. These take turns, a run at a time.
    """
    needed: dict[CheckedFile, np.ndarray] = {}
    for read in reads:
        if read.file not in needed:
            needed[read.file] = np.zeros(len(read.file.blocks), bool)
        span = read.file.blocks_of(read.span)
        needed[read.file][span.start : span.stop] = True
    mine = {os.path.basename(file.path): np.packbits(flags).tobytes() for file, flags in needed.items()}
    everyones, own = host.collect("load: dividing the checks", mine), list[Block]()
    for file, flags in needed.items():
        if not file.blocks:
            continue
        name, blocks = os.path.basename(file.path), np.flatnonzero(flags)
        ranks = [rank for rank, theirs in enumerate(everyones) if name in theirs]
        packed = np.frombuffer(b"".join(everyones[rank][name] for rank in ranks), np.uint8).reshape(len(ranks), -1)
        needs = packed[:, blocks // 8] >> (7 - blocks % 8) & 1  # by rank and block
        chosen = (zlib.crc32(os.fsencode(name)) + blocks // _RUN_BLOCKS) % needs.sum(axis=0, dtype=int)
        place = needs[: ranks.index(host.rank)].sum(axis=0)  # this rank's, among those that need each block
        own += [(file, block) for block in blocks[place == chosen].tolist()]
    return own
