import sys

import jobs
import numpy as np
import pytest
from expect import same_bits

import shardparam as sp
from shardparam.base.addresses import address
from shardparam.kernels.jit import Kernel
from shardparam.kernels.memory import load, pointer, store


@Kernel
def convert(like, narrow, wide, widen):
    for i in range(len(wide)):
        if widen:
            wide[i] = load(pointer(like, narrow), i)
        else:
            store(pointer(like, narrow), i, wide[i])


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), sp.bfloat16])
def test_16_bit_conversions_equal_numpys(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = np.empty(len(every), np.float32)
    convert(dtype, address(every), wide, True)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide, every.astype(np.float32))
        ties = (wide[:-1].astype(float) / 2 + wide[1:] / 2).astype(np.float32)
        random = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32).view(np.float32)
        values = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), random])
        narrow, expected = np.empty(len(values), dtype), values.astype(dtype)
        convert(dtype, address(narrow), values, False)
        assert np.isnan(narrow[np.isnan(values)]).all()
    same_bits(narrow[~np.isnan(values)], expected[~np.isnan(values)])


def test_conversions_on_a_cpu_without_f16c(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "equal_numpys"]
    assert "2 passed" in jobs.passes(command, env={"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)})
