import copy
import gc
import weakref

import numpy as np
import pytest
from expect import close, matrix_layouts, noise, same_bits, two_axes

import shardparam as sp

OPTIMIZERS = {
    "sgd": lambda params, **options: sp.optim.SGD(params, 0.1, **options),
    "nesterov": lambda params, **options: sp.optim.SGD(params, 0.1, 0.9, True, weight_decay=0.1, **options),
    "adam": lambda params, **options: sp.optim.Adam(params, 0.1, weight_decay=sp.L1Decay(0.1), **options),
    "adamw": lambda params, **options: sp.optim.AdamW(params, 0.1, **options),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def parameter(value, name=None, **options):
    return sp.Parameter(np.array(value, float), name, **options)


@pytest.mark.ranks(2)
def test_a_tied_parameter_counts_once(shared_tmp_path):
    p = parameter([0, 0], "w")
    optimizer = sp.optim.SGD([p, p], 1.0, momentum=0.5, grad_clip=sp.ClipGradByGlobalNorm(100))
    p.accumulate_grad([1, 2])
    p.accumulate_grad([2, 2])
    optimizer.step()
    assert (optimizer.grad_norm, p.data.tolist()) == (5, [-3, -4])
    assert [s.name for s in optimizer.state] == ["velocity.w", "step.w", "steps"]
    sp.save(shared_tmp_path / "c", optimizer.params)
    assert list(sp.open_checkpoint(shared_tmp_path / "c")) == ["w"]


@pytest.mark.ranks(4)
def test_a_global_norm_counts_each_element_once():
    a, b = parameter([0] * 4, layout=sp.Mesh(dp=2, tp=2).layout("tp")), parameter([0])
    optimizer = sp.optim.SGD([a, b], 1.0, grad_clip=sp.ClipGradByGlobalNorm(1))
    a.grad, b.grad = [2, 2], [3]
    optimizer.step()
    assert optimizer.grad_norm == 5
    close([*a.data, *b.data], [-0.4, -0.4, -0.6])


@pytest.mark.ranks(2)
def test_own_clips_and_layerwise_norms():
    rank, shared = sp.world().rank, sp.ClipGradByGlobalNorm(2.5)
    params = [
        parameter([0], layerwise_parallel=True),
        parameter([0, 0], layerwise_parallel=True, gradient_clip=sp.ClipGradByNorm(1)),
        parameter([0], gradient_clip=shared),
        parameter([0], gradient_clip=shared),
        parameter([0], gradient_clip=sp.ClipGradByValue(2)),
        parameter([0], gradient_clip=sp.ClipGradByValue(2), need_clip=False),
    ]
    optimizer = sp.optim.SGD(params, 1.0, grad_clip=sp.ClipGradByGlobalNorm(1))
    for p, gradient in zip(params, [[3 + rank], [3 * (1 + rank), 4 * (1 + rank)], [3], [4], [-9], [9]]):
        p.grad = gradient
    optimizer.step()
    assert optimizer.grad_norm == 5
    close(-np.concatenate([p.data for p in params]), [(3 + rank) / 5, 0.6, 0.8, 1.5, 2, -2, 9])


@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize("guard", [{"grad_clip": sp.ClipGradByGlobalNorm(1)}, {"check_finite": True}])
def test_a_gradient_that_is_not_finite_changes_nothing(guard):
    a, b = (sp.Parameter(np.ones(8, np.float32), name, layout=two_axes().layout("tp")) for name in "ab")
    optimizer = sp.optim.AdamW([a, b], **guard)
    a.grad, b.grad = np.ones(a.slice_shape), np.full(b.slice_shape, np.inf if sp.world().rank == 0 else 1)
    with pytest.raises(FloatingPointError, match="'b'"):
        optimizer.step()
    assert (a.data == 1).all() and (b.data == 1).all() and optimizer.steps == 0
    assert not any(s.init_data().data.any() for s in optimizer.state)
    a.grad = b.grad = np.full(a.slice_shape, 1e30)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(4e30)


@pytest.mark.ranks(2)
def test_missing_gradients_and_step_counts():
    rank, params = sp.world().rank, [parameter(1, name) for name in "abc"]
    optimizer = sp.optim.AdamW(params, 0.1, weight_decay=0.5)
    params[rank].grad = [2, 6][rank]
    optimizer.step()
    close([p.data for p in params], [0.85, 0.85, 1], 1e-8)
    close([optimizer.state[f"moment1.{name}"].gather()[0] for name in "ab"], [0.1, 0.3])
    params[2].grad = 5
    optimizer.step()  # c's first step, with a first step's bias correction
    close([p.data for p in params], [0.85] * 3, 1e-8)


@pytest.mark.ranks(3)
def test_weights_and_a_step_without_samples():
    p, rank = parameter(0), sp.world().rank
    optimizer = sp.optim.SGD([p], 1.0)
    for weight in ([1, 3, 0][rank], 0):
        p.grad = [8, 4, np.nan][rank]
        optimizer.step(weight)
        assert (p.data, p.grad, optimizer.steps) == (-5, None, 1)


@pytest.mark.ranks(2, 6)
def test_state_is_lazy_and_sharded():
    params = [parameter(np.zeros((12, 6)), layout=layout) for layout in matrix_layouts(two_axes())]
    optimizer = sp.optim.Adam(params)
    assert not any(s.is_init for s in optimizer.state)
    for p in params:
        p.grad = np.ones(p.slice_shape)
    optimizer.step()
    moments = [s for s in optimizer.state if s.name.startswith("moment")]
    assert [s.data.size for s in moments] == [72 // sp.world().size] * 2 * len(params)
    assert all(s.clone_info.cloned and s.shape == (12, 6) for s in moments)
    assert optimizer.params.summary(optimizer).state_bytes == sum(s.data.nbytes for s in moments)


@pytest.mark.ranks(1, 3)
@each_optimizer
def test_sparse_equals_dense(make):
    sparse, dense = parameter(noise(0, (9, 4))), parameter(noise(0, (9, 4)))
    optimizer = make([sparse, dense], grad_clip=sp.ClipGradByNorm(1))
    for step in range(3):
        rows = np.random.default_rng((step, sp.world().rank)).integers(0, 6, (2, 2))
        sparse.grad, gradient = sp.SelectedRows(rows, noise(step, (2, 2, 4))), np.zeros((9, 4))
        np.add.at(gradient, rows, noise(step, (2, 2, 4)))
        dense.grad = gradient
        optimizer.step()
    close(sparse.data, dense.data)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("dtype", [np.float16, sp.bfloat16])
@each_optimizer
def test_16_bit_parameters_follow_float32_and_keep_edits(make, dtype):
    start = noise(0, 301, dtype)
    narrow, wide = sp.Parameter(start), sp.Parameter(start.astype(np.float32))
    optimizer = make([narrow, wide])
    for step in range(20):
        if step == 10:
            narrow.data[:5] = wide.data[:5] = 7
        narrow.grad = wide.grad = (noise(step, 301) / 256).astype(dtype)
        optimizer.step()
        same_bits(narrow.data, wide.data.astype(dtype))


@pytest.mark.ranks(1, 2)
def test_large_tensors_and_gradients_that_alias_data():
    a, b = parameter(noise(0, 700_001)), parameter(noise(1, 700_001))
    optimizer = sp.optim.SGD([a, b], 0.5)
    a.grad, b.grad = b.data, a.data
    optimizer.step()
    close(a.data, noise(0, 700_001) - 0.5 * noise(1, 700_001))
    close(b.data, noise(1, 700_001) - 0.5 * noise(0, 700_001))


def test_schedules_and_later_edits():
    p, late = parameter(0), parameter(0, "late", trainable=False)
    optimizer = sp.optim.SGD([p, late], lambda step: 10.0**step)

    def moved():
        before, p.grad, late.grad = float(p.data), 1, 1
        optimizer.step()
        return before - p.data

    assert [moved(), moved()] == [1, 10]
    optimizer.learning_rate = 2
    assert (moved(), late.data) == (2, 0)
    p.learning_rate, late.trainable = 0.5, True
    assert (moved(), late.data) == (1, -2)
    optimizer.grad_clip = sp.ClipGradByValue(0.25)
    assert moved() == 0.25
    optimizer.learning_rate = lambda step: float("nan")
    with pytest.raises(ValueError, match="learning rate of step 5"):
        moved()


@pytest.mark.ranks(2)
def test_a_resharded_parameter_is_refused():
    p = parameter([1, 2], "w")
    optimizer = sp.optim.Adam([p])
    p.reshard(sp.Mesh(x=2).layout("x"))
    with pytest.raises(RuntimeError, match="'w' was resharded"):
        optimizer.step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: sp.optim.SGD(p, -1), "learning_rate"),
        (lambda p: sp.optim.SGD(p, 1, momentum=1), "momentum.*below 1"),
        (lambda p: sp.optim.SGD(p, 1, nesterov=True), "momentum"),
        (lambda p: sp.optim.SGD(p, 1, grad_clip=1.0), "ClipGradBy"),
        (lambda p: sp.optim.SGD([], 1), "no parameters"),
        (lambda p: sp.optim.SGD(p[0], 1), "in a list"),
        (lambda p: sp.optim.Adam(p, beta2=1), "beta2"),
        (lambda p: sp.optim.Adam(p, epsilon=0), "epsilon"),
        (lambda p: sp.optim.AdamW(p, weight_decay=-1), "weight_decay"),
        (lambda p: sp.optim.AdamW(p, apply_decay_param_fun=["w"]), "function"),
        (lambda p: sp.optim.ModelAverage(p, 0.1, 5, 4), "max_average_window"),
        (lambda p: sp.ClipGradByValue(1, 2), "max"),
        (lambda p: sp.ClipGradByNorm(0), "above 0"),
        (lambda p: sp.L2Decay(float("nan")), "finite"),
    ],
)
def test_bad_hyperparameters_raise_before_anything_changes(make, message):
    params = [sp.Parameter(sp.initializer("ones", 2))]
    with pytest.raises(ValueError, match=message):
        make(params)
    assert not params[0].is_init


