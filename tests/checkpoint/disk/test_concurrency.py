"""Readers beside writers, and writers beside each other."""

import contextlib
import errno
import fcntl
import itertools
import os
import random
import signal
import sys
import threading
import time

import jobs
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shardparam as sp
from shardparam.checkpoint.disk import held_file, lock, swap
from shardparam.checkpoint.reading import load as loading
from shardparam.cli import main

SHARD = "shardparam-00000.safetensors"


def save(path, value, size=400_000):
    layout = sp.Mesh(x=-1).layout("x")
    sp.save(path, [sp.Parameter(sp.initializer(value, size), "w", layout=layout)], extra=value)


def target():
    return sp.Parameter(sp.initializer(-1, 400_000), "w").init_data()


def between_the_passes(monkeypatch, action):
    """Have `action` run once in a load, after the checks and before the copy."""
    run_reads, done = loading.run_reads, []

    def hooked(reads, *others):
        if reads and not done:
            done.append(action())
        run_reads(reads, *others)

    monkeypatch.setattr(loading, "run_reads", hooked)


def test_a_save_in_the_middle_of_a_load_changes_nothing(tmp_path, monkeypatch):
    sp.simulate(save, tmp_path / "c", 1, ranks=3)
    between_the_passes(monkeypatch, lambda: sp.simulate(save, tmp_path / "c", 2, ranks=2))
    w = target()
    assert sp.load(tmp_path / "c", [w]) == 1 and (w.data == 1).all()


def test_ranks_that_open_either_side_of_a_save_agree_on_one(tmp_path):
    def load():
        if sp.world().rank == 1:
            open_source = loading.open_source

            def late(*args):
                loading.open_source = open_source
                sp.simulate(save, args[0], 2, ranks=2)
                return open_source(*args)

            loading.open_source = lambda *args: (late if sp.world().rank else open_source)(*args)
        return sp.load(tmp_path / "c", [w := target()]), set(w.data)

    save(tmp_path / "c", 1)
    assert sp.simulate(load, ranks=3) == [(2, {2})] * 3


def test_files_that_another_host_has_deleted_are_read_from_the_new_save(tmp_path, monkeypatch):
    def replace():
        sp.simulate(save, tmp_path / "c", 2, ranks=1)
        preadv = os.preadv

        def stale(descriptor, *args):
            if not os.fstat(descriptor).st_nlink:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return preadv(descriptor, *args)

        monkeypatch.setattr(os, "preadv", stale)

    save(tmp_path / "c", 1)
    between_the_passes(monkeypatch, replace)
    w = target()
    assert sp.load(tmp_path / "c", [w]) == 2 and (w.data == 2).all()
    sp.save(tmp_path / "c", [w])


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("has_leases", [True, False])
def test_a_file_that_is_overwritten_in_place_never_gives_wrong_values(has_leases, foreign, tmp_path, monkeypatch):
    def overwrite():
        with open(file, "r+b") as opened:
            opened.seek(-8, os.SEEK_END)
            opened.write(bytes(8))
        os.utime(file, ns=(1, 1))

    file, writer, w = tmp_path / "c" / SHARD, threading.Thread(target=overwrite), target()
    save(tmp_path / "c", 1)
    if foreign:
        save_file({"w": np.ones(400_000, np.float32)}, file := tmp_path / "m.safetensors")
    between_the_passes(monkeypatch, lambda: (writer.start(), writer.join(0.2)))
    if has_leases:  # the writer waits
        sp.load(file if foreign else file.parent, [w])
        assert (w.data == 1).all()
    else:
        monkeypatch.setattr(held_file.HeldFile, "leased", lambda self: contextlib.nullcontext())
        with pytest.raises(sp.CheckpointError, match="has changed since it was opened"):
            sp.load(file if foreign else file.parent, [w])
        with pytest.raises(RuntimeError, match="after a load that stopped half way"):
            sp.save(tmp_path / "other", [w])
    writer.join()


@pytest.mark.ranks(1, 2)
def test_a_second_writer_waits_and_is_then_refused(shared_tmp_path, monkeypatch):
    path, world = shared_tmp_path / "c", sp.world()
    save(path, 1)
    monkeypatch.setattr(lock, "report_seconds", lambda: 0.05)
    with contextlib.nullcontext() if world.rank else lock.locked(str(path)):
        with pytest.raises(sp.CheckpointError, match="another job has been writing"):
            save(path, 2)
        assert sp.load(path, [target()]) == 1
    save(path, 3)
    assert os.listdir(shared_tmp_path) == ["c"]


