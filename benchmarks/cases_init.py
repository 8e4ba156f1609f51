"""Allocating and filling slices."""

import numpy as np
import torch
from gpt2 import GPT2
from timing import COMM, TORCH, case, declare

import shardparam as sp

PEERS = {
    "normal": lambda t: t.normal_(0, 0.01),
    "uniform": lambda t: t.uniform_(-0.07, 0.07),
    "truncated_normal": lambda t: torch.nn.init.trunc_normal_(t, 0, 0.01, -0.02, 0.02),
    "xavier_uniform": torch.nn.init.xavier_uniform_,
    "he_normal": torch.nn.init.kaiming_normal_,
    "ones": lambda t: t.fill_(1),
    "identity": torch.nn.init.eye_,
}


def fill(init, shape, dtype="float32", entries=("x", None)):
    layout = sp.Mesh(x=-1).layout(*entries)
    local = layout.slice_shape(shape, COMM.rank)
    return {
        "ours": lambda: declare([shape], dtype, lambda _: layout, init).init_data(),
        "PyTorch": lambda: PEERS[init](torch.empty(local, dtype=TORCH[dtype])),
    }


def splits(tensor_map):
    p = declare([(8192, 8192)])[0]
    layouts = {"ours": sp.Layout((2, 2), tensor_map), "row split": sp.Layout((4,), (0, -1))}
    return {name: lambda layout=layout: p.preview(COMM.rank, layout) for name, layout in layouts.items()}


def many(shapes):
    return {
        "ours": lambda: declare(shapes).init_data(),
        "PyTorch": lambda: [torch.nn.Parameter(torch.empty(shape).normal_(0, 0.01)) for shape in shapes],
    }


def per_shard():
    init, rng = sp.init.PerShard(lambda rng, shape: rng.standard_normal(shape, np.float32)), np.random.default_rng(0)
    return {
        "ours": lambda: declare([(2048, 4096)], init=init)[0].init_data(),
        "NumPy": lambda: init.fn(rng, (2048, 4096)),
    }


case("normal init, 8192 x 8192", "targets", {"PyTorch": 2.5}, fill, "normal", (8192, 8192))
case("normal init, column split", "targets", {"row split": 1 / 1.3}, splits, (-1, (1, 0)))
case("normal init, 2-D split", "targets", {"row split": 1 / 1.3}, splits, (1, 0))
case("truncated normal init, 4096 x 4096", "targets", {"PyTorch": 15}, fill, "truncated_normal", (4096, 4096))
case("normal init, 8192 x 4096", "threads", {"PyTorch": 1}, fill, "normal", (8192, 4096))
for _init in ("uniform", "xavier_uniform", "he_normal", "ones", "identity"):
    case(f"{_init} init, 8191 x 4099", "sweep", {}, fill, _init, (8191, 4099))
for _dtype in ("float16", "bfloat16", "float64"):
    case(f"normal init, {_dtype}", "sweep", {}, fill, "normal", (8191, 2053), _dtype)
case("normal init, slices 3 columns wide", "sweep", {}, fill, "normal", (2_000_003, 6), entries=(None, "x"))
case("normal init, GPT-2", "sweep", {}, many, GPT2)
case("normal init, 200 tensors of 1 MB", "sweep", {}, many, [(499, 503)] * 200)
case("normal init, 20,000 tensors of 64", "targets", {}, many, [(64,)] * 20_000)
case("PerShard init", "sweep", {}, per_shard)
