"""The kernels of a step, each written once for dense, sparse and 16-bit parameters. They know nothing of ranks."""

import math
from typing import Any

import numpy as np

from shardparam.kernels.jit import Kernel, inline
from shardparam.kernels.memory import copy_bytes, load, pointer, rounded, store, wide, wide_pointer, width
from shardparam.optim.updaters import columns as c

_FLOAT64 = np.empty(0, np.float64)
DIGITS, DIGIT_BITS = 3, 20  # of an exact sum of squares, which leaves room for 2**42 elements
_DIGIT = (1 << DIGIT_BITS) - 1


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


@inline
def _knobs(like: Any, settings: np.ndarray, k: int) -> tuple[Any, bool]:
    """What `_prepare` needs of parameter `k`'s settings, and whether they do more than scale."""
    scale, low, high = wide(like, settings[k, c.SCALE]), wide(like, settings[k, c.LOW]), wide(like, settings[k, c.HIGH])
    l1, l2 = wide(like, settings[k, c.L1]), wide(like, settings[k, c.L2])
    return (scale, low, high, l1, l2), low > -np.inf or high < np.inf or l1 + l2 > 0  # LLVM makes a loop for each case


@inline
def _power(base: float, exponent: int) -> float:
    """By squaring, which gives the same bits with every libm."""
    result = 1.0
    while exponent:
        result *= base if exponent & 1 else 1.0
        base, exponent = base * base, exponent >> 1
    return result


