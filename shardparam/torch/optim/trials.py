"""Small trials that find what state a `torch.optim` class keeps, and whether it can be applied piece by piece."""

import copy
import inspect
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from shardparam.layout.boxes import Shape
from shardparam.torch.arrays import numpy_dtype, to_torch

Make = Callable[[list[Any]], Any]  # gives an optimizer of the class, for these tensors alone
_MATRIX, _STEPS = (5, 3), 3


class Slot(NamedTuple):
    """One entry of a tensor's state in PyTorch."""

    key: str
    shape: Shape
    dtype: Any  # PyTorch's, or the type of a Python number
    is_count: bool = False  # it is the number of steps, which shardparam keeps anyway
    own_name: str = ""  # in a rule of ours, which has names of its own

    @property
    def name(self) -> str:
        """In a checkpoint."""
        name = self.own_name or re.sub(r"\W", "_", self.key, flags=re.ASCII)
        return f"torch_{name}" if name in ("step", "master") or not name[:1].isalpha() else name

    @property
    def stored_dtype(self) -> np.dtype:
        return (
            np.dtype(self.dtype) if isinstance(self.dtype, type) else numpy_dtype(self.dtype, f"the state {self.key!r}")
        )

    def holding(self, array: np.ndarray) -> Any:
        """As PyTorch keeps it, in the same memory."""
        return self.dtype(array) if isinstance(self.dtype, type) else to_torch(array)


def run_step(optimizer: Any) -> None:
    """Without PyTorch's wrapper, which would call the program's global step hooks."""
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def check_class(cls: Any) -> None:
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure and closure.default is inspect.Parameter.empty:
        raise ValueError(f"{cls.__name__} needs a closure, and so all tensors at once; each rank updates only some")


def _common(optimizer: Any) -> dict[str, Any]:
    """What an optimizer keeps for all its tensors together."""
    own = {key: value for key, value in vars(optimizer).items() if isinstance(value, numbers.Number | torch.Tensor)}
    own = {key: value for key, value in own.items() if not isinstance(value, bool)}
    group = next(group for group in optimizer.param_groups if group["params"])
    return own | {key: value for key, value in group.items() if key != "params"}


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and repr(a) == repr(b))


def find_slots(make: Make, shape: Shape, dtype: np.dtype) -> list[Slot]:
    """What state the class keeps for such a tensor, from one step on it."""
    tensor = torch.nn.Parameter(to_torch(np.zeros(shape, dtype)))
    tensor.grad = to_torch(np.ones(shape, dtype))
    optimizer = make([tensor])
    name, before = type(optimizer).__name__, {key: copy.copy(value) for key, value in _common(optimizer).items()}
    with torch.random.fork_rng(devices=[]):
        run_step(optimizer)
    after = _common(optimizer)
    changed = [key for key in after if key not in before or not _is_same(before[key], after[key])]
    if changed := changed + [key for key in optimizer.state if key is not tensor]:
        raise ValueError(f"{name} keeps {changed[0]!r} for all its tensors together, but each rank updates only some")
    slots = []
    for key, value in optimizer.state[tensor].items():
        if isinstance(value, torch.Tensor):
            slots.append(Slot(str(key), tuple(value.shape), value.dtype))
        elif type(value) in (int, float, bool):
            slots.append(Slot(str(key), (), type(value)))
        elif value is not None:
            raise ValueError(f"{name} keeps {key!r} as {type(value).__name__}, not as a tensor or number")
    return slots


def _train(make: Make, *histories: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    """Each history is a tensor's first values, and then its gradients. Returns the first's values and scalar state."""
    tensors = [torch.nn.Parameter(to_torch(history[0].copy())) for history in histories]
    optimizer = make(tensors)
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            group["lr"] = 0.1  # a warm-up may begin at 0
    with torch.random.fork_rng(devices=[]):
        for step in range(1, _STEPS + 1):
            torch.default_generator.manual_seed(step)
            for tensor, history in zip(tensors, histories):
                tensor.grad = to_torch(history[step].copy())
            run_step(optimizer)
    state = {key: value for key, value in optimizer.state[tensors[0]].items() if value is not None}
    return tensors[0].detach().numpy(), {key: float(value) for key, value in state.items() if not np.ndim(value)}


def _history(seed: int, scale: float) -> np.ndarray:
    return scale * np.random.default_rng(seed).standard_normal((1 + _STEPS, *_MATRIX))


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a.reshape(-1), b.reshape(-1), rtol=1e-9, atol=1e-12, equal_nan=True)


def couples_tensors(make: Make) -> bool:
    """Whether a tensor's update depends on the others, as through a global norm."""
    first = _history(0, 1.0)
    return not _are_close(_train(make, first)[0], _train(make, first, _history(1, 100.0))[0])


def is_elementwise(make: Make) -> bool:
    """Whether a matrix gets the same updates as flat pieces of it, with state of their shapes or equal numbers."""
    whole = _history(0, 3.0)
    values, scalars = _train(make, whole)
    try:
        pieces = [_train(make, piece) for piece in np.split(whole.reshape(len(whole), -1), [4], axis=1)]
    except Exception:  # it takes only matrices
        return False
    is_shaped_alike = all(slot.shape in (_MATRIX, ()) for slot in find_slots(make, _MATRIX, whole.dtype))
    joined = np.concatenate([piece for piece, _ in pieces])
    return is_shaped_alike and _are_close(values, joined) and all(its == scalars for _, its in pieces)