@pytest.mark.ranks(2)
def test_a_layerwise_gradient_counts_on_a_rank_without_samples():
    p = parameter(0, layerwise_parallel=True)
    optimizer, p.grad = sp.optim.SGD([p], 1.0), 1
    optimizer.step(weight=sp.world().rank)
    assert p.data == -1


def test_what_would_silently_do_nothing_is_refused():
    optimizer = sp.optim.SGD([parameter(0)], 1.0)
    average = sp.optim.ModelAverage(optimizer.params, 0.5)
    average.step()
    with pytest.raises(AttributeError, match="learning_rate"):
        optimizer.lr = 0.5
    with pytest.raises(TypeError, match=r"sp\.save"):
        copy.deepcopy(optimizer)
    with pytest.raises(RuntimeError, match="undo"), average.apply():
        optimizer.step()
    optimizer.step()


@pytest.mark.parametrize("make", [sp.optim.AdamW, lambda params: sp.optim.SGD(params, 0.1, momentum=0.9)])
def test_a_dropped_optimizer_frees_its_state_at_once(make):
    p = sp.Parameter(np.ones(3), "w")
    optimizer = make([p])
    p.grad = np.ones(3)
    optimizer.step()
    moment = weakref.ref(optimizer.state[0].data)
    gc.disable()
    try:
        del optimizer
        assert moment() is None
    finally:
        gc.enable()


