"""The dtypes that can be stored, and arrays from other libraries as NumPy sees them."""

import sys
from typing import Any

import numpy as np
lazy import ml_dtypes

from shardparam.base.errors import WrongTypeError

float16, float32, float64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
FLOATS = {float16, float32, float64}  # bfloat16 joins these and NAMES when it is first seen
_INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
# `dtype.name` is computed on every access, which is too slow for a call's fingerprint.
NAMES: dict[Any, str] = {dtype: str(dtype) for dtype in (*FLOATS, *_INTEGERS, np.dtype(bool))}


def named(name: str) -> np.dtype:
    """A dtype by name. ml_dtypes can take most of a second to import, so that waits until one of its own is needed."""
    if not name.startswith(("bfloat16", "float8_")):
        return np.dtype(name)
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


def as_global_array(value: Any, owner: str) -> np.ndarray:
    """`as_array`, for a value that stands for a whole array. A split parameter would give only its slice."""
    if getattr(value, "sliced", False) is True:
        raise WrongTypeError(
            f"{owner} takes a global array, but {value.name!r} is split, and this rank has only a slice of it; "
            "use its clone(prefix) for a copy, or its gather() for the global array"
        )
    return as_array(value, owner)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
