"""Sums in float64 with one order of addition on every CPU."""

from typing import Any

import numpy as np

from shardparam.kernels.jit import helper
from shardparam.kernels.memory import load, pointer, stack_bytes

_FLOAT64 = np.empty(0, np.float64)
_LANES = 128
_ROOM = _LANES * 8


@helper
def dot(like: Any, a: int, b: int, count: int) -> float:
    """The sum of `count` products. It is kept in fixed lanes, which vectorize where a single total would not."""
    lanes, x, y = pointer(_FLOAT64, stack_bytes(_ROOM)), pointer(like, a), pointer(like, b)
    used = min(count, _LANES)
    for lane in range(used):
        lanes[lane] = 0.0
    for start in range(0, count, _LANES):
        for lane in range(min(_LANES, count - start)):
            lanes[lane] += np.float64(load(x, start + lane)) * np.float64(load(y, start + lane))
    while used > 1:
        half = used // 2
        used -= half
        for lane in range(half):
            lanes[lane] += lanes[used + lane]
    return lanes[0] if count else 0.0
