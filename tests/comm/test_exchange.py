"""Sums along the tree, and the ways that data takes between hosts."""

import numpy as np
import pytest
from expect import FLOATS, noise, pairwise, same_bits
from hypothesis import given
from hypothesis import strategies as st

import shardparam as sp
from shardparam.comm import tree


class Bracketed(str):
    def __add__(self, other):
        return Bracketed(f"({self} {other})")


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_nodes_that_are_added_apart_give_the_same_tree(places):
    terms, total = [Bracketed(k) for k in range(len(places))], tree.Fold(Bracketed.__add__)
    for node in tree.nodes_by_place(places):
        assert len({places[k] for k in node}) == 1
        total.push(node.start, tree.fold(terms[node.start : node.stop], Bracketed.__add__))
    assert total.total() == pairwise(terms)


def place(hosts):
    """Before any collective of the world: pretend that its ranks lie on these hosts."""
    sp.world().transport.hosts = tuple(hosts[: sp.world().size])


PLACEMENTS = ["000000", "012345", "001122", "000111", "010101", "000011", "011112", "100201"]


@pytest.mark.ranks(4, 6)
@pytest.mark.parametrize("hosts", PLACEMENTS)
def test_results_have_the_same_bits_wherever_ranks_lie(hosts, chunking):
    place(hosts)
    world, rank = sp.world(), sp.world().rank
    size = 5003 if chunking == "whole" else 203
    for dtype in FLOATS:
        terms = [noise(k, (size,), dtype) for k in range(world.size)]
        total = pairwise([term.astype(np.result_type(term.dtype, np.float32)) for term in terms]).astype(dtype)
        same_bits(world.all_reduce(terms[rank]), total)
        same_bits(world.all_reduce(terms[rank][:3]), total[:3])
        same_bits(world.reduce_scatter(terms[rank]), np.array_split(total, world.size)[rank])
    same_bits(world.all_reduce(terms[rank], "max"), np.max(terms, 0))
    same_bits(world.all_reduce(np.arange(size) * rank), np.arange(size) * sum(range(world.size)))
    for root in 0, 1, world.size - 1:
        same_bits(world.broadcast(terms[rank], root), terms[root])
    columns = [noise(k, (size // 5, k)) for k in range(world.size)]
    same_bits(world.all_gather(columns[rank], 1), np.hstack(columns))

    shapes = [(), (3,), (size,), (7, 9), (0,), (2, 40)]
    params = sp.ParameterTuple(sp.Parameter(noise(rank, shape, np.float16), f"p{shape}") for shape in shapes)
    params.init_data()
    for p in params:
        same_bits(p.data, noise(0, p.shape, np.float16))
        p.grad = noise(rank, p.shape, np.float16)
    params.all_reduce_grads(mean=False)
    for p in params:
        terms = [noise(k, p.shape, np.float16).astype(np.float32) for k in range(world.size)]
        same_bits(p.grad, pairwise(terms).astype(np.float16))
    split = sp.Parameter(noise(0, (9, 31)), layout=sp.Mesh(dp=2, tp=-1).layout(None, "dp")).init_data()
    same_bits(split.gather(), noise(0, (9, 31)))


def step(p):
    p.grad = p.data
    sp.optim.SGD([p], 0.1).step()


def gathered(p):
    with sp.ParameterTuple([p]).gathered("x"):
        pass


# Each with whether its parameter is split, and the least that a host must send, in sizes of it times (H - 1) / H.
WORKS = {
    "step": (step, False, 2),
    "all_reduce": (lambda p: sp.world().all_reduce(p.data), False, 2),
    "max": (lambda p: sp.world().all_reduce(p.data, "max"), False, 2),
    "broadcast": (lambda p: sp.ParameterTuple([p]).broadcast(), False, 1),
    "gather": (lambda p: p.gather(), True, 1),
    "gathered": (gathered, True, 1),
    "all_gather": (lambda p: sp.world().all_gather(p.data), True, 1),
}


@pytest.mark.parametrize("work", WORKS)
@pytest.mark.parametrize(("hosts", "per_host"), [(2, 4), (3, 2), (4, 1)])
def test_a_byte_crosses_to_a_host_once(work, hosts, per_host):
    function, is_split, least = WORKS[work]

    def run():
        layout = sp.Mesh(x=-1).layout("x" if is_split else None, None)
        function(sp.ParameterTuple([sp.Parameter(sp.initializer("ones", (960, 1024)), layout=layout)]).init_data()[0])
        return sp.world().traffic()

    sent = np.sum(sp.simulate(run, ranks=hosts * per_host, ranks_per_host=per_host), axis=0)
    assert sent[1] == pytest.approx(least * (hosts - 1) * 960 * 4096, rel=0.01)
    assert (sent[0] > 0) == (per_host > 1)
