"""What an earlier failure has left never costs the next save."""

import contextlib
import errno
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from disks import disk_is_full

import shardparam as sp
from shardparam.checkpoint.disk import lock, swap, system
from shardparam.checkpoint.writing import shard


def params(value=1.0):
    return [sp.Parameter(np.full(3000, float(value)), "w")]


def flip_a_byte(folder):
    file = folder / "shardparam-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"!")


@pytest.fixture
def at_write(monkeypatch, tmp_path):
    """For each file that is written, the names of the other folders that then take up room."""
    seen, write_file = [], shard.write_file

    def write(path, *args):
        seen.append(sorted(other.name for other in tmp_path.iterdir() if other.is_dir() and other != Path(path).parent))
        return write_file(path, *args)

    monkeypatch.setattr(shard, "write_file", write)
    return seen


@pytest.mark.parametrize("left", [".step-00000317.saving-0a", ".step-00000300.previous", "step-00000200"])
def test_what_a_killed_save_has_left_goes_before_the_next_one_writes(left, tmp_path, at_write):
    runs = sp.Checkpoints(tmp_path, keep=1)
    runs.save(300, params())
    shutil.copytree(runs.latest(), tmp_path / left)
    runs.save(400, params())
    assert at_write[-1] == ["step-00000300"] and os.listdir(tmp_path) == ["step-00000400"]


def test_no_room_is_made_at_the_cost_of_the_last_sound_checkpoint(tmp_path, at_write):
    for step in 1, 2:
        sp.Checkpoints(tmp_path).save(step, params())
    flip_a_byte(tmp_path / "step-00000002")
    sp.Checkpoints(tmp_path, keep=1).save(3, params())
    assert at_write[-1] == ["step-00000001", "step-00000002"] and os.listdir(tmp_path) == ["step-00000003"]


@pytest.mark.filterwarnings("ignore:resuming")
def test_a_damaged_checkpoint_takes_no_room_once_a_later_one_is_durable(tmp_path):
    runs = sp.Checkpoints(tmp_path, keep=2)
    for step in 1, 2:
        runs.save(step, params())
    flip_a_byte(tmp_path / "step-00000002")
    runs.resume(params())
    runs.save(3, params())
    assert sorted(os.listdir(tmp_path)) == ["step-00000001", "step-00000003"]


@pytest.mark.parametrize("situation", ["dead", "alive", "perhaps on another host", "idle on another host"])
def test_the_leftover_of_another_path_goes_only_if_its_save_is_dead(situation, tmp_path, at_write, monkeypatch):
    sp.save(tmp_path / "a", params())
    (tmp_path / "a").rename(tmp_path / ".a.saving-0a")
    monkeypatch.setattr(system, "is_local", lambda _: "host" not in situation)
    if situation.startswith("idle"):
        monkeypatch.setattr(swap, "_IDLE_SECONDS", -1)
    with lock.locked(str(tmp_path / "a")) if situation == "alive" else contextlib.nullcontext():
        sp.save(tmp_path / "b", params())
    assert at_write[-1] == ([] if situation.startswith(("dead", "idle")) else [".a.saving-0a"])


def test_another_paths_only_checkpoint_and_other_programs_folders_are_no_leftovers(tmp_path):
    sp.save(tmp_path / "a", params(7))
    (tmp_path / "a").rename(tmp_path / ".a.previous")
    for name in "site", ".site.previous":
        (tmp_path / name).mkdir()
    (tmp_path / ".site.previous" / "index.html").touch()
    sp.save(tmp_path / "b", params())
    assert sp.open_checkpoint(tmp_path / "a")["w"].read()[0] == 7
    assert os.listdir(tmp_path / ".site.previous") == ["index.html"]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("wait", [True, False])
def test_a_save_after_a_failed_background_save_is_written_and_then_raises(wait, shared_tmp_path, monkeypatch):
    def write(path, *args):
        return disk_is_full() if "step-00000002" in path else write_file(path, *args)

    runs, write_file = sp.Checkpoints(shared_tmp_path), shard.write_file
    monkeypatch.setattr(shard, "write_file", write)
    runs.save(2, params(), wait=False)
    with pytest.raises(sp.CheckpointError, match=r"step-00000003 is saved, but .*step-00000002.*No space"):
        runs.save(3, params(3), wait=wait)
    assert runs.resume(found := params()) == 3 and (found[0].data == 3).all()


def read_only(*_):
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


@pytest.mark.filterwarnings("ignore:.*has stalled")
@pytest.mark.parametrize("can_rename", [True, False])
def test_latest_ends_when_another_rank_can_write_no_report(can_rename, tmp_path, monkeypatch):
    def work():
        runs = sp.Checkpoints(tmp_path)
        saving = runs.save(2, params(), wait=False)
        assert runs.latest().name == "step-00000001"
        while not saving.done():
            time.sleep(0.01)
        with pytest.raises(sp.CheckpointError, match=r"Read-only.*on rank 1"):
            saving.wait()

    sp.Checkpoints(tmp_path).save(1, params())
    monkeypatch.setattr(Path, "write_text", read_only)
    if not can_rename:
        monkeypatch.setattr(Path, "rename", read_only)
        monkeypatch.setattr("shardparam.checkpoint.writing.background.report_seconds", lambda: 0.05)
    sp.simulate(work, ranks=3)
    assert os.listdir(tmp_path) == ["step-00000001"]


def test_a_background_save_does_not_start_without_a_file_for_each_report(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "touch", lambda _: disk_is_full())
    with pytest.raises(sp.CheckpointError, match=r"No space.*on rank 1"):
        sp.simulate(lambda: sp.save(tmp_path / "c", params(), wait=False), ranks=3)
    assert not any(tmp_path.glob("*/*"))
