"""Damaged and malformed files."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from expect import DATA, noise
from hypothesis import given, settings
from hypothesis import strategies as st

import shardparam as sp
from shardparam.cli import main

SHARD = "shardparam-00001.safetensors"


def flip(path, at):
    raw = bytearray(path.read_bytes())
    raw[at] ^= 1
    path.write_bytes(raw)


DAMAGE = {
    "data": (SHARD, lambda path: flip(path, -5)),
    "header": (SHARD, lambda path: flip(path, path.read_bytes().index(b'"pt"') + 1)),
    "short": (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-1])),
    "missing": (SHARD, lambda path: path.unlink()),
    "extra": ("shardparam.json", lambda path: flip(path, path.read_bytes().index(b"epoch"))),
    "no manifest": ("shardparam.json", lambda path: path.unlink()),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_before_anything_changes(damage, split, shared_tmp_path):
    (name, spoil), path, layout = DAMAGE[damage], shared_tmp_path / "c", sp.Mesh(x=-1).layout("x")
    sp.save(path, [sp.Parameter(noise(0, 500_000), key, layout=layout) for key in "ab"], extra="epoch")
    if sp.world().rank == 0:
        spoil(path / name)
        with pytest.raises(SystemExit, match=name):
            main(["verify", str(path)])
    a, b = (sp.Parameter(sp.initializer(0, 500_000, float), key, layout=layout if split else None) for key in "ab")
    with pytest.raises(sp.CheckpointError, match=name):
        sp.load(path, [a.init_data(), b])
    assert not a.data.any() and not b.is_init


def test_a_stored_tensor_checks_only_what_it_reads(tmp_path):
    sp.save(tmp_path / "c", [sp.Parameter(np.ones(500_000), "w")])
    flip(tmp_path / "c" / "shardparam-00000.safetensors", -1)
    stored = sp.open_checkpoint(tmp_path / "c")["w"]
    assert stored[:1000].read().all()
    with pytest.raises(sp.CheckpointError, match="checksum"):
        stored.read()


def handmade(path, header, size):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))
    return path


def entry(shape, start, stop, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def placed(**offsets):
    return {"__metadata__": {"DCP_SHARDING_INFO": json.dumps({k: {"saved_offsets": v} for k, v in offsets.items()})}}


@pytest.mark.parametrize(
    ("header", "size"),
    [
        ({"a": entry([2], 0, 4)}, 4),
        ({"a": entry([1], 0, 4), "b": entry([1], 8, 12)}, 12),
        ({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}, 12),
        ({"a": entry([1 << 40], 0, 1 << 42)}, 8),
        ({"a": entry([0, 1 << 62], 0, 0)}, 0),
        ({"a": entry([-1], 0, 4)}, 4),
        ({"a": entry([2], 0, 1, "F4")}, 1),
        ({"a": entry([1], 0, 4)} | placed(a=[-1]), 4),
        ({"a": entry([1], 0, 4)} | placed(a=[1 << 50]), 4),
        ({"a": entry([0, 1], 0, 0)} | placed(a=[0, 1 << 58]), 0),
        ({"a": entry([1], 0, 4)} | placed(b=[0]), 4),
        ([], 0),
    ],
)
def test_malformed_headers(header, size, tmp_path):
    with pytest.raises(sp.CheckpointError, match=r"bad\.safetensors"):
        sp.open_checkpoint(handmade(tmp_path / "bad.safetensors", header, size))


@pytest.mark.parametrize("second", [[1], [3]])
def test_pieces_that_overlap_or_leave_gaps(second, tmp_path):
    for name, offsets in (("0", [0]), ("1", second)):
        handmade(tmp_path / f"{name}.safetensors", {"a": entry([2], 0, 8)} | placed(a=offsets), 8)
    with pytest.raises(sp.CheckpointError, match=r"'a'.*overlap or leave gaps"):
        sp.open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=2), "version 2, newer"),
        (lambda m: m["files"].update({"../outside": m["files"].pop(SHARD)}), "not inside its folder"),
        (lambda m: m["files"][SHARD].update(size="large"), "record of"),
        (lambda m: m["files"][SHARD].update(size=1 << 80), "checksum"),
        (lambda m: m.pop("state"), "'state'"),
    ],
)
def test_malformed_manifests(edit, message, tmp_path):
    path = shutil.copytree(DATA / "checkpoint_v1", tmp_path / "c") / "shardparam.json"
    record = json.loads(path.read_text())
    path.write_bytes(json.dumps(record, indent=4, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig"))
    assert sp.open_checkpoint(path.parent)["count"].read() == 42  # saving it again from an editor does no harm
    edit(record)
    path.write_text(json.dumps(record))
    with pytest.raises(sp.CheckpointError, match=message):
        sp.open_checkpoint(path.parent)


def contents(path):
    return {name: tensor.read().tobytes() for name, tensor in sp.open_checkpoint(path).items()}


@settings(max_examples=400)
@given(st.sampled_from([SHARD, "shardparam.json"]), st.floats(0, 0.999), st.integers(0, 8), st.binary(max_size=8))
def test_fuzzed_bytes_give_the_same_values_or_our_error(tmp_path_factory, name, where, removed, added):
    path = shutil.copytree(DATA / "checkpoint_v1", tmp_path_factory.getbasetemp() / "fuzzed", dirs_exist_ok=True)
    raw = (path / name).read_bytes()
    at = int(where * len(raw))
    (path / name).write_bytes(raw[:at] + added + raw[at + removed :])
    with contextlib.suppress(sp.CheckpointError):
        assert contents(path) == contents(DATA / "checkpoint_v1")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 4) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "saved_offsets", "size"]), inner),
    max_leaves=5,
)


@settings(max_examples=400)
@given(
    st.sampled_from(["dtype", "shape", "data_offsets", "info", "offsets", "index", "file", "files", "layerwise"]), JSON
)
def test_fuzzed_fields_give_the_right_size_or_our_error(tmp_path_factory, field, value):
    path = tmp_path_factory.mktemp("fields")
    header = {"a": entry([2, 2], 0, 16) | {field: value}} | placed(a=value if field == "offsets" else [0, 0])
    if field == "info":
        header["__metadata__"]["DCP_SHARDING_INFO"] = json.dumps(value)
    handmade(path / "m.safetensors", header, 16)
    if field in ("index", "file"):
        index = {"weight_map": value if field == "index" else {"a": value}}
        (path / "model.safetensors.index.json").write_text(json.dumps(index))
    if field in ("files", "layerwise"):
        record = json.loads((DATA / "checkpoint_v1" / "shardparam.json").read_text())
        (path / "shardparam.json").write_text(json.dumps(record | {field: value}))
    with contextlib.suppress(sp.CheckpointError):
        assert contents(path) == {"a": bytes(16)}