@Kernel
def update(
    like: Any,
    first: int,
    last: int,
    segments: np.ndarray,
    gradients: np.ndarray,
    settings: np.ndarray,
    base_rate: float,
    rule: int,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """Update segments `first..last` by a fused rule. `beta1` is also SGD's momentum."""
    b1, b2, eps = wide(like, beta1), wide(like, beta2), wide(like, epsilon)
    rest1, rest2 = wide(like, 1 - beta1), wide(like, 1 - beta2)
    step, correction1, correction2 = 0, 1.0, 1.0
    for s in range(first, last):
        k, count, gradient = segments[s, c.PARAMETER], segments[s, c.COUNT], gradients[s]
        segment = segments[s, c.DATA], segments[s, c.MASTER]
        knobs, adjusted = _knobs(like, settings, k)
        if rule == c.ADAM and step != max(1, int(settings[k, c.STEP])):
            step = max(1, int(settings[k, c.STEP]))
            correction1, correction2 = 1 - _power(beta1, step), 1 - _power(beta2, step)
        rate = base_rate * settings[k, c.RATE]
        lr = wide(like, rate / correction1)
        m, v = wide_pointer(like, segments[s, c.STATE]), wide_pointer(like, segments[s, c.STATE + 1])
        if rule == c.PLAIN:
            for i in range(count):
                p, g = _prepare(like, segment, gradient, i, knobs, adjusted)
                _commit(like, segment, i, p - lr * g)
        elif rule == c.ADAM:
            keep = wide(like, 1 - rate * settings[k, c.DECAY])
            unbias = wide(like, 1 / math.sqrt(correction2))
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


@Kernel
def stage(
    like: Any,
    first: int,
    last: int,
    segments: np.ndarray,
    gradients: np.ndarray,
    settings: np.ndarray,
    data_at: int,
    grad_at: int,
) -> None:
    """Lay the segments' values and prepared gradients end to end, in wide floats, for a rule written in NumPy."""
    done = 0
    for s in range(first, last):
        segment, count = (segments[s, c.DATA], segments[s, c.MASTER]), segments[s, c.COUNT]
        knobs, adjusted = _knobs(like, settings, segments[s, c.PARAMETER])
        data, grad, gradient = wide_pointer(like, data_at + done), wide_pointer(like, grad_at + done), gradients[s]
        for i in range(count):
            data[i], grad[i] = _prepare(like, segment, gradient, i, knobs, adjusted)
        done += count * max(4, width(like))


@Kernel
def commit(like: Any, first: int, last: int, segments: np.ndarray, data_at: int) -> None:
    """Write staged values back."""
    for s in range(first, last):
        segment, data = (segments[s, c.DATA], segments[s, c.MASTER]), wide_pointer(like, data_at)
        for i in range(segments[s, c.COUNT]):
            _commit(like, segment, i, data[i])
        data_at += segments[s, c.COUNT] * max(4, width(like))


@Kernel
def copy_state(
    like: Any, first: int, last: int, segments: np.ndarray, column: int, itemsize: int, at: int, back: bool
) -> None:
    """Lay one column of the segments' state end to end, or write it `back`."""
    for s in range(first, last):
        place, size = segments[s, column], segments[s, c.COUNT] * itemsize
        copy_bytes(place if back else at, at if back else place, size)
        at += size


@Kernel
def advance(like: Any, active: np.ndarray, counters: np.ndarray, settings: np.ndarray, by: int) -> None:
    """Count a step for each active parameter."""
    for k in range(len(active)):
        counter = pointer(like, counters[k])
        counter[0] += by
        settings[active[k], c.STEP] = counter[0]


@Kernel
def largest(like: Any, first: int, last: int, segments: np.ndarray, gradients: np.ndarray, out: np.ndarray) -> None:
    """Raise each parameter's entry to the largest magnitude in its segments. NaN counts as infinite."""
    for s in range(first, last):
        gradient, top = pointer(like, gradients[s]), out[segments[s, c.PARAMETER]]
        for i in range(segments[s, c.COUNT]):
            size = abs(load(gradient, i))
            top = max(top, size if size == size else np.inf)
        out[segments[s, c.PARAMETER]] = top


@Kernel
def square_digits(
    like: Any, first: int, last: int, segments: np.ndarray, gradients: np.ndarray, scales: np.ndarray, out: np.ndarray
) -> None:
    """Add up the first three digits of the squares of each parameter's elements, which its scale brings below 1."""
    for s in range(first, last):
        gradient, k = pointer(like, gradients[s]), segments[s, c.PARAMETER]
        high = middle = low = 0
        for i in range(segments[s, c.COUNT]):
            scaled = load(gradient, i) * scales[k]
            fixed = int((scaled * scaled if abs(scaled) < 1 else 1.0) * 2.0 ** (DIGITS * DIGIT_BITS))
            high += fixed >> 2 * DIGIT_BITS
            middle += fixed >> DIGIT_BITS & _DIGIT
            low += fixed & _DIGIT
        out[k, 0], out[k, 1], out[k, 2] = out[k, 0] + high, out[k, 1] + middle, out[k, 2] + low


@Kernel
def add_to_window(like: Any, first: int, last: int, segments: np.ndarray) -> None:
    """Add each segment's data to its float64 sum, the first of its state."""
    for s in range(first, last):
        data, window = pointer(like, segments[s, c.DATA]), pointer(_FLOAT64, segments[s, c.STATE])
        for i in range(segments[s, c.COUNT]):
            window[i] += load(data, i)


@Kernel
def move_towards(like: Any, first: int, last: int, segments: np.ndarray, decay: float) -> None:
    """Move each segment's moving average, the first of its state, towards its data."""
    keep, take = wide(like, decay), wide(like, 1 - decay)
    for s in range(first, last):
        data, average = pointer(like, segments[s, c.DATA]), wide_pointer(like, segments[s, c.STATE])
        for i in range(segments[s, c.COUNT]):
            old, new = average[i], load(data, i)
            # From the nearer end, so that an average which has arrived stays, and a decay of 0 or 1 is exact.
            gap = new - old
            moved = old + take * gap if decay >= 0.5 else new - keep * gap
            average[i] = moved if abs(gap) < np.inf else keep * old + take * new  # a mask's infinity stays one
