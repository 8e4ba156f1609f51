import numpy as np
import pytest
from expect import close, noise, two_axes

import shardparam as sp

SHAPE = (7, 5)


def gradient(rank, j):
    return noise((rank, j), SHAPE)


def simple(**options):
    p = sp.Parameter(np.zeros(2), "w", **options)
    return p, sp.optim.SGD([p], 1.0)


@pytest.mark.ranks(1, 2, 6)
@pytest.mark.parametrize("dtype", [np.float64, np.float16])
@pytest.mark.parametrize("weights", [[[3, 1, 4], [], [2], [0, 5], [0], [1, 1]], [[2], [0], [5], [1], [1], [3]]])
def test_the_step_takes_the_weighted_mean_of_all_micro_batches(weights, dtype, chunking):
    rank, ranks = sp.world().rank, range(sp.world().size)
    names = ["dense", "sparse", "mixed", "rare", "own"]
    params = sp.ParameterTuple(sp.Parameter(np.zeros(SHAPE, dtype), n, layerwise_parallel=n == "own") for n in names)
    optimizer, reused = sp.optim.SGD(params, 1.0), np.empty(SHAPE, dtype)
    for _ in range(2):
        for j, n in optimizer.accumulate(enumerate(weights[rank]), weight=lambda batch: 1e4 * batch[1]):
            assert all(p.grad is None for p in params)
            reused[...] = gradient(rank, j) if n else np.nan
            rows = sp.SelectedRows(range(7), reused)
            params["sparse"].grad, params["mixed"].grad, params["own"].grad = rows, rows if j % 2 else reused, reused
            params["dense"].accumulate_grad(reused / 4), params["dense"].accumulate_grad(reused * 0.75)
            params["rare"].grad = reused if j == 0 else None
        optimizer.step()

    def mean(ranks, passes=9):
        terms = [n * gradient(r, j) for r in ranks for j, n in enumerate(weights[r][:passes])]
        return sum(terms, np.zeros(SHAPE)) / (sum(sum(weights[r]) for r in ranks) or 1)

    for p, expected in zip(params, [mean(ranks)] * 3 + [mean(ranks, 1), mean([rank])]):
        close(p.data, -2 * expected, 1e-12 if dtype is np.float64 else 1e-2)


@pytest.mark.ranks(1, 2, 6)
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("sparse", [False, True])
def test_gathered_takes_its_weights_from_the_loop_under_every_layout(passes, sparse, chunking):
    """Every rank has its own samples; the axis `tp` shards the parameters and `dp` replicates them."""
    mesh, rank, size = two_axes(), sp.world().rank, sp.world().size
    weights = np.array([[3, 0, 1], [0, 2, 2], [1, 0, 5], [0, 0, 0], [0, 0, 4], [0, 7, 1]])[:size, :passes]
    layouts = [mesh.layout("tp", None), mesh.layout(None, "tp"), mesh.layout(None, None), None] * 2
    params = sp.ParameterTuple(sp.Parameter(np.zeros(SHAPE), layout=layout) for layout in layouts)
    optimizer = sp.optim.SGD(params, 1.0)
    for j in optimizer.accumulate(range(passes), weight=lambda j: weights[rank, j]):
        for used in (params[:4], params[:4], params[4:])[: 3 if j == 0 else 2]:
            with used.gathered("tp"):
                for p in used:
                    mine = gradient(rank, j) * (0.5 if weights[rank, j] else np.nan)
                    p.grad = sp.SelectedRows(range(7), mine) if sparse else mine
    optimizer.step()
    terms = np.array([[weights[r, j] * gradient(r, j) for j in range(passes)] for r in range(size)]) / weights.sum()
    for k, p in enumerate(params):
        close(p.gather(), -terms.sum(axis=(0, 1)) if k < 4 else -terms[:, 0].sum(axis=0) / 2)


