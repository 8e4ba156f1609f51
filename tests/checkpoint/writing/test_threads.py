"""A save from a second thread stores one state of the model, or nothing."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jobs
import numpy as np
import pytest

import shardparam as sp
from shardparam.checkpoint.writing import shard


def pair():
    return sp.ParameterTuple(sp.Parameter(np.zeros(4), name) for name in "ab").init_data()


def test_a_save_between_two_assignments_is_refused(tmp_path, monkeypatch):
    owner = sp.world().operation
    params, has_begun, write_file = pair(), threading.Event(), shard.write_file

    def write_once_the_loop_waits(*args):
        has_begun.set()
        while not owner.writers:
            time.sleep(0.001)
        return write_file(*args)

    monkeypatch.setattr(shard, "write_file", write_once_the_loop_waits)
    params["a"].data = np.ones(4)
    with ThreadPoolExecutor(1) as pool:
        save = pool.submit(sp.save, tmp_path / "c", params)
        has_begun.wait()
        params["b"].data = np.ones(4)
    assert "another thread changed" in str(save.exception()) and not (tmp_path / "c").exists()


@pytest.mark.ranks(2)
def test_an_average_that_is_ahead_on_one_rank_is_not_saved(shared_tmp_path):
    ema = sp.optim.EMA(pair(), 0.5)
    if sp.world().rank:
        ema.step()
    with pytest.raises(sp.CheckpointError, match="different numbers of steps"):
        sp.save(shared_tmp_path / "c", ema.params, ema)


def test_another_thread_does_not_save_an_applied_average(tmp_path):
    ema = sp.optim.EMA(pair(), 0.5)
    with ema.apply(), ThreadPoolExecutor(1) as pool:
        assert "another thread has it" in str(pool.submit(sp.save, tmp_path / "c", ema.params).exception())


def test_a_simulation_waits_for_a_last_save(tmp_path):
    def leave_a_save_behind():
        pool = ThreadPoolExecutor(1)
        pool.submit(time.sleep, 0.05)
        pool.submit(sp.save, tmp_path / "c", pair())

    sp.simulate(leave_a_save_behind, ranks=2)
    assert sorted(sp.open_checkpoint(tmp_path / "c")) == ["a", "b"]


@pytest.mark.launches
def test_a_large_step_works_in_an_exit_handler():
    program = """if True:
        import atexit, numpy as np, shardparam as sp
        opt = sp.optim.SGD([sp.Parameter(np.zeros(1 << 21, "f4"), "w")], 1.0)
        def step():
            opt.params[0].grad = np.ones(1 << 21, "f4")
            opt.step()
            print(opt.params[0].data.max())
        step()
        atexit.register(step)
    """
    assert jobs.passes([sys.executable, "-c", program]) == "-1.0\n-2.0\n"
