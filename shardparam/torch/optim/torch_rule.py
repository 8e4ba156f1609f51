"""`TorchRule`: a class of `torch.optim`, or any that follows its conventions, as a rule."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from shardparam.base.dtypes import as_array, widened
from shardparam.base.errors import WrongTypeError, check_flag
from shardparam.init.meta import initializer
from shardparam.layout.boxes import Shape
from shardparam.optim.optimizer import Optimizer
from shardparam.optim.rules.rule import Rule
from shardparam.optim.schedules import LearningRate, Rate
from shardparam.optim.state import Recipes
from shardparam.parameters.policies import Clip
from shardparam.torch.arrays import to_torch
from shardparam.torch.optim import trials
from shardparam.torch.optim.trials import Make, Slot

_ELEMENTS = (3,)  # the shape on which an elementwise class is tried


def _describe(options: dict[str, Any]) -> str:
    return re.sub(r" at 0x\w+", "", repr(sorted(options.items())))


class TorchRule(Rule):
    """The class's first step makes a tensor's state, as it would by itself. Later ones work on ours, in place."""

    def __init__(self, cls: type, make: Make, options: dict[str, Any], whole: bool | None) -> None:
        """With `whole=None`, a class that treats each element by itself is applied to runs of elements."""
        self.name = "torch_" + re.sub(r"\W", "_", cls.__name__.lower(), flags=re.ASCII)
        self.options = _describe(options)  # for the ranks to compare
        self._title, self._make, self._options = cls.__name__, make, dict[str, Any]()
        self._slots: dict[tuple[Shape, np.dtype], list[Slot]] = {}
        self._optimizer: Any = None
        self._group: dict[str, Any] = {}  # the one of its parameter groups that we fill
        self.whole = self._choose_whole(whole)

    def _choose_whole(self, whole: bool | None) -> bool:
        try:
            is_coupled, is_elementwise = (
                trials.couples_tensors(self._make),
                not whole and trials.is_elementwise(self._make),
            )
        except Exception as error:
            if whole is False:
                raise ValueError(
                    f"{self._title} fails on a small matrix ({error!r}), so it needs whole=True"
                ) from error
            return True  # each of its real shapes is tried later
        if is_coupled:
            raise ValueError(
                f"{self._title}'s update of one tensor depends on the others, as through a global norm, but each rank "
                "updates only some; switch that off, and clip before the step"
            )
        if whole is False and not is_elementwise:
            raise ValueError(f"{self._title} does not treat each element by itself, so it needs whole=True")
        return not is_elementwise

    def follow(self, options: dict[str, Any]) -> dict[str, Any]:
        """Takes a parameter group's present options. Returns those that are left for our own group: none."""
        self._options = {key: value for key, value in options.items() if key != "lr"}
        self.options = _describe(self._options)
        return {}

    def slots(self, shape: Shape, dtype: np.dtype) -> list[Slot]:
        """PyTorch's state for a tensor of this shape and of this wide dtype."""
        tried = shape if self.whole else _ELEMENTS
        if (tried, dtype) not in self._slots:
            self._slots[tried, dtype] = trials.find_slots(self._make, tried, dtype) if all(tried) else []
        found = self._slots[tried, dtype]
        if self.whole:
            return found
        return [s._replace(shape=shape) if s.shape else s._replace(is_count=s.key == "step") for s in found]

    def state(self, shape: Shape, dtype: np.dtype) -> Recipes:
        if self.whole:
            return {slot.name: initializer(0, slot.shape, slot.stored_dtype) for slot in self.slots(shape, dtype)}
        return {
            slot.name: initializer(0, shape, slot.stored_dtype) for slot in self.slots(_ELEMENTS, dtype) if slot.shape
        }

    def scalar_state(self, dtype: np.dtype) -> Recipes:
        slots = [] if self.whole else self.slots(_ELEMENTS, widened(dtype))
        return {slot.name: initializer(0, (), slot.stored_dtype) for slot in slots if not (slot.shape or slot.is_count)}

    def update(self, data: np.ndarray, grad: np.ndarray, state: dict[str, np.ndarray], rate: float, step: int) -> None:
        slots = self.slots(data.shape, data.dtype)
        with torch.inference_mode(False):
            tensor = torch.nn.Parameter(to_torch(data))
            tensor.grad = to_torch(grad)
            if step == 1 or self._optimizer is None:  # some classes make their state when they are made
                self._optimizer = self._make([tensor])
                self._group = next(group for group in self._optimizer.param_groups if group["params"])
            optimizer, group, counted = self._optimizer, self._group, np.array(step - 1)
            group.update(self._options, params=[tensor], lr=None if group.get("lr") is None else rate)
            if step > 1:
                arrays = (counted.astype(slot.stored_dtype) if slot.is_count else state[slot.name] for slot in slots)
                optimizer.state[tensor] = {slot.key: slot.holding(array) for slot, array in zip(slots, arrays)}
            try:
                trials.run_step(optimizer)
                kept = {key: value for key, value in optimizer.state[tensor].items() if value is not None}
            finally:
                optimizer.state.clear()
                group["params"] = []
        if kept.keys() != {slot.key for slot in slots}:
            raise ValueError(f"{self._title} kept {[slot.key for slot in slots]} at first, and now {list(kept)}")
        for target, value in [(data, tensor), *((state[s.name], kept[s.key]) for s in slots if not s.is_count)]:
            if not (isinstance(value, torch.Tensor) and value.data_ptr() == target.ctypes.data):
                target[...] = as_array(value, "the state").reshape(target.shape)


def optimizer(
    params: Iterable[Any],
    cls: Any,
    learning_rate: Rate,
    *,
    whole: bool = True,
    grad_clip: Clip | None = None,
    **options: Any,
) -> Optimizer:
    """Collective over the world: an `sp.optim.Optimizer` that updates by a `torch.optim` class, with sharded state.

    Args:
        params: a `ParameterTuple`, such as that of `sp.from_torch`.
        cls: the class, such as `torch.optim.NAdam`. One that needs a closure, or keeps anything for all its tensors
            together, is refused.
        learning_rate: a number, or a function of the number of steps made so far.
        whole: as for a `Rule`. False is faster, and is refused unless the class treats each element by itself.
        grad_clip: the clip for parameters that have none of their own.
        **options: the class's own, such as `weight_decay`.
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise WrongTypeError(f"sp.torch.optimizer takes a class such as torch.optim.NAdam, not {cls!r}")
    trials.check_class(cls)
    if "lr" in options:
        raise WrongTypeError("give the rate as learning_rate, not as lr")
    # A class may remember the rate that it is made with, and some refuse one of 0.
    first = LearningRate(learning_rate).first or 1e-3
    rule = TorchRule(cls, lambda tensors: cls(tensors, lr=first, **options), options, check_flag(whole, "whole"))
    return Optimizer(params, rule, learning_rate, grad_clip=grad_clip)
