"""What the module is like: its ties, its hooks and its activation checkpoints."""

import numpy as np
import torch
from programs.feature import Phase, feature
from programs.network import DEPTH, Gain
from programs.splits import WITH_TENSOR_PARALLELISM
from torch import nn

import shardparam as sp


def _some_blocks(rng):
    return rng.choice(DEPTH, rng.integers(1, DEPTH + 1), replace=False).tolist()


@feature(Phase.NETWORK)
def tied_head(run, rng):
    run.model.head.weight = run.model.table.weight


@feature(Phase.NETWORK)
def tied_blocks(run, rng):
    first, second = (run.model.blocks[number] for number in rng.choice(DEPTH, 2, replace=False))
    second.up.weight = first.up.weight


@feature(Phase.NETWORK, rules_out=["dense gradients"])
def sparse_table(run, rng):
    run.model.table.sparse = run.is_split  # PyTorch's optimizers take no sparse gradient


@feature(Phase.NETWORK, uses=["a middle"])
def partial_weight(run, rng):
    for block in run.model.blocks:
        block.middle = nn.Sequential(block.middle, Gain().double())
    run.model.plan["blocks.*.middle"] = "partial"


@feature(Phase.NETWORK, WITH_TENSOR_PARALLELISM, rules_out=["a middle"])
def unplanned_weight_between_column_and_row(run, rng):
    run.model.blocks[rng.integers(DEPTH)].middle = Gain().double()


@feature(Phase.NETWORK, WITH_TENSOR_PARALLELISM, rules_out=["a middle"])
def softmax_between_column_and_row(run, rng):
    run.model.blocks[rng.integers(DEPTH)].middle = nn.Softmax(-1)


@feature(Phase.NETWORK)
def float32(run, rng):
    run.model.float()


@feature(Phase.NETWORK)
def frozen_from_the_start(run, rng):
    for name in run.some_names(rng):
        run.weights[name].requires_grad_(name == "temperature")  # a loss needs one weight that is trained


@feature(Phase.NETWORK)
def checkpointing(run, rng):
    run.model.checkpointing |= {number: {"use_reentrant": False} for number in range(DEPTH)}


@feature(Phase.NETWORK, rules_out=["autograd.grad", "tensors from inside a block"])
def reentrant_checkpointing(run, rng):
    run.model.checkpointing |= {number: {"use_reentrant": True} for number in _some_blocks(rng)}


@feature(Phase.NETWORK)
def discarded_stage_variable(run, rng):
    if run.is_split:
        sp.Variable(np.zeros(3), "scratch", layout=sp.Mesh(dp=-1).at(dp=0).layout(None))


@feature(Phase.HOOK)
def forward_hooks(run, rng):
    for number in _some_blocks(rng):
        block = run.model.blocks[number]
        block.register_forward_pre_hook(lambda module, args: (args[0] * 0.9, *args[1:]))
        block.up.register_forward_hook(lambda module, args, output: output.sin())
        block.register_forward_hook(lambda module, args, output: output + 0.1)


@feature(Phase.HOOK)
def backward_hooks(run, rng):
    def halve(module, input_gradients, output_gradients):
        return tuple(None if gradient is None else gradient / 2 for gradient in input_gradients)

    for number in _some_blocks(rng):
        run.model.blocks[number].register_full_backward_hook(halve)


@feature(Phase.HOOK)
def weight_hooks(run, rng):
    for name in run.some_names(rng, share=0.6):
        if run.weights[name].requires_grad:
            run.weights[name].register_hook(lambda gradient: gradient * 0.5)


@feature(Phase.BETWEEN)
def move_to_the_cpu(run, rng):
    run.model.to(torch.device("cpu"))


@feature(Phase.BETWEEN)
def move_to_cpu_0(run, rng):
    if run.is_split:
        run.model.to("cpu:0")


@feature(Phase.BETWEEN)
def freeze_and_thaw(run, rng):
    frozen = set(run.some_names(rng, share=rng.choice([0.1, 0.4, 0.9]))) - {"temperature"}
    run.note(f"only {sorted(frozen)} are frozen")
    is_by_parameter = run.is_split and rng.random() < 0.5
    for name, weight in run.weights.items():
        (run.params[name] if is_by_parameter else weight).requires_grad = name not in frozen


@feature(Phase.BETWEEN)
def train_only_the_offsets(run, rng):
    for name, weight in run.weights.items():
        weight.requires_grad_(name.endswith(("offset", "temperature")))
