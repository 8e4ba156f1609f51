"""Saving in the background, `Checkpoints` and `StopSignal`."""

import errno
import itertools
import os
import re
import signal
import threading
import time
import warnings
from pathlib import Path

import jobs
import numpy as np
import pytest
from disks import disk_is_full, failing, kill
from expect import noise, peak_memory, same_bits

import shardparam as sp
from shardparam.checkpoint.format import manifest
from shardparam.checkpoint.writing import shard


def trainer():
    split = sp.Parameter(noise(0, (701, 3)), "split", layout=sp.Mesh(x=-1).layout("x", None))
    return sp.optim.Adam([split, sp.Parameter(noise(1, (901,)), "whole")], 0.1)


def step(optimizer):
    for p in optimizer.params:
        p.grad = np.cos(p.data)
    optimizer.step()


def values(optimizer):
    return [p.gather() for p in (*optimizer.params, *optimizer.state)]


@pytest.fixture
def slow_disk(monkeypatch):
    """Writes wait until the event is set."""
    may_write, write_file = threading.Event(), shard.write_file
    monkeypatch.setattr(shard, "write_file", lambda *args: may_write.wait(60) and write_file(*args))
    return may_write


@pytest.mark.ranks(1, 3)
def test_a_background_save_holds_the_step_of_its_call_and_ends_by_itself(shared_tmp_path, slow_disk):
    optimizer, path = trainer(), shared_tmp_path / "c"
    step(optimizer)
    expected, saving = values(optimizer), sp.save(path, optimizer.params, optimizer, extra="then", wait=False)
    step(optimizer), step(optimizer)
    assert not saving.done() and not sp.checkpoint_exists(path)
    sp.world().barrier()
    slow_disk.set()
    while not saving.done():
        time.sleep(0.01)
    assert sp.checkpoint_exists(path) and len(os.listdir(path)) == 1 + sp.world().size
    saving.wait(), saving.wait()
    assert sp.load(path, optimizer.params, optimizer) == "then"
    for found, then in zip(values(optimizer), expected, strict=True):
        same_bits(found, then)


def test_the_snapshot_is_one_copy_of_what_the_rank_writes(tmp_path):
    params = sp.ParameterTuple([sp.Parameter(sp.initializer(1, (4000, 4000)), "w")]).init_data()
    rise, _ = peak_memory(lambda: [sp.save(tmp_path / "c", params, wait=False) for _ in range(3)][-1].wait())
    assert 60e6 < rise < 80e6


def fill_the_disk(monkeypatch, is_report_too):
    def refusing(function, ending):
        return lambda path, *args: disk_is_full() if str(path).endswith(ending) else function(path, *args)

    monkeypatch.setattr(shard, "write_file", refusing(shard.write_file, "1.safetensors"))
    if is_report_too:
        monkeypatch.setattr(Path, "write_text", refusing(Path.write_text, "1.pending"))


@pytest.mark.parametrize("is_report_too", [False, True])
@pytest.mark.parametrize("when", ["wait", "save", "load", "exit"])
def test_a_failure_in_the_background_is_raised_and_loses_nothing(when, is_report_too, tmp_path, monkeypatch):
    def work():
        runs, params = sp.Checkpoints(tmp_path, keep=1), trainer().params
        saving = runs.save(2, params, wait=False)
        while not saving.done():
            time.sleep(0.01)
        if when != "exit":
            with pytest.raises(sp.CheckpointError, match=r"No space left.*on rank 1"):
                {"wait": saving.wait, "save": lambda: runs.save(3, params), "load": lambda: runs.resume(params)}[when]()
            assert saving.done() and runs.resume(params) == 1

    sp.Checkpoints(tmp_path).save(1, trainer().params)
    fill_the_disk(monkeypatch, is_report_too)
    if when == "exit":
        with pytest.raises(sp.CheckpointError, match="No space left"):
            sp.simulate(work, ranks=3)
    else:
        sp.simulate(work, ranks=3)
    assert os.listdir(tmp_path) == ["step-00000001"]


