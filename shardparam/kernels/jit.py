"""How kernels are compiled and cached."""

import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

# No fastmath: the bits of every result must not depend on the CPU.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Numba takes no 16-bit floats, so kernels see their bits, told apart by the sign of the integer type.
_SEEN_AS = {"float16": np.int16, "bfloat16": np.uint16}

inline: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
helper: Callable[[Callable[..., Any]], Any] = numba.njit(no_cpython_wrapper=True, **_OPTIONS)


_TARGET = cpu_target.target_context.codegen().magic_tuple()  # the triple, the CPU and its features
HAS_F16C = "+f16c" in _TARGET[2]
# Names the CPU and this package's building blocks; Numba itself only notices edits to a kernel's own file.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_STAMP = f"{zlib.crc32(repr(_TARGET).encode() + _SOURCES):08x}"


class Kernel:
    """A function of `(like, *args)`, compiled once per dtype and called as `kernel(dtype, *args)`.

    `like` is an empty array that carries the element type. Each dtype and CPU gets a cache index of its own:
    Numba numbers the entries of a shared index without a lock, so ranks that compile different entries at the
    same time would overwrite each other's code. For the same reason, callers always pass the same argument types.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: dict[np.dtype, tuple[Any, np.ndarray]] = {}

    def __call__(self, dtype: np.dtype, *args: Any) -> Any:
        compiled, like = self._compiled.get(dtype) or self._prepare(dtype)
        return compiled(like, *args)

    def _prepare(self, dtype: np.dtype) -> tuple[Any, np.ndarray]:
        source = self._function
        variant = types.FunctionType(source.__code__, source.__globals__)
        variant.__qualname__ = f"{source.__name__}_{dtype.name}_{_STAMP}"
        try:
            compiled = numba.njit(cache=True, **_OPTIONS)(variant)
        except RuntimeError:  # neither the install nor the home folder can be written
            compiled = numba.njit(**_OPTIONS)(variant)
        return self._compiled.setdefault(dtype, (compiled, np.empty(0, _SEEN_AS.get(dtype.name, dtype))))
