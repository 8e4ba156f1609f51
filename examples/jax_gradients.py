"""A tensor-parallel network whose gradients come from `jax.grad`, under `jit`. Needs `pip install jax`.

shardparam run -n 4 examples/jax_gradients.py
"""

import jax
import numpy as np

import shardparam as sp

mesh = sp.Mesh(dp=-1, tp=2)
dp, tp = mesh["dp"], mesh["tp"]


@jax.jit
@jax.value_and_grad
def loss_and_gradients(values, x, y):
    first, up, down = values
    x = sp.jax.fan_out(jax.numpy.tanh(x @ first), tp)  # each rank uses it for its own hidden units
    prediction = sp.jax.all_reduce(jax.numpy.tanh(x @ up) @ down, tp, grad="same")
    return ((prediction - y) ** 2).mean()


def declare(name, shape, *axes):
    return sp.Parameter(sp.initializer("xavier_uniform", shape), name, layout=mesh.layout(*axes))


params = [declare("first", (4, 16), None, None), declare("up", (16, 33), None, "tp"), declare("down", (33,), "tp")]
optimizer = sp.optim.AdamW(params, learning_rate=0.01)
for step in range(200):
    batch = np.random.default_rng(step).standard_normal((60, 4), np.float32)
    for x in optimizer.accumulate([np.array_split(batch, dp.size)[dp.rank]], weight=len):
        loss, gradients = loss_and_gradients([p.data for p in params], x, np.sin(x[:, 0]))
        for p, gradient in zip(params, gradients):
            p.grad = gradient  # no copy
    optimizer.step()

loss = dp.all_reduce(float(loss) * len(x)) / 60
if sp.world().rank == 0:
    print(f"final loss {loss:.4f}")
