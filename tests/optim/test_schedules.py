import numpy as np
import pytest

import shardparam as sp


def test_warmup_cosine():
    optimizer = sp.optim.SGD([p := sp.Parameter(np.zeros(()))], sp.optim.warmup_cosine(8, 4, 7, end=2))
    for expected in [2, 4, 6, 8, 8, 6.5, 3.5, 2, 2]:
        before, p.grad = float(p.data), 1
        assert optimizer.current_rate == pytest.approx(expected)
        optimizer.step()
        assert before - p.data == pytest.approx(expected)
    assert sp.optim.warmup_cosine(1, 0, 2)(0) == 1
    with pytest.raises(ValueError, match="total_steps"):
        sp.optim.warmup_cosine(1, 10, 5)


@pytest.mark.ranks(1, 2)
def test_an_assigned_rate_is_state(shared_tmp_path):
    params, plain, lowered = [sp.Parameter(0.0, "w")], shared_tmp_path / "plain", shared_tmp_path / "lowered"

    def resumed(path, rate, assigned=None):
        optimizer = sp.optim.Adam(params, rate)
        if assigned is not None:
            optimizer.learning_rate = assigned
        sp.load(path, params, optimizer)
        return optimizer

    optimizer = sp.optim.Adam(params, 0.5)
    sp.save(plain, params, optimizer)
    optimizer.learning_rate *= 0.5
    sp.save(lowered, params, optimizer)
    assert resumed(plain, 3).current_rate == 3 and resumed(lowered, 3).learning_rate == 0.25
    assert resumed(lowered, 3, assigned=7).current_rate == 7 and resumed(lowered, lambda step: 9).current_rate == 9
    again = resumed(lowered, 3)
    sp.save(lowered, params, again)
    assert resumed(lowered, 3).current_rate == 0.25
    sp.load(plain, params, again)
    assert again.current_rate == 3


@pytest.mark.ranks(2)
def test_changed_settings_count_at_once_and_keep_the_plans(monkeypatch):
    a, b = params = sp.ParameterTuple(sp.Parameter(np.zeros(2), name) for name in "ab")
    optimizer, unrelated = sp.optim.SGD(params, 1.0, momentum=0.5), sp.Parameter(0.0)

    def moved():
        before, a.grad, b.grad = np.array([a.data[0], b.data[1]]), [4, 4], [4, 4]
        optimizer.step()
        return (before - [a.data[0], b.data[1]]).tolist()

    assert moved() == [4, 4]
    sp.world().barrier()
    monkeypatch.setattr("shardparam.comm.plan.Plan.__init__", None)
    optimizer.momentum, a.learning_rate, unrelated.name = 0, 0.5, "renamed"
    assert moved() == [2, 4]
    optimizer.grad_clip, a.need_clip = sp.ClipGradByValue(1, -np.inf), False
    assert moved() == [2, 1]
    optimizer.grad_clip, b.regularizer = sp.ClipGradByGlobalNorm(np.inf), sp.L1Decay(1)
    assert moved() == [2, 3] and optimizer.grad_norm == pytest.approx(32**0.5)
