"""What a parameter may ask of its optimizer: regularizers and gradient clips. They are plain, immutable values."""

from dataclasses import dataclass
from typing import Any

from shardparam.base.errors import WrongTypeError, check_number


@dataclass(frozen=True)
class Regularizer:
    coeff: float = 0.0

    def __post_init__(self) -> None:
        self.__dict__["coeff"] = check_number(self.coeff, f"{type(self).__name__}'s coeff", least=0)


class L1Decay(Regularizer):
    """Adds `coeff * sign(p)` to the gradient, after clipping."""


class L2Decay(Regularizer):
    """Adds `coeff * p` to the gradient, after clipping."""


@dataclass(frozen=True, init=False)
class ClipGradByValue:
    """Clamps each element to `[min, max]`; `min` defaults to `-max`."""

    max: float
    min: float

    def __init__(self, max: float, min: float | None = None) -> None:
        low = -check_number(max, "ClipGradByValue's max", above=0) if min is None else min
        low = check_number(low, "ClipGradByValue's min")
        self.__dict__.update(min=low, max=check_number(max, "ClipGradByValue's max", least=low))


@dataclass(frozen=True)
class NormClip:
    clip_norm: float

    def __post_init__(self) -> None:
        self.__dict__["clip_norm"] = check_number(self.clip_norm, f"{type(self).__name__}'s clip_norm", above=0)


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
