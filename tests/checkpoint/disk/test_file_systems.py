"""Permissions, and file systems that behave like NFS."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

import shardparam as sp

NOBODY = 65534


def save(path, value=1.0, **options):
    sp.save(path, [sp.Parameter(np.full(3, value), "w")], **options)


def loaded(path):
    return sp.open_checkpoint(path)["w"].read()[0]


@pytest.fixture
def home():
    """A folder of an ordinary user, who the test is."""
    path, is_root = Path(tempfile.mkdtemp()), os.geteuid() == 0
    save(path / "warm"), sp.load(path / "warm", [sp.Parameter(np.ones(3), "w")])  # that user may not be able to import
    shutil.rmtree(path / "warm")
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(path))
        if is_root:
            os.chown(path, NOBODY, NOBODY)
            os.seteuid(NOBODY)
            stack.callback(os.seteuid, 0)
        yield path
    for folder, names, _ in os.walk(path):
        for name in names:
            os.chmod(os.path.join(folder, name), 0o700)
    shutil.rmtree(path)


def test_a_write_protected_checkpoint_stays_and_leaves_no_copies(home):
    save(home / "c")
    (home / "c").chmod(0o555)
    with pytest.raises(sp.CheckpointError, match=r"Permission denied.*write-protected"):
        save(home / "c", 2.0)
    assert os.listdir(home) == ["c"] and loaded(home / "c") == 1


def test_a_write_protected_leftover_is_cleared(home):
    save(home / "old")
    (home / "old").rename(home / ".c.saving-0123").chmod(0o555)
    save(home / "c")
    assert os.listdir(home) == ["c"]


@pytest.mark.parametrize("closed", ["a/c/shardparam-00000.safetensors", "a/c/shardparam.json", "a/c", "a"])
def test_what_cannot_be_read_says_why(closed, home):
    save(home / "a" / "c")
    (home / closed).chmod(0)
    for look in [loaded] if "." in closed else [loaded, sp.checkpoint_exists]:
        with pytest.raises(sp.CheckpointError, match="Permission denied"):
            look(home / "a" / "c")


def test_the_folder_keeps_its_group_and_mode(tmp_path):
    group = NOBODY if os.geteuid() == 0 else [os.getgid(), *os.getgroups()][-1]
    save(tmp_path / "c")
    os.chown(tmp_path / "c", -1, group)
    (tmp_path / "c").chmod(0o2770)
    save(tmp_path / "c")
    assert stat.S_IMODE((tmp_path / "c").stat().st_mode) == 0o2770
    assert {path.stat().st_gid for path in (tmp_path / "c", *(tmp_path / "c").iterdir())} == {group}


@pytest.mark.ranks(1, 2)
def test_saves_go_on_where_deleted_files_linger_and_folders_cannot_be_synced(shared_tmp_path, monkeypatch):
    unlink, fsync, path, world = os.unlink, os.fsync, shared_tmp_path / "c", sp.world()

    def keep_while_open(name, **options):
        if str(name).endswith(".safetensors"):
            return os.rename(name, os.path.join(os.path.dirname(name), f".nfs{os.urandom(12).hex()}"))
        if os.path.basename(name).startswith(".nfs"):
            raise OSError(errno.EBUSY, "busy")
        return unlink(name, **options)

    def fsync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "not for folders")
        fsync(descriptor)

    with monkeypatch.context() if world.rank == 0 else contextlib.nullcontext() as patch:
        if patch:
            patch.setattr(os, "unlink", keep_while_open), patch.setattr(os, "fsync", fsync_files_only)
            patch.setattr("shardparam.checkpoint.disk.system.exchange", lambda *_: False)
        for value in range(4):
            save(path, float(value))
            assert loaded(path) == value and len(os.listdir(path)) == 1 + world.size
    if world.rank == 0:
        for closed in shared_tmp_path.glob(".*/.nfs*"):
            closed.unlink()
    save(path)
    assert os.listdir(shared_tmp_path) == ["c"]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "limit", ["checkpoint.format.safetensors_file.LARGEST_HEADER", "base.json_file._LARGEST_BYTES"]
)
def test_a_save_that_could_not_be_loaded_replaces_nothing(limit, shared_tmp_path, monkeypatch):
    save(shared_tmp_path / "c")
    monkeypatch.setattr(f"shardparam.{limit}", 2000)
    with pytest.raises(sp.CheckpointError, match="could not be loaded, so nothing was replaced"):
        sp.save(shared_tmp_path / "c", [sp.Parameter(2.0, f"{n}{'w' * 900}") for n in range(4)], extra="x" * 3000)
    assert loaded(shared_tmp_path / "c") == 1


def test_a_header_above_the_safetensors_librarys_limit_loads(tmp_path):
    params = [sp.Parameter(float(n), f"{n:05}{'é' * 1000}") for n in range(8000)]
    sp.save(tmp_path / "c", params)
    assert (tmp_path / "c" / "shardparam-00000.safetensors").stat().st_size > 100_000_000
    assert sp.open_checkpoint(tmp_path / "c")[params[-1].name].read() == 7999
