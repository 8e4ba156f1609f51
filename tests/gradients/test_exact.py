"""`exact=True`: the bits of one rank, on any number."""

import numpy as np
import pytest
from expect import FLOATS, close, noise, same_bits

import shardparam as sp

SHAPES = {"matrix": (13, 6), "columns": (5, 9), "scalar": (), "table": (17, 4), "mixed": (9, 2), "rare": (7,)}
WEIGHTS = [[3, 1, 0, 7, 2, 5, 1], [2], [4, 4, 1, 9, 6, 2, 8, 3, 1, 0, 5], [0, 0, 3]]  # by step and micro-batch


def gradient(name, step, number, dtype):
    rng = np.random.default_rng((step, number, len(name)))
    dense = (rng.standard_normal(SHAPES[name]) * 10 ** rng.uniform(-2, 1)).astype(dtype)
    if name == "table" or (name == "mixed" and number % 3):
        rows = rng.integers(len(dense), size=5)
        return sp.SelectedRows(rows, dense[rows])
    return None if name == "rare" and number != 4 else dense


def train(dtype, is_sharded, tp=1):
    """Along `tp`, which is the outer axis, each rank has a part of the matrix's gradient."""
    mesh = sp.Mesh(tp=tp, dp=-1)
    dp, axis = mesh["dp"], "dp" if is_sharded else None
    layouts = {name: mesh.layout(*[axis, None][: len(shape)]) for name, shape in SHAPES.items()}
    layouts["columns"] = mesh.layout(None, axis)
    params = sp.ParameterTuple(
        sp.Parameter(noise(1, s, dtype), name, layout=layouts[name]) for name, s in SHAPES.items()
    )
    params["matrix"].partial_grad = ("tp",)
    optimizer, norms = sp.optim.Adam(params, 0.1, lazy_mode=True, grad_clip=sp.ClipGradByGlobalNorm(1)), []
    for step, weights in enumerate(WEIGHTS):
        numbers = range(len(weights) + (-len(weights) % dp.size if is_sharded else 0))[dp.rank :: dp.size]
        for number in optimizer.accumulate(numbers, [*weights, *[0] * 9].__getitem__, exact=True, over=dp):
            with params.gathered("dp") if is_sharded else np.errstate():
                for p in params:
                    p.grad = gradient(p.name, step, number, dtype)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    return [np.array(norms), *(p.gather() for p in params)]


@pytest.mark.ranks(2, 3, 4, 6, ranks_per_host=2)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_bits_are_those_of_one_rank(dtype, is_sharded):
    tp = 2 if sp.world().size == 6 else 1
    for found, alone in zip(train(dtype, is_sharded, tp), sp.simulate(train, dtype, False, tp, ranks=tp)[0]):
        same_bits(found, alone)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
def test_it_is_the_weighted_mean_and_its_norm(scale):
    world, p, weights = sp.world(), sp.Parameter(np.zeros(50), "p"), np.array([3, 1, 0, 7, 2]) * scale
    optimizer, terms = sp.optim.SGD([p], 1, check_finite=True), noise(0, (5, 50)) * scale
    for k in optimizer.accumulate(range(5)[world.rank :: 3], weights.__getitem__, exact=True):
        p.grad = terms[k] if weights[k] else np.full(50, np.nan)
    optimizer.step()
    mean = (weights / weights.sum()) @ terms / scale
    close(p.data / scale, -mean), close(optimizer.grad_norm / scale, np.linalg.norm(mean))
    for _ in optimizer.accumulate([0], exact=True):
        p.grad = np.where(np.arange(50) == 49, np.nan, 1)
    with pytest.raises(FloatingPointError, match="'p'"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_what_depends_on_the_ranks_is_refused():
    own = sp.optim.SGD([sp.Parameter(np.zeros(2), "own", layerwise_parallel=True)], 1)
    with pytest.raises(ValueError, match="'own' is layerwise"):
        own.accumulate([0], exact=True)
    split = sp.Parameter(np.zeros(2), "split", layout=sp.Mesh(tp=2).layout("tp"))
    with pytest.raises(ValueError, match=r"'split' is split.*over=mesh"):
        for _ in sp.optim.SGD([split], 1).accumulate([0], exact=True):
            split.grad = [1]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mistake", ["scale", "clear", "other"])
def test_what_an_exact_loop_would_overlook_is_refused(mistake):
    layout = sp.Mesh(dp=-1).layout("dp")
    a, b = both = sp.ParameterTuple(sp.Parameter(np.zeros(4), name, layout=layout) for name in "ab").init_data()
    with pytest.raises(RuntimeError, match="another optimizer" if mistake == "other" else "'a' was scaled, replaced"):
        for _ in sp.optim.SGD([a], 1).accumulate([0], exact=True):
            with both.gathered("dp"):
                (b if mistake == "other" else a).grad = np.ones(4)
            both.scale_grads(2) if mistake == "scale" else a.zero_grad()
