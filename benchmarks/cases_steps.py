"""Gradient reduction and optimizer steps.

The peer's gradients are views of flat 25 MB buckets, as with DDP's `gradient_as_bucket_view`, so it never copies them.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
import torch.distributed as dist
from gpt2 import GPT2
from mpi4py import MPI
from timing import COMM, TORCH, case, declare, filled

import shardparam as sp

MEDIUM = [(1021, 1031), (1031,)] * 24
CLIPS = {
    None: (None, lambda params: None),
    "global": (sp.ClipGradByGlobalNorm(1), lambda params: torch.nn.utils.clip_grad_norm_(params, 1, foreach=True)),
    "value": (sp.ClipGradByValue(1), lambda params: torch.nn.utils.clip_grad_value_(params, 1, foreach=True)),
    "norm": (sp.ClipGradByNorm(1), lambda params: [torch.nn.utils.clip_grad_norm_(p, 1) for p in params]),
}
OPTIMIZERS = {
    "AdamW": ("AdamW", {}),
    "Adam": ("Adam", {"weight_decay": 0.01}),
    "SGD": ("SGD", {}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
}


class Buckets:
    def __init__(self, shapes, dtype="float32"):
        self.flat = torch.full((sum(map(math.prod, shapes)),), 0.001, dtype=TORCH[dtype])
        self.views = [part.view(shape) for part, shape in zip(self.flat.split([*map(math.prod, shapes)]), shapes)]
        self.buckets = self.flat.split(25 * 2**20 // self.flat.itemsize)

    def mean(self):
        if COMM.size > 1:
            for work in [dist.all_reduce(bucket.div_(COMM.size), async_op=True) for bucket in self.buckets]:
                work.wait()

    def broadcast(self):
        for work in [dist.broadcast(bucket, 0, async_op=True) for bucket in self.buckets]:
            work.wait()


def with_gradients(params, finish):
    """Assigning the gradients is part of our time."""
    pairs = [(p, filled(p.slice_shape, p.dtype)) for p in params]

    def run():
        for p, gradient in pairs:
            p.grad = gradient
        finish()

    return run


def gradient_mean(shapes):
    params, theirs = declare(shapes).init_data(), Buckets(shapes)
    flat = filled(theirs.flat.numel())

    def plain():
        COMM.Allreduce(MPI.IN_PLACE, flat)
        np.multiply(flat, 1 / COMM.size, out=flat)

    return {"ours": with_gradients(params, params.all_reduce_grads), "Gloo": theirs.mean, "mpi4py": plain}


def separate_gradient_mean(shapes):
    """For tiny tensors, handling each is the work; so here one peer is given separate gradients too, as we are."""
    contenders, bucket = gradient_mean(shapes), Buckets(shapes)
    pairs = [(torch.nn.Parameter(torch.ones(shape)), torch.ones(shape)) for shape in shapes]

    def packing():
        for p, gradient in pairs:
            p.grad = gradient
        separate = [p.grad for p, _ in pairs]
        torch.cat(separate, out=bucket.flat)
        bucket.mean()
        torch._foreach_copy_(separate, bucket.views)

    return {"ours": contenders["ours"], "Gloo, packing them": packing, "Gloo, already flat": contenders["Gloo"]}


def broadcast(shapes):
    params, theirs = declare(shapes).init_data(), Buckets(shapes)
    flat = filled(theirs.flat.numel())
    return {"ours": params.broadcast, "Gloo": theirs.broadcast, "mpi4py": lambda: COMM.Bcast(flat)}


def step(shapes, name="AdamW", clip=None, dtype="float32"):
    (kind, options), (our_clip, their_clip) = OPTIMIZERS[name], CLIPS[clip]
    ours, buckets = (
        getattr(sp.optim, kind)(declare(shapes, dtype), 1e-3, grad_clip=our_clip, **options),
        Buckets(shapes, dtype),
    )
    params = [torch.nn.Parameter(torch.full_like(view, 0.5)) for view in buckets.views]
    theirs = getattr(torch.optim, kind)(params, 1e-3, fused=True, **options)
    for p, view in zip(params, buckets.views):
        p.grad = view

    def peer():
        buckets.mean()
        their_clip(params)
        theirs.step()

    return {"ours": with_gradients(ours.params, ours.step), "Gloo + fused" if COMM.size > 1 else "fused": peer}


@numba.njit(nogil=True)
def _touch(gradient, data, first, second):
    for i in range(len(gradient)):
        value = gradient[i]
        data[i] += value
        first[i] += value
        second[i] += value


def step_and_bandwidth(shapes):
    """Beside the step, a pass on two threads that reads and writes as much, and computes nothing."""
    halves, pool = (
        [[filled(sum(map(math.prod, shapes)) // 2) for _ in range(4)] for _ in range(2)],
        ThreadPoolExecutor(2),
    )
    return step(shapes) | {"a plain pass": lambda: list(pool.map(lambda arrays: _touch(*arrays), halves))}


def sparse_step(height, other_height=None):
    def ours(height):
        optimizer = sp.optim.Adam(declare([(height, 64)]), lazy_mode=True)
        rows = np.random.default_rng(COMM.rank).integers(height, size=4096)

        def run():
            optimizer.params[0].grad = sp.SelectedRows(rows, values)
            optimizer.step()

        return run, rows

    values = filled((4096, 64))
    run, rows = ours(height)
    if other_height:
        return {"ours": run, f"{other_height:,} rows": ours(other_height)[0]}
    table = torch.nn.Parameter(torch.zeros(height, 64))
    theirs = torch.optim.SparseAdam([table])

    def peer():
        table.grad = torch.sparse_coo_tensor(rows[None], values / COMM.size, table.shape, check_invariants=False)
        dist.all_reduce(table.grad)
        theirs.step()

    return {"ours": run, "Gloo + SparseAdam": peer}


def weight_norm(dim):
    helper, dw = sp.LayerHelper("fc"), filled((2053, 4099))
    ours = helper.create_parameter(sp.WeightNormParamAttr(dim), dw.shape)
    params = helper.parameters.init_data()
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(*dw.shape[::-1], bias=False), dim=dim)
    return {
        "ours": lambda: (params.zero_grad(), ours.weight(), ours.backward(dw)),
        "PyTorch": lambda: (layer.zero_grad(), layer.weight.backward(torch.from_numpy(dw))),
    }


def model_average():
    ours = sp.optim.ModelAverage(declare(MEDIUM), 0.1)
    model = torch.nn.ParameterList(torch.ones(shape) for shape in MEDIUM)
    theirs = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_swa_multi_avg_fn())
    return {"ours": ours.step, "PyTorch": lambda: theirs.update_parameters(model)}


PEER = "Gloo + fused"
case("mean of GPT-2's gradients", "targets tcp openmpi", {"Gloo": 3, "mpi4py": 2}, gradient_mean, GPT2)
case("broadcast GPT-2", "targets tcp openmpi", {"Gloo": 3}, broadcast, GPT2)
case("AdamW step, GPT-2", "targets tcp openmpi", {PEER: 3}, step, GPT2)
case("AdamW step, 5,000 tensors of 256", "targets openmpi", {PEER: 2}, step, [(256,)] * 5000)
case("AdamW step, 6 tensors of 256", "targets tcp openmpi", {PEER: 5}, step, [(256,)] * 6)
case("AdamW step with a global clip, GPT-2", "targets", {PEER: 2}, step, GPT2, clip="global")
case("lazy sparse step, 4,096 of 2,000,000 rows", "targets", {"200,000 rows": 1 / 1.5}, sparse_step, 2_000_000, 200_000)
case("AdamW step, GPT-2", "threads", {"fused": 1}, step_and_bandwidth, GPT2)
case("AdamW step, 25 M values", "ranks", {}, step, MEDIUM)
for _name in ("Adam", "SGD", "Nesterov"):
    case(f"{_name} step, 25 M values", "sweep", {}, step, MEDIUM, _name)
for _clip in ("value", "norm"):
    case(f"AdamW step with a clip by {_clip}", "sweep", {}, step, MEDIUM, clip=_clip)
for _dtype in ("float16", "bfloat16", "float64"):
    case(f"AdamW step, {_dtype}", "sweep", {}, step, MEDIUM, dtype=_dtype)
case("AdamW step, one tensor of 100 M", "sweep", {}, step, [(100_000_007,)])
case("AdamW step, 20,000 tensors of 7", "sweep", {}, step, [(7,)] * 20_000)
case("mean of 20,000 gradients of 7", "targets", {"Gloo, packing them": 1}, separate_gradient_mean, [(7,)] * 20_000)
case("lazy sparse step, 4,096 of 200,000 rows", "sweep", {}, sparse_step, 200_000)
for _dim in (0, 1, None):
    case(f"weight norm forward and backward, dim {_dim}", "sweep", {}, weight_norm, _dim)
case("model average step, 25 M values", "sweep", {}, model_average)
