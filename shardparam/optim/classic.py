"""SGD, Adam and AdamW, with Paddle's formulas."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shardparam.base.dtypes import widened
from shardparam.base.errors import WrongTypeError, check_flag, check_number
from shardparam.optim import columns as c
from shardparam.optim.optimizer import Optimizer, Rate, check_fraction, hyperparameter
from shardparam.optim.state import Slots
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.policies import Clip, Regularizer


class SGD(Optimizer):
    """`u = momentum * u + g`, then `p -= rate * u`, or with Nesterov `p -= rate * (g + momentum * u)`."""

    kind = "sgd"
    momentum = hyperparameter("momentum", check_fraction)
    nesterov = hyperparameter("nesterov", check_flag)

    def __init__(
        self, params: Iterable[Any], learning_rate: Rate, momentum: float = 0.0, nesterov: bool = False,
        weight_decay: float | Regularizer | None = None, grad_clip: Clip | None = None, check_finite: bool = False,
    ) -> None:  # fmt: skip
        self._has_velocity = bool(momentum)
        super().__init__(
            params, learning_rate, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay,
            grad_clip=grad_clip, check_finite=check_finite,
        )  # fmt: skip

    @classmethod
    def slots(cls, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"velocity": widened(dtype), **super().slots(dtype)}

    @property
    def own_slots(self) -> Slots:
        return (SGD if self._has_velocity else Optimizer).slots

    def _rule(self) -> c.Rule:
        if self._has_velocity:
            return c.Rule(c.NESTEROV if self.nesterov else c.MOMENTUM, self.momentum)
        if self.momentum or self.nesterov:
            wanted = "momentum" if self.momentum else "nesterov"
            raise ValueError(
                f"this SGD was made without momentum, so it cannot use {wanted}; make it with momentum > 0"
            )
        return c.Rule(c.PLAIN)

    def _moves_rows_only(self, settings: list[float]) -> bool:
        return not (self._has_velocity or settings[c.L1] or settings[c.L2]) and settings[c.LOW] <= 0 <= settings[c.HIGH]


class Adam(Optimizer):
    """Adam. With `lazy_mode`, a sparse gradient moves only its own rows and their moments."""

    kind = "adam"
    beta1 = hyperparameter("beta1", check_fraction)
    beta2 = hyperparameter("beta2", check_fraction)
    epsilon = hyperparameter("epsilon", functools.partial(check_number, above=0))
    lazy_mode = hyperparameter("lazy_mode", check_flag)

    def __init__(
        self, params: Iterable[Any], learning_rate: Rate = 1e-3, beta1: float = 0.9, beta2: float = 0.999,
        epsilon: float = 1e-8, weight_decay: float | Regularizer | None = None, grad_clip: Clip | None = None,
        lazy_mode: bool = False, check_finite: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=weight_decay,
            grad_clip=grad_clip, lazy_mode=lazy_mode, check_finite=check_finite,
        )  # fmt: skip

    @classmethod
    def slots(cls, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"moment1": widened(dtype), "moment2": widened(dtype), **super().slots(dtype)}

    def _rule(self) -> c.Rule:
        return c.Rule(c.ADAM, self.beta1, self.beta2, self.epsilon)

    def _moves_rows_only(self, settings: list[float]) -> bool:
        return self.lazy_mode


def _check_function(value: Any, what: str) -> Any:
    if value is not None and not callable(value):
        raise WrongTypeError(f"{what} must be a function of a name, not {value!r}")
    return value


class AdamW(Adam):
    """Adam after `p *= 1 - rate * weight_decay`, for the names that `apply_decay_param_fun` accepts."""

    weight_decay = hyperparameter("weight_decay", lambda value, what: check_number(value or 0.0, what, least=0))
    apply_decay_param_fun = hyperparameter("apply_decay_param_fun", _check_function)

    def __init__(
        self, params: Iterable[Any], learning_rate: Rate = 1e-3, beta1: float = 0.9, beta2: float = 0.999,
        epsilon: float = 1e-8, weight_decay: float = 0.01, grad_clip: Clip | None = None, lazy_mode: bool = False,
        apply_decay_param_fun: Callable[[str], bool] | None = None, check_finite: bool = False,
    ) -> None:  # fmt: skip
        _check_function(apply_decay_param_fun, "apply_decay_param_fun")
        super().__init__(params, learning_rate, beta1, beta2, epsilon, weight_decay, grad_clip, lazy_mode, check_finite)
        self.apply_decay_param_fun = apply_decay_param_fun

    def _penalties(self, p: Parameter) -> tuple[Regularizer | None, float]:
        decays = self.apply_decay_param_fun
        return p.regularizer, self.weight_decay if decays is None or decays(p.name) else 0.0