@pytest.mark.launches
@pytest.mark.parametrize(
    ("ending", "cause", "steps"),
    [
        ("pass", None, [1, 2]),
        ("if rank == 1: raise KeyError('the cause')", "the cause", [1, 2]),
        ("if rank == 1: os.kill(os.getpid(), 9)", "", [1]),
        ("is_full = rank == 1", "No space left", [1]),
    ],
)
def test_the_end_of_a_job_during_a_background_save(ending, cause, steps, tmp_path):
    code = f"""
        from shardparam.checkpoint.writing import shard
        rank, runs, params, is_full = sp.world().rank, sp.Checkpoints(sys.argv[1]), [sp.Parameter(np.ones(9999))], False
        runs.save(1, params)
        def slowly(path, *args, write=shard.write_file):
            time.sleep(1)
            return write(path, *args) if not is_full else os.write(os.open("/dev/full", os.O_WRONLY), b"?")
        shard.write_file = slowly
        runs.save(2, params, wait=False)
        {ending}
        """
    outcome = jobs.run(jobs.launch("run", 2, jobs.script(tmp_path, code), tmp_path / "run"), timeout=60)
    assert outcome.status == 0 if cause is None else outcome.status and cause in outcome.err
    assert [int(path.name[5:]) for path in sorted((tmp_path / "run").glob("step-*"))] == steps


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("wait", [True, False])
def test_the_last_few_are_kept_and_the_newest_resumes(wait, shared_tmp_path):
    runs, optimizer = sp.Checkpoints(shared_tmp_path / "a run", keep=2), trainer()
    assert runs.latest() is None and runs.resume(optimizer.params, optimizer) is None
    for number in 0, 9, 10, 10, 123456789:
        step(optimizer)
        saving = runs.save(number, optimizer.params, optimizer, extra=[optimizer.steps], wait=wait)
    assert runs.latest().name == "step-123456789"
    assert (saving is None) if wait else saving.wait() is None
    assert sorted(os.listdir(runs.root)) == ["step-00000010", "step-123456789"]
    again, other = sp.Checkpoints(runs.root), trainer()
    assert (again.resume(other.params, other), again.extra, again.latest().name) == (123456789, [5], "step-123456789")
    for found, expected in zip(values(other), values(optimizer), strict=True):
        same_bits(found, expected)
    with pytest.raises(sp.CheckpointError, match=r"cannot save step 11.*holds step 123456789"):
        again.save(11, other.params, wait=wait)
    with pytest.raises(sp.CheckpointError, match="has the shape"):
        again.resume([sp.Parameter(np.zeros(3), "whole")])


def flip_a_byte(path):
    file = path / "shardparam-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"!")


DAMAGE = [
    flip_a_byte,
    lambda path: (path / "shardparam.json").unlink(),
    lambda path: next(path.glob("*.safe*")).unlink(),
]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_and_does_not_count(damage, tmp_path):
    def work():
        runs, params = sp.Checkpoints(tmp_path, keep=2), trainer().params
        assert runs.resume(params) == 1 and runs.latest().name == "step-00000001"
        runs.save(2, params), runs.save(4, params)

    for number in 1, 3:
        sp.Checkpoints(tmp_path).save(number, trainer().params)
    (tmp_path / "step-00000001" / "notes.txt").write_text("mine")
    damage(tmp_path / "step-00000003")
    with pytest.warns(UserWarning, match=r"resuming from step 1, since .*step-00000003"):
        sp.simulate(work, ranks=2)
    assert os.listdir(tmp_path / "step-00000001") == ["notes.txt"]
    damage(tmp_path / "step-00000002"), damage(tmp_path / "step-00000004")
    with pytest.raises(sp.CheckpointError, match=r"every checkpoint .* is damaged"):
        sp.Checkpoints(tmp_path).resume(trainer().params)


def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_a_damaged_one(tmp_path, monkeypatch):
    runs, params, read_json = sp.Checkpoints(tmp_path), trainer().params, manifest.read_json
    runs.save(1, params), runs.save(2, params)

    def refusing(path):
        if "step-00000002" in path:
            raise PermissionError(errno.EACCES, "Permission denied")
        return read_json(path)

    monkeypatch.setattr(manifest, "read_json", refusing)
    with pytest.raises(sp.CheckpointError, match="Permission denied"):
        runs.resume(params)


