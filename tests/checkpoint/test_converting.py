"""Other names and dtypes: `stored_name`, masters, and the options of `merge` and `diff`."""

import json

import ml_dtypes
import numpy as np
import pytest
from expect import noise, same_bits
from safetensors.numpy import save_file

import shardparam as sp
from shardparam.cli import main

SHAPES = {"layers.1.w": (7, 5), "layers.10.w": (3,), "scale": ()}


def trained(dtype=np.float32, rename=str, steps=1):
    mesh = sp.Mesh(x=-1)
    params = [
        sp.Parameter(noise(0, shape, dtype), rename(name), layout=mesh.layout(*["x", None][: len(shape)]))
        for name, shape in SHAPES.items()
    ]
    optimizer = sp.optim.Adam(params, 0.01)
    for _ in range(steps):
        step(optimizer)
    return optimizer


def step(optimizer):
    for p in optimizer.params:
        p.grad = np.full(p.slice_shape, 0.5)
    optimizer.step()


@pytest.mark.ranks(1, 3)
def test_parameters_and_their_state_load_under_other_names(shared_tmp_path):
    saved, other = trained(), trained(rename=lambda name: f"model.{name}", steps=0)
    sp.save(shared_tmp_path / "c", saved.params, saved)
    sp.load(shared_tmp_path / "c", other.params, other, stored_name=lambda name: name.removeprefix("model."))
    for found, expected in zip([*other.params, *other.state], [*saved.params, *saved.state], strict=True):
        same_bits(found.data, expected.data)
    with pytest.raises(sp.CheckpointError, match="lacks 'x'"):
        sp.load(shared_tmp_path / "c", other.params[:1], stored_name=lambda name: "x")
    with pytest.raises(TypeError, match=r"gives None for 'model\.layers"):
        sp.load(shared_tmp_path / "c", other.params, stored_name={}.get)


@pytest.mark.ranks(1, 3)
def test_a_float32_run_goes_on_in_bfloat16_with_its_weights_as_masters(shared_tmp_path):
    wide, narrow = trained(), trained(sp.bfloat16, steps=0)
    sp.save(shared_tmp_path / "c", wide.params, wide)
    sp.load(shared_tmp_path / "c", narrow.params, narrow)
    for _ in range(3):
        step(wide), step(narrow)
    for p, expected in zip(narrow.params, wide.params):
        same_bits(narrow.state[f"master.{p.name}"].gather().reshape(p.shape), expected.gather())
        same_bits(p.data, expected.data.astype(sp.bfloat16))


@pytest.fixture
def run(capsys):
    def command(*words):
        try:
            return main([str(word) for word in words]), capsys.readouterr().out
        except SystemExit as exit:
            return exit.code, capsys.readouterr().err

    return command


@pytest.fixture
def saved(tmp_path):
    sp.simulate(lambda: sp.save(tmp_path / "c", (optimizer := trained()).params, optimizer), ranks=3)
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


def test_hugging_faces_base_models_and_heads_load_each_others_files_and_merged_folders_open(run, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=31, n_positions=8, n_embd=12, n_layer=2, n_head=3)
    base, head = transformers.GPT2Model(config), transformers.GPT2LMHeadModel(config)
    base.save_pretrained(tmp_path / "base")
    sp.load(tmp_path / "base", params := sp.from_torch(torch.compile(head)))
    assert torch.equal(head.lm_head.weight, base.wte.weight)
    sp.save(tmp_path / "c", params, sp.optim.Adam(params))
    optimizer = sp.optim.Adam(sp.from_torch(again := transformers.GPT2Model(config)))
    sp.load(tmp_path / "c", optimizer.params, optimizer)
    assert torch.equal(again.h[1].mlp.c_fc.weight, base.h[1].mlp.c_fc.weight)
    assert (
        run("merge", tmp_path / "c", tmp_path / "out", "--dtype=bfloat16", "--config-from", tmp_path / "base")[0] == 0
    )
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(opened.lm_head.weight, base.wte.weight.bfloat16())
    config.n_layer = 1
    with pytest.raises(sp.CheckpointError, match="another architecture"):
        sp.load(tmp_path / "base", sp.from_torch(transformers.GPT2LMHeadModel(config)), stored_name=str)


@pytest.mark.ranks(1, 3)
def test_a_bfloat16_run_goes_on_in_float32_from_its_masters_unless_they_are_stale(shared_tmp_path):
    narrow, wide = trained(sp.bfloat16), trained(steps=0)
    narrow.params["layers.10.w"].data[...] = 7
    sp.save(shared_tmp_path / "c", narrow.params, narrow)
    sp.load(shared_tmp_path / "c", wide.params, wide)
    for name in "layers.1.w", "scale":
        same_bits(wide.params[name].gather(), narrow.state[f"master.{name}"].gather().reshape(SHAPES[name]))
    assert (wide.params["layers.10.w"].gather() == 7).all()
