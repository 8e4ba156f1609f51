"""SGD, Adam and AdamW."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from shardparam.base.errors import WrongTypeError, check_flag, check_number
from shardparam.optim.hyperparameters import GroupSetting, RuleSetting
from shardparam.optim.optimizer import Optimizer
from shardparam.optim.rules.fused import AdamRule, SGDRule
from shardparam.optim.rules.rule import Rule
from shardparam.optim.schedules import Rate
from shardparam.parameters.policies import Clip, Regularizer

_check_fraction = functools.partial(check_number, least=0, below=1)


class SGD(Optimizer):
    """`u = momentum * u + g`, then `p -= rate * u`, or with Nesterov `p -= rate * (g + momentum * u)`.

    Args:
        params: a `ParameterTuple`, or a list of parameters.
        learning_rate: a number, or a function of the number of steps made so far.
        momentum: how much of the velocity each step keeps.
        nesterov: whether to look one step ahead.
        weight_decay: a regularizer that is added to the gradients; a number means L2.
        grad_clip: the clip for parameters that have none of their own.
        check_finite: whether a gradient that is not finite raises `FloatingPointError`, and changes nothing.
    """

    momentum = RuleSetting(_check_fraction)
    nesterov = RuleSetting(check_flag)

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Rate,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float | Regularizer | None = None,
        grad_clip: Clip | None = None,
        check_finite: bool = False,
    ) -> None:
        self._start(
            params,
            SGDRule(bool(momentum)),
            learning_rate,
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
            check_finite=check_finite,
        )

    @classmethod
    def _fullest_rule(cls) -> Rule:
        return SGDRule()


class Adam(Optimizer):
    """Adam, with its state sharded over the ranks. Making one is collective over the world.

    Args:
        params: a `ParameterTuple`, or a list of parameters.
        learning_rate: a number, or a function of the number of steps made so far.
        beta1, beta2: how much of the mean gradient, and of its mean square, each step keeps.
        epsilon: is added to the root of the mean square.
        weight_decay: a regularizer that is added to the gradients; a number means L2.
        lazy_mode: whether a sparse gradient moves only its own rows and their moments.
        grad_clip: the clip for parameters that have none of their own.
        check_finite: whether a gradient that is not finite raises `FloatingPointError`, and changes nothing.
    """

    beta1 = RuleSetting(_check_fraction)
    beta2 = RuleSetting(_check_fraction)
    epsilon = RuleSetting(functools.partial(check_number, above=0))
    lazy_mode = RuleSetting(check_flag)

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Rate = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float | Regularizer | None = None,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        check_finite: bool = False,
    ) -> None:
        self._start(
            params,
            AdamRule(),
            learning_rate,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
            lazy_mode=lazy_mode,
            check_finite=check_finite,
        )

    @classmethod
    def _fullest_rule(cls) -> Rule:
        return AdamRule()


def _check_function(value: Any, what: str) -> Any:
    if value is not None and not callable(value):
        raise WrongTypeError(f"{what} must be a function of a name, not {value!r}")
    return value


class AdamW(Adam):
    """Adam after `p *= 1 - rate * weight_decay`. Making one is collective over the world.

    Args:
        params: a `ParameterTuple`, or a list of parameters.
        learning_rate: a number, or a function of the number of steps made so far.
        beta1, beta2: how much of the mean gradient, and of its mean square, each step keeps.
        epsilon: is added to the root of the mean square.
        weight_decay: the number in that formula.
        apply_decay_param_fun: a function that says, from a parameter's name, whether it decays.
        lazy_mode: whether a sparse gradient moves only its own rows and their moments.
        grad_clip: the clip for parameters that have none of their own.
        check_finite: whether a gradient that is not finite raises `FloatingPointError`, and changes nothing.
    """

    weight_decay = GroupSetting(lambda value, what: check_number(value or 0.0, what, least=0))
    apply_decay_param_fun = GroupSetting(_check_function)

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Rate = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        check_finite: bool = False,
    ) -> None:
        _check_function(apply_decay_param_fun, "apply_decay_param_fun")
        super().__init__(params, learning_rate, beta1, beta2, epsilon, weight_decay, grad_clip, lazy_mode, check_finite)
        self.apply_decay_param_fun = apply_decay_param_fun
