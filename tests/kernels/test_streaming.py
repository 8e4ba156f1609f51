import numpy as np
import pytest

from shardparam.kernels.streaming import stream


@pytest.mark.parametrize("seed", range(20))
def test_streaming_copies_a_box_and_nothing_else(seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        shape = [*rng.integers(1, 4, rng.integers(3)), rng.integers(700)]
        dtype = rng.choice(["u1", "u2", "u8"])

        def around(shape=shape, dtype=dtype):
            margins = rng.integers(3, size=(len(shape), 2)) * rng.integers(2, size=(len(shape), 1))
            outer = rng.integers(256, size=margins.sum(axis=1) + shape).astype(dtype)
            return outer, tuple(slice(a, a + n) for (a, _), n in zip(margins, shape))

        (source, held), (target, place) = around(), around()
        expected = target.copy()
        expected[place] = source[held]
        stream(target[place], source[held])
        assert np.array_equal(target, expected)