@pytest.mark.ranks(6)
def test_partial_gradients_are_added_and_need_equal_weights_in_each_pass():
    mesh = two_axes()
    p, optimizer = simple(layout=mesh.layout(None), partial_grad=("tp",))
    for n in optimizer.accumulate([[1, 3], [4]][mesh["dp"].rank] + [0] * mesh["tp"].rank, weight=float):
        p.grad = [n, mesh["tp"].rank]
    optimizer.step()
    close(p.data, [-3 * (1 + 9 + 16) / 8, -3])
    for _ in optimizer.accumulate([1, 3] if mesh["tp"].rank else [3, 1], weight=float):
        p.grad = [1, 1]
    with pytest.raises(ValueError, match=r"'w' has partial_grad.*each micro-batch"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_the_mean_can_be_read_scaled_and_reduced_before_the_step():
    (p, optimizer), rank = simple(), sp.world().rank
    for n in optimizer.accumulate([[1, 3], [4]][rank], weight=float):
        p.grad = [n, 1]
    assert p.grad.tolist() == [[2.5, 1], [4, 1]][rank]
    optimizer.params.scale_grads(2)
    optimizer.params.all_reduce_grads()
    assert p.grad.tolist() == [6.5, 2]
    optimizer.step()
    assert p.data.tolist() == [-6.5, -2]
    assert list(optimizer.accumulate([])) == []
    optimizer.step()
    assert optimizer.steps == 1


def test_batches_are_read_one_ahead():
    (_, optimizer), read = simple(), []
    assert [len(read) for _ in optimizer.accumulate(read.append(n) for n in range(4))] == [2, 3, 4, 4]


def loop(p, optimizer, body=lambda: None):
    for _ in optimizer.accumulate(range(2)):
        p.grad = [1, 1]
        if body():
            break


def raising(p, optimizer, here):
    try:
        loop(p, optimizer, lambda: here and 1 / 0)
    except ZeroDivisionError:
        assert here


MISTAKES = {
    "from before the loop": lambda p, o, here: (here and p.accumulate_grad([1, 1]), loop(p, o)),
    "after the loop": lambda p, o, here: (loop(p, o), here and p.accumulate_grad([1, 1]), o.step()),
    "already has a loop": lambda p, o, here: (loop(p, o), loop(p, o)),
    "leave out weight=": lambda p, o, here: (loop(p, o), o.step(2 if here else None)),
    "on rank 1, as after a break": lambda p, o, here: (loop(p, o, lambda: here), o.step()),
    "or an exception": lambda p, o, here: (raising(p, o, here), o.step()),
    "step.. inside it": lambda p, o, here: loop(p, o, o.step),
    "zero_grad.. was called inside": lambda p, o, here: loop(p, o, o.zero_grad),
    "cannot reduce gradients inside": lambda p, o, here: loop(p, o, o.params.all_reduce_grads),
    "function of a batch": lambda p, o, here: o.accumulate([1], weight=3),
    "weight of a micro-batch": lambda p, o, here: list(o.accumulate([-1], weight=float)),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("by_tuple", [False, True])
def test_one_ranks_mistake_raises_on_all_until_zero_grad(message, by_tuple):
    p, optimizer = simple()
    with pytest.raises((RuntimeError, ValueError), match=message):
        MISTAKES[message](p, optimizer, sp.world().rank == 1)
    assert not p.data.any()
    if "break" in message:
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()
    (optimizer.params if by_tuple else optimizer).zero_grad()
    loop(p, optimizer)
    optimizer.step()
    assert p.data.tolist() == [-1, -1]


@pytest.mark.ranks(2)
def test_a_gradient_for_another_optimizer_points_to_combined():
    (p, optimizer), (q, other) = simple(), simple()
    loop(q, other)
    loop(p, optimizer)  # the other's finished loop is no fault of this one
    other.step(), optimizer.step()
    loop(p, optimizer, lambda: sp.world().rank and q.accumulate_grad([1, 1]))
    with pytest.raises(RuntimeError, match="Combined"):
        other.step()
    optimizer.step()
    assert (p.data.tolist(), q.data.tolist()) == ([-2, -2], [-1, -1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("after", ["step", "all_reduce"])
def test_a_collective_body_with_differing_counts_says_to_pad(after):
    _, optimizer = simple(layout=sp.Mesh(dp=2).layout("dp"))
    with pytest.raises(sp.CollectiveError, match="pad with a batch of weight 0"):
        for _ in optimizer.accumulate(range(1 + sp.world().rank)):
            if after == "all_reduce":
                sp.world().all_reduce(1)
            with optimizer.params.gathered("dp"):
                pass
        optimizer.step() if after == "step" else sp.world().all_reduce(1)
