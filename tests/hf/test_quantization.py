import json

import ml_dtypes
import numpy as np
import pytest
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
        (FP8, {"w_factor": factors(1)}, None, "w_factor"),
        (FP8, {"alpha": factors(7)}, None, "alpha"),
        (FP8, {"weight_quantizer._amax": factors(1)}, None, "_amax"),
        (FP8, {"weight_scale": factors(1), "pre_quant_scale": factors(10)}, None, "pre_quant_scale"),
        (np.int8, {"weight_scale_inv": np.ones((7, 1), np.uint8)}, BLOCKS, "uint8"),
        (np.int8, {"weight_scale": factors(7, 5)}, None, "weight_block_size"),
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
    save_file(stored | {"pos": np.int16([3]), "pos_offset": np.int16([1])}, tmp_path / "m.safetensors")
    with pytest.raises(sp.CheckpointError, match="not its values"):
        sp.open_checkpoint(tmp_path)["weight"].astype("f4").read()
    params = [sp.Parameter([0.0] * 2, "weight"), sp.Parameter([0.0], "weight_zero_point"), sp.Parameter([0.0], "pos")]
    sp.load(tmp_path, params, strict=False)
    assert [p.data[0] for p in params] == [25, 0, 3]


def spread(scale, block):
    return np.kron(scale, np.ones(block))[:7, :10]


def compressed(**weights):
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}}


EXPONENTS = np.arange(120, 155, dtype=np.uint8).reshape(7, 5)


@pytest.mark.ranks(1, 6)
@pytest.mark.parametrize(
    ("name", "scale", "config", "expected"),
    [
        ("qscale_weight", factors(1), None, factors(1)),
        ("scale_weight", factors(1), None, factors(1)),
        ("weight_scale_inv", factors(), {"quantization_config": {"weight_block_size": None}}, factors()),
        ("weight_scale_inv", factors(7, 1), BLOCKS, factors(7, 1)),
        ("weight_scale", factors(1, 10), None, factors(1, 10)),
        ("scale", factors(3, 3), {"text_config": BLOCKS}, spread(factors(3, 3), (3, 4))),
        ("weight_scale", factors(3, 1, 3, 1), BLOCKS, spread(factors(3, 3), (3, 4))),
        ("weight_scale", factors(2, 2), compressed(block_structure=[4, 8]), spread(factors(2, 2), (4, 8))),
        ("weight_scale", factors(7, 4), compressed(group_size=3), spread(factors(7, 4), (1, 3))),
        ("weight_scale_inv", EXPONENTS, BLOCKS, spread(2.0 ** (EXPONENTS - 127.0), (1, 2))),
        ("scale", EXPONENTS.view(ml_dtypes.float8_e8m0fnu), None, spread(2.0 ** (EXPONENTS - 127.0), (1, 2))),
    ],
)
def test_the_forms_of_fp8(name, scale, config, expected, shared_tmp_path):
    beside = {name: np.asarray(scale), "bias": factors(7), "activation_scale": factors(1), "qscale_act": factors(1)}
    raw = model(shared_tmp_path, FP8, beside, config)
    w = sp.Parameter(sp.initializer(0, SHAPE), "fc.weight", layout=two_axes().layout("dp", "tp"))
    sp.load(shared_tmp_path, [w])
    close(w.gather(), raw * expected, 1e-6)
    close(sp.open_checkpoint(shared_tmp_path)["fc.weight"].read(), raw * expected, 1e-6)


def test_stacked_experts_take_their_own_scales_and_no_stray_one(tmp_path):
    codes, scales = np.ones((3, 4, 4), FP8), {"up_scale": factors(3), "down_scale_inv": factors(3, 2, 2)}
    save_file({"up": codes, "down": codes, **scales}, tmp_path / "m.safetensors")
    stored = sp.open_checkpoint(tmp_path)
    close(stored["up"].read(), np.ones((3, 4, 4)) * factors(3)[:, None, None])
    close(stored["down"].read(), np.kron(factors(3, 2, 2), np.ones((1, 2, 2))))
    save_file({"w1": codes, "fc1_scales": factors(3)}, tmp_path / "m.safetensors")
    with pytest.raises(sp.CheckpointError, match="fc1_scales"):
        sp.open_checkpoint(tmp_path)["w1"].read()


def test_a_modules_own_tensor_does_not_pass_for_the_scale(tmp_path):
    raw = model(tmp_path, FP8, {"weight_scale": np.float32([0.5]), "scale": factors(7)})
    sp.load(tmp_path, [w := sp.Parameter(np.zeros(SHAPE), "fc.weight"), sp.Parameter(np.zeros(7), "fc.scale")])
    close(w.data, raw / 2)
