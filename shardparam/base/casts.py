"""The rule for changing a value's dtype: a float may be rounded, but nothing overflows, wraps or loses a fraction."""

import functools
import importlib
from typing import Any

import numpy as np

from shardparam.base.dtypes import FLOATS, float64
from shardparam.base.errors import WrongTypeError


def is_float(dtype: np.dtype) -> bool:
    """Also for the 8-bit floats, which only files hold."""
    return dtype in FLOATS or dtype.name.startswith("float8")


def check_cast(source: np.dtype, target: np.dtype, owner: str) -> None:
    """Refuse a cast that would drop fractions."""
    if source != target and (source.kind == "c" or (target not in FLOATS and is_float(source))):
        raise WrongTypeError(f"{owner} is {target}, but the value is {source}; convert it with astype first")


@functools.cache
def _limits(dtype: np.dtype) -> tuple[float, float, int]:
    """The least and the greatest finite value, and how many significant bits a value may have."""
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return low, high, high.bit_length()
    info = (np if np.issubdtype(dtype, np.floating) else importlib.import_module("ml_dtypes")).finfo(dtype)
    return -float(info.max), float(info.max), info.nmant + 1


@functools.cache
def can_lose(source: np.dtype, target: np.dtype, exact: bool) -> bool:
    """Whether some value of `source` breaks the rule in `target`. With `exact`, an integer may not be rounded."""
    if source == target:
        return False
    (low, high, bits), (least, most, kept_bits) = _limits(source), _limits(target)
    return low < least or high > most or (exact and not is_float(source) and bits > kept_bits)


@np.errstate(all="ignore")
def first_lost(values: np.ndarray, target: np.dtype, exact: bool = False) -> Any:
    """A value that breaks the rule in `target`, or `None`."""
    if not values.size or not can_lose(values.dtype, target, exact):
        return None
    least, most, bits = _limits(target)
    rounds_integers = exact and not is_float(values.dtype) and is_float(target)
    if rounds_integers:
        least, most = max(least, -(1 << bits)), min(most, 1 << bits)
    if least <= values.min().item() and values.max().item() <= most:  # as a rule, and false if there is a NaN
        return None
    if not is_float(target):
        lost = (values < least) | (values > most)
    elif rounds_integers:
        rounded = values.astype(target).astype(float64)
        lost = ~(np.abs(rounded) <= _limits(values.dtype)[1] + 1) | (rounded.astype(values.dtype) != values)
    else:
        lost = ~np.isfinite(values.astype(target)) & np.isfinite(values)
    return values[lost][0].item() if lost.any() else None


def check_values(values: np.ndarray, target: np.dtype, owner: str) -> None:
    """Refuse values that `target` cannot hold, even rounded."""
    check_cast(values.dtype, target, owner)
    if (lost := first_lost(values, target)) is not None:
        raise ValueError(f"{owner} is {target}, which cannot hold {lost}; use a wider dtype")
