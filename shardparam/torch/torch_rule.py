"""`optimizer`: a class of `torch.optim`, or any that follows its conventions, as a rule."""

import copy
import inspect
import numbers
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from shardparam.base.dtypes import as_array
from shardparam.base.errors import WrongTypeError, check_flag
from shardparam.init.meta import initializer
from shardparam.layout.boxes import Shape
from shardparam.optim.optimizer import Optimizer
from shardparam.optim.rules.rule import Rule
from shardparam.optim.schedules import Rate
from shardparam.optim.state import Recipes
from shardparam.parameters.policies import Clip
from shardparam.torch.arrays import numpy_dtype, to_torch

_ELEMENTS = (3,)  # the shape on which an elementwise class is tried


class _Slot(NamedTuple):
    """One entry of a tensor's state in PyTorch."""

    key: str
    shape: Shape
    dtype: Any  # PyTorch's, or the type of a Python number
    is_count: bool = False  # it is the number of steps, which an elementwise rule is given and need not store

    @property
    def name(self) -> str:
        name = re.sub(r"\W", "_", self.key, flags=re.ASCII)
        return f"torch_{name}" if name in ("step", "master") or not name[:1].isalpha() else name

    def holding(self, array: np.ndarray) -> Any:
        return self.dtype(array) if isinstance(self.dtype, type) else to_torch(array)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and repr(a) == repr(b))


class TorchRule(Rule):
    """The class's first step makes a tensor's state, as it would by itself. Later ones work on ours, in place."""

    def __init__(self, cls: type, whole: bool, options: dict[str, Any]) -> None:
        self.name, self.whole = "torch_" + re.sub(r"\W", "_", cls.__name__.lower(), flags=re.ASCII), whole
        self.options = re.sub(r" at 0x\w+", "", repr(sorted(options.items())))  # for the ranks to compare
        self._cls, self._options = cls, options
        self._slots: dict[tuple[Shape, np.dtype], list[_Slot]] = {}
        self._optimizer: Any = None

    def _make(self, tensor: Any, rate: float) -> Any:
        return self._cls([tensor], lr=rate, **self._options)

    def _try(self, shape: Shape, dtype: np.dtype) -> list[_Slot]:
        """What state the class keeps for such a tensor, from one step on it."""
        tensor = torch.nn.Parameter(to_torch(np.zeros(shape, dtype)))
        tensor.grad = to_torch(np.ones(shape, dtype))
        optimizer = self._make(tensor, 1e-3)
        before = {key: copy.copy(value) for key, value in self._common(optimizer).items()}
        with torch.random.fork_rng(devices=[]):
            optimizer.step()
        after = self._common(optimizer)
        changed = [key for key in after if key not in before or not _is_same(before[key], after[key])]
        if changed := changed + [key for key in optimizer.state if key is not tensor]:
            raise ValueError(
                f"{self._cls.__name__} keeps {changed[0]!r} for all its tensors together, but each rank updates only "
                "some of them"
            )
        return [self._slot(key, value, shape) for key, value in optimizer.state[tensor].items() if value is not None]

    @staticmethod
    def _common(optimizer: Any) -> dict[str, Any]:
        own = {key: value for key, value in vars(optimizer).items() if isinstance(value, numbers.Number | torch.Tensor)}
        own = {key: value for key, value in own.items() if not isinstance(value, bool)}
        return own | {key: value for key, value in optimizer.param_groups[0].items() if key != "params"}

    def _slot(self, key: str, value: Any, shape: Shape) -> _Slot:
        if type(value) not in (int, float, bool) and not torch.is_tensor(value):
            raise ValueError(f"{self._cls.__name__} keeps {key!r} as {type(value).__name__}, not as a tensor or number")
        is_tensor = isinstance(value, torch.Tensor)
        slot = _Slot(str(key), tuple(value.shape) if is_tensor else (), value.dtype if is_tensor else type(value))
        if self.whole or slot.shape == shape:
            return slot
        if key != "step" or value != 1:
            raise ValueError(f"{self._cls.__name__} keeps {key!r} for a whole tensor, so it needs whole=True")
        return slot._replace(is_count=True)

    def _slots_for(self, shape: Shape, dtype: np.dtype) -> list[_Slot]:
        key = (shape if self.whole else _ELEMENTS, dtype)
        if key not in self._slots:
            self._slots[key] = self._try(*key) if all(key[0]) else []
        return self._slots[key]

    def state(self, shape: Shape, dtype: np.dtype) -> Recipes:
        return {
            slot.name: initializer(0, slot.shape if self.whole else shape, _stored_dtype(slot))
            for slot in self._slots_for(shape, dtype)
            if not slot.is_count
        }

    def update(self, data: np.ndarray, grad: np.ndarray, state: dict[str, np.ndarray], rate: float, step: int) -> None:
        slots = self._slots_for(data.shape, data.dtype)
        with torch.inference_mode(False):
            tensor = torch.nn.Parameter(to_torch(data))
            tensor.grad = to_torch(grad)
            if step == 1 or self._optimizer is None:
                self._optimizer = self._make(tensor, rate or 1e-3)  # some refuse to be made with a rate of 0
            optimizer, counted = self._optimizer, np.array(step - 1)
            optimizer.param_groups[0].update(params=[tensor], lr=rate)
            if step > 1:
                arrays = (counted.astype(_stored_dtype(s)) if s.is_count else state[s.name] for s in slots)
                optimizer.state[tensor] = {slot.key: slot.holding(array) for slot, array in zip(slots, arrays)}
            try:
                optimizer.step()
                kept = {key: value for key, value in optimizer.state[tensor].items() if value is not None}
            finally:
                optimizer.state.clear()
                optimizer.param_groups[0]["params"] = []
        if kept.keys() != {slot.key for slot in slots}:
            raise ValueError(f"{self._cls.__name__} kept {[slot.key for slot in slots]} at first, and now {list(kept)}")
        for target, value in [(data, tensor), *((state[s.name], kept[s.key]) for s in slots if not s.is_count)]:
            if not (isinstance(value, torch.Tensor) and value.data_ptr() == target.ctypes.data):
                target[...] = as_array(value, "the state").reshape(target.shape)


