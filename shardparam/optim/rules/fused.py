"""The rules of SGD and Adam, with Paddle's formulas. One kernel applies them, with the clip and the regularizer."""

from abc import ABC, abstractmethod

import numpy as np

from shardparam.init.meta import initializer
from shardparam.layout.boxes import Shape
from shardparam.optim.rules.rule import Rule, title
from shardparam.optim.state import Recipes, State
from shardparam.optim.updaters import columns as c
lazy from shardparam.optim.updaters.fused import Fused
lazy from shardparam.optim.updaters.updater import Updater


class FusedRule(Rule, ABC):
    """A rule that the update kernel has built in."""

    whole = False

    def check_settings(self) -> None:
        self.kernel_arguments()

    def make_updater(self, state: State) -> Updater:
        return Fused(self, title(self), state)

    @abstractmethod
    def kernel_arguments(self) -> tuple[int, float, float, float]:
        """The last of `kernels.update`'s. Raises if the hyperparameters do not go together."""

    @abstractmethod
    def moves_rows_only(self, settings: np.ndarray) -> bool:
        """Whether, for a parameter with this row of settings, a sparse gradient leaves the other rows as they are."""


class SGDRule(FusedRule):
    """Gradient descent, with a velocity if it has momentum."""

    name = "sgd"
    momentum: float
    nesterov: bool

    def __init__(self, has_velocity: bool = True) -> None:
        self.has_velocity = has_velocity

    def state(self, shape: Shape, dtype: np.dtype) -> Recipes:
        return {"velocity": initializer("zeros", shape, dtype)} if self.has_velocity else {}

    def kernel_arguments(self) -> tuple[int, float, float, float]:
        if self.has_velocity:
            return c.NESTEROV if self.nesterov else c.MOMENTUM, self.momentum, 0.0, 0.0
        if self.momentum or self.nesterov:
            wanted = "momentum" if self.momentum else "nesterov"
            raise ValueError(
                f"this SGD was made without momentum, so it cannot use {wanted}; make it with momentum > 0"
            )
        return c.PLAIN, 0.0, 0.0, 0.0

    def moves_rows_only(self, settings: np.ndarray) -> bool:
        return not (self.has_velocity or settings[c.L1] or settings[c.L2]) and settings[c.LOW] <= 0 <= settings[c.HIGH]


class AdamRule(FusedRule):
    """Adam, with the decay of AdamW if its group has one."""

    name = "adam"
    beta1: float
    beta2: float
    epsilon: float
    lazy_mode: bool

    def state(self, shape: Shape, dtype: np.dtype) -> Recipes:
        return dict.fromkeys(("moment1", "moment2"), initializer("zeros", shape, dtype))

    def kernel_arguments(self) -> tuple[int, float, float, float]:
        return c.ADAM, self.beta1, self.beta2, self.epsilon

    def moves_rows_only(self, settings: np.ndarray) -> bool:
        return self.lazy_mode
