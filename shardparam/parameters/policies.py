"""What a parameter may ask of its optimizer: regularizers and gradient clips. They are plain, immutable values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardparam.base.errors import WrongTypeError, check_number


@dataclass(frozen=True)
class Regularizer:
    """A penalty on a parameter's values, whose gradient is added to the loss's."""

    coeff: float = 0.0

    def __post_init__(self) -> None:
        self.__dict__["coeff"] = check_number(self.coeff, f"{type(self).__name__}'s coeff", least=0)


class L1Decay(Regularizer):
    """Adds `coeff * sign(p)` to the gradient, after clipping."""


class L2Decay(Regularizer):
    """Adds `coeff * p` to the gradient, after clipping."""


def _check_bound(value: Any, what: str, unbounded: float = math.inf, **limits: float) -> float:
    return unbounded if np.ndim(value) == 0 and value == unbounded else check_number(value, what, **limits)


@dataclass(frozen=True, init=False)
class ClipGradByValue:
    """Clamps each element to `[min, max]`; `min` defaults to `-max`. An infinite bound leaves that side alone."""

    max: float
    min: float

    def __init__(self, max: float, min: float | None = None) -> None:
        low = -_check_bound(max, "ClipGradByValue's max", above=0) if min is None else min
        low = _check_bound(low, "ClipGradByValue's min", -math.inf)
        high = _check_bound(max, "ClipGradByValue's max", least=low)
        self.__dict__.update(min=low, max=high)


@dataclass(frozen=True)
class NormClip:
    """A clip that scales gradients down to a norm."""

    clip_norm: float

    def __post_init__(self) -> None:
        self.__dict__["clip_norm"] = _check_bound(self.clip_norm, f"{type(self).__name__}'s clip_norm", above=0)


class ClipGradByNorm(NormClip):
    """Scales each whole gradient down to a norm of at most `clip_norm`."""


class ClipGradByGlobalNorm(NormClip):
    """Scales all gradients that have an equal clip by one factor, down to a joint norm of at most `clip_norm`."""


Clip = ClipGradByValue | NormClip


def check_regularizer(value: Any, what: str) -> Regularizer | None:
    if value is not None and not isinstance(value, L1Decay | L2Decay):
        raise WrongTypeError(f"{what} must be sp.L1Decay(coeff), sp.L2Decay(coeff) or None, not {value!r}")
    return value


def check_clip(value: Any, what: str) -> Clip | None:
    if value is not None and not isinstance(value, Clip):
        raise WrongTypeError(
            f"{what} must be sp.ClipGradByValue(...), sp.ClipGradByNorm(...), sp.ClipGradByGlobalNorm(...) or None, "
            f"not {value!r}"
        )
    return value
