"""Collectives on single arrays, and resharding."""

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI
from timing import COMM, TORCH, case, declare, filled
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import shardparam as sp


def collective(name, size, dtype="float32", step=1):
    """Every contender returns a new array, as ours does."""
    world, n = sp.world(), COMM.size
    size -= size % n
    x, t = filled(size * step, dtype)[::step], torch.full((size * step,), 0.001, dtype=TORCH[dtype])[::step]
    new = {"all_gather": size * n, "reduce_scatter": size // n}.get(name, size)
    gloo = {
        "all_reduce": lambda out: dist.all_reduce(out.copy_(t)),
        "broadcast": lambda out: dist.broadcast(out if COMM.rank else out.copy_(t), 0),
        "all_gather": lambda out: dist.all_gather_into_tensor(out, t.contiguous()),
        "reduce_scatter": lambda out: dist.reduce_scatter_tensor(out, t),
        "all_to_all": lambda out: dist.all_to_all_single(out, t),
    }[name]
    plain = {
        "all_reduce": lambda out: COMM.Allreduce(np.ascontiguousarray(x), out, MPI.SUM),
        "broadcast": lambda out: COMM.Bcast(out if COMM.rank else x.copy()),
        "all_gather": lambda out: COMM.Allgather(np.ascontiguousarray(x), out),
        "reduce_scatter": lambda out: COMM.Reduce_scatter_block(x, out),
        "all_to_all": lambda out: COMM.Alltoall(x, out),
    }[name]
    contenders = {
        "ours": lambda: getattr(world, name)(x, *[0, 0] * (name == "all_to_all")),
        "Gloo": lambda: gloo(torch.empty(new, dtype=t.dtype)),
    }
    return contenders | ({"mpi4py": lambda: plain(np.empty(new, dtype))} if x.itemsize > 2 else {})


def moved(shape, gather, dim=0, dtype="float32"):
    mesh, devices = sp.Mesh(x=-1), init_device_mesh("cpu", (COMM.size,))
    layouts = [mesh.layout("x", None), mesh.layout(None, "x")]
    p = declare([shape], dtype, lambda _: layouts[dim], "ones").init_data()[0]
    local = torch.ones(p.slice_shape, dtype=TORCH[dtype])
    theirs = DTensor.from_local(local, devices, [Shard(dim)], shape=torch.Size(shape), stride=(shape[1], 1))
    if gather:
        return {"ours": p.gather, "DTensor": theirs.full_tensor}
    return {
        "ours": (lambda: p.reshard(layouts[dim]), lambda: p.reshard(layouts[1 - dim])),
        "DTensor": lambda: theirs.redistribute(devices, [Shard(1 - dim)]),
    }


case("reshard 256 MiB, rows to columns", "targets tcp", {"DTensor": 8}, moved, (8192, 8192), False)
case("gather 256 MiB", "targets", {"DTensor": 8}, moved, (8192, 8192), True)
case("reshard bfloat16 4099 x 4097, columns to rows", "sweep", {}, moved, (4099, 4097), False, 1, "bfloat16")
case("gather slices 3 columns wide", "sweep", {}, moved, (2_000_003, 6), True, 1)
case("reshard 64 x 64", "sweep", {}, moved, (64, 64), False)
case("barrier", "sweep", {}, lambda: {"ours": sp.world().barrier, "Gloo": dist.barrier, "mpi4py": COMM.Barrier})
for _name in ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"):
    case(f"{_name}, 100 values", "sweep", {}, collective, _name, 100)
    case(f"{_name}, 40 MB", "sweep ranks tcp" if _name == "all_reduce" else "sweep", {}, collective, _name, 10_000_019)
case("all_reduce, 400 kB", "sweep", {}, collective, "all_reduce", 100_003)
case("all_reduce, 40 MB strided", "sweep", {}, collective, "all_reduce", 10_000_019, step=2)
for _dtype in ("float16", "bfloat16", "float64"):
    case(f"all_reduce, 10 M {_dtype}", "sweep", {}, collective, "all_reduce", 10_000_019, _dtype)
