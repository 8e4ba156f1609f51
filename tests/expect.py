"""Assertions and inputs that many tests share."""

import json
import re
from pathlib import Path

import numpy as np

import shardparam as sp

DATA = Path(__file__).parent / "data"
FLOATS = [np.float16, sp.bfloat16, np.float32, np.float64]


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"{actual} != {expected}"


def close(actual, expected, tolerance=1e-12):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), tolerance, tolerance)


def noise(seed, shape, dtype=np.float64):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def pairwise(terms):
    """By halves, of which the first is the largest power of two that leaves a second."""
    half = 1 << (len(terms) - 1).bit_length() >> 1
    return terms[0] if len(terms) == 1 else pairwise(terms[:half]) + pairwise(terms[half:])


def two_axes():
    """2 x 3 on six ranks, and the nearest to that on others."""
    return sp.Mesh(dp=1 if sp.world().size % 2 else 2, tp=-1)


def matrix_layouts(mesh):
    entries = [(None, None), ("tp", None), (None, "tp"), ("dp", "tp"), (("tp", "dp"), None), (None, ("dp", "tp"))]
    return [None, *(mesh.layout(*entry) for entry in entries)]


def bytes_sent():
    return sum(sp.world().transport.data_bytes)


def finish_background():
    for job in [job for lane in sp.world().transport.lanes for job in list(lane.jobs)]:
        job.wait()


def peak_memory(work):
    """How far this process's resident memory rose during `work`, in bytes, and its result. NumPy's tracing would
    miss the arrays that lie in pages of our own."""

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, result = status("VmRSS"), work()
    return status("VmHWM") - before, result
