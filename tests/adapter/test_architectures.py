"""Varied architectures of transformers, shrunk, train as in one process when sharded or tensor-parallel."""

import copy

import pytest
from architectures import ARCHITECTURES, build, loss_of
from expect import close
from torch_models import torch

import shardparam as sp


@pytest.mark.ranks(3)
@pytest.mark.parametrize("split", ["shard", "tensor_parallel"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_takes_the_step_of_one_process(name, split):
    model, task, world = build(name), ARCHITECTURES[name][0], sp.world()
    reference, seeds = copy.deepcopy(model), range(world.size) if split == "shard" else [0]
    (sum(loss_of(reference, task, seed) for seed in seeds) / len(seeds)).backward()
    torch.optim.SGD(reference.parameters(), 1.0).step()

    params = sp.from_torch(model, **{split: "x"})
    loss_of(model, task, world.rank if split == "shard" else 0).backward()
    sp.optim.SGD(params, 1.0).step()
    assert any(parameter.slice_shape != parameter.shape for parameter in params)
    for key, expected in reference.named_parameters():
        close(params[key].gather(), expected.detach(), 1e-4)
