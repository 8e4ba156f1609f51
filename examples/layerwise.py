"""`layerwise_parallel`: every rank owns its copy, here the head for its own task on a shared body.

shardparam run -n 3 examples/layerwise.py
"""

import numpy as np

import shardparam as sp

world = sp.world()
body = sp.Parameter(sp.initializer("xavier_uniform", (4, 8)), "body")
head = sp.Parameter(sp.initializer("xavier_uniform", (8, 1)), "head", layerwise_parallel=True)
optimizer = sp.optim.Adam([body, head], learning_rate=0.05)

rng = np.random.default_rng(world.rank)
for _ in range(300):
    x = rng.standard_normal((32, 4))
    h = x @ body.data
    error = (h @ head.data - (world.rank + 1) * x[:, :1]) / len(x)  # rank r learns to multiply by r + 1
    head.grad, body.grad = h.T @ error, x.T @ error @ head.data.T
    optimizer.step()  # averages the body's gradient, and leaves the head's alone

optimizer.params.check_replicas()
factors = world.all_gather((body.data @ head.data)[0])
if world.rank == 0:
    print("each rank's factor:", " ".join(f"{factor:.1f}" for factor in factors))
