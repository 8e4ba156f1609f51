"""The kernels of an `Exchange`: packing small segments, and adding ranks' terms along the tree."""

from typing import Any

import numpy as np

from shardparam.comm import route
from shardparam.kernels.jit import Kernel, inline
from shardparam.kernels.memory import copy_bytes, load, pointer, stack_bytes, store, wide, wide_pointer, width

_BLOCK = 1024
_LEVEL = _BLOCK * 8
_ROOM = _LEVEL * 21  # the tree's levels, for a million ranks


@Kernel
def pack(
    like: Any,
    first: int,
    last: int,
    tensors: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    at: np.ndarray,
    owners: np.ndarray,
    box: int,
    stride: int,
    unpack: bool,
) -> None:
    """Copy the `owners`' segments between the tensors `at` and `box`, which has a row of `stride` bytes per owner."""
    for owner in owners:
        packed = box + owner * stride
        for s in range(first, last):
            place, size = at[tensors[s]] + offsets[s, owner], sizes[s, owner]
            copy_bytes(place if unpack else packed, packed if unpack else place, size)
            packed += size


@inline
def _push(total: Any, term: Any, weight: Any, count: int, is_added: bool) -> None:
    if is_added:
        for i in range(count):
            total[i] += weight * load(term, i)
    else:
        for i in range(count):
            total[i] = weight * load(term, i)


@inline
def _add_block(
    like: Any,
    stack: int,
    terms: np.ndarray,
    weights: np.ndarray,
    own: int,
    inbox: int,
    stride: int,
    skipped: int,
    count: int,
) -> None:
    """Leave the sum of `count` elements at the bottom of the stack. In the inbox, so many are `skipped`."""
    level = -1
    for t in range(len(terms)):
        row, rank, merges = terms[t, 0], terms[t, 1], terms[t, 2]
        level += merges == 0  # else it is added to the top without being pushed
        top = wide_pointer(like, stack + level * _LEVEL)
        if rank == route.NO_RANK:
            at = inbox + row * stride + skipped * max(4, width(like))
            _push(top, wide_pointer(like, at), wide(like, 1), count, merges > 0)
        else:
            at = own if row == route.OWN else inbox + row * stride + skipped * width(like)
            _push(top, pointer(like, at), wide(like, weights[rank]), count, merges > 0)
        for _ in range(merges - 1):
            level -= 1
            below = wide_pointer(like, stack + level * _LEVEL)
            _push(below, wide_pointer(like, stack + (level + 1) * _LEVEL), wide(like, 1), count, True)


@Kernel
def add(
    like: Any,
    first: int,
    last: int,
    counts: np.ndarray,
    own: np.ndarray,
    out: np.ndarray,
    earlier: np.ndarray,
    inbox: int,
    stride: int,
    terms: np.ndarray,
    weights: np.ndarray,
    divisor: float,
    stays_wide: bool,
) -> None:
    """Write `sum(weights[j] * term[j]) / divisor + earlier` for segments `first..last`, rounded once.

    `terms` is a table of a `route.Inward`. This rank's lies at `own`, and the others packed in their rows of `inbox`.
    An `earlier` address of 0 means none. A sum that `stays_wide` is not divided or rounded.
    """
    stack, by, done = stack_bytes(_ROOM), wide(like, divisor), 0
    total = wide_pointer(like, stack)
    is_pair = len(terms) == 2 and route.NO_RANK not in (terms[0, 1], terms[1, 1]) and not stays_wide
    for s in range(first, last):
        # Two terms need no stack, unless the sum replaces one: a loop over arrays that overlap is not vectorized.
        if is_pair and not earlier[s] and out[s] != own[s]:
            a = pointer(like, own[s] if terms[0, 0] == route.OWN else inbox + terms[0, 0] * stride + done * width(like))
            b = pointer(like, own[s] if terms[1, 0] == route.OWN else inbox + terms[1, 0] * stride + done * width(like))
            target, u, v = pointer(like, out[s]), wide(like, weights[terms[0, 1]]), wide(like, weights[terms[1, 1]])
            for i in range(counts[s]):
                store(target, i, (u * load(a, i) + v * load(b, i)) / by)
            done += counts[s]
            continue
        for start in range(0, counts[s], _BLOCK):
            count, skip = min(_BLOCK, counts[s] - start), start * width(like)
            _add_block(like, stack, terms, weights, own[s] + skip, inbox, stride, done + start, count)
            target = pointer(like, out[s] + skip)
            if stays_wide:
                _push(wide_pointer(like, out[s] + start * max(4, width(like))), total, wide(like, 1), count, False)
            elif earlier[s]:
                term = pointer(like, earlier[s] + skip)
                for i in range(count):
                    store(target, i, load(term, i) + total[i] / by)
            else:
                for i in range(count):
                    store(target, i, total[i] / by)
        done += counts[s]
