"""SGD, Adam and AdamW."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from shardparam.base.errors import WrongTypeError, check_flag, check_number
from shardparam.optim.fused import AdamRule, SGDRule
from shardparam.optim.optimizer import Optimizer
from shardparam.optim.rule import Rule, hyperparameter
from shardparam.optim.schedules import Rate
from shardparam.parameters.policies import Clip, Regularizer

_check_fraction = functools.partial(check_number, least=0, below=1)


class SGD(Optimizer):
    """`u = momentum * u + g`, then `p -= rate * u`, or with Nesterov `p -= rate * (g + momentum * u)`."""

    momentum = hyperparameter(_check_fraction, "rule")
    nesterov = hyperparameter(check_flag, "rule")

    def __init__(
        self, params: Iterable[Any], learning_rate: Rate, momentum: float = 0.0, nesterov: bool = False,
        weight_decay: float | Regularizer | None = None, grad_clip: Clip | None = None, check_finite: bool = False,
    ) -> None:  # fmt: skip
        self._start(
            params, SGDRule(bool(momentum)), learning_rate, momentum=momentum, nesterov=nesterov,
            weight_decay=weight_decay, grad_clip=grad_clip, check_finite=check_finite,
        )  # fmt: skip

    @classmethod
    def _fullest_rule(cls) -> Rule:
        return SGDRule()


class Adam(Optimizer):
    """Adam. With `lazy_mode`, a sparse gradient moves only its own rows and their moments."""

    beta1 = hyperparameter(_check_fraction, "rule")
    beta2 = hyperparameter(_check_fraction, "rule")
    epsilon = hyperparameter(functools.partial(check_number, above=0), "rule")
    lazy_mode = hyperparameter(check_flag, "rule")

    def __init__(
        self, params: Iterable[Any], learning_rate: Rate = 1e-3, beta1: float = 0.9, beta2: float = 0.999,
        epsilon: float = 1e-8, weight_decay: float | Regularizer | None = None, grad_clip: Clip | None = None,
        lazy_mode: bool = False, check_finite: bool = False,
    ) -> None:  # fmt: skip
        self._start(
            params, AdamRule(), learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=weight_decay,
            grad_clip=grad_clip, lazy_mode=lazy_mode, check_finite=check_finite,
        )  # fmt: skip

    @classmethod
    def _fullest_rule(cls) -> Rule:
        return AdamRule()


def _check_function(value: Any, what: str) -> Any:
    if value is not None and not callable(value):
        raise WrongTypeError(f"{what} must be a function of a name, not {value!r}")
    return value


class AdamW(Adam):
    """Adam after `p *= 1 - rate * weight_decay`, for the names that `apply_decay_param_fun` accepts."""

    weight_decay = hyperparameter(lambda value, what: check_number(value or 0.0, what, least=0), "_part")
    apply_decay_param_fun = hyperparameter(_check_function, "_part")

    def __init__(
        self, params: Iterable[Any], learning_rate: Rate = 1e-3, beta1: float = 0.9, beta2: float = 0.999,
        epsilon: float = 1e-8, weight_decay: float = 0.01, grad_clip: Clip | None = None, lazy_mode: bool = False,
        apply_decay_param_fun: Callable[[str], bool] | None = None, check_finite: bool = False,
    ) -> None:  # fmt: skip
        _check_function(apply_decay_param_fun, "apply_decay_param_fun")
        super().__init__(params, learning_rate, beta1, beta2, epsilon, weight_decay, grad_clip, lazy_mode, check_finite)
        self.apply_decay_param_fun = apply_decay_param_fun
