"""`Optimizer`: a rule, applied to parameters."""

from collections.abc import Iterable
from typing import Any

from shardparam.base.errors import WrongTypeError, check_flag, check_number
from shardparam.layout.placement import Placement
from shardparam.optim.base_optimizer import BaseOptimizer
from shardparam.optim.hyperparameters import GroupSetting
from shardparam.optim.param_group import ParamGroup, state_bytes
from shardparam.optim.rules.rule import Rule, check_rule
from shardparam.optim.schedules import Rate
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.parameters.policies import Clip, L2Decay, Regularizer, check_clip, check_regularizer
from shardparam.parameters.variable import Variable


def _check_decay(value: Any, what: str) -> Regularizer | None:
    """A number means L2."""
    if value is None or isinstance(value, Regularizer):
        return check_regularizer(value, what)
    return L2Decay(check_number(value, what, least=0))


class Optimizer(BaseOptimizer):
    """Trains parameters by a `Rule`, with its state sharded over the ranks.

    Making one is collective over the world: it calls `params.init_data()`. Each setting is also an attribute.

    Args:
        params: a `ParameterTuple`, or a list of parameters.
        rule: an instance of your subclass of `sp.optim.Rule`.
        learning_rate: a number, or a function of the number of steps made so far.
        weight_decay: a regularizer that is added to the gradients; a number means L2.
        grad_clip: the clip for parameters that have none of their own.
        check_finite: whether a gradient that is not finite raises `FloatingPointError`, and changes nothing.
    """

    grad_clip = GroupSetting(check_clip)
    check_finite = GroupSetting(check_flag)
    weight_decay = GroupSetting(_check_decay)

    def __init__(
        self,
        params: Iterable[Any],
        rule: Rule,
        learning_rate: Rate,
        weight_decay: float | Regularizer | None = None,
        grad_clip: Clip | None = None,
        check_finite: bool = False,
    ) -> None:
        check_rule(rule)
        self._start(
            params, rule, learning_rate, weight_decay=weight_decay, grad_clip=grad_clip, check_finite=check_finite
        )

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_rules_setting(name, "rule")
        super().__setattr__(name, value)

    def _start(self, params: Iterable[Any], rule: Rule, learning_rate: Rate, **settings: Any) -> None:
        self.group, self._is_combined = ParamGroup(rule, learning_rate), False
        for name, value in settings.items():
            setattr(self, name, value)
        rule.check_settings()
        params = as_tuple(params)
        with params.members.world.operation:
            self.group.start(params)
        super().__init__(params, [self.group])

    @classmethod
    def _fullest_rule(cls) -> Rule:
        """The rule with the most state that an optimizer of this class may have."""
        raise WrongTypeError(f"the state of a {cls.__name__} depends on its rule; pass the optimizer, not its class")

    @classmethod
    def most_state_bytes(cls, placements: dict[Variable, Placement]) -> dict[Variable, int]:
        """For `summary`."""
        return state_bytes(cls._fullest_rule(), placements)

    @property
    def rule(self) -> Rule:
        return self.group.rule

    @property
    def learning_rate(self) -> Rate:
        """A number, or a function of the number of steps made so far. A number that is assigned is saved as state."""
        return self.group.rate.value

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        self.group.rate.assign(rate)

    @property
    def state(self) -> ParameterTuple:
        """Clones of the trainable parameters that hold this rank's shares of the rule's state, and the step counts."""
        return ParameterTuple(self.group.used_state())

    @property
    def dormant_state(self) -> list[Parameter]:
        """That of the frozen parameters, which a checkpoint holds only if they were trained before."""
        return self.group.dormant_state()

    def join_combined(self) -> ParamGroup:
        """Hands its group to a `Combined`, after which it cannot be stepped alone."""
        self._is_combined = True
        return self.group

    def _check_alone(self) -> None:
        if self._is_combined:
            raise RuntimeError(
                f"this {type(self).__name__} is a member of a Combined, which has one norm and one loop for all its "
                "members; call step() and accumulate() on the Combined"
            )
