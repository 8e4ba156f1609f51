"""The memory of a sharded module's units: its address space, and views that outlive it."""

import gc
import sys

import jobs
import numpy as np
import pytest

import shardparam as sp

torch = pytest.importorskip("torch")

UNDER_A_LIMIT = """
    import resource, torch
    from pathlib import Path

    def train(model):
        optimizer = sp.optim.SGD(sp.from_torch(model, shard="dp"), 0.1)
        model(torch.ones(1, model[0].in_features)).sum().backward()
        optimizer.step()

    def lazily(layers, width):
        with sp.torch.lazy():
            return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))

    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    train(lazily(2, 256))  # loads all code
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), resource.RLIM_INFINITY))
    before = mappings()
    huge = lazily(500, 4096)  # 31 GiB
    sp.from_torch(huge, shard="dp")
    assert mappings() - before < 100
    del huge
    model = lazily(40, 2048)  # 640 MiB, so that there is no room for both the slices and the whole model
    sp.from_torch(model.requires_grad_(False), shard="dp").init_data()
    assert model(torch.ones(1, 2048)).isfinite().all()
    """


@pytest.mark.launches
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_address_space_and_mappings_follow_the_share_and_not_the_model(tmp_path):
    jobs.passes([sys.executable, jobs.script(tmp_path, UNDER_A_LIMIT)], env={"OMP_NUM_THREADS": "1"})


def numbered_layers():
    """All of a layer's weights are its number, from 1."""
    model = torch.nn.Sequential(*(torch.nn.Linear(70, 70) for _ in range(4)))
    for number, layer in enumerate(model, 1):
        for weight in layer.parameters():
            torch.nn.init.constant_(weight, number)
    return model


def keep_views_of_the_second(model, make_view):
    views = []
    model[1].register_forward_pre_hook(lambda layer, _: views.append(make_view(layer.weight.detach())))
    return views


@pytest.mark.ranks(2, ranks_per_host=1)
@pytest.mark.parametrize("make_view", [torch.t, torch.Tensor.numpy], ids=["tensor", "array"])
def test_a_kept_view_never_shows_another_layer(make_view):
    model, seen = numbered_layers(), set()
    optimizer = sp.optim.SGD(sp.from_torch(model, shard="dp"), 0.0)
    views = keep_views_of_the_second(model, make_view)

    def look(*_):
        seen.update(str(value) for view in views for row in view.tolist() for value in row)

    for layer in model:
        layer.register_forward_pre_hook(look)
    for _ in range(3):
        model(torch.zeros(1, 70)).sum().backward()
        optimizer.step()
    assert seen == {"2.0"}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make_view", [torch.Tensor.numpy, np.from_dlpack], ids=["numpy", "dlpack"])
def test_an_array_outlives_its_module(make_view):
    model = torch.nn.Sequential(*(torch.nn.Linear(3000, 3000) for _ in range(2)))  # too large for glibc's heap
    sp.from_torch(model, shard="dp")
    views = keep_views_of_the_second(model, make_view)
    with torch.no_grad():
        model(torch.zeros(1, 3000))
    del model
    gc.collect()
    assert not (np.abs(views[0]) > 1).any()


@pytest.mark.ranks(2)
def test_a_weight_that_pytorch_moves_during_its_forward_raises():
    model = numbered_layers()
    sp.from_torch(model, shard="dp")

    def share(layer, _):
        layer.weight.share_memory_()

    model[1].register_forward_pre_hook(share)
    with pytest.raises(RuntimeError, match=r"'1\.weight' was changed in place"):
        model(torch.zeros(1, 70))
