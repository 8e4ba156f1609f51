"""`from_torch` never departs from its module."""

import pytest

import shardparam as sp

torch = pytest.importorskip("torch")


def layers(count=2):
    return torch.nn.Sequential(*(torch.nn.BatchNorm1d(3) for _ in range(count)))


def test_members_are_the_state_dict_under_any_wrapper(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, plain = layers(), layers()
    model[0] = checkpoint_wrapper(model[0])
    model(torch.randn(4, 3))
    params = sp.from_torch(model)
    assert [p.name for p in params] == list(model.state_dict())
    sp.save(tmp_path / "c", params)
    sp.load(tmp_path / "c", sp.from_torch(plain))
    assert plain[0].running_mean.equal(model[0].running_mean)


@pytest.mark.parametrize("wrapper", ["_orig_mod", "_checkpoint_wrapped_module"])
def test_a_checkpoint_with_a_wrappers_names_loads(wrapper, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    sp.save(tmp_path / "c", [sp.Parameter([[7.0]], f"0.{wrapper}.weight")])
    sp.load(tmp_path / "c", sp.from_torch(model))
    assert model[0].weight.item() == 7


def test_a_tie_is_one_member_with_two_names():
    model = layers()
    model[1].weight = model[0].weight
    params = sp.from_torch(model)
    assert params["1.weight"] is params["0.weight"] and len(params) == len(model.state_dict()) - 1


def test_tensors_that_overlap_are_refused():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 2))
    model[1].weight = torch.nn.Parameter(model[0].weight.T)
    with pytest.raises(ValueError, match=r"'0.weight'.*'1.weight'|'1.weight'.*'0.weight'"):
        sp.from_torch(model)


@pytest.mark.parametrize("change", [lambda m: m.__setitem__(1, layers()[0]), lambda m: m.append(layers()[0])])
def test_a_changed_module_is_refused(change, tmp_path):
    model = layers()
    params = sp.from_torch(model)
    change(model)
    with pytest.raises(RuntimeError, match=r"sp.from_torch"):
        sp.save(tmp_path / "c", params)


def test_a_deeper_checkpoint_is_refused(tmp_path):
    sp.save(tmp_path / "c", sp.from_torch(layers(3)))
    with pytest.raises(sp.CheckpointError, match="only 2 members"):
        sp.load(tmp_path / "c", sp.from_torch(layers()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sync_buffers", [False, True])
def test_buffers_follow_the_lowest_replica(sync_buffers):
    model = layers()
    optimizer = sp.optim.SGD(sp.from_torch(model, sync_buffers=sync_buffers), 0.1)
    model(torch.full((4, 3), 10.0 + 10 * sp.world().rank)).sum().backward()
    with torch.inference_mode():
        optimizer.params.all_reduce_grads()
    optimizer.step()
    assert model[0].running_mean[0].item() == pytest.approx(1 if sync_buffers else 1 + sp.world().rank)


def test_a_modules_own_parameters_point_to_from_torch():
    with pytest.raises(TypeError, match="from_torch"):
        sp.optim.AdamW(layers().parameters())


def test_each_simulated_rank_has_its_own_generator():
    def draw():
        torch.manual_seed(sp.world().rank)
        sp.world().barrier()
        return torch.rand(()).item()

    assert sp.simulate(draw, ranks=3) == [torch.rand((), generator=torch.manual_seed(k)).item() for k in range(3)]
