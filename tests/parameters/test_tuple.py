import numpy as np
import pytest
from expect import bytes_sent, matrix_layouts, noise, same_bits, two_axes

import shardparam as sp


def test_indexing_ties_and_subclasses():
    class Model(sp.ParameterTuple):
        pass

    a, b, c = sp.Parameter(1.0, "a"), sp.Parameter(2.0), sp.Parameter(3.0)
    params = Model([a, b, a, c])
    assert (len(params), params["a"], params[1], params["Parameter#1"]) == (4, a, b, c)
    assert "a" in params and a in params and "z" not in params
    clones = params.clone("m")
    assert type(clones) is type(params[:2]) is Model and clones[0] is clones[2] and clones["m.a"].data == 1
    with pytest.raises(KeyError, match="did you mean 'Parameter'"):
        params["Paramter"]
    with pytest.raises(ValueError, match="two different parameters are named 'a'"):
        sp.ParameterTuple([a, sp.Parameter(1.0, "a")])
    with pytest.raises(TypeError, match="not ndarray"):
        sp.ParameterTuple([np.ones(2)])
    with pytest.raises(TypeError, match="persistable=True"):
        sp.ParameterTuple([sp.Variable(1.0)])
    with pytest.raises(ValueError, match="prefix"):
        sp.ParameterTuple([]).clone("a-b")


@pytest.mark.ranks(2, 6)
def test_rank_0s_streams_and_arrays_count(chunking):
    rank, layouts = sp.world().rank, matrix_layouts(two_axes())
    sp.set_seed(42)
    expected = sp.Parameter(sp.initializer("normal", (7, 5)), "lazy").init_data().data
    for layout in layouts:
        sp.set_seed(42 + rank)
        lazy = sp.Parameter(sp.initializer("normal", (7, 5)), "lazy", layout=layout)
        given = sp.Parameter(noise(rank, (7, 5)), "given", layout=layout)
        only_on_0 = sp.Parameter(sp.initializer(0, (7, 5)) if rank else expected, "only", layout=layout)
        cut = sp.Parameter(np.full((7, 5), rank), "cut", layout=layout).init_data()
        params = sp.ParameterTuple([lazy, given, only_on_0, cut]).init_data()
        same_bits(lazy.data, expected[lazy.slices])
        same_bits(only_on_0.data, lazy.data)
        same_bits(given.data, noise(0, (7, 5))[given.slices])
        assert (cut.data == (layout.replicas(rank)[0] if layout else 0)).all()
        cut.data[...], before = rank, bytes_sent()
        assert params.init_data() is params and bytes_sent() == before and (cut.data == rank).all()


@pytest.mark.ranks(2, 4, 6)
def test_broadcast_follows_the_layouts_in_place(chunking):
    rank = sp.world().rank
    params = sp.ParameterTuple(
        sp.Parameter(sp.initializer(0, (17, 15), dtype), layout=layout)
        for layout in matrix_layouts(two_axes())
        for dtype in (np.float16, np.int64)
    ).init_data()
    arrays = [p.data for p in params]
    for array in arrays:
        array[...] = np.arange(array.size).reshape(array.shape) + rank
    with pytest.raises(sp.CollectiveError, match=r"replicas of 'Parameter' differ: ranks? 1.* against rank 0"):
        params.check_replicas()
    params.broadcast()
    params.check_replicas()
    for p, array in zip(params, arrays):
        assert array.ravel().tolist() == [
            n + (p.layout.replicas(rank)[0] if p.layout else 0) for n in range(array.size)
        ]


def test_summary_of_a_model_that_fits_no_machine():
    mesh = sp.Mesh.abstract(dp=128, tp=8)
    params = sp.ParameterTuple(
        sp.Parameter(sp.initializer("normal", (8192, 8192), sp.bfloat16), f"w{i}", layout=mesh.layout(None, "tp"))
        for i in range(1044)
    )
    summary, values = params.summary(sp.optim.AdamW), 1044 * 8192 * 8192
    assert (summary.parameter_bytes, summary.gradient_bytes) == (values // 8 * 2,) * 2
    assert summary.state_bytes == values // 1024 * 12
    assert "70,061,654,016 values on 1,024 ranks" in summary and "(-, tp)" in summary
    assert not any(p.is_init for p in params)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("seed", [None, 7])
def test_a_later_initializer_draws_from_rank_0s_stream(seed):
    meta = sp.initializer(sp.init.Normal(seed=seed), 5)
    sp.set_seed(42)
    expected = sp.Parameter(meta, "w").init_data().data
    sp.set_seed(42 + sp.world().rank)
    (p,) = sp.ParameterTuple([sp.Parameter(sp.initializer("zeros", 5), "w")]).init_data()
    p.set_parameter_data(meta)
    same_bits(p.data, expected)


@pytest.mark.ranks(2)
def test_copies_that_stop_being_layerwise_are_made_equal():
    params = sp.ParameterTuple([sp.Parameter(float(sp.world().rank), layerwise_parallel=True)]).init_data()
    params[0].layerwise_parallel = False
    assert params.init_data()[0].data == 0


def test_names_are_found_after_renames_without_a_new_index_for_each_edit(monkeypatch):
    params, built = sp.ParameterTuple(sp.Parameter(0.0, f"p{i}" if i else None) for i in range(50)), []
    by_key = sp.parameters.members._by_key
    monkeypatch.setattr(sp.parameters.members, "_by_key", lambda *given: built.append(1) or by_key(*given))
    for i in range(1, 50):
        params[f"p{i}"].learning_rate = 0.5
        assert f"q{i}" not in params
    for i in range(1, 50):
        params[f"p{i}"].name = f"q{i}"
    assert "p7" not in params and params["q7"] is params[7] and params["Parameter"] is params[0] and len(built) == 1
