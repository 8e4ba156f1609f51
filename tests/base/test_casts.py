import itertools

import numpy as np
import pytest
from expect import FLOATS

import shardparam as sp
from shardparam.base.casts import first_lost

INTEGERS = [bool, np.int8, np.uint8, np.int32, np.int64, np.uint64]
NUMBERS = [0, 1, -1, 127, 255, 257, 2049, 65504, 70000, 2**24 + 1, -(2**31), 2**53, 2**53 + 1, 2**63 - 1, 2**64 - 1]


def holds(dtype, number):
    if dtype in INTEGERS:
        return number in (0, 1) if dtype is bool else np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    with np.errstate(over="ignore"):
        return float(np.array(float(number)).astype(dtype)) == number


def test_an_integer_is_kept_exactly_or_refused():
    for source, target, number in itertools.product(INTEGERS, INTEGERS + FLOATS, NUMBERS):
        if holds(source, number):
            lost = first_lost(np.array([0, number], source), np.dtype(target), exact=True)
            assert lost == (None if holds(target, number) else number), (source, target)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("values", "dtype", "lost"),
    [
        (np.array([np.nan, -np.inf, 65510], np.float32), np.float16, None),
        (np.array([np.nan, 1, 1e5], np.float32), np.float16, "100000"),
        (np.array([1, 2, -3e38], sp.bfloat16), np.float16, "-3"),
        (np.array([1, 2, 1e300]), sp.bfloat16, "1e"),
        (np.array([1, 2, 2**60]), np.float64, None),
        (np.array([1, 2, 2**53 + 1]), np.float64, str(2**53 + 1)),
        (np.array([1, 2, 100]), np.int8, None),
        (np.array([1, 2, 300]), np.int8, "300"),
    ],
)
def test_a_load_rounds_floats_and_refuses_every_other_loss(values, dtype, lost, lazy, shared_tmp_path):
    sp.save(shared_tmp_path / "c", [sp.Parameter(values, "w")])
    w = sp.Parameter(sp.initializer(0, 3, dtype), "w", layout=sp.Mesh(x=-1).layout("x"))
    if lost is None:
        sp.load(shared_tmp_path / "c", [w if lazy else w.init_data()])
        np.testing.assert_array_equal(w.gather(), values.astype(dtype))
        return
    with pytest.raises(sp.CheckpointError, match=f"'w' holds {lost}"):
        sp.load(shared_tmp_path / "c", [w if lazy else w.init_data()])
    assert not w.is_init if lazy else not w.data.any()
    with pytest.raises(sp.CheckpointError, match=f"'w' holds {lost}"):
        sp.open_checkpoint(shared_tmp_path / "c")["w"].astype(dtype).read()


@pytest.mark.parametrize(("value", "dtype"), [([300], np.int8), ([1e5], np.float16)])
def test_assignment_neither_wraps_nor_overflows(value, dtype):
    p = sp.Parameter(np.zeros(1, dtype), "w")
    for mistake in (p.set_parameter_data, lambda v: setattr(p, "data", v), lambda v: sp.initializer(v, dtype=dtype)):
        with pytest.raises(ValueError, match="cannot hold"):
            mistake(value)
    assert not p.data.any()


def test_a_first_value_that_overflows_is_refused():
    with pytest.raises(ValueError, match="cannot hold"):
        sp.initializer(1e5, (2,), "float16")
    with pytest.raises(ValueError, match="cannot hold"):
        sp.Parameter([1e50], "w")
