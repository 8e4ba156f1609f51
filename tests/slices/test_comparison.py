"""Replicas that differ are never trained or saved as one."""

import numpy as np
import pytest
from expect import FLOATS, two_axes

import shardparam as sp


def model(dtype=np.float32):
    layouts = {"fine": None, "w": two_axes().layout(None, "tp")}
    return sp.ParameterTuple(
        sp.Parameter(sp.initializer("normal", (40, 30), dtype), name, layout=layout) for name, layout in layouts.items()
    ).init_data()


def give_gradients(params):
    for p in params:
        p.grad = np.ones(p.slice_shape)


@pytest.mark.ranks(2, 6)
@pytest.mark.parametrize("rank", [0, -1])
@pytest.mark.parametrize("action", ["save", "reduce", "step"])
def test_one_differing_element_is_found_at_a_save_and_at_the_first_reduction(action, rank, shared_tmp_path):
    params = model()
    optimizer, path = sp.optim.SGD(params, 0.1), shared_tmp_path / "c"
    act = {"save": lambda: sp.save(path, params), "reduce": params.all_reduce_grads, "step": optimizer.step}[action]
    if sp.world().rank == rank % sp.world().size:
        params["w"].data[17, 3] += 1
    give_gradients(params)
    before = params["w"].data.copy()
    with pytest.raises(sp.CollectiveError, match=r"replicas of 'w' differ.*init_data"):
        act()
    assert (params["w"].data == before).all() and not sp.checkpoint_exists(path)
    params.broadcast()
    act()


@pytest.mark.ranks(2, 6)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_later_step_finds_an_edit_on_one_rank_from_a_sample(dtype):
    params = model(dtype)
    optimizer = sp.optim.SGD(params, 0.1)
    for _ in range(3):
        give_gradients(params)
        optimizer.step()
    if sp.world().rank == 0:
        params["w"].data[:20] *= 2
    with pytest.raises(sp.CollectiveError, match="replicas of 'w' differ"):
        optimizer.step()
    params["w"].requires_grad = False  # then it may differ, as running statistics do
    optimizer.step()


@pytest.mark.ranks(3)
def test_copies_that_were_never_made_equal_are_saved_from_rank_0(shared_tmp_path):
    sp.save(shared_tmp_path / "c", [sp.Parameter(np.full(3000, 1.0 + sp.world().rank), "w")])
    assert (sp.open_checkpoint(shared_tmp_path / "c")["w"].read() == 1).all()


@pytest.mark.ranks(2)
def test_a_split_parameter_is_not_taken_for_its_global_array():
    split = sp.Parameter(np.zeros(4), "split", layout=sp.Mesh(x=2).layout("x")).init_data()
    for mistake in (sp.Parameter, sp.Variable, sp.initializer, sp.Parameter(np.zeros(2)).set_parameter_data):
        with pytest.raises(ValueError, match=r"'split' is split.*clone.*gather"):
            mistake(split)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("already_read", [False, True])
def test_ranks_that_open_different_saves_get_no_mixed_model(already_read, shared_tmp_path):
    for value in (0, 1):
        sp.save(shared_tmp_path / str(value), [sp.Parameter(np.full(4, float(value)), "w")])
    stored = sp.open_checkpoint(shared_tmp_path / str(sp.world().rank))
    w = sp.Parameter(stored["w"], "w", layout=sp.Mesh(x=2).layout("x"))
    with pytest.raises(sp.CollectiveError, match="'w' from different saves"):
        sp.ParameterTuple([w.init_data() if already_read else w]).init_data()
