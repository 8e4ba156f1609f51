"""The kernel that adds up rows with equal numbers."""

from typing import Any

import numpy as np

from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import load, pointer, stack_bytes, store, wide, wide_pointer, width

_BLOCK = 1024
_ROOM = _BLOCK * 8


@Kernel
def add_rows(
    like: Any, values: int, size: int, order: np.ndarray, edges: np.ndarray, weights: np.ndarray, divisor: float,
    out: int,
) -> None:  # fmt: skip
    """Row `k` of `out` is the weighted sum of rows `order[edges[k]:edges[k + 1]]` over `divisor`, rounded once."""
    total, by = wide_pointer(like, stack_bytes(_ROOM)), wide(like, divisor)
    for k in range(len(edges) - 1):
        for start in range(0, size, _BLOCK):
            count = min(_BLOCK, size - start)
            for i in range(count):
                total[i] = wide(like, 0)
            for j in range(edges[k], edges[k + 1]):
                row, weight = (
                    pointer(like, values + (order[j] * size + start) * width(like)),
                    wide(like, weights[order[j]]),
                )
                for i in range(count):
                    total[i] += weight * load(row, i)
            target = pointer(like, out + (k * size + start) * width(like))
            for i in range(count):
                store(target, i, total[i] / by)
