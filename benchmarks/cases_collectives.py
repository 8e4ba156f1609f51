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


def sent(size):
    """From rank 0 to rank 1, into a new array."""
    world, x = sp.world(), filled(size)
    return {
        "ours": lambda: world.recv(0) if COMM.rank else world.send(x, 1),
        "mpi4py": lambda: COMM.Recv(np.empty_like(x), 0) if COMM.rank else COMM.Send(x, 1),
    }


def exchanged(size):
    world, pieces = sp.world(), [filled(size + 1000 * rank) for rank in range(COMM.size)]
    flat, counts = np.concatenate(pieces), np.array(list(map(len, pieces)))

    def plain():
        COMM.Alltoall(counts, theirs := np.empty_like(counts))
        COMM.Alltoallv([flat, counts], [np.empty(theirs.sum(), flat.dtype), theirs])

    return {"ours": lambda: world.exchange(pieces), "mpi4py": plain}


def table_step(height, other_height=None):
    """A lookup of 4,096 rows on each rank, and a lazy Adam step on them. The peer's table is split by hand."""
    rows = np.random.default_rng(COMM.rank).integers(min(height, other_height or height), size=4096)

    def ours(height):
        layout = sp.Mesh(x=-1).layout("x", None)
        table = sp.Parameter(sp.initializer("normal", (height, 64)), "table", layout=layout, routed=("x",))
        optimizer, spread = sp.optim.Adam([table], lazy_mode=True), rows * (height // (rows.max() + 1))
        return lambda: (setattr(table, "grad", sp.SelectedRows(spread, table.lookup(spread))), optimizer.step())

    if other_height:
        return {"ours": ours(height), f"{other_height:,} rows": ours(other_height)}
    mine, wanted = torch.nn.Parameter(torch.randn(height // COMM.size, 64)), torch.from_numpy(rows)
    optimizer = torch.optim.SparseAdam([mine])

    def swap(x, counts, theirs):
        dist.all_to_all_single(out := x.new_empty(sum(theirs), *x.shape[1:]), x, theirs, counts)
        return out

    def peer():
        unique, places = wanted.unique(return_inverse=True)
        counts = torch.bincount(unique // len(mine), minlength=COMM.size)
        counts, theirs = counts.tolist(), swap(counts, *[[1] * COMM.size] * 2).tolist()
        asked = swap(unique, counts, theirs) % len(mine)
        found = swap(mine.data[asked], theirs, counts)[places]
        gradient = swap(torch.zeros(len(unique), 64).index_add_(0, places, found), counts, theirs) / COMM.size
        mine.grad = torch.sparse_coo_tensor(asked[None], gradient, mine.shape, check_invariants=False)
        optimizer.step()

    return {"ours": ours(height), "Gloo + SparseAdam": peer}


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
case("send 40 MB", "targets tcp", {}, sent, 10_000_019)
case("exchange 2 x 20 MB", "targets tcp", {"mpi4py": 1 / 1.3}, exchanged, 5_000_011)
case("send 4 MB", "sweep", {}, sent, 1_000_003)
case("send 100 values", "sweep", {}, sent, 100)
case("exchange 2 x 100 values", "sweep", {}, exchanged, 100)
case("lookup and step, 4,096 of 2,000,000 routed rows", "targets tcp", {"Gloo + SparseAdam": 2}, table_step, 2_000_000)
case("the same beside a smaller table", "targets", {"200,000 rows": 1 / 1.5}, table_step, 2_000_000, 200_000)
