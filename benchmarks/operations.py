"""The same operations on real ranks, on simulated ones, and on PyTorch's ranks in threads. Prints their seconds.

`operations.py real|simulated|threaded [COUNT SIZE]` works on COUNT tensors of SIZE values.
"""

import json
import statistics
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from programs import model

import shardparam as sp


def timed(barrier, operations):
    """`operations` maps each name to a function that makes the function to be timed."""
    found = {}
    for name, make in operations.items():
        function, times, repeats = make(), [], 1
        for _ in range(6):
            barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                function()
            barrier()
            times.append((time.perf_counter() - start) / repeats)
            repeats = 50 if name in SMALL else 1
        found[name] = statistics.median(times[1:])
    return found


def ours(scratch, shapes):
    world = sp.world()
    params, path, large = model(shapes).init_data(), world.agree("the folder", f"{scratch}/c"), np.ones(10**7, "f")

    def stepper(shapes, **options):
        optimizer = sp.optim.AdamW(model(shapes, split=False), **options)
        pairs = [(p, np.ones(p.shape, np.float32)) for p in optimizer.params]
        return lambda: ([setattr(p, "grad", gradient) for p, gradient in pairs], optimizer.step())

    makers = [
        lambda: lambda: model(shapes).init_data(),
        lambda: stepper(shapes),
        lambda: lambda: [p.gather().size for p in params],
        lambda: lambda: sp.save(path, params),
        lambda: lambda: sp.load(path, params),
        lambda: stepper(shapes, grad_clip=sp.ClipGradByGlobalNorm(1)),
        lambda: model(shapes, split=False).init_data().broadcast,
        lambda: lambda: world.all_reduce(large),
        lambda: stepper([(256,)] * 6),
        lambda: lambda: world.all_reduce(1.0),
    ]
    return timed(world.barrier, dict(zip(NAMES, makers)))


def theirs(scratch, shapes, barrier):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, init_device_mesh, ones

    devices, large, flat = init_device_mesh("cpu", (2,)), torch.ones(10**7), torch.ones(len(shapes), *shapes[0])
    split = {f"p{i}": ones(shape, device_mesh=devices, placements=[Shard(0)]) for i, shape in enumerate(shapes)}

    def stepper(shapes, clip=False):
        params, bucket = [torch.nn.Parameter(torch.ones(s)) for s in shapes], torch.ones(len(shapes), *shapes[0])
        optimizer = torch.optim.AdamW(params, fused=True)
        for p, gradient in zip(params, bucket):
            p.grad = gradient

        def step():
            dist.all_reduce(bucket.div_(2))
            if clip:
                torch.nn.utils.clip_grad_norm_(params, 1, foreach=True)
            optimizer.step()

        return step

    makers = [
        lambda: lambda: [torch.empty_like(t.to_local()).normal_(0, 0.01) for t in split.values()],
        lambda: stepper(shapes),
        lambda: lambda: [t.full_tensor().numel() for t in split.values()],
        lambda: lambda: dcp.save(split, checkpoint_id=f"{scratch}/c"),
        lambda: lambda: dcp.load(split, checkpoint_id=f"{scratch}/c"),
        lambda: stepper(shapes, clip=True),
        lambda: lambda: dist.broadcast(flat, 0),
        lambda: lambda: dist.all_reduce(large.clone()),
        lambda: stepper([(256,)] * 6),
        lambda: lambda: dist.all_reduce(torch.ones(())),
    ]
    return timed(barrier, dict(zip(NAMES, makers)))


def threaded(*args):
    """On the process group with which PyTorch tests itself."""
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed import multi_threaded_pg

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    store, barrier = dist.HashStore(), threading.Barrier(2)

    def rank(number):
        dist.init_process_group("threaded", rank=number, world_size=2, store=store)
        return theirs(*args, barrier.wait)

    with ThreadPoolExecutor(2) as pool:
        return next(pool.map(rank, range(2)))


SMALL = ["AdamW step, 6 tensors of 256", "all_reduce, one number"]
NAMES = [
    "init, 24 M values", "AdamW step", "gather", "save", "load", "AdamW step with a global clip", "broadcast",
    "all_reduce, 40 MB", *SMALL,
]  # fmt: skip
WAYS = {"real": ours, "simulated": lambda *args: sp.simulate(ours, *args, ranks=2)[0], "threaded": threaded}


def main(way, count=48, size=500_009):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        found = WAYS[way](scratch, [(int(size),)] * int(count))
    if sp.world().rank == 0:
        print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
