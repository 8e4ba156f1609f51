import numpy as np
import pytest
from expect import FLOATS, bytes_sent, close, matrix_layouts, noise, same_bits, two_axes

import shardparam as sp


def zeros(shape=(), dtype=np.float64, name="w", **options):
    return sp.Parameter(sp.initializer(0, shape, dtype), name, **options)


@pytest.mark.ranks(1, 2, 4, 6)
@pytest.mark.parametrize("mean", [True, False])
def test_each_gradient_is_reduced_over_its_own_replicas(mean, chunking):
    world = sp.world()
    params = sp.ParameterTuple(
        zeros((13, 11), dtype, None, layout=layout) for layout in matrix_layouts(two_axes()) for dtype in FLOATS
    )
    for step in range(2):
        given = [noise((step, world.rank), (13, 11), p.dtype)[p.slices].copy() for p in params]
        for p, gradient in zip(params, given):
            gradient.flags.writeable = False
            p.grad = gradient
            assert p.grad is gradient
        params.all_reduce_grads(mean)
        for p, gradient in zip(params, given):
            replicas = p.layout.replicas(world.rank) if p.layout else range(world.size)
            terms = [noise((step, rank), (13, 11), p.dtype)[p.slices].astype(float) for rank in replicas]
            close(p.grad, sum(terms) / (len(terms) if mean else 1), {2: 1e-2, 4: 1e-6, 8: 1e-14}[p.dtype.itemsize])
            same_bits(gradient, noise((step, world.rank), (13, 11), p.dtype)[p.slices])
            assert not p.grad.flags.writeable


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reductions", [(1, 1, 1), (0, 0, 1), (0, 0, 2)])
@pytest.mark.parametrize("sparse", [(), (0, 1, 2), (0,), (2,)])
def test_accumulating_and_reducing_in_any_order(reductions, sparse):
    p = zeros((2,))
    params = sp.ParameterTuple([p])
    for k, times in enumerate(reductions):
        value = np.array([(k + 1.0) * 10 ** sp.world().rank])
        p.accumulate_grad(sp.SelectedRows([0], value) if k in sparse else np.append(value, 0))
        value[0] = np.nan
        for _ in range(times):
            params.all_reduce_grads(mean=False)
    assert (p.grad.to_dense(2) if len(sparse) == 3 else p.grad).tolist() == [66, 0]


@pytest.mark.ranks(3)
def test_weights():
    p, rank = zeros(), sp.world().rank
    params = sp.ParameterTuple([p])
    p.grad = [8, 4, np.nan][rank]
    params.all_reduce_grads(weight=[1, 3, 0][rank])
    assert p.grad == 5
    p.grad = np.nan
    params.all_reduce_grads(weight=0)
    assert p.grad is None
    with pytest.raises(ValueError, match="at least 0"):
        params.all_reduce_grads(weight=-1)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("value", [30000, 2.0**-24])
def test_float16_means_neither_overflow_nor_vanish(value):
    p = zeros((3,), np.float16)
    p.grad = np.full(3, value)
    sp.ParameterTuple([p]).all_reduce_grads()
    same_bits(p.grad, np.full(3, value, np.float16))


@pytest.mark.ranks(2)
def test_missing_and_frozen_gradients():
    rank, params = sp.world().rank, sp.ParameterTuple(zeros(name=name) for name in "abcd")
    params[rank].grad, params["d"].grad, params["d"].requires_grad = [2, 6][rank], rank, False
    params.all_reduce_grads()
    assert [p.grad for p in params] == [1, 3, None, rank]
    if rank:
        params["a"].grad = 1
    with pytest.raises(sp.CollectiveError, match="'a' has a reduced gradient on rank 0 but not on rank 1"):
        params.all_reduce_grads()
    params.zero_grad()
    assert [p.grad for p in params] == [None] * 4


@pytest.mark.ranks(6)
def test_partial_gradients_are_added():
    mesh = two_axes()
    p = zeros((2,), layout=mesh.layout(None), partial_grad=("tp",))
    params, rank = sp.ParameterTuple([p]), sp.world().rank
    for weight, expected in [(None, (3 + 12) / 2), (1 + 2 * mesh["dp"].rank, (3 + 3 * 12) / 4)]:
        p.grad = [rank, rank]
        params.all_reduce_grads(weight=weight)
        assert p.grad.tolist() == [expected] * 2
    p.grad = [1, 1]
    with pytest.raises(ValueError, match=r"'w' has partial_grad.*same weight"):
        params.all_reduce_grads(weight=rank)


