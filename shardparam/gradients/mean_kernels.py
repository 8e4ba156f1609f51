"""The kernel that keeps a running mean."""

from typing import Any

from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import load, pointer, wide, wide_pointer


@Kernel
def blend(like: Any, mean_at: int, term_at: int, count: int, keep: float, take: float) -> None:
    """`mean = keep * mean + take * term`, in wide floats. With nothing to keep, the old mean is not even read."""
    mean, term, a, b = wide_pointer(like, mean_at), pointer(like, term_at), wide(like, keep), wide(like, take)
    if keep:
        for i in range(count):
            mean[i] = a * mean[i] + b * load(term, i)
    else:
        for i in range(count):
            mean[i] = load(term, i)
