import numpy as np
import pytest

import shardparam as sp
from shardparam.comm.exchange import Exchange, Sum
from shardparam.comm.plan import Plan
from shardparam.kernels.table import Table


@pytest.mark.ranks(1, 3)
def test_an_exchange_can_be_taken_a_round_at_a_time_between_other_collectives(chunking):
    world, sizes, visited = sp.world(), [0, 5, 700, 31], []
    edges = [np.linspace(0, size, world.size + 1).astype(int) for size in sizes]
    plan = Plan(world, np.dtype(float), edges)
    terms, out = (Table.of([np.arange(size) * factor for size in sizes]) for factor in (1.0 + world.rank, 0.0))
    total = Sum(terms.at, plan.mine(out.at), plan.nowhere, np.ones(world.size), 1.0)
    exchange = Exchange(plan, total, lambda first, last: visited.extend(range(first, last)), out.at)
    while exchange.advance():
        assert world.all_reduce(np.ones(3000))[-1] == world.size
    assert visited == list(range(len(plan.counts)))
    for array in out.arrays:
        assert (array == np.arange(len(array)) * sum(range(1, world.size + 1))).all()
