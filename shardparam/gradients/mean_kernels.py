"""The kernel that keeps a running mean."""

from typing import Any

import numpy as np

from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import load, pointer, wide, wide_pointer


@Kernel
def blend(
    like: Any, first: int, last: int, means: np.ndarray, terms: np.ndarray, sizes: np.ndarray, before: np.ndarray,
    samples: np.ndarray,
) -> None:  # fmt: skip
    """Bring terms of so many `samples` into wide means of so many `before`. A mean of none is not even read."""
    for t in range(first, last):
        mean, term = wide_pointer(like, means[t]), pointer(like, terms[t])
        keep, take = wide(like, before[t] / (before[t] + samples[t])), wide(like, samples[t] / (before[t] + samples[t]))
        if before[t]:
            for i in range(sizes[t]):
                mean[i] = keep * mean[i] + take * load(term, i)
        else:
            for i in range(sizes[t]):
                mean[i] = load(term, i)
