"""`extra` comes back equal, or the save refuses it."""

import collections
import json
import random
import sys

import numpy as np
import pytest
from expect import same_bits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import shardparam as sp
from shardparam.checkpoint.format import manifest, tagged_json

KEYS = st.none() | st.integers() | st.binary() | st.text() | st.sampled_from(["$tuple", "$dict", "$x", "1"])
VALUES = st.recursive(
    KEYS | st.booleans() | st.floats(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(KEYS | st.tuples(KEYS), inner, max_size=2),
        st.dictionaries(st.sampled_from(["$tuple", "$float", "a"]), inner, max_size=2),
        st.dictionaries(KEYS, inner, max_size=2).map(collections.OrderedDict),
    ),
    max_leaves=8,
)


def through_json(value):
    data = tagged_json.encode(value, "it")
    again = json.loads(json.dumps(data, allow_nan=False))
    return tagged_json.decode(again) if tagged_json.has_tags(data) else again


def through_a_save(extra, folder):
    sp.save(folder / "c", [sp.Parameter(1.0, "w")], extra=extra)
    return sp.load(folder / "c", [sp.Parameter(0.0, "w")])


@given(VALUES)
def test_values_keep_their_types(value):
    assert repr(through_json(value)) == repr(value)


@given(arrays.arrays(arrays.scalar_dtypes() | st.just(np.dtype("U3")), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_keep_their_bits(array):
    same_bits(found := through_json(array.T), array.T)
    assert found.flags.writeable


def test_other_values_come_back_equal(tmp_path):
    extra = [
        {1, (2, 3)},
        frozenset("a"),
        bytearray(b"\0"),
        -(7**9000),
        np.float32(0.1),
        np.arange(2).astype(sp.bfloat16),
    ]
    found = through_a_save(extra, tmp_path)
    assert found[:-1] == extra[:-1] and list(map(type, found)) == list(map(type, extra))
    same_bits(found[-1], extra[-1])


def test_a_released_extra_that_looks_tagged_stays_as_it_is(tmp_path):
    through_a_save(None, tmp_path)
    old = manifest.read(str(tmp_path / "c"))._replace(extra={"$tuple": [1, {"$unknown": 2}]})
    (tmp_path / "c" / "shardparam.json").unlink()
    manifest.write(str(tmp_path / "c"), old)
    keys = json.loads((tmp_path / "c" / "shardparam.json").read_text()).keys()
    assert keys == {"format", "version", "ranks", "files", "state", "layerwise", "extra", "checksum"}
    assert sp.load(tmp_path / "c", [sp.Parameter(0.0, "w")]) == old.extra == through_a_save(old.extra, tmp_path)


@pytest.mark.ranks(1, 3)
def test_only_rank_0s_extra_counts_and_all_ranks_refuse_it(shared_tmp_path):
    rank, endless = sp.world().rank, []
    endless.append(endless)
    assert through_a_save(object() if rank else {1: 2}, shared_tmp_path) == {1: 2}
    for value in print, np.array([None]), np.ma.array([1]), endless:
        with pytest.raises(TypeError, match=r"extra\['a'\]\[0\] is|extra contains itself"):
            through_a_save(None if rank else {"a": [value]}, shared_tmp_path)
    assert sp.load(shared_tmp_path / "c", [sp.Parameter(0.0, "w")]) == {1: 2}


def test_generators_go_on(tmp_path):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.Generator(np.random.Philox(3))
    states = through_a_save([python.getstate(), legacy.get_state(), modern.bit_generator.state], tmp_path)
    expected = [python.random(), legacy.random(), modern.random()]
    python.setstate(states[0])
    legacy.set_state(states[1])
    modern.bit_generator.state = states[2]
    assert [python.random(), legacy.random(), modern.random()] == expected


def test_tensors_and_pytorchs_generator(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(5)
    tensors = [torch.tensor(0.5, requires_grad=True), torch.rand(2, 3).T.bfloat16(), torch.ones(0, 2, dtype=torch.bool)]
    tensors += [torch.tensor([1j]).conj(), torch.arange(6)[::2], generator.get_state()]
    found, expected = through_a_save(tensors, tmp_path), torch.rand(3, generator=generator)
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)
    assert torch.rand(3, generator=generator.set_state(found[-1])).equal(expected)
    with pytest.raises(TypeError, match="sparse"):
        through_a_save(torch.ones(2).to_sparse(), tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    same_bits(sp.load(tmp_path / "c", [sp.Parameter(0.0, "w")])[4], np.array([0, 2, 4]))


SCHEDULERS = {
    "one cycle": lambda lr, opt: lr.OneCycleLR(opt, 0.5, total_steps=12),
    "steps": lambda lr, opt: lr.MultiStepLR(opt, [5, 5, 7]),
    "sequence": lambda lr, opt: lr.SequentialLR(opt, [lr.LinearLR(opt, 0.1), lr.MultiStepLR(opt, [2])], [4]),
    "plateau": lambda lr, opt: lr.ReduceLROnPlateau(opt, patience=3),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_goes_on_as_if_unbroken(kind, tmp_path):
    torch = pytest.importorskip("torch")

    def make():
        return SCHEDULERS[kind](torch.optim.lr_scheduler, torch.optim.SGD([torch.zeros(1)], 1.0, momentum=0.9))

    def rates(scheduler, steps):
        for _ in range(steps):
            scheduler.optimizer.step()
            scheduler.step(1.0) if kind == "plateau" else scheduler.step()
            yield scheduler.get_last_lr()

    unbroken, resumed = make(), make()
    list(rates(unbroken, 3))
    state = [unbroken.optimizer.state_dict(), unbroken.state_dict()]
    found = through_a_save(state, tmp_path)
    assert repr(found) == repr(state)
    resumed.optimizer.load_state_dict(found[0])
    resumed.load_state_dict(found[1])
    assert list(rates(resumed, 7)) == list(rates(unbroken, 7))
