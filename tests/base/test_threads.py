"""An exact loop's bits do not follow the number of threads that a rank happens to get."""

import sys

import jobs
import numpy as np
import pytest
import threadpoolctl

import shardparam as sp
from shardparam.base import environment


@pytest.fixture
def no_count(monkeypatch):
    for name in (*environment.THREAD_VARIABLES, "SHARDPARAM_CHOSEN"):
        monkeypatch.delenv(name, raising=False)


def blas_threads():
    return {found["num_threads"] for found in threadpoolctl.threadpool_info() if found["user_api"] == "blas"}


def counts_around_a_loop(count, exact=True):
    """Inside each pass, of which rank 0 has one more than the others."""
    world, w = sp.world(), sp.Parameter(np.zeros(3), "w")
    opt, seen = sp.optim.SGD([w], 0.1), []
    for _ in opt.accumulate(range(world.rank, 4, world.size), exact=exact):
        seen.append(count())
        w.grad = np.ones(3)
    opt.step()
    return seen


@pytest.mark.parametrize(
    ("variables", "exact", "inside"),
    [
        ({}, True, 1),
        ({"OMP_NUM_THREADS": "2", "SHARDPARAM_CHOSEN": "OMP_NUM_THREADS=2"}, True, 1),
        ({"OMP_NUM_THREADS": "2"}, True, 2),
        ({}, False, 2),
    ],
)
def test_an_exact_loop_has_one_thread_unless_the_user_has_set_more(variables, exact, inside, no_count, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with threadpoolctl.threadpool_limits(2, "blas"):
        seen = sp.simulate(counts_around_a_loop, blas_threads, exact, ranks=3)
        assert seen == [[{inside}] * 2, [{inside}], [{inside}]]
        assert blas_threads() == {2}


def test_the_rule_has_one_thread_after_an_exact_loop(no_count):
    seen = []

    class Counting(sp.optim.Rule):
        name = "counting"

        def update(self, data, grad, state, rate, step):
            seen.append(blas_threads())

    w = sp.Parameter(np.zeros(3), "w")
    opt = sp.optim.Optimizer([w], Counting(), 0.1)
    with threadpoolctl.threadpool_limits(2, "blas"):
        for exact, expected in (False, {2}), (True, {1}):
            for _ in opt.accumulate([0], exact=exact):
                w.grad = np.ones(3)
            opt.step()
            assert seen[-1] == expected


def test_each_simulated_rank_gets_its_pytorch_threads_back(no_count):
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        seen = sp.simulate(lambda: (counts_around_a_loop(torch.get_num_threads), torch.get_num_threads()), ranks=2)
    finally:
        torch.set_num_threads(before)
    assert seen == [([1, 1], 2)] * 2


@pytest.mark.launches
def test_default_launches_give_the_same_bits(no_count, tmp_path):
    pytest.importorskip("torch")
    code = """
        import torch, zlib
        world = sp.world()
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Linear(48, 300), torch.nn.LayerNorm(300))
        opt, batches = sp.optim.SGD(sp.from_torch(model), 0.1), torch.randn(2, 500, 48)
        for x in opt.accumulate(batches[world.rank :: world.size], exact=True):
            model(x).sin().sum().backward()
        opt.step()
        print([zlib.crc32(p.data.tobytes()) for p in opt.params])
        """
    path = jobs.script(tmp_path, code)
    commands = [sys.executable, path], jobs.launch("run", 1, path), jobs.launch("run", 2, path)
    lines = [line for command in commands for line in jobs.passes(command).splitlines()]
    assert lines == lines[:1] * 4
