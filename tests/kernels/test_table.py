"""Whatever array a user hands over, a kernel gets a sound one or none."""

import numpy as np
import pytest
from expect import noise, same_bits

import shardparam as sp
from shardparam.base.addresses import address
from shardparam.kernels.table import Expected, Table

FLOAT = np.dtype(np.float32)
KEPT = np.ones((3, 4), FLOAT)
ODD = {
    "float64": lambda: np.ones((3, 4)),
    "transposed": lambda: np.ones((4, 3), FLOAT).T,
    "broadcast": lambda: np.broadcast_to(FLOAT.type(1), (3, 4)),
    "big-endian": lambda: np.ones((3, 4), ">f4"),
    "unaligned": lambda: np.frombuffer(b" " + KEPT.tobytes(), FLOAT, offset=1).reshape(3, 4),
    "used twice": lambda: KEPT,
    "a list": KEPT.tolist,
}


def test_sound_arrays_are_taken_where_they_lie_and_others_copied():
    base = noise(0, (4, 6), FLOAT)
    given = [base, base[1:], np.zeros((), FLOAT), base[:, 2:], base[::-1], base.astype(float)]
    table = Table(list(given), Expected([FLOAT] * 6, [array.size for array in given]))
    assert table.at.tolist() == [array.ctypes.data for array in table.arrays]
    assert [a is b for a, b in zip(table.arrays, given)] == [True] * 3 + [False] * 3
    for array, original in zip(table.arrays, given):
        same_bits(array, original.astype(FLOAT))
    with pytest.raises(ValueError, match="no single address"):
        address(base.T)


@pytest.mark.parametrize(
    "array", [np.zeros(3, FLOAT), np.zeros(4), np.zeros(8, FLOAT)[::2], np.frombuffer(bytes(16), FLOAT)]
)
def test_an_array_that_is_written_is_never_replaced(array):
    with pytest.raises(ValueError, match="had 4 float32 elements"):
        Table([array], Expected([FLOAT], [4]), written=True)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", ODD)
def test_odd_initial_values_and_gradients(kind):
    class Odd(sp.init.Initializer):
        def make(self, site, box):
            return ODD[kind]()

    a, b = (sp.Parameter(sp.initializer(Odd(), (3, 4)), name) for name in "ab")
    optimizer = sp.optim.SGD([a, b], 1.0)
    a.grad, b.grad = np.arange(12).reshape(3, 4), ODD[kind]()
    optimizer.step()
    assert a.data.ravel().tolist() == [1 - n for n in range(12)] and not b.data.any() and KEPT.all()


def test_wrong_sizes_are_refused():
    class Short(sp.init.Initializer):
        def make(self, site, box):
            return np.ones(2, FLOAT)

    with pytest.raises(ValueError, match=r"Short\.make returned shape \(2,\)"):
        sp.Parameter(sp.initializer(Short(), 1000)).init_data()
    p = sp.Parameter(np.zeros(1000))
    optimizer, p.grad = sp.optim.SGD([p], 1.0), np.ones(1000)
    p.grad.resize(2, refcheck=False)
    with pytest.raises(ValueError, match="had 1000 float64 elements"):
        optimizer.step()
    assert not p.data.any()


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint16, np.int32, np.int64, bool])
def test_sparse_rows_of_any_dtype_add_up(dtype):
    values = np.array([[100, 0], [100, 1], [7, 7]]).astype(dtype)
    expected = [values[2].tolist(), values[:2].sum(axis=0).tolist()]
    assert sp.SelectedRows([1, 1, 0], values).to_dense(2).tolist() == expected
