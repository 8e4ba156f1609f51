"""The tables that the optimizers hand to their kernels."""

from typing import NamedTuple

import numpy as np

PLAIN, MOMENTUM, NESTEROV, ADAM = range(4)  # rules
# A row of float64 settings per parameter. The last three change from step to step.
RATE, L1, L2, DECAY, LOW, HIGH, SCALE, CORRECTION1, CORRECTION2 = range(9)
# A row of int64 per segment: its length, its parameter, and the addresses of its data and state.
COUNT, PARAMETER, DATA, FIRST, SECOND, MASTER = range(6)

NEUTRAL = (1.0, 0.0, 0.0, 0.0, -np.inf, np.inf, 1.0, 1.0, 1.0)


class Rule(NamedTuple):
    kind: int
    beta1: float = 0.0  # also SGD's momentum
    beta2: float = 0.0
    epsilon: float = 0.0
