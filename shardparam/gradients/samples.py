"""`Samples`: what a rank's gradients are the mean of."""

from collections.abc import Container
from typing import Any, NamedTuple

from shardparam.base.errors import check_number


class Samples(NamedTuple):
    weight: float | None = None  # without one, all ranks count alike
    passes: int = 0  # after a loop, a digest of its weights, which must be equal along a `partial_grad` axis
    unweighted: str = ""  # why the ranks' weights must be equal, if they must
    fault: Exception | None = None  # why these gradients must not be used. Every rank raises it
    have_left: Container[Any] = ()  # the gradients whose sums were begun early, from the values that they still have


def check_weight(weight: Any) -> float | None:
    return None if weight is None else check_number(weight, "weight, this rank's number of samples,", least=0)
