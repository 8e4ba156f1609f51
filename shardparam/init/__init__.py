"""Immutable initializers, with MindSpore's names and defaults. Each fills any box of a global array."""

from shardparam.init.distributions import (
    HeNormal,
    HeUniform,
    Normal,
    TruncatedNormal,
    Uniform,
    VarianceScaling,
    XavierNormal,
    XavierUniform,
)
from shardparam.init.initializer import Constant, Identity, Initializer, One, PerShard, Zero

__all__ = [
    "Constant",
    "HeNormal",
    "HeUniform",
    "Identity",
    "Initializer",
    "Normal",
    "One",
    "PerShard",
    "TruncatedNormal",
    "Uniform",
    "VarianceScaling",
    "XavierNormal",
    "XavierUniform",
    "Zero",
]
