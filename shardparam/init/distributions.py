"""The random initializers. An element's value depends on its stream and its global index alone."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from shardparam.base.dtypes import FLOATS
from shardparam.base.errors import WrongTypeError, check_number
from shardparam.init.initializer import Seeded, Site
from shardparam.layout.boxes import Box, Shape
lazy from shardparam.init import sampling

_STD_WITHIN_TWO_SIGMAS = 0.8796256610342398
_LINEAR = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_GAINS = dict.fromkeys((*_LINEAR, "sigmoid"), 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


class Law(NamedTuple):
    """Standard uniform or normal values, the latter within bounds, times `scale` plus `offset`."""

    normal: bool
    scale: float
    offset: float = 0.0
    low: float = -math.inf
    high: float = math.inf


def _with_std(distribution: str, std: float) -> Law:
    if distribution == "uniform":
        return Law(False, 2 * math.sqrt(3) * std, -math.sqrt(3) * std)
    if distribution == "truncated_normal":
        return Law(True, std / _STD_WITHIN_TWO_SIGMAS, 0.0, -2.0, 2.0)
    return Law(True, std)


@dataclass(frozen=True)
class Random(Seeded):
    """An initializer that draws each element from the distribution that its `law` gives for the global shape."""

    @abstractmethod
    def law(self, shape: Shape) -> Law: ...

    def _number(self, name: str, **limits: float) -> None:
        self.__dict__[name] = check_number(getattr(self, name), f"{type(self).__name__}'s {name}", **limits)

    def _choice(self, name: str, *choices: object) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{type(self).__name__}'s {name} must be one of {choices}, not {getattr(self, name)!r}")

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        if dtype not in FLOATS:
            raise WrongTypeError(
                f"{type(self).__name__} draws floats, not {dtype}; use a float dtype, a constant or PerShard"
            )

    def make(self, site: Site, box: Box) -> np.ndarray:
        edges = tuple([(side.start, side.stop) for side in box])  # slices cannot be hashed
        return _sampler(self.law(site.shape), site.shape, site.dtype, edges)(site.key)


@functools.lru_cache(maxsize=256)
def _sampler(
    law: Law, shape: Shape, dtype: np.dtype, edges: tuple[tuple[int, int], ...]
) -> Callable[[int], np.ndarray]:
    normal, scale, offset, low, high = law
    if not normal:
        kind = sampling.UNIFORM
    elif low == -math.inf and high == math.inf:
        kind = sampling.NORMAL
    elif low <= 0 <= high and high - low >= 2:
        kind = sampling.NORMAL_IN_BOUNDS
    else:
        # Too few normal proposals would fall inside. Beyond `reach` lies less than e**-40 of the mass.
        peak = min(max(low, 0.0), high)
        reach = math.sqrt(peak * peak + 80)
        kind, low, high = sampling.UNIFORM_UNDER_BELL, max(low, -reach), min(high, reach)
    # Adding 0.0 clears the sign of a zero, which the cache cannot tell from the other.
    return sampling.sampler(
        shape, tuple(slice(*edge) for edge in edges), dtype, kind, scale + 0.0, offset + 0.0, low, high
    )


@dataclass(frozen=True)
class Uniform(Random):
    """Between `-scale` and `scale`, or between `low` and `high`."""

    scale: float = 0.07
    _: KW_ONLY
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("scale", least=0)
        if self.low is not None or self.high is not None:
            if self.low is None or self.high is None:
                raise ValueError("Uniform takes both low and high, or only scale")
            self._number("low")
            self._number("high", least=self.low)

    def law(self, shape: Shape) -> Law:
        if self.low is None or self.high is None:
            return Law(False, 2 * self.scale, -self.scale)
        return Law(False, self.high - self.low, self.low)


@dataclass(frozen=True)
class Normal(Random):
    """A normal of deviation `sigma` around `mean`."""

    sigma: float = 0.01
    mean: float = 0.0

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if len(args) > 1 and np.array_equal(args[0], 0) and not np.array_equal(args[1], 0):
            raise ValueError(
                f"{cls.__name__} takes sigma first, as MindSpore does, so this would be the constant {args[1]}; "
                f"write {cls.__name__}(sigma={args[1]})"
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("sigma", least=0)
        self._number("mean")

    def law(self, shape: Shape) -> Law:
        return Law(True, self.sigma, self.mean)


@dataclass(frozen=True)
class TruncatedNormal(Normal):
    """A normal of deviation `sigma`, cut at `a` and `b` sigmas from the `mean`. A bound may be infinite."""

    a: float = -2.0
    b: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.a != -math.inf:
            self._number("a", below=1e6)
        if self.b != math.inf:
            self._number("b", above=max(self.a, -1e6))

    def law(self, shape: Shape) -> Law:
        return Law(True, self.sigma, self.mean, float(self.a), float(self.b))


@dataclass(frozen=True)
class FanScaled(Random):
    """Scaled by the fans of the global shape, read as `(out, in, *kernel)`; `in_dim=0` is for `x @ w` weights."""

    _: KW_ONLY
    in_dim: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choice("in_dim", 0, 1)

    def _fan(self, shape: Shape, mode: str) -> float:
        if len(shape) < 2:
            return max(1, math.prod(shape))
        fan_in, fan_out = (shape[dim] * math.prod(shape[2:]) for dim in (self.in_dim, 1 - self.in_dim))
        return max(1, {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode])


@dataclass(frozen=True)
class XavierUniform(FanScaled):
    """Uniform, with a variance of `gain` squared over the mean of the two fans."""

    gain: float = 1.0
    _distribution: ClassVar[str] = "uniform"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("gain", least=0)

    def law(self, shape: Shape) -> Law:
        return _with_std(self._distribution, self.gain / math.sqrt(self._fan(shape, "fan_avg")))


@dataclass(frozen=True)
class XavierNormal(XavierUniform):
    """Normal, with the variance of `XavierUniform`."""

    _distribution = "normal"


@dataclass(frozen=True)
class HeUniform(FanScaled):
    """Uniform, with a variance of the `nonlinearity`'s squared gain over the fan that `mode` names."""

    negative_slope: float = 0.0
    mode: str = "fan_in"
    nonlinearity: str = "leaky_relu"
    _distribution: ClassVar[str] = "uniform"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("negative_slope")
        self._choice("mode", "fan_in", "fan_out")
        self._choice("nonlinearity", "leaky_relu", *_GAINS)

    def law(self, shape: Shape) -> Law:
        gain = _GAINS.get(self.nonlinearity) or math.sqrt(2 / (1 + self.negative_slope * self.negative_slope))
        return _with_std(self._distribution, gain / math.sqrt(self._fan(shape, self.mode)))


@dataclass(frozen=True)
class HeNormal(HeUniform):
    """Normal, with the variance of `HeUniform`."""

    _distribution = "normal"


@dataclass(frozen=True)
class VarianceScaling(FanScaled):
    """A variance of `scale` over the fan that `mode` names, in a `distribution`. For `x @ w`, pass `in_dim=0`."""

    scale: float = 1.0
    mode: str = "fan_in"
    distribution: str = "truncated_normal"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("scale", above=0)
        self._choice("mode", "fan_in", "fan_out", "fan_avg")
        self._choice("distribution", "truncated_normal", "untruncated_normal", "uniform")

    def law(self, shape: Shape) -> Law:
        return _with_std(self.distribution, math.sqrt(self.scale / self._fan(shape, self.mode)))
