"""Raw memory in kernels: typed pointers, and floats of every width behind one `load` and `store`.

Kernels take addresses, so that one call can serve thousands of arrays. A `Table` checks and keeps those arrays.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardparam.kernels.jit import HAS_F16C

_I16, _I32, _F32, _BYTES = ir.IntType(16), ir.IntType(32), ir.FloatType(), ir.IntType(8).as_pointer()


def _wide_type(stored: Any) -> Any:
    return types.float64 if stored == types.float64 else types.float32


def _pointer(element: Any, like: Any) -> Any:
    result = types.CPointer(element)
    return result(like, types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[1], context.get_value_type(result)
    )


@intrinsic
def pointer(_: Any, like: Any, address: Any) -> Any:
    """The memory at `address`, as elements of the array `like`."""
    return _pointer(like.dtype, like)


@intrinsic
def wide_pointer(_: Any, like: Any, address: Any) -> Any:
    """The memory at `address`, as the floats in which `like` is computed."""
    return _pointer(_wide_type(like.dtype), like)


@intrinsic
def wide(_: Any, like: Any, value: Any) -> Any:
    """A number as the float in which `like` is computed."""
    result = _wide_type(like.dtype)
    return result(like, value), lambda context, builder, _, args: context.cast(builder, args[1], value, result)


@intrinsic
def width(_: Any, like: Any) -> Any:
    """`like.itemsize` as a constant, so that branches on it vanish and do not stop a loop from vectorizing."""
    return types.int64(like), lambda *_: ir.IntType(64)(like.dtype.bitwidth // 8)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, builder.inttoptr(args[0], _BYTES), builder.inttoptr(args[1], _BYTES), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def stack_bytes(_: Any, size: Any) -> Any:
    """The address of `size` (a constant) bytes that last until the calling function returns."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def build(context: Any, builder: Any, *_: Any) -> Any:
        block = cgutils.alloca_once(builder, ir.IntType(8), size.literal_value, zfill=False)
        block.align = 64
        return builder.ptrtoint(block, ir.IntType(64))

    return types.int64(size), build


# LLVM's own 16-bit conversions need a run-time library on CPUs without F16C, so there integer arithmetic does it.
def _from_bfloat16(b: Any, bits: Any) -> Any:
    return b.bitcast(b.shl(b.zext(bits, _I32), _I32(16)), _F32)


def _to_bfloat16(b: Any, value: Any) -> Any:
    bits = b.bitcast(value, _I32)
    odd = b.and_(b.lshr(bits, _I32(16)), _I32(1))
    rounded = b.lshr(b.add(b.add(bits, _I32(0x7FFF)), odd), _I32(16))
    return b.trunc(b.select(b.fcmp_unordered("uno", value, value), _I32(0x7FC0), rounded), _I16)


def _from_float16(b: Any, half: Any) -> Any:
    if HAS_F16C:
        return b.fpext(b.bitcast(half, ir.HalfType()), _F32)
    bits = b.zext(half, _I32)
    size = b.and_(bits, _I32(0x7FFF))
    bias = b.select(b.icmp_signed(">=", size, _I32(0x7C00)), _I32(224 << 23), _I32(112 << 23))
    normal = b.add(b.shl(size, _I32(13)), bias)
    tiny = b.bitcast(b.fmul(b.sitofp(size, _F32), _F32(2.0**-24)), _I32)
    magnitude = b.select(b.icmp_signed("<", size, _I32(0x400)), tiny, normal)
    return b.bitcast(b.or_(magnitude, b.shl(b.xor(bits, size), _I32(16))), _F32)


def _to_float16(b: Any, value: Any) -> Any:
    if HAS_F16C:
        return b.bitcast(b.fptrunc(value, ir.HalfType()), _I16)
    bits = b.bitcast(value, _I32)
    size = b.and_(bits, _I32(0x7FFFFFFF))
    odd = b.and_(b.lshr(size, _I32(13)), _I32(1))
    normal = b.lshr(b.add(b.sub(size, _I32((112 << 23) - 0xFFF)), odd), _I32(13))
    # Adding 0.5 leaves a subnormal's bits, rounded to even, at the end of the mantissa.
    tiny = b.sub(b.bitcast(b.fadd(b.bitcast(size, _F32), _F32(0.5)), _I32), _I32(126 << 23))
    huge = b.select(b.icmp_signed(">", size, _I32(255 << 23)), _I32(0x7E00), _I32(0x7C00))
    finite = b.select(b.icmp_signed("<", size, _I32(113 << 23)), tiny, normal)
    magnitude = b.select(b.icmp_signed(">=", size, _I32(143 << 23)), huge, finite)
    return b.trunc(b.or_(magnitude, b.lshr(b.xor(bits, size), _I32(16))), _I16)


_WIDEN = {types.int16: _from_float16, types.uint16: _from_bfloat16}
_NARROW = {types.int16: _to_float16, types.uint16: _to_bfloat16}


def _same(builder: Any, value: Any) -> Any:
    return value


@intrinsic
def load(_: Any, memory: Any, index: Any) -> Any:
    """An element, widened."""
    widen = _WIDEN.get(memory.dtype, _same)
    return _wide_type(memory.dtype)(memory, types.int64), lambda _, builder, __, args: widen(
        builder, builder.load(builder.gep(args[0], [args[1]]))
    )


@intrinsic
def store(_: Any, memory: Any, index: Any, value: Any) -> Any:
    """Write an element, rounded to the nearest even."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(_NARROW.get(memory.dtype, _same)(builder, args[2]), builder.gep(args[0], [args[1]]))

    return types.void(memory, types.int64, _wide_type(memory.dtype)), build


@intrinsic
def rounded(_: Any, memory: Any, value: Any) -> Any:
    """What `load` would return after `store`."""
    widen, narrow = _WIDEN.get(memory.dtype, _same), _NARROW.get(memory.dtype, _same)
    result = _wide_type(memory.dtype)
    return result(memory, result), lambda _, builder, __, args: widen(builder, narrow(builder, args[1]))
