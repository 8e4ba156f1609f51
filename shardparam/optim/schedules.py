"""Learning rates: schedules, and the rate that an optimizer keeps."""

import functools
import math
from collections.abc import Callable

from shardparam.base.errors import check_integer, check_number

Rate = float | Callable[[int], float]


def warmup_cosine(peak: float, warmup_steps: int, total_steps: int, end: float = 0.0) -> Callable[[int], float]:
    """A schedule that rises in a line from `peak / warmup_steps` to `peak`, and then falls along half a cosine.

    It is `peak` at step `warmup_steps`, counted from 0, and `end` from step `total_steps` on.
    """
    peak, end = check_number(peak, "the peak", least=0), check_number(end, "the end", least=0)
    warmup_steps = check_integer(warmup_steps, "warmup_steps", 0)
    total_steps = check_integer(total_steps, "total_steps, which includes the warm-up,", max(1, warmup_steps))
    return functools.partial(_warmup_cosine, peak, warmup_steps, total_steps, end)


def _warmup_cosine(peak: float, warmup_steps: int, total_steps: int, end: float, step: int) -> float:
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    if step >= total_steps:
        return end
    return end + (peak - end) * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


def _check_rate(rate: Rate) -> Rate:
    return rate if callable(rate) else check_number(rate, "learning_rate", least=0)


class LearningRate:
    """The rate that the optimizer was made with is a setting. A number that is assigned later is state."""

    def __init__(self, given: Rate) -> None:
        self._given = _check_rate(given)
        self._assigned: Rate | None = None
        self._restored: float | None = None

    @property
    def value(self) -> Rate:
        return next(rate for rate in (self._assigned, self._restored, self._given) if rate is not None)

    @property
    def first(self) -> float:
        """That of the first step, as the optimizer was made."""
        return check_number(self._given(0), "the learning rate of step 0") if callable(self._given) else self._given

    def assign(self, rate: Rate) -> None:
        self._assigned = _check_rate(rate)

    def at(self, step: int) -> float:
        rate = self._given if self._assigned is None and self._restored is None else self.value
        return check_number(rate(step), f"the learning rate of step {step}", least=0) if callable(rate) else rate

    @property
    def to_store(self) -> float | None:
        rate = self._restored if self._assigned is None else self._assigned
        return None if callable(rate) else rate

    def restore(self, stored: float | None) -> None:
        """After a load. What this program has assigned wins, and so does a function."""
        self._restored = None if callable(self._given) else stored
