"""The kernels of an `Exchange`: packing small segments, and adding ranks' terms in order."""

from typing import Any

import numpy as np

from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import copy_bytes, load, pointer, stack_bytes, store, wide, wide_pointer, width

_BLOCK = 1024
_ROOM = _BLOCK * 8


@Kernel
def pack(
    like: Any, first: int, last: int, tensors: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, at: np.ndarray,
    owners: np.ndarray, box: int, stride: int, unpack: bool,
) -> None:  # fmt: skip
    """Copy the `owners`' segments between the tensors `at` and `box`, which has a row of `stride` bytes per owner."""
    for owner in owners:
        packed = box + owner * stride
        for s in range(first, last):
            place, size = at[tensors[s]] + offsets[s, owner], sizes[s, owner]
            copy_bytes(place if unpack else packed, packed if unpack else place, size)
            packed += size


@Kernel
def add(
    like: Any, first: int, last: int, counts: np.ndarray, own: np.ndarray, out: np.ndarray, earlier: np.ndarray,
    inbox: int, stride: int, me: int, weights: np.ndarray, divisor: float,
) -> None:  # fmt: skip
    """Write `sum(weights[j] * term[j]) / divisor + earlier` for segments `first..last`, rounded once.

    Term `me` lies at `own`, the others packed in their rows of `inbox`. An `earlier` address of 0 means none.
    """
    total = wide_pointer(like, stack_bytes(_ROOM))
    final, by = len(weights) - 1, wide(like, divisor)
    for s in range(first, last):
        for start in range(0, counts[s], _BLOCK):
            count, skip = min(_BLOCK, counts[s] - start), start * width(like)
            target = pointer(like, out[s] + skip)
            term = pointer(like, (own[s] if me == 0 else inbox) + skip)
            weight = wide(like, weights[0])
            if final == 1 and not earlier[s]:  # two ranks need no block of partial sums
                other, its_weight = pointer(like, (own[s] if me else inbox + stride) + skip), wide(like, weights[1])
                for i in range(count):
                    store(target, i, (weight * load(term, i) + its_weight * load(other, i)) / by)
                continue
            for i in range(count):
                total[i] = weight * load(term, i)
            for j in range(1, final + 1):
                term, weight = pointer(like, (own[s] if j == me else inbox + j * stride) + skip), wide(like, weights[j])
                for i in range(count):
                    total[i] += weight * load(term, i)
            if earlier[s]:
                term = pointer(like, earlier[s] + skip)
                for i in range(count):
                    store(target, i, load(term, i) + total[i] / by)
            else:
                for i in range(count):
                    store(target, i, total[i] / by)
        inbox += counts[s] * width(like)
