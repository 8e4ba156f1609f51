"""Gradients from `jax.grad`, assigned as they are. Needs `pip install jax`.

shardparam run -n 2 examples/jax_gradients.py
"""

import jax
import numpy as np

import shardparam as sp


@jax.jit
@jax.value_and_grad
def loss_and_gradients(values, x, y):
    hidden, out = values
    return ((jax.numpy.tanh(x @ hidden) @ out - y) ** 2).mean()


world = sp.world()
params = sp.ParameterTuple(
    sp.Parameter(sp.initializer("xavier_uniform", shape), name) for name, shape in [("hidden", (4, 32)), ("out", (32,))]
)
optimizer = sp.optim.AdamW(params, learning_rate=0.02)
for step in range(200):
    batch = np.random.default_rng(step).standard_normal((60, 4), np.float32)
    for x in optimizer.accumulate([np.array_split(batch, world.size)[world.rank]], weight=len):
        loss, gradients = loss_and_gradients([p.data for p in params], x, np.sin(x[:, 0]))
        for p, gradient in zip(params, gradients):
            p.grad = gradient  # no copy
    optimizer.step()

loss = world.all_reduce(float(loss) * len(x)) / 60
if world.rank == 0:
    print(f"final loss {loss:.4f}")
