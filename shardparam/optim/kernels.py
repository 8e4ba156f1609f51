"""The update rules, each written once for dense, sparse and 16-bit parameters. They know nothing of ranks."""

import math
from typing import Any

import numpy as np

from shardparam.kernels.jit import Kernel, inline
from shardparam.kernels.memory import load, pointer, rounded, store, wide, wide_pointer, width
from shardparam.kernels.sums import dot
from shardparam.optim import columns as c

_FLOAT64 = np.empty(0, np.float64)


@inline
def _prepare(like: Any, segment: Any, gradient: int, i: int, knobs: Any, adjusted: bool) -> tuple[Any, Any]:
    """Element `i` of the parameter, and its gradient: clipped, then regularized."""
    data_at, master_at = segment
    scale, low, high, l1, l2 = knobs
    data = pointer(like, data_at)
    p = load(data, i)
    if width(like) == 2:  # `data` is the truth: a master that no longer rounds to it is stale
        master = wide_pointer(like, master_at)[i]
        p = master if rounded(data, master) == p else p
    g = load(pointer(like, gradient), i) * scale
    if not adjusted:
        return p, g
    g = low if g < low else g
    g = high if g > high else g
    zero = wide(like, 0)
    penalty = l2 * p + (l1 if p > zero else zero) - (l1 if p < zero else zero)
    return p, g + (penalty if l1 + l2 > zero else zero)


@inline
def _commit(like: Any, segment: Any, i: int, p: Any) -> None:
    store(pointer(like, segment[0]), i, p)
    if width(like) == 2:
        wide_pointer(like, segment[1])[i] = p


@Kernel
def update(
    like: Any, first: int, last: int, segments: np.ndarray, gradients: np.ndarray, settings: np.ndarray,
    rule: int, base_rate: float, beta1: float, beta2: float, epsilon: float,
) -> None:  # fmt: skip
    """Update segments `first..last`. `beta1` is also SGD's momentum."""
    b1, b2, eps = wide(like, beta1), wide(like, beta2), wide(like, epsilon)
    rest1, rest2 = wide(like, 1 - beta1), wide(like, 1 - beta2)
    for s in range(first, last):
        k, count, gradient = segments[s, c.PARAMETER], segments[s, c.COUNT], gradients[s]
        segment = segments[s, c.DATA], segments[s, c.MASTER]
        knobs = (
            wide(like, settings[k, c.SCALE]), wide(like, settings[k, c.LOW]), wide(like, settings[k, c.HIGH]),
            wide(like, settings[k, c.L1]), wide(like, settings[k, c.L2]),
        )  # fmt: skip
        adjusted = knobs[1] > -np.inf or knobs[2] < np.inf or knobs[3] + knobs[4] > 0  # LLVM makes a loop for each
        rate = base_rate * settings[k, c.RATE]
        lr = wide(like, rate / settings[k, c.CORRECTION1])
        m, v = wide_pointer(like, segments[s, c.FIRST]), wide_pointer(like, segments[s, c.SECOND])
        if rule == c.PLAIN:
            for i in range(count):
                p, g = _prepare(like, segment, gradient, i, knobs, adjusted)
                _commit(like, segment, i, p - lr * g)
        elif rule == c.ADAM:
            keep = wide(like, 1 - rate * settings[k, c.DECAY])
            unbias = wide(like, 1 / math.sqrt(settings[k, c.CORRECTION2]))
            for i in range(count):
                p, g = _prepare(like, segment, gradient, i, knobs, adjusted)
                mean, square = b1 * m[i] + rest1 * g, b2 * v[i] + rest2 * g * g
                m[i], v[i] = mean, square
                _commit(like, segment, i, p * keep - lr * mean / (math.sqrt(square) * unbias + eps))
        else:
            for i in range(count):
                p, g = _prepare(like, segment, gradient, i, knobs, adjusted)
                velocity = b1 * m[i] + g
                m[i] = velocity
                _commit(like, segment, i, p - lr * (g + b1 * velocity if rule == c.NESTEROV else velocity))


@inline
def _power(base: float, exponent: int) -> float:
    """By squaring, which gives the same bits with every libm."""
    result = 1.0
    while exponent:
        result *= base if exponent & 1 else 1.0
        base, exponent = base * base, exponent >> 1
    return result


@Kernel
def advance(
    like: Any, active: np.ndarray, counters: np.ndarray, settings: np.ndarray, beta1: float, beta2: float
) -> None:
    """Count a step for each active parameter, and set its bias corrections."""
    for k in range(len(active)):
        counter = pointer(like, counters[k])
        counter[0] += 1
        settings[active[k], c.CORRECTION1] = 1 - _power(beta1, max(1, counter[0]))
        settings[active[k], c.CORRECTION2] = 1 - _power(beta2, max(1, counter[0]))


@Kernel
def square_sums(like: Any, first: int, last: int, segments: np.ndarray, gradients: np.ndarray, out: np.ndarray) -> None:
    """Each segment's sum of squares, in float64."""
    for s in range(first, last):
        out[s] = dot(like, gradients[s], gradients[s], segments[s, c.COUNT])


@Kernel
def add_to_window(like: Any, first: int, last: int, segments: np.ndarray) -> None:
    """Add each segment's data to its float64 sum, the first of its state."""
    for s in range(first, last):
        data, window = pointer(like, segments[s, c.DATA]), pointer(_FLOAT64, segments[s, c.FIRST])
        for i in range(segments[s, c.COUNT]):
            window[i] += load(data, i)