def test_without_locks_a_writer_cannot_commit_what_another_has_cleared(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks")

    def commit_late(staging, path):
        monkeypatch.setattr(swap, "commit", commit)
        sp.simulate(save, path, 2, ranks=1)
        commit(staging, path)

    commit = swap.commit
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(swap, "commit", commit_late)
    with pytest.raises(sp.CheckpointError, match="No such file"):
        save(tmp_path / "c", 1)
    assert sp.load(tmp_path / "c", [target()]) == 2


@pytest.mark.launches
def test_two_worlds_of_one_job_take_turns(tmp_path):
    code = """
        from mpi4py import MPI
        with sp.use_communicator(MPI.COMM_WORLD.Split(colour := MPI.COMM_WORLD.rank % 2)):
            w = sp.Parameter(sp.initializer(0, 5000), "w", layout=sp.Mesh(x=2).layout("x")).init_data()
            for step in range(30):
                w.data[...] = 2 * step + colour
                sp.save(sys.argv[1], [w], extra=2 * step + colour)
                assert (sp.load(sys.argv[1], [w]) == w.gather()).all()
        """
    jobs.passes(jobs.launch("run", 4, jobs.script(tmp_path, code), tmp_path / "run" / "c"))
    assert os.listdir(tmp_path / "run") == ["c"]


TRAINER = """
    import signal
    path, sign = sys.argv[1], int(sys.argv[2])
    if sys.argv[3] == "rename":
        sp.checkpoint.disk.system.exchange = lambda *_: False
    layout = sp.Mesh(x=-1).layout("x")
    params = [sp.Parameter(np.zeros(n, t), f"w{n}", layout=layout) for n, t in [(300_000, "f4"), (200_000, "f8")]]
    opt, alone = sp.optim.SGD(params, 1.0), sp.world().size == 1
    gradients = [np.full(p.slice_shape, -sign, p.dtype) for p in params]

    def save(*_):
        sp.save(path, params, opt, extra=sign * opt.steps)

    def train():
        while not (bool if alone else sp.world().all_reduce)(os.path.exists(path + ".stop")):
            for _ in range(5):
                for p, gradient in zip(params, gradients):
                    p.grad = gradient
                opt.step()
            save()

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    armed = []
    save()
    if alone:
        signal.signal(signal.SIGUSR1, save), signal.signal(signal.SIGINT, interrupt)
    print("ready", flush=True)
    while True:
        try:
            armed.append(True)
            train()
            armed.clear()
            break
        except KeyboardInterrupt:
            save()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN), signal.signal(signal.SIGINT, signal.SIG_IGN)
    """


def whole_step(tensors):
    """The one step, negative for the second writer, that all these arrays are from."""
    (step,) = {float(value) for name, array in tensors.items() if "/" not in name for value in np.unique(array)}
    assert all(array == abs(step) for name, array in tensors.items() if "/" in name)
    return step


@pytest.mark.launches
@pytest.mark.parametrize("how", ["exchange", "rename"])
def test_readers_find_only_whole_saves_beside_two_writers_and_signals(how, tmp_path, capsys):
    path, trainer, rng, merges = tmp_path / "c", jobs.script(tmp_path, TRAINER), random.Random(0), itertools.count()

    def load():
        layout = sp.Mesh(x=-1).layout("x")
        params = [sp.Parameter(np.zeros(n), f"w{n}", layout=layout).init_data() for n in (300_000, 200_000)]
        step = sp.load(path, params)
        assert step == whole_step({p.name: p.gather() for p in params})
        return step

    def merge():
        out = tmp_path / f"{next(merges)}.safetensors"
        assert main(["merge", str(path), str(out), "--with-optimizer"]) == 0
        step = whole_step(load_file(out))
        out.unlink()
        return step

    readers = [
        load,
        lambda: sp.simulate(load, ranks=3)[0],
        lambda: whole_step({name: tensor.read() for name, tensor in sp.open_checkpoint(path).items()}),
        lambda: main(["verify", str(path)]),
        merge,
    ]
    writers = [jobs.start([sys.executable, trainer, path, 1, how])]
    writers.append(jobs.start(jobs.launch("run", 2, trainer, path, -1, how)))
    try:
        assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 2
        seen, deadline = set(), time.monotonic() + 90
        for turn in itertools.count():
            os.kill(writers[0].pid, rng.choice([signal.SIGUSR1, signal.SIGINT]))
            assert sp.checkpoint_exists(path) and time.monotonic() < deadline
            seen.add(rng.choice(readers)())
            if turn > 100 and min(seen) < 0 < max(seen) and len(seen) > 20:
                break
    finally:
        (tmp_path / "c.stop").touch()
        outcomes = [jobs.finish(writer, 60) for writer in writers]
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    assert [name for name in os.listdir(tmp_path) if name.startswith(".")] == []
