import inspect

import numpy as np
import pytest

import shardparam as sp


def declare(*specs):
    return sp.ParameterTuple(sp.Parameter(sp.initializer(0, shape, dtype), name) for name, shape, dtype in specs)


A, B = ("a", (2, 6), "float32"), ("b", (2, 6), "float32")


@pytest.mark.ranks(2, 3, 20)
@pytest.mark.parametrize(
    ("usual", "odd", "sides"),
    [
        ([A], [("a", (3, 4), "float32")], r"'a' float32 \(2, 6\).*'a' float32 \(3, 4\)"),
        ([A], [("a", (2, 6), "int32")], "'a' float32.*'a' int32"),
        ([A, B], [B, A], "has 'a'.*has 'b'"),
        ([A, B], [A], "has 'b'.*nothing more"),
    ],
)
def test_differing_declarations(usual, odd, sides):
    world = sp.world()
    with pytest.raises(sp.CollectiveError, match=f"rank {world.size - 1} has") as caught:
        declare(*(odd if world.rank == world.size - 1 else usual)).init_data()
    caught.match(sides)
    assert world.all_reduce(1) == world.size


def step(params, **options):
    sp.optim.SGD(params, **{"learning_rate": 0.1} | options).step()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("call", "sides"),
    [
        (lambda w, p, odd: p.broadcast() if odd else p.all_reduce_grads(), "all_reduce_grads.*broadcast"),
        (lambda w, p, odd: p.all_reduce_grads(mean=not odd), "mean=True.*mean=False"),
        (lambda w, p, odd: p.all_reduce_grads(weight=1 if odd else None), "with a weight"),
        (lambda w, p, odd: p[odd].gather(), "gather.'a'.*gather.'b'"),
        (lambda w, p, odd: w.all_reduce(np.ones((3, 4) if odd else (2, 6))), r"\(2, 6\).*\(3, 4\)"),
        (lambda w, p, odd: w.all_reduce(1, "max" if odd else "sum"), "'sum'.*'max'"),
        (lambda w, p, odd: w.broadcast(1, root=odd), "root=0.*root=1"),
        (lambda w, p, odd: w.all_gather(np.ones((2, 2 + odd))), r"\(\*, 2\).*\(\*, 3\)"),
        (lambda w, p, odd: step(p, learning_rate=1 + odd), "learning_rate=1.*learning_rate=2"),
        (lambda w, p, odd: step(p, momentum=0.25 + 0.25 * odd), "'momentum': 0.25.*'momentum': 0.5"),
        (lambda w, p, odd: step(p, momentum=0.5 * odd), "state {}.*state {'velocity'"),
        (lambda w, p, odd: (setattr(p[1], "learning_rate", odd), step(p)), "'b' with rate"),
        (lambda w, p, odd: (setattr(p[1], "trainable", not odd), step(p)), "'b' is frozen on rank 1"),
        (lambda w, p, odd: sp.save(f"never-{odd}", p), "never-0.*never-1"),
        (lambda w, p, odd: sp.ParameterTuple([p[0].clone("c", odd)]).init_data(), "value=0.*value=1"),
    ],
)
def test_differing_calls(call, sides):
    world = sp.world()
    with pytest.raises(sp.CollectiveError, match=sides):
        call(world, declare(A, B).init_data(), int(world.rank == 1))


@pytest.mark.ranks(4)
def test_a_mesh_axis_is_checked_among_its_own_ranks():
    row, rank = sp.Mesh(dp=2, tp=2)["tp"], sp.world().rank
    if rank < 2:
        assert row.all_reduce(1) == 2
    else:
        with pytest.raises(sp.CollectiveError, match=r"rank 2 calls.*\(2,\).*rank 3 calls.*\(3,\)"):
            row.all_reduce(np.ones(rank))


@pytest.mark.ranks(4)
def test_one_rank_on_another_communicator():
    mesh = sp.Mesh(dp=2, tp=2)
    with pytest.raises(sp.CollectiveError, match=r"among ranks 0, 1, 2, 3.*among ranks 0, 1;"):
        (mesh["tp"] if sp.world().rank == 1 else sp.world()).barrier()


@pytest.mark.ranks(4)
def test_ranks_that_wait_in_a_cycle_raise():
    mesh, rank = sp.Mesh(dp=2, tp=2), sp.world().rank
    with pytest.raises(sp.CollectiveError, match="cycle") as caught:
        mesh["tp" if rank in (0, 3) else "dp"].barrier()
    for waiter in range(4):
        caught.match(rf"rank {waiter} waits in barrier\(\) at .*test_call_check.py:\d+ for rank")


@pytest.mark.ranks(2, 3)
def test_waiting_for_a_rank_that_has_finished_raises():
    if sp.world().rank != 1:
        with pytest.raises(sp.CollectiveError, match="rank 1 has finished"):
            sp.world().barrier()
        with pytest.raises(sp.CollectiveError, match="earlier failure"):
            sp.world().barrier()


@pytest.mark.ranks(2, 3)
def test_differing_calls_give_both_lines():
    world, line = sp.world(), inspect.currentframe().f_lineno
    with pytest.raises(sp.CollectiveError, match=rf"rank 0 is at .*py:{line + 5}, and rank 1 at .*py:{line + 3}\)"):
        if world.rank == 1:
            world.barrier()
        else:
            world.all_reduce(1)
