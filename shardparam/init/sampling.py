"""The kernel that fills a box with random values. docs/layouts.md states the algorithm; its bits never change."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardparam.base import allocation, threads
from shardparam.base.addresses import address
from shardparam.kernels.elementary import log, sine_and_cosine
from shardparam.kernels.jit import Kernel, helper, inline
from shardparam.kernels.memory import pointer, stack_bytes, store, wide, wide_pointer, width
from shardparam.kernels.philox import LANES, philox
from shardparam.layout.boxes import Box, Shape, shape_of, size_of

UNIFORM, NORMAL, NORMAL_IN_BOUNDS, UNIFORM_UNDER_BELL = range(4)

_BLOCK = 256  # counters at a time: their words and values stay in the first-level cache
_SLOT = _BLOCK * 4 * 8  # bytes for one 8-byte item per value of a block
_ROOM = 7 * _SLOT
_INT64, _INT32 = np.empty(0, np.int64), np.empty(0, np.int32)
_QUARTER_TURN = math.pi / 2


@inline
def _fraction(like: Any, words: Any, at: int) -> Any:
    """A float in (0, 1]: from 31 bits of a word in float32, from 53 of it and the next plane's in float64."""
    if width(like) == 8:
        high, low = np.int32(np.uint32(words[at]) >> 6), np.int32(np.uint32(words[at + _BLOCK]) >> 5)
        return wide(like, (high * 2.0**27 + low + 0.5) * 2.0**-53)
    return (wide(like, np.int32(np.uint32(words[at]) >> 1)) + wide(like, 0.5)) * wide(like, 2.0**-31)


@inline
def _angle(like: Any, words: Any, at: int) -> tuple[Any, Any]:
    """Likewise an angle within pi/4 of zero, and a word whose lowest two bits pick its quadrant."""
    if width(like) == 8:
        high, low = np.int32(words[at] >> 6), np.int32(np.uint32(words[at + _BLOCK]) >> 5)
        return wide(like, (high * 2.0**27 + low + 0.5) * (_QUARTER_TURN * 2.0**-53)), words[at + _BLOCK]
    return wide(like, np.int32(words[at] | 3)) * wide(like, _QUARTER_TURN * 2.0**-32), words[at]


@inline
def _box_muller(like: Any, words: Any, at: int, logarithm: Any) -> tuple[Any, Any]:
    radius = math.sqrt(wide(like, -2) * logarithm)
    angle, quadrant = _angle(like, words, at)
    sine, cosine = sine_and_cosine(angle)
    radius = -radius if np.int32(quadrant & 2) else radius
    swap = np.int32(quadrant & 1) != 0
    return radius * (sine if swap else cosine), radius * (cosine if swap else sine)


@helper
def _draw(like: Any, normal: bool, key: int, attempt: int, counters_at: int, count: int, at: int) -> None:
    """Write the standard uniform or normal values of `count` counters to `at`.

    Each of a counter's four words goes to a plane of its own, and the loops are short, so that they vectorize well.
    """
    words_at, values = stack_bytes(_SLOT), wide_pointer(like, at)
    words, logs = pointer(_INT32, words_at), wide_pointer(like, stack_bytes(_SLOT))
    second, third, fourth = _BLOCK, 2 * _BLOCK, 3 * _BLOCK
    for i in range(0, count, LANES):
        philox(counters_at + 8 * i, attempt, key, words_at + 4 * i, 4 * _BLOCK)
    if not normal:
        lanes = 2 if width(like) == 8 else 4
        for i in range(count):
            for lane in range(lanes):
                values[lanes * i + lane] = _fraction(like, words, lane * 4 // lanes * _BLOCK + i)
        return
    for i in range(count):
        logs[i] = log(_fraction(like, words, i))
        if width(like) != 8:
            logs[second + i] = log(_fraction(like, words, third + i))
    for i in range(count):
        if width(like) == 8:
            values[2 * i], values[2 * i + 1] = _box_muller(like, words, third + i, logs[i])
        else:
            a, b = _box_muller(like, words, second + i, logs[i]), _box_muller(like, words, fourth + i, logs[second + i])
            values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3] = a + b


