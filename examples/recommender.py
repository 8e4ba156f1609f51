"""A recommender whose table of 2,000,000 users is split over the ranks. Only the rows of a batch travel or change.

shardparam run -n 4 examples/recommender.py --shards 2
"""

import argparse

import numpy as np

import shardparam as sp

USERS, ITEMS, WIDTH, BATCH = 2_000_000, 100, 8, 4096

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--shards", type=int, default=1, help="ranks that split the table; all ranks split the batch")
parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
parser.add_argument("--checkpoint", metavar="DIR", help="resume from here, and save here at the end")
args = parser.parse_args()

mesh, world, normal = sp.Mesh(copies=-1, rows=args.shards), sp.world(), sp.init.Normal(0.1)
users = sp.Parameter(
    sp.initializer(normal, (USERS, WIDTH)), "users", layout=mesh.layout("rows", None), routed=("rows",)
)
items = sp.Parameter(sp.initializer(normal, (ITEMS, WIDTH)), "items")
optimizer = sp.optim.Adam([users, items], 0.05, epsilon=1e-6, lazy_mode=True)

if args.checkpoint and sp.checkpoint_exists(args.checkpoint):
    sp.load(args.checkpoint, optimizer.params, optimizer)
while optimizer.steps < args.steps:
    rng = np.random.default_rng(optimizer.steps)
    pairs = np.stack([rng.zipf(1.3, BATCH) % USERS * 999_983 % USERS, rng.integers(ITEMS, size=BATCH)], 1)
    user, item = np.array_split(pairs, world.size)[world.rank].T
    tastes, traits = users.lookup(user), items.data[item]
    error = ((tastes * traits).sum(1) - np.cos(user + item))[:, None]
    users.grad = sp.SelectedRows(user, error * traits / len(user))  # the rows travel to the ranks that hold them
    items.grad = sp.SelectedRows(item, error * tastes / len(user))
    optimizer.step(weight=len(user))
    loss = world.all_reduce(float(np.sum(error**2))) / BATCH
    if world.rank == 0 and optimizer.steps % 10 == 0:
        print(f"step {optimizer.steps:3}  loss {loss:.6f}")
if args.checkpoint:
    sp.save(args.checkpoint, optimizer.params, optimizer)
