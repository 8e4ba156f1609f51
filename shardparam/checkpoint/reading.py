"""Reading boxes of stored tensors, and checking the blocks that they lie in."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardparam.base import threads
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES
from shardparam.checkpoint.stored_file import StoredFile
from shardparam.layout.boxes import Box, Shape, chunks, overlaps, part, shape_of

_READ_BYTES = 8 << 20  # the most that one read spans, and about what stays mapped behind it
RUN_BLOCKS = 2  # checked in one go; longer runs shared a load less evenly
_MAPPED_PER_FAULT = 64 << 10  # by Linux
_MOST_THREADS = 4


class Piece(NamedTuple):
    """A box of a tensor, stored row-major from byte `start` of a file."""

    file: StoredFile
    start: int
    shape: Shape
    dtype: np.dtype


class Read(NamedTuple):
    """Bytes of a file, which hold the values for `target` at these strides."""

    file: StoredFile
    span: range
    dtype: np.dtype
    strides: tuple[int, ...]
    target: np.ndarray
    cached: bool  # the target is new or scratch memory, whose lines are in the cache when they are written

    def run(self, descriptor: int) -> None:
        file, span, dtype, strides, target, cached = self
        alike = target.dtype == dtype
        if not file.sums and alike and target.flags.c_contiguous and target.nbytes == len(span):
            rest = target.reshape(-1).view(np.uint8).data  # for bytes that are needed once, mapping costs more
            while len(rest):
                if not (count := os.preadv(descriptor, [rest], span.stop - len(rest))):
                    raise CheckpointError(f"{file.path} was cut short while it was read")
                rest = rest[count:]
            return
        if not file.sums:  # else a check on this host has just fetched them
            file.fetch(span)
        source = np.ndarray(target.shape, dtype, file.bytes, span.start, strides)
        if alike and not cached and target.nbytes >> 16:
            from shardparam.kernels.streaming import stream

            if len(span) > target.nbytes:  # the CPU fetches no rows ahead from pages that have yet to be mapped
                file.bytes[span.start : span.stop : _MAPPED_PER_FAULT].copy()
            stream(target, source)
        else:
            np.copyto(target, source, casting="unsafe")


def _read(piece: Piece, region: Box, target: np.ndarray, cached: bool) -> Read:
    first = last = piece.start
    strides = [piece.dtype.itemsize]
    for size, side in zip(reversed(piece.shape), reversed(region)):
        first, last = first + side.start * strides[0], last + (side.stop - 1) * strides[0]
        strides.insert(0, size * strides[0])
    return Read(piece.file, range(first, last + piece.dtype.itemsize), piece.dtype, tuple(strides[1:]), target, cached)


def plan_reads(pieces: list[tuple[Piece, Box]], box: Box, out: np.ndarray, cached: bool) -> Iterator[Read]:
    """The reads that fill `out` with `box` of a tensor."""
    for piece, place, region in overlaps(box, pieces):
        limit, target = _READ_BYTES // piece.dtype.itemsize, part(out, place)
        if math.prod(piece.shape) <= limit:
            yield _read(piece, region, target, cached)
            continue
        start = piece.start
        for stretch in chunks(piece.shape, limit):
            shape = shape_of(stretch)
            for _, in_region, in_stretch in overlaps(region, [(None, stretch)]):
                yield _read(Piece(piece.file, start, shape, piece.dtype), in_stretch, part(target, in_region), cached)
            start += math.prod(shape) * piece.dtype.itemsize


def _in_order(items: list[Any], work: Callable[[Any, int], object], keep: bool, first: int, last: int) -> None:
    for file, its_items in itertools.groupby(items[first:last], lambda item: item[0]):
        with file.opened() as descriptor:
            low, high = file.size, 0
            for item in (listed := list(its_items)):
                work(item, descriptor)
                low, high = min(low, item[1].start), max(high, item[1].stop)
                if not keep and (high - low >= _READ_BYTES or item is listed[-1]):
                    # A check, or the system, may have mapped pages before the first byte that was asked for.
                    file.release(range(max(0, low - 2 * BLOCK_BYTES), high))
                    low, high = file.size, 0


def _each(items: list[Any], work: Callable[[Any, int], object], keep: bool, begin: float = 0) -> None:
    """Call `work(item, descriptor)` for items that start with a file and a span, in the order of the files.

    Unless they are to `keep` them, the pages that have been passed are released.
    """
    items.sort(key=lambda item: (item[0].path, item[1].start))
    turn = int(begin * len(items))
    for stretch in (items[turn:], items[:turn]):
        nbytes = sum(len(item[1]) for item in stretch)
        threads.spread(functools.partial(_in_order, stretch, work, keep), 0, len(stretch), nbytes // 32, _MOST_THREADS)


def check_blocks(blocks: Mapping[StoredFile, Iterable[int]], keep: bool = False) -> None:
    """With `keep`, their pages stay mapped for the reads that follow: mapping costs as much as checking and copying."""
    runs: list[tuple[StoredFile, range]] = []
    for file, numbers in blocks.items():
        for _, run in itertools.groupby(enumerate(numbers), lambda x: (x[1] - x[0], x[1] // RUN_BLOCKS)):
            neighbours = [block for _, block in run]
            runs.append((file, file.span_of(range(neighbours[0], neighbours[-1] + 1))))
    _each(runs, lambda run, _: run[0].check(run[1]), keep)


def run_reads(reads: list[Read], check: bool, begin: float = 0) -> None:
    """With `check`, each read's blocks are checked first; without, `check_blocks` has just seen to that.

    Ranks that `begin` at different fractions of the way do not contend for the same files and pages.
    """

    def work(read: Read, descriptor: int) -> None:
        if check:
            read.file.check(read.span)
        read.run(descriptor)

    _each(reads, work, False, begin)
