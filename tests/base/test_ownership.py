"""A step, save or load is never entered by another thread or by a signal handler."""

import faulthandler
import os
import signal
import threading
import time

import jobs
import numpy as np
import pytest

import shardparam as sp


class Descent(sp.optim.Rule):
    """Plain descent, which calls `hook` between the updates of two parameters."""

    name = "descent"

    def __init__(self, hook):
        self.hook = hook

    def update(self, data, grad, state, rate, step):
        data -= rate * grad
        if len(data) == 3:
            self.hook()


def training(hook):
    """An optimizer, and a step after which every value equals the number of steps."""
    optimizer = sp.optim.Optimizer([sp.Parameter(np.zeros(n), f"w{n}") for n in (2, 3, 4)], Descent(hook), 1.0)

    def step():
        for p in optimizer.params:
            p.grad = -np.ones(p.shape)
        optimizer.step()

    return optimizer, step


def stored(path):
    return {float(value) for tensor in sp.open_checkpoint(path).values() for value in tensor.read().flat}


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_handler_that_saves_runs_after_the_step(handle, tmp_path):
    optimizer, step = training(lambda: signal.raise_signal(signal.SIGUSR1))
    handle(lambda: sp.save(tmp_path / "c", optimizer.params, optimizer))
    handler = signal.getsignal(signal.SIGUSR1)
    step()
    assert stored(tmp_path / "c") == {1} and signal.getsignal(signal.SIGUSR1) is handler


def test_ctrl_c_lets_the_step_finish(handle, tmp_path):
    optimizer, step = training(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        step()
    sp.save(tmp_path / "c", optimizer.params, optimizer)
    assert stored(tmp_path / "c") == {1} and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_gets_through_and_the_half_step_is_never_stored(handle, tmp_path, monkeypatch):
    def insist():
        for _ in range(2 * optimizer.steps):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.02)

    monkeypatch.setattr("shardparam.base.signals._INSISTING_SECONDS", 0.01)
    optimizer, step = training(insist)
    step()
    sp.save(tmp_path / "c", optimizer.params, optimizer)
    with pytest.raises(KeyboardInterrupt):
        step()
    for refused in (step, lambda: sp.save(tmp_path / "c", optimizer.params)):
        with pytest.raises(RuntimeError, match=r"stopped half way \(KeyboardInterrupt\); load a checkpoint"):
            refused()
    sp.load(tmp_path / "c", optimizer.params)
    with pytest.raises(RuntimeError, match="optimizer's 'steps' after a step that stopped"):
        step()
    sp.load(tmp_path / "c", optimizer.params, optimizer)
    optimizer.rule.hook = int
    step()
    assert optimizer.params[2].data.tolist() == [2] * 4


def test_a_handler_inside_a_plain_collective_is_refused(handle, tmp_path):
    class Signalling:
        def __array__(self, *args, **kwargs):
            signal.raise_signal(signal.SIGUSR1)

    handle(lambda: sp.save(tmp_path / "c", [sp.Parameter(1.0)]))
    with pytest.raises(RuntimeError, match="in the middle of all_reduce, as from a signal handler"):
        sp.world().all_reduce(Signalling())
    assert sp.world().all_reduce(2) == 2 and not os.listdir(tmp_path)


@pytest.mark.ranks(1, 2)
def test_another_threads_save_waits_for_the_step(shared_tmp_path):
    saver = threading.Thread(target=lambda: sp.save(shared_tmp_path / "c", optimizer.params, optimizer))
    optimizer, step = training(int)

    def slow_rate(steps):
        saver.start()
        time.sleep(0.1)
        return 1.0

    optimizer.learning_rate = slow_rate
    step()
    saver.join()
    assert stored(shared_tmp_path / "c") == {1}


@pytest.mark.ranks(1, 2)
def test_values_that_a_thread_changes_by_hand_are_not_committed(shared_tmp_path, monkeypatch):
    w = sp.Parameter(np.zeros(8), "w", layout=sp.Mesh(x=-1).layout("x"))
    sp.save(shared_tmp_path / "c", [w])
    writer, fsync, me = threading.Thread(target=time.sleep, args=(0.3,)), os.fsync, threading.current_thread()
    writer.start()

    def changing_fsync(descriptor):
        if threading.current_thread() is me:
            w.data[0] += 1
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", changing_fsync)
    with pytest.raises(sp.CheckpointError, match="another thread changed the parameters"):
        sp.save(shared_tmp_path / "c", [w])
    writer.join()
    assert stored(shared_tmp_path / "c") == {0}


@pytest.mark.launches
def test_real_ranks_that_are_signalled_inside_a_step_save_it_whole(tmp_path):
    code = """
        import signal
        w = sp.Parameter(np.zeros(100_000), "w")

        def rate(steps):
            if steps == 2:
                signal.raise_signal(signal.SIGTERM)
            return 1.0

        opt = sp.optim.SGD([w], rate)
        signal.signal(signal.SIGTERM, lambda *_: (sp.save(sys.argv[1], [w], opt), sys.exit()))
        while True:
            w.grad = -np.ones(w.shape)
            opt.step()
        """
    jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, code), tmp_path / "c"))
    assert stored(tmp_path / "c") == {3}


@pytest.mark.launches
def test_ctrl_c_is_not_held_back_while_a_step_waits_for_a_stuck_rank(tmp_path):
    code = """
        import signal
        sp.runtime.watch._HOLD_SECONDS = 0.3
        signal.signal(signal.SIGINT, signal.default_int_handler)
        opt = sp.optim.SGD([sp.Parameter(0.0)], lambda steps: signal.raise_signal(signal.SIGINT) or 1.0)
        time.sleep(600 * sp.world().rank)
        opt.step()
        """
    outcome = jobs.run(jobs.launch("run", 2, jobs.script(tmp_path, code)), timeout=60)
    assert outcome.status != 0 and "KeyboardInterrupt" in outcome.err


def test_a_handler_that_another_library_has_chained_outlives_steps_and_a_stop_signal(handle, tmp_path):
    _, step = training(int)
    calls = []
    handle(lambda: calls.append("python"))
    with open(tmp_path / "log", "w") as log:
        faulthandler.register(signal.SIGUSR1, log, all_threads=False, chain=True)
        try:
            for action in step, lambda: sp.StopSignal().close():
                action()
                signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert (tmp_path / "log").read_text().count("most recent call first") == 2 and calls == ["python"] * 2
