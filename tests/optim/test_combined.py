import numpy as np
import pytest
from expect import close, noise, same_bits, two_axes

import shardparam as sp


def model():
    layout = two_axes().layout("tp", None)
    return sp.ParameterTuple(
        sp.Parameter(noise(k, shape), name, layout=layout if len(shape) == 2 else None)
        for k, (name, shape) in enumerate({"a.weight": (7, 5), "a.bias": (5,), "b.weight": (4, 9)}.items())
    )


def train(optimizer, params, steps):
    for step in steps:
        for j in optimizer.accumulate(range(1, 3), weight=float):
            for p in params:
                p.grad = noise((step, j), p.shape)[p.slices]
        optimizer.step()


@pytest.mark.ranks(1, 6)
def test_parts_have_one_loop_and_one_norm():
    clip, together, apart = sp.ClipGradByGlobalNorm(1), model(), model()
    together["a.bias"].learning_rate = 0.5
    one = sp.optim.Adam(together, 0.1, epsilon=1, grad_clip=clip)
    parts = [
        sp.optim.Adam(apart.select(which), rate, epsilon=1) for which, rate in [("*.weight", 0.1), ("*.bias", 0.05)]
    ]
    combined = sp.optim.Combined(parts, grad_clip=clip)
    train(one, together, range(3)), train(combined, apart, range(3))
    assert combined.grad_norm == pytest.approx(one.grad_norm) and combined.steps == parts[1].steps == 3
    for p, q in zip(apart, together):
        close(p.data, q.data)
    assert apart.summary(combined).state_bytes == together.summary(one).state_bytes


@pytest.mark.ranks(2, 3)
def test_muon_with_adamw_resumes_on_other_ranks(shared_tmp_path):
    def run(path, steps):
        params = model()
        parts = sp.optim.Muon(params.select(lambda p: p.ndim == 2), 0.1), sp.optim.AdamW(params.select("*.bias"))
        optimizer = sp.optim.Combined(parts, sp.ClipGradByGlobalNorm(1))
        if sp.checkpoint_exists(path):
            sp.load(path, params, optimizer)
        train(optimizer, params, range(optimizer.steps, steps))
        sp.save(path, params, optimizer)
        return [p.gather() for p in params]

    world = sp.world()
    if world.rank == 0:
        sp.simulate(run, shared_tmp_path / "c", 2, ranks=4)
    world.barrier()
    (unbroken,) = sp.simulate(run, shared_tmp_path / str(world.rank), 4, ranks=1)
    for actual, expected in zip(run(shared_tmp_path / "c", 4), unbroken):
        close(actual, expected, 1e-10)


@pytest.mark.ranks(2)
def test_a_part_whose_gradient_is_not_finite_keeps_all_from_changing():
    params = model()
    optimizer = sp.optim.Combined([sp.optim.SGD(params[:1], 1.0), sp.optim.SGD(params[1:], 1.0, check_finite=True)])
    params[0].grad, params[1].grad = np.ones(params[0].slice_shape), np.full(5, np.inf)
    with pytest.raises(FloatingPointError, match=r"'a\.bias'"):
        optimizer.step()
    same_bits(params[0].gather(), noise(0, (7, 5)))


def test_mistakes():
    params = model()
    a, b = sp.optim.SGD(params[:2], 1.0), sp.optim.SGD(params[2:], 1.0)
    with pytest.raises(ValueError, match=r"'a\.bias' is in optimizers 0 and 1"):
        sp.optim.Combined([a, sp.optim.SGD(params[1:], 1.0)])
    with pytest.raises(TypeError, match="list of optimizers"):
        sp.optim.Combined(a)
    combined = sp.optim.Combined([a, b])
    for alone in (a.step, lambda: b.accumulate([])):
        with pytest.raises(RuntimeError, match="member of a Combined"):
            alone()
    with pytest.raises(AttributeError, match=r"optimizers\[k\]\.learning_rate"):
        combined.learning_rate = 0.1
    assert [p.name for p in params.select("a.*")] == ["a.weight", "a.bias"] and not params.select("A.*")
