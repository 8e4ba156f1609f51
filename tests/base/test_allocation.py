import re
import sys
from pathlib import Path

import numpy as np
import pytest

from shardparam.base import allocation

BYTE = np.dtype(np.uint8)


@pytest.mark.parametrize("seed", range(3))
def test_arrays_start_as_zeros_and_outlive_their_neighbours(seed):
    rng, kept = np.random.default_rng(seed), []
    for mark in range(1, 120):
        array = allocation.zeros((int(2 ** rng.uniform(15, 25.2 if mark % 40 == 0 else 22)),), BYTE)
        assert not array.any() and array.flags.c_contiguous and array.flags.writeable and array.flags.aligned
        array[:] = mark
        kept.append((mark, array[::-1] if mark % 2 else memoryview(array)))  # a view alone keeps the memory
        if rng.random() < 0.5:
            del kept[rng.integers(len(kept))]
    assert all((np.asarray(view) == mark).all() for mark, view in kept)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["RssAnon", "VmSize"])
def test_a_dropped_array_goes_back_while_its_neighbours_stay(kind):
    def used():
        return int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    arrays = [allocation.copied(np.ones(size, BYTE), BYTE) for size in [1 << 17, 8 << 20] * 16]
    before = used()
    del arrays[1::2]
    assert before - used() > 100 << 20


def test_too_much_is_a_memory_error_with_the_shape():
    with pytest.raises(MemoryError, match=r"uint8 array of shape \(1152921504606846976,\)"):
        allocation.zeros((1 << 60,), BYTE)
