"""Systems, builds of Python and file systems that lack a call."""

import errno
import fcntl
import os
import resource
import stat

import numpy as np
import pytest

import shardparam as sp
from shardparam.base import pages
from shardparam.checkpoint.disk import held_file, system
from shardparam.cli import main


def save_load_and_merge(folder):
    runs, w = sp.Checkpoints(folder / "run", keep=1), sp.Parameter(np.zeros(300_000), "w").init_data()
    for step, value, wait in [(1, 1.0, True), (2, 2.0, True), (2, 3.0, False)]:
        runs.save(step, [sp.Parameter(np.full(300_000, value), "w")], wait=wait)
    assert runs.resume([w]) == 2 and (w.data == 3).all() and os.listdir(runs.root) == ["step-00000002"]
    assert main(["merge", str(runs.latest()), str(folder / "out")]) == 0
    assert (sp.open_checkpoint(folder / "out")["w"].read() == 3).all()


def refusing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


def test_without_the_names_that_macos_or_some_builds_lack(tmp_path, monkeypatch):
    for name in "F_SETSIG", "F_SETLEASE", "F_GETLEASE":
        monkeypatch.delattr(fcntl, name, raising=False)
    monkeypatch.delattr(os, "preadv", raising=False)
    monkeypatch.setattr(os, "supports_effective_ids", set())
    monkeypatch.setattr(system, "_libc", object())
    monkeypatch.setattr(system, "is_local", lambda _: False)
    save_load_and_merge(tmp_path)


@pytest.mark.parametrize("number", [524, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL])
@pytest.mark.parametrize("call", ["fcntl.flock", "fcntl.fcntl", "os.fsync", "os.chmod", "os.chown", "os.listxattr"])
def test_where_a_file_system_refuses_a_call(call, number, tmp_path, monkeypatch):
    monkeypatch.setattr(call, refusing(number), raising=False)
    save_load_and_merge(tmp_path)


def test_a_full_sync_is_asked_for_where_there_is_one(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, _: synced.append(os.fstat(descriptor).st_mode))
    sp.save(tmp_path / "c", [sp.Parameter(1.0, "w")])
    assert list(map(stat.S_ISDIR, synced)) == [False, False, True, True]


@pytest.mark.parametrize("can_map", [True, False])
def test_a_deleted_file_is_read_and_a_cut_one_is_an_error_when_descriptors_are_short(can_map, tmp_path, monkeypatch):
    data = np.random.default_rng(0).bytes(300_000)
    for name in "first", "deleted", "cut":
        (tmp_path / name).write_bytes(data)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4, 4))
    if not can_map:
        monkeypatch.setattr(pages, "map_pages", refusing(errno.ENODEV))
    _, deleted, cut = (held_file.hold_file(str(tmp_path / name)) for name in ("first", "deleted", "cut"))
    (tmp_path / "deleted").unlink()
    os.truncate(tmp_path / "cut", 10)
    out = bytearray(200_000)
    assert deleted.read_into(memoryview(out), 7) and out == data[7:200_007]
    assert not cut.read_into(memoryview(out), 7)
