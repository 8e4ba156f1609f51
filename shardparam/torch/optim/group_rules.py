"""The rule for one parameter group of a `torch.optim` optimizer: a kernel of ours if one fits, or the class itself."""

import contextlib
import inspect
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from shardparam.layout.boxes import Shape
from shardparam.optim.rules.fused import AdamRule, SGDRule
from shardparam.optim.updaters import columns as c
from shardparam.parameters.policies import L2Decay
from shardparam.torch.optim.torch_rule import TorchRule
from shardparam.torch.optim.trials import Slot

# The options that only choose how PyTorch computes.
_IMPLEMENTATION = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_FLOATS = {4: torch.float32, 8: torch.float64}  # by their size


def _l2(options: dict[str, Any]) -> L2Decay | None:
    return L2Decay(float(options["weight_decay"])) if options["weight_decay"] else None


class _SGD(SGDRule):
    """`torch.optim.SGD` on our kernel."""

    def follow(self, options: dict[str, Any]) -> dict[str, Any]:
        """Takes a group's present options, and returns those that are for our own group."""
        self.momentum, self.nesterov = float(options["momentum"]), bool(options["nesterov"])
        return {"weight_decay": _l2(options)}

    def kernel_arguments(self) -> tuple[int, float, float, float]:
        """Without momentum PyTorch leaves the buffer alone."""
        return super().kernel_arguments() if self.momentum else (c.PLAIN, 0.0, 0.0, 0.0)

    def slots(self, shape: Shape, dtype: np.dtype) -> list[Slot]:
        return [
            Slot("momentum_buffer", shape, _FLOATS[dtype.itemsize], own_name=name) for name in self.state(shape, dtype)
        ]


class _Adam(AdamRule):
    """`torch.optim.Adam` and `AdamW` on our kernel."""

    lazy_mode = False

    def __init__(self, is_adamw: bool) -> None:
        self._is_adamw = is_adamw

    def follow(self, options: dict[str, Any]) -> dict[str, Any]:
        """Takes a group's present options, and returns those that are for our own group."""
        self.beta1, self.beta2 = map(float, options["betas"])
        self.epsilon = float(options["eps"])
        is_decoupled = options.get("decoupled_weight_decay", self._is_adamw)
        return {"weight_decay": float(options["weight_decay"]) if is_decoupled else _l2(options)}

    def slots(self, shape: Shape, dtype: np.dtype) -> list[Slot]:
        wide = _FLOATS[dtype.itemsize]
        moments = Slot("exp_avg", shape, wide, own_name="moment1"), Slot("exp_avg_sq", shape, wide, own_name="moment2")
        return [Slot("step", (), torch.float32, is_count=True), *moments]


GroupRule = _SGD | _Adam | TorchRule


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings, as the rules take them."""
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    return options | {key: value for key, value in _IMPLEMENTATION.items() if key in options}


def switches(options: dict[str, Any]) -> frozenset[str]:
    """The options that are on. While these stay the same, so do a group's rule and the kinds of its state."""
    return frozenset(key for key, value in options.items() if key != "lr" and not _is_off(value))


def _is_off(value: Any) -> bool:
    return value is None or (isinstance(value, int | float) and not value)


def rule_for(optimizer: Any, cls: Any, number: int, options: dict[str, Any], whole: bool | None) -> GroupRule:
    """For the group of this number, in an optimizer that was of this class, if the group had these options."""
    on = switches(options)
    if cls is torch.optim.SGD and not on & {"dampening", "maximize"}:
        return _SGD(has_velocity="momentum" in on)
    if cls in (torch.optim.Adam, torch.optim.AdamW) and not on & {"amsgrad", "maximize"}:
        return _Adam(cls is torch.optim.AdamW)
    if whole is None and not cls.__module__.startswith("torch.optim."):
        whole = True  # a trial cannot prove that a stranger's class is elementwise
    return TorchRule(cls, _Twins(optimizer, cls, number, options).make, options, whole)


class _Twins:
    """Makes optimizers that have the attributes of the program's, and other tensors in one of its groups."""

    def __init__(self, optimizer: Any, cls: Any, number: int, options: dict[str, Any]) -> None:
        self._cls, self._number, self._options = cls, number, options
        self._attributes = {key: value for key, value in vars(optimizer).items() if key not in ("state", "sharded")}
        accepted = inspect.signature(cls).parameters
        self._arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
        self._makes_state_at_once = False
        with contextlib.suppress(Exception):  # its constructor may take more than its groups have
            self._makes_state_at_once = bool(self._constructed([torch.nn.Parameter(torch.ones(2, 2))]).state)

    def _constructed(self, tensors: list[Any]) -> Any:
        return self._cls([self._options | {"params": tensors}], **self._arguments)

    def make(self, tensors: list[Any]) -> Any:
        groups: list[dict[str, Any]] = [
            options_of(group) | {"params": []} for group in self._attributes["param_groups"]
        ]
        groups[self._number : self._number + 1] = [self._options | {"params": tensors}]
        state = self._constructed(tensors).state if self._makes_state_at_once else defaultdict(dict)
        hooks: dict[str, Any] = {key: {} for key in self._attributes if key.endswith("_hooks")}
        twin = object.__new__(self._cls)
        vars(twin).update(self._attributes, **hooks, param_groups=groups, state=state)
        return twin
