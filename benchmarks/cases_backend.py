"""`torch.distributed` on our back end, beside the same calls on Gloo."""

import functools

import torch
import torch.distributed as dist
from cases_hosts import TRANSFORMER
from cases_training import process_groups, their_step, transformer
from timing import COMM, TORCH, case
from torch.distributed.fsdp import fully_shard


def collective(name, size, dtype="float32"):
    x = torch.zeros(size, dtype=TORCH.get(dtype, torch.int64))
    out, piece = torch.zeros_like(x), x[: size // COMM.size].clone()
    arguments = {
        "all_reduce": (x,),
        "broadcast": (x, 0),
        "all_gather_single": (out, piece),
        "reduce_scatter_single": (piece, x),
        "all_to_all_single": (out, x),
    }[name]
    return {
        who: functools.partial(getattr(dist, name), *arguments, group=group) for who, group in process_groups().items()
    }


def round_trip(size):
    x, peer = torch.zeros(size), 1 - COMM.rank
    calls = (dist.recv, dist.send) if COMM.rank else (dist.send, dist.recv)
    return {
        who: lambda group=group: [call(x, peer, group) for call in calls] for who, group in process_groups().items()
    }


def ddp(tokens, megabytes):
    def step(group):
        model, x = transformer(tokens)
        options = {"gradient_as_bucket_view": True, "static_graph": True, "bucket_cap_mb": megabytes}
        return their_step(torch.nn.parallel.DistributedDataParallel(model, process_group=group, **options), x)

    return {who: step(group) for who, group in process_groups().items()}


def fsdp(tokens):
    def step(name, group):
        (model, x), devices = transformer(tokens), dist.DeviceMesh.from_group(group, "cpu", mesh_dim_names=(name,))
        for module in (*model, model):
            fully_shard(module, mesh=devices)
        return their_step(model, x)

    return {who: step(who, group) for who, group in process_groups().items()}


case("`dist.all_reduce`, 64 MiB", "targets", {"Gloo": 2}, collective, "all_reduce", 16 << 20)
case("`dist.all_reduce`, one number", "targets", {"Gloo": 5}, collective, "all_reduce", 1)
for _size in (1_000, 3_002, 100_002, 2_000_006):
    case(f"`dist.all_reduce`, {_size:,} values", "sweep", {}, collective, "all_reduce", _size)
for _dtype in ("bfloat16", "int64"):
    case(f"`dist.all_reduce`, 10 M {_dtype}", "sweep", {}, collective, "all_reduce", 10_000_019, _dtype)
for _size in (100, 10_000_018):
    for _name in ("broadcast", "all_gather_single", "reduce_scatter_single", "all_to_all_single"):
        case(f"`dist.{_name}`, {_size:,} values", "sweep", {}, collective, _name, _size)
    case(f"`dist.send` there and back, {_size:,} values", "sweep", {}, round_trip, _size)
case("DDP on our back end, transformer", "sweep", {}, ddp, 128, 25)
case("FSDP2 on our back end, transformer", "sweep", {}, fsdp, 128)
for _megabytes in (25, 5):
    _name = f"DDP on our back end, {_megabytes} MB buckets, 1 Gbit/s"
    case(_name, "gigabit", {"Gloo": 1}, ddp, 512, _megabytes, size=TRANSFORMER)
