"""Parameters that live on some ranks: stages, experts and tables."""

import numpy as np
import pytest
from expect import close, noise, same_bits

import shardparam as sp

SHAPES = [(7, 5), (), (4, 9), (3,)]


def layouts(mesh):
    parts = [mesh.at(pp=1), mesh.at(pp=-1), mesh.at(pp=(0, -1)), mesh.at(pp=0).at(dp=-1)]
    return [part.layout(*entries) for part, entries in zip(parts, [("dp", None), (), (None, "pp"), (None,)])]


def declare(chosen):
    return sp.ParameterTuple(
        sp.Parameter(sp.initializer("normal", shape, "float64"), f"p{shape}", layout=layout)
        for shape, layout in zip(SHAPES, chosen)
    )


@pytest.mark.ranks(3, 6, ranks_per_host=2)
def test_other_ranks_hold_nothing_and_values_cross_between_any_placements():
    mesh, rank = sp.Mesh(dp=-1, pp=3), sp.world().rank
    params = declare(layouts(mesh)).init_data()
    sp.set_seed(0)
    plain = declare([None] * 4).init_data()
    assert [p.is_local for p in params] == [rank % 3 == 1, rank % 3 == 2, rank % 3 != 1, rank == sp.world().size - 3]
    assert mesh.at(pp=1).is_local == params[0].is_local
    for p, expected in zip(params, plain):
        assert p.is_local or p.data.size == 0
        same_bits(p.gather(), expected.data)
        same_bits(p.reshard(mesh.at(pp=0).layout(*["dp", None][: p.ndim])).gather(), expected.data)
        same_bits(p.reshard(None).data, expected.data)
    given = [sp.Parameter(noise(rank, s), f"g{s}", layout=layout) for s, layout in zip(SHAPES, layouts(mesh))]
    for p in sp.ParameterTuple(given).init_data():
        same_bits(p.gather(), noise(0, p.shape))


def optimizers(params):
    matrices, others = (params.select(lambda p, wanted=wanted: (p.ndim == 2) == wanted) for wanted in (True, False))
    parts = [sp.optim.Muon(matrices, 0.1), sp.optim.Adam(others, 0.1)]
    return [sp.optim.Combined(parts, sp.ClipGradByGlobalNorm(1)), sp.optim.EMA(params, 0.5)]


def train(chosen, path):
    sp.set_seed(0)
    optimizer, average = both = optimizers(params := declare(chosen))
    if sp.checkpoint_exists(path):
        sp.load(path, params, both)
    for _ in range(2):
        for p in params:
            p.grad = np.cos(p.data) if p.is_local else None
        optimizer.step(), average.step()
    sp.save(path, params, both)
    with average.apply():
        return [optimizer.grad_norm, *(p.gather() for p in params)]


@pytest.mark.ranks(3, 6)
def test_one_optimizer_norm_and_checkpoint_cover_all_stages(shared_tmp_path):
    mesh, alone = sp.Mesh(dp=-1, pp=3), shared_tmp_path / f"alone{sp.world().rank}"
    for chosen in layouts(mesh), [None] * 4, layouts(sp.Mesh(pp=3, dp=-1)):
        found, expected = train(chosen, shared_tmp_path / "c"), sp.simulate(train, [None] * 4, alone, ranks=1)[0]
        for a, b in zip(found, expected):
            close(a, b, 1e-5)


@pytest.mark.ranks(3, 6)
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("is_everywhere", [False, True])
def test_a_weight_that_stages_share_needs_partial_grad(is_everywhere, exact):
    mesh = sp.Mesh(dp=-1, pp=3)
    tied = sp.Parameter(np.zeros(2), "tied", layout=(mesh if is_everywhere else mesh.at(pp=(0, -1))).layout(None))
    middle = sp.Parameter(0.0, "middle", layout=mesh.at(pp=1).layout())
    optimizer = sp.optim.Combined([sp.optim.SGD([p], 1) for p in (tied, middle)])

    def step():
        for _ in optimizer.accumulate([0], exact=exact, over=mesh["dp"]):
            tied.grad = [1, 2] if mesh["pp"].rank == 0 else None
        optimizer.step()

    with pytest.raises(ValueError, match=r"'tied' has a gradient at pp=0 but none at pp=2.*partial_grad"):
        step()
    optimizer.zero_grad()
    tied.partial_grad = ("pp",)
    step()
    close(tied.gather(), [-1, -2])


