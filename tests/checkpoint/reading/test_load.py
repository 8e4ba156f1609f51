"""Loading under other names and into other dtypes."""

import numpy as np
import pytest
from expect import noise, same_bits

import shardparam as sp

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


@pytest.mark.ranks(1, 3)
def test_a_bfloat16_run_goes_on_in_float32_from_its_masters_unless_they_are_stale(shared_tmp_path):
    narrow, wide = trained(sp.bfloat16), trained(steps=0)
    narrow.params["layers.10.w"].data[...] = 7
    sp.save(shared_tmp_path / "c", narrow.params, narrow)
    sp.load(shared_tmp_path / "c", wide.params, wide)
    for name in "layers.1.w", "scale":
        same_bits(wide.params[name].gather(), narrow.state[f"master.{name}"].gather().reshape(SHAPES[name]))
    assert (wide.params["layers.10.w"].gather() == 7).all()
