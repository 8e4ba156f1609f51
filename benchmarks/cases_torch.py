"""Sharded and tensor-parallel PyTorch modules, and `torch.optim` classes as rules."""

import torch
import transformers
from cases_steps import Buckets, with_gradients
from cases_training import our_step, their_step, transformer
from gpt2 import GPT2
from timing import COMM, case, declare
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardparam as sp


def sharded(regather, tokens=128):
    (model, x), devices = transformer(tokens), init_device_mesh("cpu", (COMM.size,))
    for module in (*model, model):
        fully_shard(module, mesh=devices, reshard_after_forward=regather)
    return {"ours": our_step(*transformer(tokens), shard="dp", regather=regather), "FSDP2": their_step(model, x)}


def decoding(tokens=8):
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 6, "num_attention_heads": 8}
    torch.manual_seed(0)
    ours, theirs = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **sizes)).eval() for _ in range(2)
    )
    sp.from_torch(ours, tensor_parallel="tp")
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {name: styles[style]() for name, style in theirs.config.base_model_tp_plan.items()}
    parallelize_module(theirs.model, init_device_mesh("cpu", (COMM.size,)), plan)

    @torch.no_grad()
    def decode(model):
        cache = None
        for token in torch.arange(tokens).view(-1, 1, 1):
            cache = model(token, cache=cache, use_cache=True).cache

    return {"ours": lambda: decode(ours), "PyTorch": lambda: decode(theirs)}


def wrapped(cls, shapes, whole):
    ours, buckets = sp.torch.optimizer(declare(shapes), cls, 1e-3, whole=whole), Buckets(shapes)
    params = [torch.nn.Parameter(torch.zeros_like(view)) for view in buckets.views]
    for p, view in zip(params, buckets.views):
        p.grad = view
    theirs = cls(params, 1e-3, foreach=len(shapes) > 1000)  # whichever is faster for these shapes
    return {"ours": with_gradients(ours.params, ours.step), "Gloo + PyTorch": lambda: (buckets.mean(), theirs.step())}


SMALL, PEER = [(256,)] * 5000, {"Gloo + PyTorch": 1.5}
case("sharded transformer, 128 tokens a rank", "targets tcp", {"FSDP2": 2.2}, sharded, True)
case("the same, with units kept whole until backward", "targets", {}, sharded, False)
case("tensor-parallel Llama (21 M), 8 tokens one at a time", "targets tcp", {"PyTorch": 4}, decoding)
case("torch.optim.NAdam as a rule, GPT-2", "targets", PEER, wrapped, torch.optim.NAdam, GPT2, True)
case("torch.optim.RMSprop, whole=False, GPT-2", "targets", PEER, wrapped, torch.optim.RMSprop, GPT2, False)
case("torch.optim.NAdam, 5,000 tensors of 256", "targets", {}, wrapped, torch.optim.NAdam, SMALL, True)
