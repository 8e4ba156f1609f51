import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from expect import close, noise, two_axes
from safetensors.numpy import save_file

import shardparam as sp

SHAPE, FP8 = (7, 10), ml_dtypes.float8_e4m3fn
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [3, 4]}}


def model(folder, dtype, beside, config=None):
    weight = (noise(0, SHAPE) * 20).astype(dtype)
    if sp.world().rank == 0:
        save_file(
            {"fc.weight": weight, **{f"fc.{name}": value for name, value in beside.items()}},
            folder / "model.safetensors",
        )
        if config:
            (folder / "config.json").write_text(json.dumps(config))
    sp.world().barrier()
    return weight.astype(float)


def factors(*shape):
    return 1 + np.abs(noise(1, shape, np.float32))


@pytest.mark.ranks(1, 6)
@pytest.mark.parametrize("dtype", [FP8, np.int8])
@pytest.mark.parametrize(
    ("name", "scale", "spread"),
    [
        ("weight_scale", np.array(0.5, np.float32), lambda s: s),
        ("weight_scale", factors(1).astype(sp.bfloat16), lambda s: s),
        ("weight_scale", factors(7), lambda s: s[:, None]),
        ("weight_scale", factors(7, 1), lambda s: s),
        ("weight_scale_inv", factors(3, 3), lambda s: np.kron(s, np.ones((3, 4)))[:7, :10]),
    ],
)
def test_a_weight_is_multiplied_by_its_scale(name, scale, spread, dtype, shared_tmp_path):
    beside = {name: scale, "input_scale": factors(1), "weight_zero_point": np.zeros(1, np.int8)}
    raw = model(shared_tmp_path, dtype, beside, BLOCKS)
    w = sp.Parameter(sp.initializer(0, SHAPE), "fc.weight", layout=two_axes().layout("dp", "tp"))
    for _ in ("lazy", "in place"):
        sp.load(shared_tmp_path, [w])
        close(w.gather(), raw * spread(scale.astype(float)), 1e-6)
    stored = sp.open_checkpoint(shared_tmp_path)
    assert (f"fc.{name}" in stored) == (dtype is np.int8)
    close(stored["fc.weight"][2:, 3:].T.read(), (raw if dtype is np.int8 else w.gather())[2:, 3:].T, 1e-6)
    sp.load(shared_tmp_path, [w, sp.Parameter(np.zeros(scale.shape), f"fc.{name}")])
    close(w.gather(), raw)


@pytest.mark.parametrize(
    ("dtype", "beside", "config", "cause"),
    [
        (FP8, {"weight_scale_inv": factors(3, 3)}, None, "weight_block_size"),
        (FP8, {"weight_scale_inv": factors(2, 3)}, BLOCKS, "weight_scale_inv"),
        (FP8, {"weight_scale": factors(7, 2)}, None, "weight_scale"),
        (FP8, {"weight_scale": factors(10)}, None, "not per tensor or row"),
        (FP8, {"weight_scale": factors(1), "weight_scale_2": factors(1)}, None, "weight_scale_2"),
        (FP8, {}, BLOCKS, "config.json says that it is quantized"),
        (np.int8, {"weight_scale": factors(1), "weight_zero_point": np.ones(1, np.int8)}, None, "weight_zero_point"),
        (np.int8, {"SCB": factors(7)}, None, "SCB"),
        (np.uint8, {"weight.absmax": factors(7)}, None, "absmax"),
        (np.uint8, {"weight_scale": factors(1)}, None, "uint8"),
    ],
)
def test_other_quantization_is_refused_by_name(dtype, beside, config, cause, tmp_path):
    model(tmp_path, dtype, beside, config)
    w = sp.Parameter(np.zeros(SHAPE), "fc.weight")
    with pytest.raises(sp.CheckpointError, match=rf"'fc\.weight'.*{cause}"):
        sp.load(tmp_path, [w], strict=False)
    assert not w.data.any()


def test_a_packed_weight_is_not_taken_for_a_missing_one(tmp_path):
    save_file({"fc.qweight": np.zeros((1, 10), np.int32)}, tmp_path / "model.safetensors")
    with pytest.raises(sp.CheckpointError, match=r"packed into 'fc\.qweight'"):
        sp.load(tmp_path, [sp.Parameter(np.zeros(SHAPE), "fc.weight")], strict=False)


def test_int8_is_never_taken_for_its_values(tmp_path):
    stored = {"weight": np.full(2, 100, "i1"), "weight_scale": np.float32([0.25]), "weight_zero_point": np.int8([0])}
    safetensors.numpy.save_file(
        stored | {"pos": np.int16([3]), "pos_offset": np.int16([1])}, tmp_path / "m.safetensors"
    )
    with pytest.raises(sp.CheckpointError, match="not its values"):
        sp.open_checkpoint(tmp_path)["weight"].astype("f4").read()
    params = [sp.Parameter([0.0] * 2, "weight"), sp.Parameter([0.0], "weight_zero_point"), sp.Parameter([0.0], "pos")]
    sp.load(tmp_path, params, strict=False)
    assert [p.data[0] for p in params] == [25, 0, 3]


@pytest.mark.parametrize("files", [("model.fp16", "head"), ("model", "model.vision")])
def test_only_a_repeat_of_the_same_weights_is_passed_over(files, tmp_path):
    for name in files:
        safetensors.numpy.save_file({name: np.zeros(1)}, tmp_path / f"{name}.safetensors")
    assert sp.open_checkpoint(tmp_path).keys() == set(files)
