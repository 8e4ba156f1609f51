"""Each collective's gradient, against sums that NumPy makes of all ranks' arrays."""

import numpy as np
import pytest
from expect import close, noise

import shardparam as sp

CASES = {
    "all_reduce same": lambda library, x, comm: library.all_reduce(x, comm, grad="same"),
    "all_reduce sum": lambda library, x, comm: library.all_reduce(x, comm, grad="sum"),
    "all_gather same": lambda library, x, comm: library.all_gather(x, comm, 1, grad="same"),
    "all_gather sum": lambda library, x, comm: library.all_gather(x, comm, 1, grad="sum"),
    "fan_out": lambda library, x, comm: library.fan_out(x, comm),
    "split": lambda library, x, comm: library.split(x, comm),
    "reduce_scatter": lambda library, x, comm: library.reduce_scatter(x, comm),
    "all_to_all": lambda library, x, comm: library.all_to_all(x, comm, 0, 1),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def expected(case, xs, rank):
    """This rank's result, the gradient that it is given for that, and the one that it should get for its `x`."""
    size, kind = len(xs), case.split()[0]
    results = {
        "all_reduce": [sum(xs)] * size,
        "all_gather": [np.hstack(xs)] * size,
        "fan_out": xs,
        "split": [np.array_split(x, size)[k] for k, x in enumerate(xs)],
        "reduce_scatter": np.array_split(sum(xs), size),
        "all_to_all": np.array_split(np.hstack(xs), size),
    }[kind]
    given = [noise(9 + k, result.shape) for k, result in enumerate(results)]
    total = given[rank] if "same" in case else sum(given) if "sum" in case or kind == "fan_out" else np.vstack(given)
    return results[rank], given[rank], np.hsplit(total, size)[rank] if kind in ("all_gather", "all_to_all") else total


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward(case, torch):
    world = sp.world()
    xs = [noise(k, (5, 4)) for k in range(world.size)]
    result, given, gradient = expected(case, xs, world.rank)
    x = torch.tensor(xs[world.rank], requires_grad=True)
    found = CASES[case](sp.torch, x, world)
    close(found.detach(), result), close(*torch.autograd.grad(found, x, torch.tensor(given)), gradient)


def test_grad_has_no_default(torch):
    with pytest.raises(TypeError, match="grad"):
        sp.torch.all_reduce(torch.ones(1), sp.world())
    with pytest.raises(ValueError, match=r'"same".*"sum"'):
        sp.torch.all_reduce(torch.ones(1), sp.world(), grad="mean")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("case", CASES)
def test_in_jax_with_and_without_jit(case, jax):
    world = sp.world()
    xs = [noise(k, (5, 4)) for k in range(world.size)]
    result, given, gradient = expected(case, xs, world.rank)

    def both(x, given):
        found, backward = jax.vjp(lambda x: CASES[case](sp.jax, x, world), x)
        return found, *backward(given)

    for function in both, jax.jit(both):
        found, found_gradient = function(np.float32(xs[world.rank]), np.float32(given))
        close(found, result, 1e-5), close(found_gradient, gradient, 1e-5)


@pytest.fixture
def shared_function(jax):
    """Two collectives that no data orders, in a loop, with products that XLA gives to its threads."""

    def layer(x, w):
        world = sp.world()
        left, right = (sp.jax.all_reduce(sp.jax.fan_out(y, world) @ w, world, grad="same") for y in (x, x[:100]))
        return left.at[:100].add(right), None

    return jax.jit(jax.value_and_grad(lambda x, ws: jax.lax.scan(jax.checkpoint(layer), x, ws)[0].sum()))


@pytest.mark.ranks(2, 4)
def test_jitted_collectives_keep_their_place_among_the_others(shared_function):
    world, x = sp.world(), noise(0, (300, 300), np.float32)
    ws = [noise(1 + k, (2, 300, 300), np.float32) / 30 for k in range(world.size)]
    for turn in range(3):
        value, gradient = shared_function(x, ws[world.rank])
        assert world.all_reduce(turn) == turn * world.size  # while the compiled code may still be running
    (first, second), factors = np.sum(ws, 0, float), np.where(np.arange(300) < 100, 4, 1)[:, None]
    close(value, (factors * x @ first @ second).sum(), 1e-2)
    close(gradient, factors * (first @ second).sum(1), 1e-3)


@pytest.mark.ranks(2)
def test_a_collective_in_jax_can_be_mapped_and_differentiated_twice(jax):
    world, x = sp.world(), np.float32([[1, 2], [3, 4], [5, 6]])
    close(jax.vmap(lambda row: sp.jax.all_gather(row, world, grad="same"))(x), np.hstack([x, x]))
    close(jax.grad(jax.grad(lambda y: sp.jax.all_reduce(y, world, grad="sum") ** 2))(1.0), 8)


def test_jitted_ranks_that_differ_raise(jax):
    def work():
        world = sp.world()
        return float(jax.jit(lambda x: sp.jax.all_reduce(x, world, grad="same").sum())(np.ones(1 + world.rank)))

    with pytest.raises(Exception, match="ranks disagree"):
        sp.simulate(work, ranks=2)


@pytest.mark.ranks(1, 3)
def test_the_gradients_of_an_exchange_go_back(torch):
    world = sp.world()
    pieces = [torch.full((world.rank + j, 2), 1.0 + world.rank, requires_grad=True) for j in range(world.size)]
    arrived = sp.torch.exchange(pieces, world)
    assert [x.tolist() for x in arrived] == [[[1.0 + j] * 2] * (world.rank + j) for j in range(world.size)]
    (arrived[-1].sum() * (world.rank + 5)).backward()
    for j, piece in enumerate(pieces):
        close(piece.grad, np.full(piece.shape, (j + 5) * (world.rank == world.size - 1)))
