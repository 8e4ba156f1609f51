"""Each collective's gradient, against sums that NumPy makes of all ranks' arrays."""

import numpy as np
import pytest
from expect import close, noise

import shardparam as sp

torch = pytest.importorskip("torch")
CASES = {
    "all_reduce same": lambda x, comm: sp.torch.all_reduce(x, comm, grad="same"),
    "all_reduce sum": lambda x, comm: sp.torch.all_reduce(x, comm, grad="sum"),
    "all_gather same": lambda x, comm: sp.torch.all_gather(x, comm, 1, grad="same"),
    "all_gather sum": lambda x, comm: sp.torch.all_gather(x, comm, 1, grad="sum"),
    "fan_out": lambda x, comm: sp.torch.fan_out(x, comm),
    "split": lambda x, comm: sp.torch.split(x, comm),
    "reduce_scatter": lambda x, comm: sp.torch.reduce_scatter(x, comm),
    "all_to_all": lambda x, comm: sp.torch.all_to_all(x, comm, 0, 1),
}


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
def test_forward_and_backward(case):
    world = sp.world()
    xs = [noise(k, (5, 4)) for k in range(world.size)]
    result, given, gradient = expected(case, xs, world.rank)
    x = torch.tensor(xs[world.rank], requires_grad=True)
    found = CASES[case](x, world)
    close(found.detach(), result), close(*torch.autograd.grad(found, x, torch.tensor(given)), gradient)


def test_grad_has_no_default():
    with pytest.raises(TypeError, match="grad"):
        sp.torch.all_reduce(torch.ones(1), sp.world())
    with pytest.raises(ValueError, match=r'"same".*"sum"'):
        sp.torch.all_reduce(torch.ones(1), sp.world(), grad="mean")
