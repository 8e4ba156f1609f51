import copy
import hashlib

import numpy as np
import pytest
from expect import peak_memory, same_bits
from torch_models import BUILDERS, PLANS, batch_for, build, loss_of, torch

import shardparam as sp


def lazily(make, seed=0):
    torch.manual_seed(seed)
    with sp.torch.lazy():
        return make()


def values(model, **options):
    return {p.name: p.gather() for p in sp.from_torch(model, **options).init_data()}


@pytest.mark.parametrize("name", ["plain", "llama", "gpt2", "bert", "resnet", "lora"])
def test_values_have_the_constructors_distributions_and_the_same_bits_under_any_layout(name):
    model, eager = lazily(BUILDERS[name]), build(name, torch.float32).state_dict()
    whole = values(model)
    assert loss_of(model, batch_for(name, 0).to(torch.float32 if name == "resnet" else torch.int64)).isfinite()
    for key, array in whole.items():
        expected = eager[key].numpy()
        assert ((array == 0) == (expected == 0)).all(), key
        if expected.min() == expected.max():
            assert expected.size == 1 or (array == expected).all(), key
        elif expected.size > 200:
            assert array.std() == pytest.approx(expected.std(), rel=0.25), key
    split = {"tensor_parallel": "tp", "plan": PLANS.get(name)} if name not in ("gpt2", "resnet") else {}
    found = sp.simulate(lambda: values(lazily(BUILDERS[name]), mesh=sp.Mesh(dp=2, tp=2), shard="dp", **split), ranks=4)
    for key, array in whole.items():
        same_bits(found[3][key], array)


def every_kind_of_recipe():
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Embedding(9, 4, padding_idx=2).bfloat16())
    tensors = {
        "scaled": torch.randn(5, 7) * 0.25 + 1,
        "own_generator": torch.rand(4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(3)).half(),
        "like": torch.randn_like(torch.empty(3, 2, device="meta"), device="cpu").sub_(2),
        "named_arguments": torch.empty(9, 3).uniform_(-1, to=2),
        "rows": torch.zeros(6, 2),
    }
    tensors["rows"][2:4] = 3
    tensors["copied"] = torch.empty(5, 7).copy_(tensors["scaled"])
    for name, tensor in tensors.items():
        model.register_parameter(name, torch.nn.Parameter(tensor))
    return model


def test_initial_values_are_those_of_version_0_2():
    found = values(lazily(every_kind_of_recipe))
    assert hashlib.sha256(b"".join(array.tobytes() for array in found.values())).hexdigest()[:16] == "262a39e0ffd64a9b"


def test_both_seeds_change_the_values():
    def first(seed):
        return values(lazily(lambda: torch.nn.Linear(3, 3), seed))["weight"][0, 0]

    drawn = [first(0), first(0), first(1)]
    sp.set_seed(1)
    assert drawn[0] == drawn[1] and len({*drawn, first(0)}) == 3


@pytest.mark.ranks(1, 2)
def test_what_reads_values_or_cannot_be_made_by_the_slice_is_still_right():
    def make():
        layers = torch.nn.Sequential(*(torch.nn.Linear(40, 40) for _ in range(3)))
        assert not layers[0].weight.is_meta
        torch.nn.init.orthogonal_(layers[0].weight)
        torch.nn.init.trunc_normal_(layers[1].weight, a=-0.5, b=0.5)
        layers[2].weight.data /= layers[2].weight.data.norm()
        layers.register_buffer("table", torch.ones(3).cumsum(0))
        return layers.append(copy.deepcopy(layers[1])).append(copy.deepcopy(layers[2]))

    found = values(lazily(make), shard="dp")
    np.testing.assert_allclose(found["0.weight"] @ found["0.weight"].T, np.eye(40), atol=1e-5)
    assert 0.45 < np.abs(found["1.weight"]).max() <= 0.5 and np.linalg.norm(found["2.weight"]) == pytest.approx(1)
    assert found["table"].tolist() == [1, 2, 3]
    same_bits(found["3.bias"], found["1.bias"]), same_bits(found["4.weight"], found["2.weight"])


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "lora"])
def test_the_matrices_of_hugging_faces_models_are_made_by_the_slice(name):
    assert all("Recorded" in repr(p.init_mode) for p in sp.from_torch(lazily(BUILDERS[name])) if p.ndim == 2)


def test_building_touches_no_weight():
    lazily(lambda: torch.nn.Linear(2, 2))
    risen, _ = peak_memory(lambda: sp.from_torch(lazily(lambda: torch.nn.Linear(20_000, 10_000))))
    assert risen < 32 << 20


def test_a_buffer_is_an_ordinary_tensor_afterwards():
    with sp.torch.lazy():
        model = torch.nn.BatchNorm1d(3)
    assert model.running_var.resize_(4)[:3].mul_(2).tolist() == [2, 2, 2]


@pytest.mark.parametrize("shard", [None, "dp"])
def test_a_module_without_values_cannot_be_used(shard):
    model = lazily(lambda: torch.nn.Linear(2, 2))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="before it has values"):
            model(torch.ones(2))
        if _ == 0:
            sp.from_torch(model, shard=shard)
    with pytest.raises(ValueError, match=r"sp.torch.lazy"):
        sp.from_torch(torch.nn.Linear(2, 2, device="meta"))


@pytest.mark.ranks(1, 4)
def test_a_lazy_model_loads_a_hugging_face_folder(shared_tmp_path):
    world, reference, batch = sp.world(), build("llama", torch.float32), batch_for("llama", 0)
    if world.rank == 0:
        reference.save_pretrained(shared_tmp_path)
    world.barrier()
    model, mesh = lazily(BUILDERS["llama"]), sp.Mesh(dp=-1, tp=min(2, world.size))
    sp.load(shared_tmp_path, sp.from_torch(model, mesh=mesh, shard="dp", tensor_parallel="tp"))
    assert loss_of(model, batch).item() == pytest.approx(loss_of(reference, batch).item(), abs=1e-6)


def test_an_alias_of_a_weight_has_its_values():
    with sp.torch.lazy():
        model = torch.nn.Linear(50, 50)
        alias = model.weight.detach()
    assert alias.equal(torch.from_numpy(values(model)["weight"])) and alias.std() > 0.05
