"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), the generator behind every built-in initializer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# Counters at a time. Each round waits for the last, so it takes several registers' worth to keep a CPU busy.
LANES = 8
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORDS, _LONGS = ir.VectorType(_I32, LANES), ir.VectorType(_I64, LANES)


def _in_every_lane(b: Any, value: Any) -> Any:
    first = b.insert_element(_LONGS(None), value, _I32(0))
    return b.shuffle_vector(first, first, _WORDS(None))


@intrinsic
def philox(_: Any, lows: Any, high: Any, key: Any, out: Any, stride: Any) -> Any:
    """Four words for each of `LANES` counters, whose low 64 bits lie at the address `lows` and whose `high` is shared.

    The first words are written side by side at the address `out`, the second `stride` bytes on, and so on.
    """

    def build(context: Any, b: Any, _: Any, args: Any) -> None:
        half, mask = _LONGS([32] * LANES), _LONGS([0xFFFFFFFF] * LANES)
        low = b.load(b.inttoptr(args[0], _LONGS.as_pointer()), align=8)
        # Each word is the low half of a 64-bit lane, whose high half is ignored: that keeps the products in place.
        wholes = (low, _in_every_lane(b, args[1]))
        c0, c1, c2, c3 = (word for whole in wholes for word in (whole, b.lshr(whole, half)))
        keys = (args[2], b.lshr(args[2], _I64(32)))
        for round in range(10):
            k0, k1 = (_in_every_lane(b, b.add(k, _I64(round * step))) for k, step in zip(keys, _KEY_STEPS))
            p0, p1 = (b.mul(b.and_(c, mask), _LONGS([m] * LANES)) for c, m in zip((c0, c2), _MULTIPLIERS))
            c0, c1, c2, c3 = b.xor(b.lshr(p1, half), b.xor(c1, k0)), p1, b.xor(b.lshr(p0, half), b.xor(c3, k1)), p0
        for plane, word in enumerate((c0, c1, c2, c3)):
            at = b.add(args[3], b.mul(args[4], _I64(plane)))
            b.store(b.trunc(word, _WORDS), b.inttoptr(at, _WORDS.as_pointer()), align=4)

    return types.void(*[types.int64] * 5), build
