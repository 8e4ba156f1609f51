"""The kernel that digests a few elements of many slices."""

from typing import Any

import numpy as np

from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import pointer

_ELEMENTS = 4
_UINT16 = np.empty(0, np.uint16)
_MULTIPLIER = 0x5851F42D4C957F2D  # odd, so that no bit of the digest is ever lost
_STRIDE = 40_503  # how far the elements move each turn


@Kernel
def sample_digest(like: Any, rows: np.ndarray, counts: np.ndarray, flags: Any, skipped: int, turn: int) -> int:
    """The sum of each slice's digest times its count. A row is a slice's address, length and element size."""
    total = 0
    for t in range(len(rows)):
        size, halves = rows[t, 1], rows[t, 2] // 2
        if size and counts[t] and not flags[t] & skipped:
            words, mixed, element = pointer(_UINT16, rows[t, 0]), t + 1, turn * _STRIDE % size
            for _ in range(_ELEMENTS):
                for half in range(halves):
                    mixed = (mixed ^ (mixed >> 29) ^ words[element * halves + half]) * _MULTIPLIER
                element += -(-size // _ELEMENTS)
                element -= size if element >= size else 0
            total += counts[t] * mixed
    return total