@helper
def _truncate(like: Any, bell: bool, key: int, low: float, high: float, count: int, room: int) -> None:
    """Fill a block by rejection. A rejected element draws again from its own counter, with the next attempt number.

    With `bell`, proposals are uniform between the bounds and a second draw accepts them under the normal density.
    """
    shift = 1 if width(like) == 8 else 2
    counters, values = pointer(_INT64, room), wide_pointer(like, room + _SLOT)
    open_, again = pointer(_INT64, room + 2 * _SLOT), pointer(_INT64, room + 3 * _SLOT)
    fresh, tests = wide_pointer(like, room + 4 * _SLOT), wide_pointer(like, room + 5 * _SLOT)
    a, b, peak = wide(like, low), wide(like, high), min(max(low, 0.0), high)
    if not bell:
        _draw(like, np.bool_(True), key, np.int64(0), room, count, room + _SLOT)
    left = 0
    for i in range(count << shift):
        open_[left] = i
        left += bell | (values[i] < a) | (values[i] > b)
    attempt = 0
    while left:
        attempt += 2
        kept = 0
        for first in range(0, left, _BLOCK):
            size = min(_BLOCK, left - first)
            for i in range(size):
                again[i] = counters[open_[first + i] >> shift]
            _draw(like, not bell, key, attempt, room + 3 * _SLOT, size, room + 4 * _SLOT)
            if bell:
                _draw(like, not bell, key, attempt + 1, room + 3 * _SLOT, size, room + 5 * _SLOT)
            for i in range(size):
                place = open_[first + i]
                lane = (i << shift) + (place & ((1 << shift) - 1))
                if bell:
                    x = min(low + (high - low) * fresh[lane], high)
                    values[place] = wide(like, x)
                    rejected = (x - peak) * (x + peak) > -2.0 * log(tests[lane])
                else:
                    values[place] = fresh[lane]
                    rejected = (fresh[lane] < a) | (fresh[lane] > b)
                open_[kept] = place
                kept += rejected
        left = kept


@Kernel
def _fill(
    like: Any,
    out: int,
    first: int,
    last: int,
    runs: np.ndarray,
    key: int,
    kind: int,
    scale: float,
    offset: float,
    low: float,
    high: float,
) -> None:
    """Fill elements `first..last` of a box. `runs` is as `_runs` returns it."""
    shift = 1 if width(like) == 8 else 2  # a counter yields two float64 values, or four narrower ones
    room = stack_bytes(_ROOM)
    counters, values = pointer(_INT64, room), wide_pointer(like, room + _SLOT)
    stretches = pointer(_INT64, room + 6 * _SLOT)  # where each stretch starts among the values, and its length
    factor, addend = wide(like, scale), wide(like, offset)
    run, within = first // runs[1], first % runs[1]
    todo = last - first
    out += first * width(like)
    while todo:
        # Short runs share a block, so a thin slice costs its own counters and not its rows'.
        count = found = 0
        while todo and count < _BLOCK:
            index, rest = runs[0] + within, run
            for dim in range(2, len(runs) - 2, 2):
                index += rest % runs[dim] * runs[dim + 1]
                rest //= runs[dim]
            index += rest * runs[len(runs) - 1]
            lane = index & ((1 << shift) - 1)
            length = min(runs[1] - within, todo, ((_BLOCK - count) << shift) - lane)
            stretches[2 * found], stretches[2 * found + 1] = (count << shift) + lane, length
            used = ((lane + length - 1) >> shift) + 1
            for i in range(used):
                counters[count + i] = (index >> shift) + i
            count, found = count + used, found + 1
            todo, within = todo - length, within + length
            if within == runs[1]:
                run, within = run + 1, 0
        if kind <= NORMAL:
            _draw(like, kind == NORMAL, key, np.int64(0), room, count, room + _SLOT)
        else:
            _truncate(like, kind == UNIFORM_UNDER_BELL, key, low, high, count, room)
        for stretch in range(found):
            start, length = stretches[2 * stretch], stretches[2 * stretch + 1]
            target = pointer(like, out)
            for i in range(length):
                store(target, i, values[start + i] * factor + addend)
            out += length * width(like)


def _runs(shape: Shape, box: Box) -> np.ndarray:
    """A box as runs of consecutive global indices.

    The first index and the length of a run, then a count and a stride for each outer dim, innermost first.
    """
    first, length, stride, outer = 0, 1, 1, []
    for size, side in zip(reversed(shape), reversed(box)):
        first += side.start * stride
        if length == stride:
            length *= side.stop - side.start
        else:
            outer += [side.stop - side.start, stride]
        stride *= size
    return np.array([first, length, *(outer or [1, 0])], np.int64)


def sampler(shape: Shape, box: Box, dtype: np.dtype, kind: int, *numbers: float) -> Callable[[int], np.ndarray]:
    """A function from a key to the `box` of a `shape` array. `numbers` are the scale, the offset and the bounds."""
    runs, local, size = _runs(shape, box), shape_of(box), size_of(box)

    def sample(key: int) -> np.ndarray:
        out = allocation.zeros(local, dtype)
        at = address(out)
        if size:
            threads.spread(
                lambda first, last: _fill(dtype, at, first, last, runs, key, kind, *numbers), 0, size, 4 * size
            )
        return out

    return sample