@pytest.mark.ranks(3)
def test_each_replica_averages_its_own_frozen_values(shared_tmp_path):
    rank = sp.world().rank
    statistics, count = sp.Parameter(np.zeros(7), "s", requires_grad=False), sp.Parameter(0.0, "n", False)
    average = sp.optim.ModelAverage([statistics, count], 0.5)
    for value in (1, 3):
        statistics.data[:] = count.data[()] = value + 10 * rank
        average.step()
    with average.apply():
        assert statistics.data.tolist() == [2 + 10 * rank] * 7 and count.data == 2 + 10 * rank
    sp.save(shared_tmp_path / "c", average.params, average)
    sp.load(shared_tmp_path / "c", average.params, average)
    with average.apply():
        assert statistics.data.tolist() == [2] * 7 and count.data == 2


def test_the_decay_function_can_be_set_later():
    p = sp.Parameter(np.ones(1), "w")
    optimizer = sp.optim.AdamW([p], 0.1, weight_decay=0.5)
    for decays, expected in [(None, 0.95), (lambda name: False, 0.95), (lambda name: name == "w", 0.95**2)]:
        optimizer.apply_decay_param_fun, p.grad = decays, np.zeros(1)
        optimizer.step()
        assert p.data[0] == pytest.approx(expected)
