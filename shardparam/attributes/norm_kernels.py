"""The kernels of weight norm. They see an array as `(before, kept, after)`, with one norm per index of `kept`."""

from typing import Any

import numpy as np

from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import load, pointer, store, wide, width
from shardparam.kernels.sums import dot


@Kernel
def dots(like: Any, a: int, b: int, before: int, after: int, out: np.ndarray) -> None:
    """Add the products of `a` and `b` to `out`, in float64."""
    kept = len(out)
    for row in range(before):
        skip = row * kept * after * width(like)
        if after == 1:
            x, y = pointer(like, a + skip), pointer(like, b + skip)
            for k in range(kept):
                out[k] += np.float64(load(x, k)) * np.float64(load(y, k))
        else:
            for k in range(kept):
                start = skip + k * after * width(like)
                out[k] += dot(like, a + start, b + start, after)


@Kernel
def blend(like: Any, a: int, of_a: np.ndarray, b: int, of_b: np.ndarray, before: int, after: int, out: int) -> None:
    """`out = a * of_a + b * of_b`, with a factor per index of `kept`."""
    kept = len(of_a)
    for row in range(before):
        skip = row * kept * after * width(like)
        x, y, z = pointer(like, a + skip), pointer(like, b + skip), pointer(like, out + skip)
        if after == 1:
            for k in range(kept):
                store(z, k, load(x, k) * wide(like, of_a[k]) + load(y, k) * wide(like, of_b[k]))
        else:
            for k in range(kept):
                p, q = wide(like, of_a[k]), wide(like, of_b[k])
                for i in range(k * after, (k + 1) * after):
                    store(z, i, load(x, i) * p + load(y, i) * q)
