"""Sizing a module for an abstract mesh, and the ranges in PyTorch's profiler."""

import pytest
from torch_models import torch

import shardparam as sp


def layers():
    with sp.torch.lazy():
        return torch.nn.Sequential(*(torch.nn.Linear(240, 240) for _ in range(5)))


def step(model, optimizer):
    sp.torch.backward(optimizer, lambda x: model(x).mean(), [torch.ones(1, 240)])
    optimizer.step()


@pytest.mark.ranks(6)
@pytest.mark.parametrize(
    "split", [{}, {"shard": "dp"}, {"shard": "dp", "regather": False}, {"shard": "dp", "tensor_parallel": "x"}], ids=str
)
def test_an_abstract_mesh_gives_the_real_jobs_figures_and_leaves_the_module_alone(split):
    model = layers()
    sized = sp.from_torch(model, mesh=sp.Mesh.abstract(dp=3, x=2), **split).summary(sp.optim.AdamW)
    params = sp.from_torch(model, mesh=sp.Mesh(dp=3, x=2), **split)
    real = params.summary(optimizer := sp.optim.AdamW(params))
    assert (sized.peak_bytes, sized.sent_bytes) == (real.peak_bytes, real.sent_bytes)
    step(model, optimizer)  # the first does not know yet which unit is the last
    before = sum(sp.world().traffic())
    step(model, optimizer)
    assert sum(sp.world().traffic()) - before == pytest.approx(sized.sent_bytes, rel=0.03)


def test_the_peak_of_the_fullest_stage_has_two_units_with_their_gradients():
    params = sp.from_torch(layers(), mesh=sp.Mesh.abstract(pp=2, dp=8), pipeline="pp", shard="dp")
    layer = 4 * 240 * 241
    assert params.summary().peak_bytes == 3 * 2 * layer / 8 + 4 * layer


@pytest.mark.ranks(1)
def test_the_profiler_shows_fetches_reductions_and_updates():
    optimizer = sp.optim.SGD(sp.from_torch(model := layers(), shard="dp"), 0.1)
    with torch.profiler.profile() as profile:
        step(model, optimizer)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert [counts[f"shardparam: {name}"] for name in ("fetch", "reduce", "update")] == [10, 5, 1]
