"""A mixture whose experts are split computes what one process does."""

import pytest
from architectures import tokens
from expect import close
from pipeline.staged import Twins, language_model, next_token_loss
from torch_models import torch

import shardparam as sp

SPLITS = {
    "alone": ({"dp": 3}, {"experts": "dp"}),
    "sharded": ({"dp": 3}, {"experts": "dp", "shard": "dp"}),
    "tensor-parallel": ({"dp": 1, "tp": 3}, {"experts": "tp", "tensor_parallel": "tp"}),
}


def mixtral(experts=5, **sizes):
    return language_model("mixtral", num_local_experts=experts, intermediate_size=8, output_router_logits=True, **sizes)


def train(model, sizes, split):
    twins = Twins(model, sp.Mesh(**sizes), **split)
    for step in range(2):
        twins.step(step)
    return twins


@pytest.mark.ranks(3)
@pytest.mark.parametrize("split", SPLITS)
def test_five_experts_on_three_ranks_train_and_resume_as_one_process(split, shared_tmp_path):
    twins = train(mixtral(), *SPLITS[split])
    assert len(twins.params["model.layers.0.mlp.experts.down_proj"].data) == [2, 2, 1][sp.world().rank]
    twins = twins.resumed(mixtral(), shared_tmp_path / "c", sp.Mesh(dp=3), shard="dp")
    twins.step(2)
    twins.assert_same()


@pytest.mark.ranks(6, ranks_per_host=3)
@pytest.mark.parametrize(
    ("sizes", "split"),
    [
        ({"pp": 2, "dp": 3}, {"pipeline": "pp", "shard": "dp", "experts": "dp"}),
        ({"dp": 3, "tp": 2}, {"tensor_parallel": "tp", "shard": "dp", "experts": "dp"}),
        ({"dp": 2, "tp": 3}, {"tensor_parallel": "tp", "shard": "dp", "experts": "tp"}),
    ],
    ids=["stages", "along dp", "along tp"],
)
def test_experts_combine_with_the_other_splits(sizes, split, shared_tmp_path):
    twins = train(mixtral(), sizes, split)
    twins = twins.resumed(mixtral(), shared_tmp_path / "c", sp.Mesh(dp=3, copies=2), experts="dp")
    twins.assert_same()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("experts", [2, 40], ids=["a rank with no expert", "experts with no token"])
def test_idle_ranks_and_experts_change_nothing(experts, implementation):
    model = mixtral(experts, num_experts_per_tok=1, experts_implementation=implementation)
    model.activation_checkpointing_enable()
    train(model, *SPLITS["sharded"]).assert_same()


class OwnExperts(torch.nn.Module):
    """Its interface is not transformers', and each expert's number enters the result."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(37, 4)
        self.weight = torch.nn.Parameter(torch.randn(5, 4, 4))

    def forward(self, ids):
        x, choices = self.embedding(ids), ids % 5
        return sum((x[choices == k] @ self.weight[k] + k).sin().sum() for k in choices.unique()) / len(ids), choices


@pytest.mark.ranks(3)
@pytest.mark.parametrize("split", ["alone", "sharded"])
def test_experts_with_another_interface_are_fetched(split):
    torch.manual_seed(0)
    train(
        OwnExperts(), SPLITS[split][0], SPLITS[split][1] | {"loss_of": lambda model, ids: model(ids)[0]}
    ).assert_same()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("split", ["alone", "sharded"])
def test_generate_may_end_apart(split):
    model, reference = Twins(mixtral().eval(), sp.Mesh(dp=3), **SPLITS[split][1])
    ids, count = tokens(sp.world().rank, 1), 1 + 2 * sp.world().rank
    close(*(each.generate(ids, max_new_tokens=count, eos_token_id=None) for each in (model, reference)), 0)


@pytest.mark.ranks(2)
def test_unequal_weights_in_accumulate_point_to_backward():
    optimizer = sp.optim.SGD(sp.from_torch(model := mixtral(), experts="dp"), 0.1)
    for ids in optimizer.accumulate([tokens(0, 1 + sp.world().rank)], len):
        next_token_loss(model, ids).backward()
    with pytest.raises(ValueError, match=r"sp\.torch\.backward"):
        optimizer.step()


@pytest.mark.ranks(3)
def test_lora_on_the_experts_weights():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    train(peft.get_peft_model(mixtral(), config), *SPLITS["alone"]).assert_same()


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="has no experts"):
        sp.from_torch(language_model("llama"), experts="dp")
