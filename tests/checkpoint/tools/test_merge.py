"""The options of `merge` and `diff`."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from expect import noise, same_bits
from safetensors.numpy import save_file

import shardparam as sp


@pytest.fixture
def saved(tmp_path):
    def save():
        params = [sp.Parameter(noise(0, (7, 5), np.float32), "layers.1.w", layout=sp.Mesh(x=-1).layout("x", None))]
        params += [sp.Parameter(noise(1, 3, np.float32), "layers.10.w"), sp.Parameter(0.3, "scale")]
        optimizer = sp.optim.Adam(params, 0.01)
        for p in params:
            p.grad = np.full(p.slice_shape, 0.5)
        optimizer.step()
        sp.save(tmp_path / "c", params, optimizer)

    sp.simulate(save, ranks=3)
    return tmp_path / "c"


def test_merge_renames_and_converts_weights_and_keeps_state_as_state(saved, run, tmp_path):
    out, renames = tmp_path / "out.safetensors", ["--rename", r"layers.1=b\1", "--rename", "=m."]
    assert run("merge", saved, out, "--with-optimizer", "--dtype", "bfloat16", *renames)[0] == 0
    before, after = sp.open_checkpoint(saved), sp.open_checkpoint(out)
    same_bits(after[r"m.b\1.w"].read(), before["layers.1.w"].read().astype(sp.bfloat16))
    same_bits(after["optimizer/adam/moment1.m.layers.10.w"].read(), before["optimizer/adam/moment1.layers.10.w"].read())
    assert json.loads(run("inspect", out, "--json")[1])["tensors"]["optimizer/adam/steps"]["optimizer"]
    assert "wrote 3 tensors" in run("merge", out, tmp_path / "again")[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--rename", "layer=x"], "matches no name"),
        (["--rename", "10=1"], "the same name"),
        (["--rename", "scale="], "without a name"),
        (["--config-from", "."], "has no config.json"),
    ],
)
def test_a_merge_that_is_refused_writes_nothing(words, cause, saved, run, tmp_path):
    assert cause in run("merge", saved, tmp_path / "out", *words)[0]
    assert not (tmp_path / "out").exists()


def test_merge_refuses_a_value_that_overflows_and_applies_scales(run, tmp_path):
    weight = np.array([[1, 2], [3, 400]], ml_dtypes.float8_e4m3fn)
    save_file({"a.weight": weight, "a.weight_scale": np.float32([1000]), "n": np.arange(2)}, tmp_path / "q.safetensors")
    assert "float16 cannot" in run("merge", tmp_path / "q.safetensors", tmp_path / "out", "--dtype", "float16")[0]
    assert run("merge", tmp_path / "q.safetensors", tmp_path / "out", "--dtype", "float32")[0] == 0
    merged = sp.open_checkpoint(tmp_path / "out")
    assert merged.keys() == {"a.weight", "n"} and merged["n"].dtype == np.int64
    same_bits(merged["a.weight"].read(), weight.astype(np.float32) * 1000)
    assert run("diff", tmp_path / "q.safetensors", tmp_path / "out") == (0, "no difference in 2 tensors\n")


def test_diff_compares_names_shapes_and_values(saved, run, tmp_path):
    run("merge", saved, tmp_path / "half", "--dtype", "float16")
    assert run("diff", saved, saved)[0] == 0 and run("diff", saved, tmp_path / "none")[0] == 2
    assert "only in the first" in run("diff", saved, tmp_path / "half", "--atol", "0.01")[1]
    assert run("diff", saved, tmp_path / "half", "--atol", "0.01", "--without-optimizer")[0] == 0
    odd, large = np.array([np.nan, np.inf, 0.0, 1.0, np.nan]), np.array([2**62])
    save_file({"odd": odd, "large": large, "shape": np.ones(2)}, tmp_path / "a.safetensors")
    other = {"odd": np.float32([np.nan, np.inf, -0.0, 1.5, 0]), "large": large + 1, "shape": np.ones((2, 1))}
    save_file(other, tmp_path / "b.safetensors")
    assert run("diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors") == (
        1,
        "large  1 of 1 values differ, by up to 1\n"
        "odd    2 of 5 values differ, by up to inf (float64 against float32)\n"
        "shape  shape (2,) against (2, 1)\n"
        "3 of 3 tensors differ, by up to inf\n",
    )


@pytest.mark.parametrize(
    ("renaming", "expected"),
    [
        ("a.b=", "c.w@rank1"),
        ("a.b.=", "c.w@rank1"),
        ("b=", "a.c.w@rank1"),
        (".b.=x", "a.x.c.w@rank1"),
        ("a=x.", "x.b.c.w@rank1"),
        ("a.=x", "x.b.c.w@rank1"),
        ("w=", "a.b.c@rank1"),
        (".w=v", "a.b.c.v@rank1"),
        ("=m", "m.a.b.c.w@rank1"),
        ("=.m..n.", "m.n.a.b.c.w@rank1"),
    ],
)
def test_a_renaming_replaces_whole_parts_whatever_its_dots(renaming, expected, run, tmp_path):
    save_file({"a.b.c.w@rank1": np.ones(1)}, tmp_path / "in.safetensors")
    assert run("merge", tmp_path / "in.safetensors", tmp_path / "out", f"--rename={renaming}")[0] == 0
    assert list(sp.open_checkpoint(tmp_path / "out")) == [expected]


def test_what_a_killed_merge_has_left_is_cleared(saved, run, tmp_path):
    (left := tmp_path / ".m.safetensors.merging").mkdir()
    (left / "m.safetensors").write_text("half")
    assert run("merge", saved, tmp_path / "m.safetensors")[0] == 0
    assert sorted(os.listdir(tmp_path)) == ["c", "m.safetensors"]