@pytest.mark.ranks(4)
def test_sharded_stages_and_experts_are_weighed_once():
    mesh = sp.Mesh(dp=2, x=2)
    experts = sp.Parameter(np.zeros((4, 4)), "experts", layout=mesh.layout("x", "dp"), routed=("x",))
    tied = sp.Parameter(np.zeros(4), "tied", layout=mesh.at(x=(0, 1)).layout("dp"))
    optimizer = sp.optim.SGD([experts, tied], 1)
    with optimizer.params.gathered("dp"):
        experts.grad = np.full((2, 4), 2.0)
    optimizer.step()
    close(experts.gather(), -np.ones((4, 4)))
    with pytest.raises(ValueError, match="'tied' has a gradient at x=1 but none"), optimizer.params.gathered("dp"):
        tied.grad = np.ones(4) if mesh["x"].rank else None


def test_a_summary_and_a_picture_know_the_stages():
    mesh, meta = sp.Mesh.abstract(dp=2, pp=3), sp.initializer(0, (100, 10))
    params = sp.ParameterTuple(
        sp.Parameter(meta, f"w{k}", layout=mesh.at(pp=stage).layout(None, None)) for k, stage in enumerate([0, 1, 1, 2])
    )
    summary = params.summary(sp.optim.Adam)
    assert (summary.parameter_bytes, summary.state_bytes) == (8000, 8000) and "(-, -) at pp=2" in summary
    picture = sp.draw(mesh.at(pp=(0, 2)).layout("dp", None), (4, 4))
    assert "only at pp=(0, 2)" in picture and "ranks 3, 5" in picture
    with pytest.raises(ValueError, match="coordinates 0 to 2 along 'pp', not 3"):
        mesh.at(pp=3)


@pytest.mark.ranks(2, 6)
def test_a_routed_dense_gradient_is_divided_and_needs_equal_weights():
    mesh = sp.Mesh(dp=-1, ep=2)
    experts = sp.Parameter(np.zeros((3, 2)), "experts", layout=mesh.layout("ep", None), routed=("ep",))
    optimizer = sp.optim.SGD([experts], 1)
    experts.grad = np.full(experts.slice_shape, 6.0)
    with pytest.raises(ValueError, match=r"'experts' has routed=.*scale the loss"):
        optimizer.step(weight=1 + mesh["ep"].rank)
    optimizer.step(weight=1 + mesh["dp"].rank)
    close(experts.gather(), np.full((3, 2), -3))
    experts.grad = sp.SelectedRows([0], [[1, 1]]) if mesh["ep"].rank else np.ones(experts.slice_shape)
    with pytest.raises(ValueError, match="one kind"):
        optimizer.step()


@pytest.mark.ranks(1, 2, 6)
@pytest.mark.parametrize("entries", [("dp", None), ("dp", "tp"), (("tp", "dp"), None), (("dp", "tp"), None)])
def test_rows_are_looked_up_and_their_gradients_travel_to_their_owners(entries):
    mesh, whole = sp.Mesh(dp=min(2, sp.world().size), tp=-1), noise(0, (23, 4))
    table = sp.Parameter(whole, "table", layout=mesh.layout(*entries), routed=("dp",))
    optimizer, dp = sp.optim.SGD([table], 1), mesh["dp"]
    batches = [np.random.default_rng(k).integers(23, size=(2, 3 + 4 * k)) for k in range(dp.size)]
    rows = batches[dp.rank]
    same_bits(found := table.lookup(rows), whole[rows][..., table.slices[1]])
    assert table.lookup([]).shape == (0, table.slice_shape[1])
    table.grad = sp.SelectedRows(rows, found / rows.size)
    optimizer.step(weight=rows.size)
    counts = np.bincount(np.hstack(batches).ravel(), minlength=23)[:, None]
    close(table.gather(), whole * (1 - counts / counts.sum()))
    with pytest.raises(ValueError, match="'table' has no row 23"):
        table.lookup([23])


@pytest.mark.ranks(2)
def test_without_routed_a_row_that_would_be_lost_raises():
    table, rank = sp.Parameter(np.zeros((4, 1)), "table", layout=sp.Mesh(dp=-1).layout("dp", None)), sp.world().rank
    optimizer = sp.optim.SGD([table], 1)
    table.grad = sp.SelectedRows([[0, 2], [3, 2]][rank], np.ones((2, 1)))
    optimizer.step()
    table.grad = sp.SelectedRows([[0, 3], [2, 2]][rank], np.ones((2, 1)))
    with pytest.raises(ValueError, match=r"rank 0 gives 'table' a gradient for row 3, but rank 1.*routed=\('dp',\)"):
        optimizer.step()
    close(table.gather().ravel(), [-1, 0, -1, -1])
