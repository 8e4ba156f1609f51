"""A mixture of experts under PyTorch's autograd: each sample travels to the rank that holds its expert, and back.

shardparam run -n 4 examples/experts.py --ep 2
"""

import argparse

import numpy as np
import torch

import shardparam as sp

EXPERTS, WIDTH, BATCH = 5, 8, 100

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--ep", type=int, default=1, help="ranks that split the experts; all ranks split the batch")
parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
parser.add_argument("--checkpoint", metavar="DIR", help="resume from here, and save here at the end")
args = parser.parse_args()

mesh, world = sp.Mesh(dp=-1, ep=args.ep), sp.world()
ep, normal = mesh["ep"], sp.init.Normal(0.3)
gate = sp.Parameter(sp.initializer(normal, (WIDTH, EXPERTS), "float64"), "gate")
experts = sp.Parameter(
    sp.initializer(normal, (EXPERTS, WIDTH, WIDTH), "float64"), "experts", layout=mesh.layout("ep", None, None),
    routed=("ep",),  # its gradient comes from the samples of all the ranks along that axis
)  # fmt: skip
optimizer = sp.optim.AdamW([gate, experts], 0.03)
owners = torch.from_numpy(ep.all_gather(np.full(len(experts.data), ep.rank)))  # of each expert


def mixture(x, gate_weights, expert_weights):
    chances, choices = (x @ gate_weights).softmax(1).max(1)
    going = [(owners[choices] == rank).nonzero()[:, 0] for rank in range(ep.size)]
    inputs = sp.torch.exchange([x[samples] for samples in going], ep)
    wanted = sp.torch.exchange([choices[samples] - (owners < k).sum() for k, samples in enumerate(going)], ep)
    outputs = [torch.einsum("si,sio->so", its, expert_weights[numbers]) for its, numbers in zip(inputs, wanted)]
    return chances[:, None] * torch.cat(sp.torch.exchange(outputs, ep))[torch.cat(going).argsort()]


if args.checkpoint and sp.checkpoint_exists(args.checkpoint):
    sp.load(args.checkpoint, optimizer.params, optimizer)
while optimizer.steps < args.steps:
    batch = np.random.default_rng(optimizer.steps).standard_normal((BATCH, WIDTH))
    x = torch.from_numpy(np.array_split(batch, world.size)[world.rank])
    tensors = [torch.from_numpy(p.data).requires_grad_() for p in optimizer.params]
    # An expert's gradient mixes the ranks' samples, so unequal batches are weighed in the loss, and not in the step.
    loss = (mixture(x, *tensors) - x.abs()).square().sum() * world.size / batch.size
    for p, gradient in zip(optimizer.params, torch.autograd.grad(loss, tensors)):
        p.grad = gradient
    optimizer.step()
    loss = world.all_reduce(loss.item(), "mean")
    if world.rank == 0 and optimizer.steps % 10 == 0:
        print(f"step {optimizer.steps:3}  loss {loss:.6f}")
if args.checkpoint:
    sp.save(args.checkpoint, optimizer.params, optimizer)
