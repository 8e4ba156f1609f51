"""The dtypes that can be stored, and arrays from other libraries as NumPy sees them."""

import ctypes
import sys
from typing import Any

import numpy as np

from shardparam.base.errors import WrongTypeError

float16, float32, float64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
FLOATS = {float16, float32, float64}  # bfloat16 joins these and NAMES when it is first seen
_INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
# `dtype.name` is computed on every access, which is too slow for a call's fingerprint.
NAMES: dict[Any, str] = {dtype: str(dtype) for dtype in (*FLOATS, *_INTEGERS, np.dtype(bool))}

# In NumPy's C ABI the data pointer is the first field after the object header.
DATA_POINTER_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address(array: np.ndarray) -> int:
    """Where the array's first element lies; several times faster than `array.ctypes.data`."""
    return _pointer_at(id(array) + DATA_POINTER_OFFSET).value


def named(name: str) -> np.dtype:
    """A dtype by name. ml_dtypes can take most of a second to import, so that waits until one of its own is needed."""
    if not name.startswith(("bfloat16", "float8_")):
        return np.dtype(name)
    import ml_dtypes

    bfloat16 = np.dtype(ml_dtypes.bfloat16)
    FLOATS.add(bfloat16)
    NAMES[bfloat16] = "bfloat16"
    return np.dtype(name)


def as_dtype(spec: Any, owner: str) -> np.dtype:
    """A supported dtype in this machine's byte order."""
    try:
        dtype = named(spec) if isinstance(spec, str) else np.dtype(spec)
    except TypeError:
        raise WrongTypeError(f"{owner}: {spec!r} is not a dtype; use one such as 'float32'") from None
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype not in NAMES and not (dtype.name == "bfloat16" and named("bfloat16") == dtype):
        raise WrongTypeError(
            f"{owner}: dtype {dtype} is not supported; use float16, bfloat16, float32, float64, an integer or bool"
        )
    return dtype


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which arithmetic on a float dtype is done."""
    return float64 if dtype == float64 else float32


def as_array(value: Any, owner: str) -> np.ndarray:
    """View a number, a sequence or any library's CPU array as an ndarray of a supported dtype."""
    if type(value) is not np.ndarray:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            value = value.detach()
            # NumPy's DLPack and `Tensor.numpy` know no bfloat16.
            is_brain = value.dtype == torch.bfloat16
            value = value.view(torch.int16).numpy().view(named("bfloat16")) if is_brain else value.numpy()
        elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            value = np.from_dlpack(value)
        else:
            value = np.asarray(value)
    return value if value.dtype in NAMES else value.astype(as_dtype(value.dtype, owner), copy=False)


def check_cast(source: np.dtype, target: np.dtype, owner: str) -> None:
    """Refuse a cast that would drop fractions."""
    if source in FLOATS and target not in FLOATS:
        raise WrongTypeError(f"{owner} is {target}, but the value is {source}; convert it with astype first")


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
