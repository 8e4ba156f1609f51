"""How kernels are compiled and cached."""

import contextlib
import functools
import sys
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
_PACKAGE = __name__.partition(".")[0]


@functools.cache
def _stamp(module: str) -> int:
    """Names the CPU, and all that a module's kernels compile in. Numba itself notices only their own file's date."""
    names, numbers = {module}, []
    for name, value in vars(sys.modules[module]).items():
        if isinstance(value, types.ModuleType) and value.__name__.startswith(_PACKAGE):
            names.add(value.__name__)
        elif type(value) in (int, float):
            numbers.append((name, value))
    files = {Path(sys.modules[name].__file__ or "") for name in names} | set(Path(__file__).parent.glob("*.py"))
    return zlib.crc32(repr((_TARGET, numbers)).encode() + b"".join(path.read_bytes() for path in sorted(files)))


def _compile(function: Any, signature: tuple[Any, ...]) -> Any:
    """Through the cache if that works. It may be read-only, over its quota or damaged, which only costs time."""
    with contextlib.suppress(Exception):
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
        try:
            compiled.compile(signature)
        except Exception:
            if not compiled.signatures:  # else only storing it failed
                compiled.recompile()  # which empties the cache's index
                compiled.compile(signature)
        return compiled
    return numba.njit(**_OPTIONS)(function)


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
        compiled, like = self._compiled.get(dtype) or self._prepare(dtype, args)
        return compiled(like, *args)

    def _prepare(self, dtype: np.dtype, args: tuple[Any, ...]) -> tuple[Any, np.ndarray]:
        source, like = self._function, np.empty(0, _SEEN_AS.get(dtype.name, dtype))
        variant = types.FunctionType(source.__code__, source.__globals__)
        variant.__qualname__ = f"{source.__name__}_{dtype.name}_{_stamp(source.__module__):08x}"
        compiled = _compile(variant, tuple(map(numba.typeof, (like, *args))))
        return self._compiled.setdefault(dtype, (compiled, like))