def _stored_dtype(slot: _Slot) -> np.dtype:
    return np.dtype(slot.dtype) if isinstance(slot.dtype, type) else numpy_dtype(slot.dtype, f"the state {slot.key!r}")


def optimizer(
    params: Iterable[Any], cls: Any, learning_rate: Rate, *, whole: bool = True, grad_clip: Clip | None = None,
    **options: Any,
) -> Optimizer:  # fmt: skip
    """Collective over the world: an `sp.optim.Optimizer` that updates by a `torch.optim` class, with sharded state.

    Args:
        params: a `ParameterTuple`, such as that of `sp.from_torch`.
        cls: the class, such as `torch.optim.NAdam`. One that needs a closure, or keeps anything for all its tensors
            together, is refused.
        learning_rate: a number, or a function of the number of steps made so far.
        whole: as for a `Rule`. False is faster, and right only if the class treats each element by itself.
        grad_clip: the clip for parameters that have none of their own.
        **options: the class's own, such as `weight_decay`.
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise WrongTypeError(f"sp.torch.optimizer takes a class such as torch.optim.NAdam, not {cls!r}")
    closure = inspect.signature(cast(Any, cls).step).parameters.get("closure")
    if closure and closure.default is inspect.Parameter.empty:
        raise ValueError(f"{cls.__name__} needs a closure, and so all tensors at once; each rank updates only some")
    if "lr" in options:
        raise WrongTypeError("give the rate as learning_rate, not as lr")
    return Optimizer(params, TorchRule(cls, check_flag(whole, "whole"), options), learning_rate, grad_clip=grad_clip)
