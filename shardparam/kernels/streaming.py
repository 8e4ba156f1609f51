"""Copying past the cache, into memory that will not be read soon. That saves reading each line before it is written."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shardparam.base.dtypes import address
from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import copy_bytes

_LINE = 64
_BYTE = np.dtype(np.uint8)


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(at, ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()) for at in args)
        written = builder.store(builder.load(origin, align=1), to, align=_LINE)
        written.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), build


@intrinsic
def _prefetch(_: Any, source: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        word, at = ir.IntType(32), builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [at.type, word, word, word])
        # To be read, into every level of the data cache.
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [at.type], kind), [at, *map(word, (0, 3, 1))])

    return types.void(types.int64), build


@intrinsic
def _fence(_: Any) -> Any:
    def build(context: Any, builder: Any, *_: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build


@Kernel
def _rows(like: Any, target: int, target_stride: int, source: int, source_stride: int, rows: int, size: int) -> None:
    for row in range(rows):
        to, origin = target + row * target_stride, source + row * source_stride
        for line in range(4):  # the CPU fetches ahead within a row, but does not foresee the next ones
            _prefetch(origin + 3 * source_stride + line * _LINE)
        head = min(size, -to % _LINE)
        body = head + (size - head) // _LINE * _LINE
        copy_bytes(to, origin, head)
        for done in range(head, body, _LINE):
            _stream_line(to + done, origin + done)
        copy_bytes(to + body, origin + body, size - body)
    _fence()


def stream(target: np.ndarray, source: np.ndarray) -> None:
    """Copy between arrays of one shape and dtype that do not overlap."""
    size, outer = target.itemsize, list[tuple[int, int, int]]()
    for length, to, origin in zip(*(reversed(sizes) for sizes in (target.shape, target.strides, source.strides))):
        if not outer and to == origin == size:
            size *= length
        elif length != 1:
            outer.append((length, to, origin))
    if len(outer) > 1 or size < 4 * _LINE:
        np.copyto(target, source)
    else:
        rows, to, origin = outer[0] if outer else (1, 0, 0)
        _rows(_BYTE, address(target), to, address(source), origin, rows, size)
