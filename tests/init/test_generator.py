import hashlib
import math
import sys

import jobs
import numba
import numpy as np
import pytest
from expect import FLOATS, bytes_sent, close, peak_memory, recorded, same_bits
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import shardparam as sp
from shardparam.init.initializer import Site
from shardparam.kernels.philox import LANES, philox

INITS = {
    "uniform": sp.init.Uniform(1.0),
    "normal": sp.init.Normal(1.0),
    "truncated": sp.init.TruncatedNormal(1.0),
    "tail": sp.init.TruncatedNormal(1.0, a=3, b=math.inf),
}


@numba.njit
def _block(lows, high, key, out):
    philox(lows.ctypes.data, high, key, out.ctypes.data, out.strides[0])


def block(counter, key):
    (low, high), (key,) = (np.array(words, "<u4").view("<i8") for words in (counter, key))
    out = np.zeros((4, LANES), np.uint32)
    _block(np.full(LANES, low), high, key, out)
    assert (out == out[:, :1]).all()
    return out[:, 0].tolist()


def values(init, shape, dtype=np.float32, name="w"):
    sp.set_seed(0)
    return sp.Parameter(sp.initializer(init, shape, dtype), name).init_data().data


def test_published_known_answers():
    """Random123's kat_vectors, and the C++ standard's 10,000th output of a default philox4x32."""
    assert block([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert block([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    pi = block([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0])
    assert pi == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]
    assert block([2499, 0, 0, 0], [20111115, 0])[3] == 1955073260


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 4e-15)])
def test_values_follow_the_documented_algorithm(dtype, tolerance):
    key = int.from_bytes(hashlib.blake2b(b"0\x001:w\x000", digest_size=8).digest(), "little") >> 1
    words = np.array([block([n, 0, 0, 0], [key & 0xFFFFFFFF, key >> 32]) for n in range(2000)], np.int64).ravel()
    if dtype == np.float32:
        last, fraction = words, ((words >> 1).astype(dtype) + dtype(0.5)).astype(float) / 2**31
        turn = (words | 3).astype(np.uint32).view(np.int32) / 2**32
    else:
        last, whole = words[1::2], (words[::2] >> 6 << 27) + (words[1::2] >> 5)
        fraction, turn = (whole + 0.5) / 2**53, (np.where(whole >> 52, whole - 2**53, whole) + 0.5) / 2**53
    close(values(sp.init.Uniform(low=0, high=1), len(fraction), dtype), fraction, tolerance)
    radius = np.sqrt(-2 * np.log(fraction[::2])) * np.where(last[1::2] & 2, -1, 1)
    pair = np.stack([np.cos(turn[1::2] * np.pi / 2), np.sin(turn[1::2] * np.pi / 2)], 1)
    expected = radius[:, None] * np.where(last[1::2, None] & 1, pair[:, ::-1], pair)
    close(values(INITS["normal"], expected.size, dtype), expected.ravel(), tolerance)


def digests():
    return {
        f"{name} {np.dtype(dtype)}": hashlib.sha256(values(init, (701, 503), dtype).tobytes()).hexdigest()[:16]
        for name, init in INITS.items()
        for dtype in FLOATS
    }


def test_golden_values_never_change():
    assert digests() == recorded("golden_values")["sha256"]


@pytest.mark.parametrize("env", [{"NUMBA_CPU_NAME": "generic"}, {"OMP_NUM_THREADS": "1"}])
def test_bits_depend_on_neither_cpu_nor_threads(env, tmp_path):
    code = f"import runpy; print(runpy.run_path({__file__!r})['digests']())"
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)} if "NUMBA_CPU_NAME" in env else {}
    out = jobs.passes([sys.executable, "-c", code], env=env | cache, cwd=jobs.ROOT / "tests")
    assert out.strip() == str(recorded("golden_values")["sha256"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("init", "law"),
    [
        (sp.init.Uniform(low=1, high=3), stats.uniform(1, 2)),
        (sp.init.Normal(0.5, 2), stats.norm(2, 0.5)),
        *(
            (sp.init.TruncatedNormal(2.0, 1.0, a, b), stats.truncnorm(a, b, 1, 2))
            for a, b in [(-2, 2), (0, math.inf), (-0.1, 0.2), (0.5, 1), (6, 7), (-math.inf, -30)]
        ),
    ],
)
def test_distributions(init, law, dtype):
    x = values(init, 200_000, dtype)
    assert stats.kstest(x, law.cdf).pvalue > 1e-3
    assert law.support()[0] <= x.min() <= x.max() <= law.support()[1]


@pytest.mark.parametrize("init", INITS.values())
def test_neighbours_and_streams_are_independent(init):
    x, other = (stats.zscore(values(init, 1 << 19, name=name).astype(float)) for name in "ab")
    for y in (other, *(np.roll(x, lag) for lag in (1, 2, 3, 4, 1024))):
        for power in (1, 2):
            assert abs(np.corrcoef(x**power, y**power)[0, 1]) < 4.5 / math.sqrt(x.size)


def test_float64_has_float64_precision():
    x = values(INITS["uniform"], 1 << 20, np.float64)
    assert len(np.unique(x)) == x.size
    assert np.mean(x == x.astype(np.float32)) < 1e-3


@given(st.data(), st.sampled_from(list(INITS.values())), st.sampled_from(FLOATS))
def test_any_box_is_that_part_of_the_whole(data, init, dtype):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 3, 7, 13, 40]), max_size=4)))
    box = tuple(slice(*sorted(data.draw(st.tuples(*[st.integers(0, n)] * 2)))) for n in shape)
    site = Site(shape, np.dtype(dtype), 7)
    same_bits(init.make(site, box), init.make(site, tuple(slice(0, n) for n in shape))[(*box, ...)])


@pytest.mark.ranks(1, 2, 3, 4, 6, 8)
@pytest.mark.parametrize("init", ["normal", "uniform", "truncated_normal"])
def test_the_layout_and_other_parameters_change_nothing(init):
    expected = values(init, (13, 10))
    mesh = sp.Mesh(a=2 - sp.world().size % 2, b=-1)
    for entries in [("b", None), (None, "b"), ("a", "b"), (("a", "b"), None), (None, ("b", "a"))]:
        sp.set_seed(0)
        unrelated = sp.Parameter(sp.initializer(init, (5,)), "unrelated")
        w, before = sp.Parameter(sp.initializer(init, (13, 10)), "w", layout=mesh.layout(*entries)), bytes_sent()
        sp.ParameterTuple([unrelated, w]).init_data()
        assert bytes_sent() == before
        same_bits(w.gather(), expected)


def test_a_huge_lazy_parameter_costs_only_its_slice():
    values("normal", 4)
    w, mesh = sp.Parameter(sp.initializer("normal", (70000, 70000)), "w"), sp.Mesh.abstract(x=1000)
    peak, (rows, columns) = peak_memory(lambda: [w.preview(999, mesh.layout(*e)) for e in [("x", None), (None, "x")]])
    assert 0.8 < peak / (rows.nbytes + columns.nbytes) < 1.25
    same_bits(rows[:, -70:], columns[-70:])
    site = Site((1 << 40,), np.dtype(np.float32), 1)
    near, far, farther = (INITS["normal"].make(site, (slice(n, n + 10000),)) for n in (0, 1 << 32, 1 << 34))
    assert np.abs(np.corrcoef([near, far, farther]) - np.eye(3)).max() < 0.05
    thin = INITS["normal"].make(Site((1000, 1 << 40), site.dtype, 1), np.s_[0:1000, 5:6])  # its rows would take years
    assert 0.9 < thin.std() < 1.1
