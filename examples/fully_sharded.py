"""Fully sharded training (ZeRO-3): a layer is whole only while it is used.

shardparam run -n 3 examples/fully_sharded.py
"""

import numpy as np

import shardparam as sp

WIDTH, BATCH = 64, 100

mesh = sp.Mesh(dp=-1)
dp = mesh["dp"]
weights = [
    sp.Parameter(sp.initializer("xavier_normal", (WIDTH, WIDTH)), f"layer{k}", layout=mesh.layout("dp", None))
    for k in range(4)
]
layers = [sp.ParameterTuple([weight]) for weight in weights]
optimizer = sp.optim.AdamW(weights, learning_rate=0.003)


def backward(x):
    """Make the gradients of the mean loss over `x`, and return its summed loss."""
    activations = [x]
    for layer in layers:
        with layer.gathered("dp"):
            activations.append(np.tanh(activations[-1] @ layer[0].data))
    error = activations[-1] - np.tanh(x) / 2
    delta = error / max(1, len(x))
    for k in reversed(range(len(layers))):
        with layers[k].gathered("dp"):
            delta = delta * (1 - activations[k + 1] ** 2)
            weights[k].grad = activations[k].T @ delta
            delta = delta @ weights[k].data.T
    return float(np.sum(error**2))


for step in range(100):
    batch = np.random.default_rng(step).standard_normal((BATCH, WIDTH), np.float32)
    micro_batches = np.array_split(batch, 2 * dp.size)[dp.rank :: dp.size]  # two for each rank, of unequal sizes
    loss = sum(backward(x) for x in optimizer.accumulate(micro_batches, weight=len))
    optimizer.step()
    loss = dp.all_reduce(loss) / batch.size
    if dp.rank == 0 and step % 33 == 0:
        print(f"step {step:2}  loss {loss:.4f}")
