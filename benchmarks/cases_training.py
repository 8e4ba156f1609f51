"""Whole training steps, beside FSDP2 and DDP."""

import copy
import functools

import numpy as np
import torch
import torch.distributed as dist
from cases_steps import Buckets
from timing import COMM, Loop, case, declare
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import shardparam as sp
from shardparam.torch.distributed import backend


def fully_sharded(layers=8, width=2048, batch=32):
    mesh, x = sp.Mesh(dp=-1), np.random.default_rng(COMM.rank).standard_normal((batch, width), np.float32)
    ours = sp.optim.AdamW(
        declare([(width, width)] * layers, layout=lambda _: mesh.layout("dp", None), init="xavier_normal")
    )
    units = [sp.ParameterTuple([p]) for p in ours.params]

    def our_step():
        inputs = [x]
        for unit in units:
            with unit.gathered("dp"):
                inputs.append(inputs[-1] @ unit[0].data.T)
        delta = 2 * inputs.pop() / x.size
        for unit in reversed(units):
            with unit.gathered("dp"):
                unit[0].grad = delta.T @ inputs.pop()
                delta = delta @ unit[0].data
        ours.step()

    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers)))
    devices = init_device_mesh("cpu", (COMM.size,))
    for module in (*model, model):
        fully_shard(module, mesh=devices)
    theirs = torch.optim.AdamW(model.parameters(), fused=True)

    def their_step():
        theirs.zero_grad()
        model(torch.from_numpy(x)).square().mean().backward()
        theirs.step()

    return {"ours": our_step, "FSDP2": their_step}


def transformer(tokens=128):
    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True)
    return torch.nn.Sequential(*(copy.deepcopy(layer) for _ in range(6))), torch.randn(tokens // 32, 32, 512)


def our_step(model, x, **options):
    optimizer = sp.optim.AdamW(sp.from_torch(model, **options))

    def step():
        for batch in optimizer.accumulate([x]):
            model(batch).square().mean().backward()
        optimizer.step()

    return step


def their_step(model, x):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return lambda: (optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step())


@functools.cache
def process_groups():
    """Gloo is the job's default back end."""
    backend.register()
    return {"ours": dist.new_group(backend="shardparam"), "Gloo": dist.group.WORLD}


def squared_error(model, x):
    return (model(x) - x.flip(1)).square().mean()


def users_loop(model, x, group, take_over=lambda optimizer: optimizer, loss_of=squared_error, **options):
    """A step of an ordinary DDP script: parameter groups, a clip that bites, a scheduler, and a logged loss."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in weights if w.ndim > 1]},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0},
    ]
    optimizer = take_over(torch.optim.AdamW([group for group in groups if group["params"]], **options))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, total_steps=5000)

    def step():
        loss = loss_of(model, x)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach(), group=group)
        assert norm > 1e-3

    return Loop(step)


def our_loop(model, x, **options):
    sp.from_torch(model, **options)
    return users_loop(model, x, process_groups()["ours"], sp.torch.shard_optimizer)


def their_loop(model, x):
    return users_loop(model, x, process_groups()["Gloo"], fused=True)


def in_ddp(tokens, megabytes):
    """DDP's default buckets are 25 MB, and on a slow link smaller ones leave sooner."""
    model, x = transformer(tokens)
    options = {"gradient_as_bucket_view": True, "static_graph": True, "bucket_cap_mb": megabytes}
    return torch.nn.parallel.DistributedDataParallel(model, **options), x


def whole_loop(tokens=128):
    return {
        "ours": our_loop(*transformer(tokens)),
        "DDP": their_loop(*in_ddp(tokens, 25)),
        "DDP, 5 MB buckets": their_loop(*in_ddp(tokens, 5)),
    }


def with_pytorchs_optimizer(tokens=128):
    model, x = transformer(tokens)
    sp.from_torch(model)
    ours = users_loop(model, x, process_groups()["ours"], fused=True)
    return {"ours": ours, "DDP, 5 MB buckets": their_loop(*in_ddp(tokens, 5))}


def whole_step(tokens=128):
    return {
        "ours": Loop(our_step(*transformer(tokens))),
        "DDP": Loop(their_step(*in_ddp(tokens, 25))),
        "DDP, 5 MB buckets": Loop(their_step(*in_ddp(tokens, 5))),
    }


def after_backward():
    (model, x), other = transformer(), transformer()[0]
    ours, theirs = sp.optim.AdamW(sp.from_torch(model)), torch.optim.AdamW(other.parameters(), fused=True)
    buckets = Buckets([p.shape for p in other.parameters()])
    for p, view in zip(other.parameters(), buckets.views):
        p.grad = view
    return {
        "ours": (lambda: model(x).square().mean().backward(), ours.step),
        "Gloo + fused": lambda: (buckets.mean(), theirs.step()),
    }


case("fully sharded step, 8 layers of 2048", "targets", {"FSDP2": 2}, fully_sharded)
case("the transformer, in a DDP script's loop", "targets", {"DDP": 1, "DDP, 5 MB buckets": 1}, whole_loop)
case("the same, with `torch.optim` left in", "targets", {}, with_pytorchs_optimizer)
case("the transformer, with `accumulate` and no clip", "targets", {"DDP": 1}, whole_step)
case("the transformer, after backward", "targets", {"Gloo + fused": 2}, after_backward)
