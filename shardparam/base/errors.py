"""The exceptions that shardparam raises besides the built-in ones, and checks of plain arguments."""

import math
import numbers
import operator
from typing import Any

import numpy as np


class CollectiveError(RuntimeError):
    """Ranks disagree about a collective call, or wait for a rank that will never come."""

    def __init__(self, message: str = "", wishes: list[Any] | None = None) -> None:
        super().__init__(message)
        self.wishes = wishes or []  # by rank, for a caller that can settle the disagreement


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit the parameters."""


class WrongTypeError(TypeError, ValueError):
    """A wrong type, where MindSpore raises one of the two bases and Paddle the other."""


def check_flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise WrongTypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def check_integer(value: Any, what: str, least: int | None = None) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise WrongTypeError(f"{what} must be an integer, not {value!r}")
        value = operator.index(value)
    if least is not None and value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return value


def check_number(
    value: Any, what: str, *, least: float = -math.inf, above: float = -math.inf, below: float = math.inf
) -> float:
    """Return `value` as a finite float within the given limits."""
    if type(value) is not float:
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise WrongTypeError(f"{what} must be a number, not {value!r}")
    number = float(value)
    if not (number >= least and above < number < below):
        limits = {"at least": least, "above": above, "below": below}
        wanted = "".join(f" and {words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit))
        raise ValueError(f"{what} must be finite{wanted}, not {value!r}")
    return number
