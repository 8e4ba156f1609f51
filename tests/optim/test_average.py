import numpy as np
import pytest
from expect import close, matrix_layouts, noise, same_bits, two_axes

import shardparam as sp


@pytest.mark.ranks(1, 4, 6)
@pytest.mark.parametrize("decay", [0, 0.3, 0.9, 1])
def test_ema_is_sharded_and_resumes(decay, shared_tmp_path):
    def make(layouts):
        return sp.ParameterTuple(sp.Parameter(noise(0, (12, 6)), layout=layout) for layout in layouts)

    layouts, expected = matrix_layouts(two_axes()), noise(0, (12, 6))
    ema = sp.optim.EMA(make(layouts), decay)
    assert sp.world().all_reduce(np.array([s.data.size for s in ema.state[:-1]])).tolist() == [72] * len(layouts)
    for step in range(1, 5):
        if step == 3:
            sp.save(shared_tmp_path / "c", ema.params, ema)
            ema = sp.optim.EMA(make(layouts[::-1]), decay)
            sp.load(shared_tmp_path / "c", ema.params, ema)
        with ema.apply():
            for p in ema.params:
                close(p.gather(), expected)
        for p in ema.params:
            p.set_parameter_data(noise(step, p.shape))
        ema.step()
        expected = decay * expected + (1 - decay) * noise(step, (12, 6))
    same_bits(ema.params[3].gather(), noise(4, (12, 6)))


@pytest.mark.filterwarnings("ignore:.*lacks")
def test_a_16_bit_ema_moves_by_less_than_its_precision_and_restarts_at_loaded_values(tmp_path):
    p = sp.Parameter(np.ones(2, sp.bfloat16), "w")
    ema, p.data = sp.optim.EMA([p], 0.999), [2, 2]
    for _ in range(693):
        ema.step()
    sp.save(tmp_path / "c", [p])
    with ema.apply(need_restore=False):
        pass
    assert p.data.tolist() == [1.5, 1.5]
    sp.load(tmp_path / "c", [p], ema, strict=False)
    with ema.apply():
        assert p.data.tolist() == [2, 2]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "make", [lambda params: sp.optim.ModelAverage(params, 0.5), lambda params: sp.optim.EMA(params, 0)]
)
def test_what_the_exit_of_apply_would_undo_or_a_resume_get_wrong_is_refused(make, shared_tmp_path):
    w, path = sp.Parameter(np.full(2, 2.0), "w"), shared_tmp_path / "c"
    optimizer, average, other = sp.optim.SGD([w], 1.0), make([w]), make([w])
    average.step()
    w.data = [3, 3]
    with average.apply():
        sp.save(path, [w])
    for mistake in (
        optimizer.step, average.step, other.step, optimizer.params.broadcast, lambda: w.reshard(None),
        lambda: sp.load(path, [w]), lambda: sp.save(path, [w], optimizer), lambda: sp.save(path, [w], average),
        lambda: w.set_parameter_data([5, 5]), lambda: w.data.fill(5), lambda: average.apply().__enter__(),
    ):  # fmt: skip
        with pytest.raises(RuntimeError, match=r"inside apply\(\)"), average.apply():
            mistake()
        assert w.data.tolist() == [3, 3]
    assert sp.open_checkpoint(path)["w"].read().tolist() == [2, 2]
    optimizer.step()
