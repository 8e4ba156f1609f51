import pytest
from torch_models import PLANS, assert_trains_as_one_process, batch_for, build, torch

import shardparam as sp


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("name", ["plain", "llama", "qwen3", "bert", "lora", "checkpointed"])
def test_a_split_model_trains_as_one_process(name):
    mesh = sp.Mesh(dp=1, tp=-1)
    assert_trains_as_one_process(name, mesh["dp"], tensor_parallel="tp", plan=PLANS.get(name))


@pytest.mark.ranks(4, 6)
@pytest.mark.parametrize("shard", [None, "dp"])
@pytest.mark.parametrize(("name", "autocast"), [("plain", False), ("qwen3", False), ("lora", False), ("llama", True)])
def test_it_combines_with_replicas_and_sharding(name, autocast, shard):
    mesh = sp.Mesh(dp=2, tp=-1)
    options = {"mesh": mesh, "shard": shard, "tensor_parallel": "tp", "plan": PLANS.get(name)}
    assert_trains_as_one_process(name, mesh["dp"], autocast, **options)


@pytest.mark.ranks(2)
def test_generate_gives_the_same_tokens():
    model, prompt = build("llama").eval(), batch_for("llama", 0)[:1]
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)
    sp.from_torch(model, tensor_parallel="tp")
    assert model.generate(prompt, max_new_tokens=4, do_sample=False).equal(expected)
    with sp.torch.gathered(model):
        assert sp.world().rank or model.generate(prompt, max_new_tokens=4, do_sample=False).equal(expected)


@pytest.mark.ranks(2)
def test_dropout_differs_on_what_is_split_and_nowhere_else():
    layers = torch.nn.Linear(4, 200), torch.nn.Dropout(), torch.nn.Linear(200, 200), torch.nn.Dropout()
    model, masks = torch.nn.Sequential(*layers), []
    sp.from_torch(model, tensor_parallel="tp", plan={"0": "column", "2": "row"})
    for dropout in layers[1::2]:
        dropout.register_forward_hook(lambda _, __, out: masks.append((out == 0).numpy()))
    torch.manual_seed(sp.world().rank)
    model(torch.ones(1, 4))
    inner, outer = map(sp.world().all_gather, masks)
    assert (inner[0] != inner[1]).any() and (outer[0] == outer[1]).all()


def fused():
    return torch.nn.ModuleDict({"qkv": torch.nn.Linear(4, 12), "out": torch.nn.Linear(4, 4)})


@pytest.mark.ranks(5)
@pytest.mark.parametrize(
    ("make", "plan", "message"),
    [
        (lambda: build("plain"), {"head": "diagonal"}, "'head' has the style 'diagonal'"),
        (lambda: build("plain"), {"*.missing": "row"}, "matches no module"),
        (lambda: build("plain"), None, "no tensor-parallel plan"),
        (lambda: build("plain"), {"table": "column"}, "'table'.*Embedding"),
        (lambda: build("llama"), None, "q_proj.*attention heads"),
        (fused, {"qkv": "column", "out": "row"}, "'qkv'.*fused"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(make, plan, message):
    with pytest.raises(ValueError, match=message):
        sp.from_torch(make(), tensor_parallel="tp", plan=plan)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("through_root", [False, True])
def test_ranks_along_the_axis_need_the_same_inputs(through_root):
    model = build("llama")
    sp.from_torch(model, tensor_parallel="tp")
    run = model if through_root else model.model
    run(batch_for("llama", 0))
    with pytest.raises(sp.CollectiveError, match="different inputs"):
        run(batch_for("llama", sp.world().rank))


@pytest.mark.ranks(2)
def test_a_whole_weight_between_column_and_row_must_be_partial():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.PReLU(), torch.nn.Linear(8, 4))
    sp.from_torch(model, tensor_parallel="tp", plan={"0": "column", "2": "row"})
    with pytest.raises(sp.CollectiveError, match=r"'1\.weight'.*partial"):
        model(torch.randn(5, 4)).sum().backward()


@pytest.mark.ranks(2)
def test_loras_dropout_of_a_columns_input_is_equal_on_all_ranks():
    peft, masks = pytest.importorskip("peft"), []
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["v_proj"], lora_dropout=0.5)).train()
    sp.from_torch(model, tensor_parallel="tp")
    for module in (module for module in model.modules() if isinstance(module, torch.nn.Dropout)):
        module.register_forward_hook(lambda _, __, out: masks.append((out == 0).numpy()))
    model(batch_for("llama", 0))
    first, second = sp.world().all_gather(masks[0][None])
    assert first.any() and (first == second).all()
