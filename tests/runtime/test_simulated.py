import random
import sys
import threading
import time

import jobs
import numpy as np
import pytest

import shardparam as sp


def test_results_come_by_rank_on_256_ranks():
    def work(x):
        return sp.world().rank, sp.world().all_reduce(x), sp.Mesh(a=16, b=16)["a"].all_gather(sp.world().rank)[-1]

    assert sp.simulate(work, 2, ranks=256) == [(rank, 512, 240 + rank % 16) for rank in range(256)]


def test_an_exception_releases_the_others_and_names_its_rank():
    def work():
        if sp.world().rank == 2:
            raise KeyError("lost")
        sp.world().barrier()

    threads = threading.active_count()
    with pytest.raises(KeyError, match="lost") as caught:
        sp.simulate(work, ranks=4)
    assert "rank 2" in caught.value.__notes__[0]
    assert threading.active_count() == threads


def test_each_rank_has_its_own_global_generators():
    def draws(seed, between):
        np.random.seed(seed)
        random.seed(seed)
        return [(np.random.randn(), between(), random.random()) for _ in range(3)]

    expected = [draws(rank, lambda: None) for rank in range(3)]
    np.random.seed(9)
    assert sp.simulate(lambda: draws(sp.world().rank, sp.world().barrier), ranks=3) == expected
    assert np.random.rand() == np.random.RandomState(9).rand()


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_draws_is_as_in_separate_processes(seed):
    actions = [
        np.random.randn, np.random.rand, random.random, lambda: random.gauss(0, 1), lambda: None,
        lambda: np.random.seed(3), lambda: random.seed(3), lambda: np.random.set_bit_generator(np.random.PCG64(1)),
    ]  # fmt: skip

    def start():
        np.random.set_bit_generator(np.random.MT19937(seed))
        random.seed(seed)
        return np.random.randn(), random.gauss(0, 1)  # each leaves a spare normal

    def draws(rank, between):
        chosen = np.random.default_rng([seed, rank]).choice(8, 200, p=[0.25, 0.15, 0.1, 0.2, 0.21, 0.04, 0.04, 0.01])
        return [(actions[k](), between())[0] for k in chosen]

    expected = [start() and draws(rank, lambda: None) for rank in range(3)]
    after = start() and (np.random.randn(), np.random.rand(), random.gauss(0, 1), random.random())
    start()
    assert sp.simulate(lambda: draws(sp.world().rank, sp.world().barrier), ranks=3) == expected
    assert (np.random.randn(), np.random.rand(), random.gauss(0, 1), random.random()) == after


def test_settings_are_inherited_and_counters_fresh():
    def work():
        value = sp.Parameter(sp.initializer("normal", 3, sp.get_default_dtype()), "w").init_data().data
        sp.set_seed(99)
        sp.set_default_dtype("float16")
        return value.tolist()

    sp.set_seed(4)
    sp.set_default_dtype("float64")
    results = sp.simulate(work, ranks=2)
    assert results == [work()] * 2


@pytest.mark.parametrize("use", [lambda m, p: m["x"], lambda m, p: p.data, lambda m, p: p.init_data()])
def test_objects_from_outside_are_refused(use):
    with pytest.raises(RuntimeError, match="made outside this simulated rank"):
        sp.simulate(use, sp.Mesh(x=1), sp.Parameter(np.ones(2), "w"), ranks=2)


def test_a_collective_during_an_import_raises_instead_of_hanging(tmp_path, monkeypatch):
    jobs.script(tmp_path, "sp.world().barrier()", "eager_module.py")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(sp.CollectiveError, match="while importing 'eager_module'"):
        sp.simulate(lambda: __import__("eager_module"), ranks=2)


def test_a_slow_rank_is_reported_and_not_killed(monkeypatch, capsys):
    def work():
        time.sleep(0.5 * sp.world().rank)
        return sp.world().all_reduce(1)

    monkeypatch.setenv("SHARDPARAM_REPORT_SECONDS", "0.1")
    assert sp.simulate(work, ranks=2) == [2, 2]
    assert "wait for rank 1, at " + __file__ in capsys.readouterr().err


def test_importing_and_simulating_load_neither_mpi_nor_numba():
    code = "import sys, shardparam as sp; sp.simulate(lambda: sp.world().barrier(), ranks=2); sp.world(); "
    code += "print({'mpi4py.MPI', 'numba', 'torch', 'ml_dtypes'} & set(sys.modules))"
    assert jobs.passes([sys.executable, "-c", code]) == "set()\n"


def traffic(ranks, tensors, size):
    def work():
        params = sp.ParameterTuple(sp.Parameter(sp.initializer(0, size), f"p{i}") for i in range(tensors))
        optimizer, transport = sp.optim.AdamW(params), sp.world().transport
        for p in params:
            p.grad = np.ones(size, np.float32)
        notes = sum(transport.notes)
        optimizer.step()
        return sum(transport.messages), sum(transport.data_bytes), sum(transport.notes) - notes

    return sp.simulate(work, ranks=ranks)[-1]


def test_messages_do_not_grow_with_the_parameters_nor_bytes_with_the_ranks():
    assert traffic(8, 200, 16)[0] == traffic(8, 2, 16)[0] == 2 * 7
    for ranks in (2, 8, 32):
        assert traffic(ranks, 4, 1024)[1:] == (2 * 4 * 4096 * (ranks - 1) // ranks, 1)


def test_a_thread_that_cannot_be_started_ends_the_simulation(monkeypatch):
    start, threads = threading.Thread.start, threading.active_count()

    def limited(thread):
        if threading.active_count() > threads + 3:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    with pytest.raises(RuntimeError, match=r"simulated rank 4 of 8.*ulimit"):
        sp.simulate(lambda: sp.world().barrier(), ranks=8)
    assert threading.active_count() == threads


@pytest.mark.launches
@pytest.mark.parametrize("setting", [{}, {"MKL_NUM_THREADS": "1"}])
def test_run_gives_simulated_ranks_the_threads_of_real_ones(setting, tmp_path):
    pytest.importorskip("torch")
    code = """
        import scipy.linalg, threadpoolctl, torch
        print(torch.get_num_threads(), sorted(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
        """
    ranks, path = 1 if setting else 2, jobs.script(tmp_path, code)
    real, simulated = (jobs.passes(jobs.launch(how, ranks, path), env=setting) for how in ("run", "simulate"))
    assert real == simulated