@pytest.mark.ranks(3)
def test_only_touched_rows_travel():
    rows = [[1, 1, 7], [], [7]][sp.world().rank]
    p, before = zeros((10, 2)), bytes_sent()
    p.grad = sp.SelectedRows(rows, np.ones((len(rows), 2)))
    sp.ParameterTuple([p]).all_reduce_grads(mean=False)
    assert p.grad.rows.tolist() == [1, 7] and p.grad.values.tolist() == [[2, 2], [2, 2]]
    assert bytes_sent() - before <= 2 * 2 * 16


@pytest.mark.ranks(2)
def test_gradients_that_alias_the_buffers_and_scaling():
    a, b = params = sp.ParameterTuple([zeros((300_000,), name="a"), zeros((300_000,), name="b")])
    mine = np.ones(300_000)
    a.grad, b.grad = mine, 2 * mine
    params.scale_grads(3)
    params.all_reduce_grads()
    a.grad, b.grad = b.grad, a.grad
    params.all_reduce_grads()
    a.accumulate_grad(mine)
    params.scale_grads(0.5)
    assert (set(a.grad), set(b.grad), set(mine)) == ({3.5}, {1.5}, {1})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (np.ones((4, 6)), r"'w' has shape \(4, 6\), but its slice has \(4, 3\).*gathered"),
        (1.0, "gradient of this rank's slice"),
        (sp.SelectedRows([4], np.ones((1, 3))), "'w' has no row 4"),
        (sp.SelectedRows([-1], np.ones((1, 3))), "'w' has no row -1"),
        (sp.SelectedRows([0], np.ones((1, 6))), "slice's width"),
        (np.ones((4, 3), complex), "gradient of 'w': dtype complex128"),
    ],
)
def test_bad_gradients_change_nothing(gradient, message):
    p = zeros((4, 6), layout=sp.Mesh(x=2).layout(None, "x"))
    p.grad = good = np.ones((4, 3))
    with pytest.raises(ValueError, match=message):
        p.grad = gradient
    assert p.grad is good


def test_integers_have_no_gradient_and_rows_are_integers():
    with pytest.raises(TypeError, match="'w' is int32"):
        zeros(dtype=np.int32).grad = 1
    with pytest.raises(TypeError, match="integers"):
        sp.SelectedRows([0.5], [1.0])
    with pytest.raises(ValueError, match="one row of values"):
        sp.SelectedRows([0, 1], [1.0])


def test_an_accumulated_gradient_that_was_handed_out_is_not_written_to():
    a, b = params = sp.ParameterTuple([zeros(name="a"), zeros(name="b")])
    a.accumulate_grad(8)
    b.grad = a.grad
    params.scale_grads(0.5)
    a.accumulate_grad(1)
    assert (a.grad, b.grad) == (5, 4)


@pytest.mark.ranks(2)
def test_repeated_float16_rows_are_rounded_once():
    p, rows = zeros((3,), np.float16), [1, 1] * sp.world().rank
    p.grad = sp.SelectedRows(rows, [40000] * len(rows))
    sp.ParameterTuple([p]).all_reduce_grads()
    assert p.grad.to_dense(3).tolist() == [0, 40000, 0]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("view", [lambda g: g, lambda g: g[:], lambda g: sp.SelectedRows([0, 1], g)])
def test_a_gradient_that_was_taken_from_a_reduced_one_is_its_own(view):
    a, b = params = sp.ParameterTuple([zeros((2,), name="a"), zeros((2,), name="b")])
    a.grad = np.ones(2)
    params[:1].all_reduce_grads()
    b.grad = view(a.grad)
    params.scale_grads(0.5)
    a.grad = np.full(2, 7)
    params[:1].all_reduce_grads()
    assert (a.grad.tolist(), getattr(b.grad, "values", b.grad).tolist()) == ([7, 7], [0.5, 0.5])


@pytest.mark.ranks(2)
def test_a_stage_of_another_model_changes_nothing():
    sp.Variable(np.zeros(3), "elsewhere", layout=sp.Mesh(dp=-1).at(dp=0).layout(None))
    p = zeros()
    p.grad = 4.0 if sp.world().rank else None
    sp.ParameterTuple([p]).all_reduce_grads()
    assert p.grad == 2


@pytest.mark.ranks(2)
def test_a_clip_may_be_the_parameters_own_on_one_rank_and_the_optimizers_on_another():
    clip, params = sp.ClipGradByGlobalNorm(1.0), [zeros(name=name) for name in "ab"]
    params[0].gradient_clip = clip if sp.world().rank else None
    optimizer = sp.optim.SGD(params, 1.0, grad_clip=clip)
    params[0].grad, params[1].grad = 3.0, 4.0
    optimizer.step()
    close([p.data for p in params], [-0.6, -0.8])
