"""Saves that fail: the old checkpoint or the new one is there, whole."""

import itertools
import os
import signal
from pathlib import Path
from unittest import mock

import jobs
import numpy as np
import pytest
from disks import disk_is_full, failing, kill

import shardparam as sp

pytestmark = pytest.mark.filterwarnings("ignore:cannot remove")


def save(path, value):
    layout = sp.Mesh(x=-1).layout("x")
    sp.save(path, [sp.Parameter(sp.initializer(value, 300_000), name, layout=layout) for name in "ab"], extra=value)


def loaded(path):
    params = [sp.Parameter(sp.initializer(0, 300_000), name) for name in "ab"]
    value = sp.load(path, params)
    assert all((p.data == value).all() for p in params)
    return value


def fail_in_turn(root, rank, attempt):
    """Returns which checkpoints were found after the failures."""
    path, found = root / "c", set()
    for number in itertools.count():
        sp.simulate(save, path, 1, ranks=3)
        (path / "notes.txt").write_text("mine")
        if not attempt(path, rank, number):
            return found
        assert sp.checkpoint_exists(path)
        found.add(loaded(path))
        sp.simulate(save, path, 3, ranks=2)
        assert loaded(path) == 3 and os.listdir(root) == ["c"]
        assert len(os.listdir(path)) == 4 and (path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_full_disk_at_each_file_operation(rank, can_swap, tmp_path):
    def outcome(path):
        try:
            return save(path, 2)
        except sp.CheckpointError as error:
            return str(error)

    def attempt(path, rank, number):
        with failing(rank, number, disk_is_full, can_swap) as hit:
            (message,) = set(sp.simulate(outcome, path, ranks=3))
        assert "No space left" in message if message else loaded(path) == 2
        return hit

    assert fail_in_turn(tmp_path, rank, attempt) == ({1} if rank else {1, 2})


def kill_in_turn(root, rank, can_swap):
    def attempt(path, rank, number):
        if (child := os.fork()) == 0:
            with failing(rank, number, kill, can_swap):
                sp.simulate(save, path, 2, ranks=3)
            os._exit(0)
        return os.waitpid(child, 0)[1] == signal.SIGKILL

    return fail_in_turn(Path(root), rank, attempt)


HERE = f"import runpy, pathlib\nhere = runpy.run_path({__file__!r})\nwhere = pathlib.Path(sys.argv[1])\n"
FINDS_HELPERS = {"PYTHONPATH": str(jobs.ROOT / "tests")}


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("rank", [0, 2])
def test_a_kill_at_each_file_operation(rank, can_swap, tmp_path):
    assert jobs.in_new_process(kill_in_turn, str(tmp_path / "root"), rank, can_swap) == ({1} if rank else {1, 2})


@pytest.mark.launches
@pytest.mark.parametrize(("rank", "number", "fault"), [(1, 2, "kill"), (0, 12, "kill"), (1, 2, "disk_is_full")])
def test_real_ranks_that_fail(rank, number, fault, tmp_path):
    sp.simulate(save, tmp_path / "c", 1, ranks=3)
    code = (
        f"import disks\nsp.world()\nwith disks.failing({rank}, {number}, disks.{fault}, True): here['save'](where, 2)"
    )
    command = jobs.launch("run", 2, jobs.script(tmp_path, HERE + code), tmp_path / "c")
    assert jobs.run(command, env=FINDS_HELPERS).status != 0
    assert loaded(tmp_path / "c") in (1, 2)


@pytest.mark.ranks(2)
def test_other_files_are_never_replaced(shared_tmp_path):
    (shared_tmp_path / "model.safetensors").write_text("mine")
    for path in (shared_tmp_path, shared_tmp_path / "model.safetensors"):
        with pytest.raises(sp.CheckpointError, match="is not a checkpoint"):
            save(path, 1)
    with pytest.raises(TypeError, match="JSON"):
        sp.save(shared_tmp_path / "c", [sp.Parameter(1.0)], extra={1j})
    assert os.listdir(shared_tmp_path) == ["model.safetensors"]


def test_a_symlinked_or_empty_folder_is_written_through(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    for value in (1, 2):
        save(f"{tmp_path}/link/", value)
        assert loaded(tmp_path / "real") == value and (tmp_path / "link").is_symlink()


def test_a_file_that_rank_0_cannot_see_is_not_committed(tmp_path):
    real = os.path.isfile
    with (
        mock.patch("os.path.isfile", lambda path: real(path) and "00001" not in path),
        pytest.raises(sp.CheckpointError, match="file system that all ranks share"),
    ):
        sp.simulate(save, tmp_path / "c", np.float32(1), ranks=2)
    assert os.listdir(tmp_path) == []