def kill_at_each_operation(root, can_swap, newest):
    def save(number):
        sp.Checkpoints(root, keep=1).save(number, [sp.Parameter(np.full(3000, float(number)), "w")])

    found = set()
    for number in itertools.count():
        sp.simulate(save, first := 10 * number, ranks=2)
        if (child := os.fork()) == 0:
            with failing(0, number, kill, can_swap):
                sp.simulate(save, first + newest, ranks=2)
            os._exit(0)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            return found, number
        w = sp.Parameter(np.zeros(3000), "w")
        with warnings.catch_warnings(action="error"):
            resumed = sp.Checkpoints(root).resume([w])
        assert (w.data == resumed).all()
        found.add(resumed - first)
        sp.simulate(save, first + 5, ranks=2)
        assert os.listdir(root) == [f"step-{first + 5:08}"], os.listdir(root)


@pytest.mark.parametrize(("can_swap", "newest"), [(True, 1), (True, 0), (False, 0)])
def test_a_kill_at_each_file_operation_leaves_a_run_that_resumes(can_swap, newest, tmp_path):
    steps, operations = jobs.in_new_process(kill_at_each_operation, str(tmp_path), can_swap, newest)
    assert steps == {0, newest} and operations > 12


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_is_seen_by_all(number):
    world = sp.world()
    with sp.StopSignal() as stop:
        assert not stop.received()
        world.barrier()
        if world.rank == world.size - 1:
            signal.raise_signal(number)
        assert stop.received() and stop.received()


def test_handlers_come_back_after_a_simulation_and_in_a_forked_worker():
    before = signal.getsignal(signal.SIGTERM)
    sp.simulate(sp.StopSignal, ranks=2)
    assert signal.getsignal(signal.SIGTERM) is before
    with sp.StopSignal(), warnings.catch_warnings(action="ignore"):
        if (child := os.fork()) == 0:
            os._exit(signal.getsignal(signal.SIGTERM) is not before)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.launches
def test_a_job_that_is_told_to_stop_on_one_rank_resumes_as_if_unbroken(tmp_path):
    train = jobs.launch("run", 2, jobs.ROOT / "examples" / "train_lm.py", "--checkpoint", tmp_path / "run", "--steps")
    process = jobs.start([*train, 100_000])
    assert any(line.startswith("step   50") for line in process.stdout)
    ranks = [line for line in jobs.processes(tmp_path / "run") if not re.search("mpiexec|hydra|prterun| run -n ", line)]
    os.kill(int(ranks[-1].split()[0]), signal.SIGTERM)
    outcome = jobs.finish(process, 60)
    stopped = int(sp.Checkpoints(tmp_path / "run").latest().name[5:])
    assert outcome.status == 0 and len(ranks) == 2 and stopped >= 50
    resumed = jobs.passes([*train, stopped + 20])
    unbroken = jobs.passes([*train[:-3], "--steps", stopped + 20])
    assert f"resumed at step {stopped}" in resumed
    assert re.findall("digest.*", resumed) == re.findall("digest.*", unbroken) != []


def test_a_runs_folder_and_one_of_its_checkpoints_are_not_taken_for_each_other(tmp_path):
    opt, runs = trainer(), sp.Checkpoints(tmp_path)
    for step in 9, 10:
        runs.save(step, opt.params, opt)
    inside = sp.Checkpoints(runs.latest())
    for call in lambda: inside.resume(opt.params, opt), lambda: inside.save(11, opt.params), inside.latest:
        with pytest.raises(sp.CheckpointError, match="is one checkpoint"):
            call()
    for call in lambda: sp.load(tmp_path, opt.params), lambda: sp.checkpoint_exists(tmp_path):
        with pytest.raises(sp.CheckpointError, match=r"give one, such as .*step-00000010"):
            call()
    assert runs.resume(opt.params, opt) == 10


def test_a_background_save_reuses_the_last_ones_memory_and_none_of_its_values(tmp_path):
    w = sp.Parameter(noise(0, (3_000_000,)), "w")
    sp.save(tmp_path / "a", [w], wait=False).wait()
    w.data[:] = noise(1, w.shape)
    assert peak_memory(lambda: sp.save(tmp_path / "b", [w], wait=False).wait())[0] < w.data.nbytes / 2
    sp.load(tmp_path / "b", [back := sp.Parameter(np.zeros_like(w.data), "w")])
    same_bits(back.data, w.data)
