"""Logarithm, sine and cosine as branch-free series, so that they vectorize and give the same bits on any CPU.

Each works in the precision of its argument, float32 or float64.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shardparam.kernels.jit import inline


def _series(coefficient: Any, terms32: int, terms64: int) -> Any:
    """A function that sums `coefficient(k) * x**k` by Horner's rule, over as many terms as the precision needs."""

    @intrinsic
    def series(_: Any, x: Any) -> Any:
        def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
            *rest, total = (args[0].type(coefficient(k)) for k in range(terms32 if x.bitwidth == 32 else terms64))
            for term in reversed(rest):
                total = builder.fadd(builder.fmul(total, args[0]), term)
            return total

        return x(x), build

    return series


_atanh = _series(lambda k: 2 / (2 * k + 1), 5, 11)
_sine = _series(lambda k: (-1) ** k / math.factorial(2 * k + 1), 5, 9)
_cosine = _series(lambda k: (-1) ** k / math.factorial(2 * k), 5, 9)


@intrinsic
def _like(_: Any, x: Any, value: Any) -> Any:
    return x(x, value), lambda context, builder, _, args: context.cast(builder, args[1], value, x)


@intrinsic
def _split(_: Any, x: Any) -> Any:
    """`(m, e)` with `x == m * 2**e` and `m` between the square roots of 1/2 and 2."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(x.bitwidth)
        least = np.array(math.sqrt(0.5), str(x))
        shift = word(np.finfo(least.dtype).nmant)
        bits = builder.bitcast(args[0], word)
        exponent = builder.ashr(builder.sub(bits, word(int(least.view(f"int{x.bitwidth}")))), shift)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), args[0].type)
        exponent = builder.sitofp(builder.trunc(exponent, ir.IntType(32)), args[0].type)
        return context.make_tuple(builder, signature.return_type, [mantissa, exponent])

    return types.UniTuple(x, 2)(x), build


_LN2 = 0.6931471805599453


@inline
def log(x: Any) -> Any:
    """The natural logarithm of a positive, normal float."""
    mantissa, exponent = _split(x)
    s = (mantissa - _like(x, 1)) / (mantissa + _like(x, 1))
    return exponent * _like(x, _LN2) + s * _atanh(s * s)


@inline
def sine_and_cosine(x: Any) -> tuple[Any, Any]:
    """For an angle of at most pi/4 in size."""
    return x * _sine(x * x), _cosine(x * x)
