"""Seeded random programs: real ranks and the simulator agree bit for bit, and with plain NumPy to rounding."""

import math

import numpy as np
import pytest
from expect import FLOATS, close, noise, same_bits

import shardparam as sp

TOLERANCES = {2: 0.1, 4: 1e-4, 8: 1e-11}


def random_layout(rng, ndim):
    sizes, left = [], sp.world().size
    while left > 1:
        sizes.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
        left //= sizes[-1]
    dims = {axis: rng.integers(-1, ndim) for axis in rng.permutation(len(sizes))}
    return sp.Layout(sizes, [[axis for axis in dims if dims[axis] == dim] for dim in range(ndim)])


def whole_gradient(p, seed, weights):
    """Each rank has a gradient of its own; a slice gets the weighted mean of its replicas'."""
    mean = np.zeros(p.shape)
    for rank in range(len(weights)):
        box, replicas = p.layout.slices(p.shape, rank), list(p.layout.replicas(rank))
        mean[box] += noise((*seed, rank), p.shape, p.dtype)[box].astype(float) * weights[rank] / weights[replicas].sum()
    return mean


def program(seed, folder):
    rng, world = np.random.default_rng(seed), sp.world()
    shapes = [tuple(rng.choice([0, 1, 2, 7, 8, 9, 31], rng.integers(4), p=[0.04, *[0.16] * 6])) for _ in range(4)]
    params = sp.ParameterTuple(
        sp.Parameter(
            sp.initializer(sp.init.Normal(1), shape, FLOATS[rng.integers(4)]), layout=random_layout(rng, len(shape))
        )
        for shape in shapes
    )
    expected = [p.preview(0, sp.Layout([1], [-1] * len(p.shape))).astype(float) for p in params]
    velocities = [np.zeros(shape) for shape in shapes]

    def make_optimizer():
        return sp.optim.SGD(params, 0.1, momentum=0.5, grad_clip=sp.ClipGradByGlobalNorm(3))

    optimizer = make_optimizer()
    for turn, action in enumerate(rng.choice(["step", "step", "reduce", "move", "broadcast"], 8)):
        if action == "move":
            sp.save(folder, params, optimizer)
            for p in params:
                p.reshard(random_layout(rng, len(p.shape)))
            moved, optimizer = [p.gather() for p in params], make_optimizer()
            sp.load(folder, params, optimizer)
            for p, values in zip(params, moved):
                same_bits(p.data, values[(*p.slices, ...)])
        elif action == "broadcast":
            params.broadcast()
        else:
            weights, present = rng.integers(1, 5, world.size), np.flatnonzero(rng.random(4) < 0.8)
            for k in present:
                params[k].grad = noise((turn, k, world.rank), shapes[k], params[k].dtype)[params[k].slices]
            if action == "reduce":
                params.all_reduce_grads(weight=weights[world.rank])
            optimizer.step(weights[world.rank])
            means = {k: whole_gradient(params[k], (turn, k), weights) for k in present}
            norm = math.sqrt(sum((mean**2).sum() for mean in means.values()))
            for k, mean in means.items():
                velocities[k] = 0.5 * velocities[k] + mean * 3 / max(3, norm)
                expected[k] -= 0.1 * velocities[k]
    params.check_replicas()
    for p, values in zip(params, expected):  # through the norm, the narrowest dtype bounds them all
        close(
            p.gather(), values, TOLERANCES[min(p.dtype.itemsize for p in params)] / (30 if p.dtype.itemsize > 2 else 1)
        )
    return [p.gather() for p in params]


@pytest.mark.ranks(2, 4, 6)
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, shared_tmp_path, chunking):
    world = sp.world()
    results = program(seed, shared_tmp_path / "here")
    if world.rank == 0:
        for result, simulated in zip(
            results, sp.simulate(program, seed, shared_tmp_path / "there", ranks=world.size)[0]
        ):
            same_bits(result, simulated)
