"""The kernels that add up sparse rows and squares, and keep a running mean."""

from typing import Any

import numpy as np

from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import load, pointer, stack_bytes, store, wide, wide_pointer, width
from shardparam.kernels.sums import dot

_BLOCK = 1024
_ROOM = _BLOCK * 8


@Kernel
def add_rows(
    like: Any,
    values: int,
    size: int,
    order: np.ndarray,
    edges: np.ndarray,
    weights: np.ndarray,
    divisor: float,
    out: int,
) -> None:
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


@Kernel
def blend(
    like: Any,
    first: int,
    last: int,
    means: np.ndarray,
    terms: np.ndarray,
    sizes: np.ndarray,
    before: np.ndarray,
    samples: np.ndarray,
) -> None:
    """Bring terms of so many `samples` into wide means of so many `before`. A mean of none is not even read."""
    for t in range(first, last):
        mean, term = wide_pointer(like, means[t]), pointer(like, terms[t])
        keep, take = wide(like, before[t] / (before[t] + samples[t])), wide(like, samples[t] / (before[t] + samples[t]))
        if before[t]:
            for i in range(sizes[t]):
                mean[i] = keep * mean[i] + take * load(term, i)
        else:
            for i in range(sizes[t]):
                mean[i] = load(term, i)


@Kernel
def square_sums(like: Any, first: int, last: int, counts: np.ndarray, at: np.ndarray, out: np.ndarray) -> None:
    """Each segment's sum of squares, in float64."""
    for s in range(first, last):
        out[s] = dot(like, at[s], at[s], counts[s])
