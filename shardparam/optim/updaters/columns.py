"""The tables that the optimizers hand to their kernels."""

PLAIN, MOMENTUM, NESTEROV, ADAM = range(4)  # the fused rules
# A row of float64 settings per parameter. Those from SCALE on change from step to step.
RATE, L1, L2, DECAY, LOW, HIGH, SCALE, STEP = range(8)
SETTINGS = 8
# A row of int64 per segment: its length, its parameter, and the addresses of its data, its master and its state.
COUNT, PARAMETER, DATA, MASTER, STATE = range(5)
