"""Saving and loading, beside PyTorch's distributed checkpoint. Ours has checksums on."""

import atexit
import os
import shutil
import tempfile

import torch
import torch.distributed.checkpoint as dcp
from gpt2 import GPT2
from timing import COMM, TORCH, case, declare
from torch.distributed.tensor import Shard, init_device_mesh, ones

import shardparam as sp

_folders = []


def scratch(parent):
    """A new folder for all ranks. The last case's is removed."""
    if COMM.rank == 0:
        remove_scratch()
        _folders.append(tempfile.mkdtemp(prefix="shardparam-bench-", dir=parent))
    return COMM.bcast(_folders[-1] if _folders else None)


@atexit.register
def remove_scratch():
    while _folders:
        shutil.rmtree(_folders.pop())


def cleared(path, function):
    return lambda: (COMM.rank or shutil.rmtree(path, ignore_errors=True), COMM.Barrier()), function


def models(shapes, dim, dtype):
    """Ours and theirs, each tensor split along `dim` or its last."""
    mesh, devices = sp.Mesh(x=-1), init_device_mesh("cpu", (COMM.size,))

    def layout(shape):
        return mesh.layout(*("x" if d == min(dim, len(shape) - 1) else None for d in range(len(shape))))

    theirs = {
        f"p{i}": ones(shape, dtype=TORCH[dtype], device_mesh=devices, placements=[Shard(min(dim, len(shape) - 1))])
        for i, shape in enumerate(shapes)
    }
    return declare(shapes, dtype, layout).init_data(), theirs


def save(shapes, dtype="float32"):
    folder, (ours, theirs) = scratch("/dev/shm"), models(shapes, 0, dtype)
    return {
        "ours": cleared(f"{folder}/ours", lambda: sp.save(f"{folder}/ours", ours)),
        "DCP": cleared(f"{folder}/theirs", lambda: dcp.save(theirs, checkpoint_id=f"{folder}/theirs")),
    }


def pause():
    """How long a background save of a replicated model keeps training waiting."""
    folder, ours, pending = scratch("/dev/shm"), declare(GPT2).init_data(), []
    theirs = {f"p{i}": torch.ones(shape) for i, shape in enumerate(GPT2)}
    group = torch.distributed.new_group(backend="gloo")

    def starting(name, start):
        clear = cleared(f"{folder}/{name}", None)[0]
        return lambda: (finish(), clear()), lambda: pending.append(start(f"{folder}/{name}"))

    def finish():
        while pending:
            pending.pop()()

    return {
        "ours": starting("ours", lambda path: sp.save(path, ours, wait=False).wait),
        "`async_save`": starting(
            "theirs", lambda path: dcp.async_save(theirs, checkpoint_id=path, process_group=group).result
        ),
        None: finish,
    }


def save_to_disk():
    folder, ours = scratch("/var/tmp"), models(GPT2, 0, "float32")[0]

    def raw():
        os.makedirs(f"{folder}/raw", exist_ok=True)
        with open(f"{folder}/raw/{COMM.rank}", "wb", buffering=0) as file:
            for p in ours:
                file.write(p.data)
            os.fsync(file.fileno())

    return {
        "ours": cleared(f"{folder}/ours", lambda: sp.save(f"{folder}/ours", ours)),
        "raw write": cleared(f"{folder}/raw", raw),
    }


def load(shapes, dim, dtype="float32", parent="/dev/shm"):
    folder, (ours, theirs) = scratch(parent), models(shapes, 0, dtype)
    sp.save(f"{folder}/ours", ours)
    dcp.save(theirs, checkpoint_id=f"{folder}/theirs")
    ours, theirs = models(shapes, dim, dtype)
    return {
        "ours": lambda: sp.load(f"{folder}/ours", ours),
        "DCP": lambda: dcp.load(theirs, checkpoint_id=f"{folder}/theirs"),
    }


def plain_copy():
    """What memory bandwidth allows: every rank copies GPT-2's size at the same time."""
    source, target = torch.ones(124_439_808), torch.ones(124_439_808)
    return {"ours": lambda: target.numpy().__setitem__(..., source.numpy()), "PyTorch": lambda: target.copy_(source)}


case("save GPT-2 to memory-backed files", "targets", {"DCP": 2}, save, GPT2)
case("the pause for a background save, GPT-2", "targets", {}, pause)
case("save GPT-2 to disk", "targets", {"raw write": 1 / 1.2}, save_to_disk)
case("load GPT-2 from memory-backed files", "targets", {"DCP": 2}, load, GPT2, 0)
case("load GPT-2 under another layout", "targets", {"DCP": 2}, load, GPT2, 1)
case("load GPT-2 from a disk's page cache", "sweep", {}, load, GPT2, 0, parent="/var/tmp")
case("the same under another layout", "sweep", {}, load, GPT2, 1, parent="/var/tmp")
case("plain NumPy copy of GPT-2's size, on each rank", "sweep", {}, plain_copy)
for _name, _shapes, _dtype in [
    ("2,000 tensors of 64", [(64,)] * 2000, "float32"),
    ("one bfloat16 tensor of 100 M", [(10_007, 10_009)], "bfloat16"),
]:
    case(f"save {_name}", "sweep", {}, save, _shapes, _dtype)
    case(f"load {_name}", "sweep", {}, load, _shapes, 0, _dtype)
