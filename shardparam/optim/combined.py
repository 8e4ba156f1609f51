"""`Combined`: several optimizers as one."""

from collections.abc import Iterable
from typing import Any

from shardparam.base.errors import WrongTypeError
from shardparam.optim.base_optimizer import BaseOptimizer
from shardparam.optim.hyperparameters import Setting
from shardparam.optim.optimizer import Optimizer
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.policies import Clip, check_clip


class Combined(BaseOptimizer):
    """One optimizer over the disjoint parameters of several: one `accumulate`, `step`, global norm and checkpoint.

    Args:
        optimizers: its members, which keep their own rules, rates and settings, and can no longer be stepped alone.
        grad_clip: the clip for parameters that have none of their own, and none from their optimizer.
    """

    grad_clip = Setting(check_clip)

    def __init__(self, optimizers: Iterable[Optimizer], grad_clip: Clip | None = None) -> None:
        self.grad_clip = grad_clip
        self.optimizers = tuple(optimizers) if isinstance(optimizers, Iterable) else ()
        if not self.optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in self.optimizers):
            raise WrongTypeError(f"Combined takes a list of optimizers such as sp.optim.AdamW, not {optimizers!r}")
        seen: dict[Any, int] = {}
        for number, optimizer in enumerate(self.optimizers):
            for p in optimizer.params.members.parameters:
                if seen.setdefault(p, number) != number:
                    raise ValueError(
                        f"{p.name!r} is in optimizers {seen[p]} and {number} of a Combined, and would be updated "
                        "twice; divide the parameters with params.select"
                    )
        params = ParameterTuple(v for optimizer in self.optimizers for v in optimizer.params)
        super().__init__(params, [optimizer.join_combined() for optimizer in self.optimizers])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("learning_rate", "weight_decay", "check_finite"):  # which would otherwise do nothing, silently
            raise AttributeError(f"each optimizer of a Combined has its own {name}; set optimizers[k].{name}")
        self._refuse_rules_setting(name, "optimizers[k].rule")
        super().__setattr__(name, value)
