"""The recipe for preemption, in a job whose batches come from worker processes: `preemption.py FOLDER loader|pool`.

There are workers of every start method. The forked ones are older than the `StopSignal`.
"""

import itertools
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np

import shardparam as sp


def from_loader(method):
    import torch

    return iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context=method))


def from_pool(method):
    """A pool would replace a worker that has died, so each batch names its worker."""
    pool = multiprocessing.get_context(method).Pool(1)
    first = pool.apply(worker_id)
    while pool.apply_async(worker_id).get(20) == first:
        yield first


def worker_id():
    return multiprocessing.current_process().pid


def train(folder, source):
    early = source("fork")
    next(early)
    runs, stop = sp.Checkpoints(folder / "run"), sp.StopSignal()
    sources = [early, source("spawn"), source("forkserver")]
    w = sp.Parameter(np.zeros(4), "w")
    opt = sp.optim.SGD([w], 1.0)
    while not stop.received():
        for batches in sources:
            next(batches)
        w.grad = -np.ones(4)
        opt.step()
        if opt.steps == 3:
            (folder / "ready").touch()
        time.sleep(0.02)
    time.sleep(1.5)  # longer than Open MPI's launcher waits before it kills
    for batches in sources:
        assert len(list(itertools.islice(batches, 5))) == 5
    runs.save(opt.steps, opt.params, opt)
    return sources


def has_saved(folder):
    """Whether the last checkpoint is whole, and from after the job was ready."""
    latest = sp.Checkpoints(folder / "run").latest()
    steps = int(latest.name.removeprefix("step-"))
    return steps >= 3 and sp.open_checkpoint(latest)["w"].read().tolist() == [steps] * 4


if __name__ == "__main__":
    alive_at_exit = train(Path(sys.argv[1]), {"loader": from_loader, "pool": from_pool}[sys.argv[2]])
