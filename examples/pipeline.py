"""A pipeline: each stage holds some layers, and the first and the last share the embedding.

shardparam run -n 4 examples/pipeline.py --stages 2
"""

import argparse

import numpy as np

import shardparam as sp

WORDS, WIDTH, LAYERS, BATCH, MICRO_BATCHES = 50, 32, 6, 100, 3

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--stages", type=int, default=1, help="ranks that split the layers; the rest split the batch")
parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
parser.add_argument("--checkpoint", metavar="DIR", help="resume from here, and save here at the end")
args = parser.parse_args()

mesh = sp.Mesh(dp=-1, pp=args.stages)
dp, pp = mesh["dp"], mesh["pp"]
is_first, is_last = pp.rank == 0, pp.rank == pp.size - 1


def declare(name, shape, stages, **options):
    layout = mesh.at(pp=stages).layout(None, None)
    return sp.Parameter(sp.initializer("xavier_normal", shape), name, layout=layout, **options)


# Every rank declares every parameter, so one optimizer, norm and checkpoint cover all the stages.
embedding = declare("embedding", (WORDS, WIDTH), (0, -1), partial_grad=("pp",))
layers = [declare(f"layer{k}", (WIDTH, WIDTH), k * pp.size // LAYERS) for k in range(LAYERS)]
mine = [layer for layer in layers if layer.is_local]
optimizer = sp.optim.AdamW([embedding, *layers], 0.005, grad_clip=sp.ClipGradByGlobalNorm(1.0))


def forward(words):
    activations = [embedding.data[words] if is_first else pp.recv(pp.rank - 1)]
    for layer in mine:
        activations.append(activations[-1] + np.tanh(activations[-1] @ layer.data))
    if not is_last:
        pp.send(activations[-1], pp.rank + 1)
    return words, activations


def backward(words, activations):
    """Make the gradients of the mean loss. The last stage returns the summed loss."""
    loss = 0.0
    if is_last:
        exponentials = np.exp(activations[-1] @ embedding.data.T)
        chances, targets = exponentials / exponentials.sum(1, keepdims=True), np.eye(WORDS)[(7 * words + 1) % WORDS]
        loss, error = -np.log(chances[targets > 0]).sum(dtype=float), (chances - targets) / max(1, len(words))
        embedding.accumulate_grad(error.T @ activations[-1])
    delta = error @ embedding.data if is_last else pp.recv(pp.rank + 1)
    for layer, before, after in reversed(list(zip(mine, activations, activations[1:]))):
        inner = delta * (1 - (after - before) ** 2)
        layer.grad, delta = before.T @ inner, delta + inner @ layer.data.T
    if is_first:
        embedding.accumulate_grad(sp.SelectedRows(words, delta))
    else:
        pp.send(delta, pp.rank - 1)
    return loss


if args.checkpoint and sp.checkpoint_exists(args.checkpoint):
    sp.load(args.checkpoint, optimizer.params, optimizer)
while optimizer.steps < args.steps:
    batch = np.random.default_rng(optimizer.steps).integers(WORDS, size=BATCH)
    # A send does not wait, so the next stage works on one micro-batch while this one works on the next.
    passes = [forward(words) for words in np.array_split(batch, MICRO_BATCHES * dp.size)[dp.rank :: dp.size]]
    loss = sum(backward(*done) for done in optimizer.accumulate(passes, weight=lambda done: len(done[0])))
    optimizer.step()
    loss = sp.world().all_reduce(float(loss)) / BATCH
    if sp.world().rank == 0 and optimizer.steps % 10 == 0:
        print(f"step {optimizer.steps:3}  loss {loss:.6f}")
if args.checkpoint:
    sp.save(args.checkpoint, optimizer.params, optimizer)
