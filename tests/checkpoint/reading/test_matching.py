"""A strict load refuses the stored weights that a module would lose, and only those."""

import pytest

import shardparam as sp

torch = pytest.importorskip("torch")
nn = torch.nn


def module(*paths):
    """With a Linear at each path, such as `block.norm`."""
    root = nn.Module()
    for path in paths:
        *parents, leaf = path.split(".")
        owner = root
        for name in parents:
            if not hasattr(owner, name):
                owner.add_module(name, nn.Module())
            owner = getattr(owner, name)
        owner.add_module(leaf, nn.Linear(2, 2))
    return root


@pytest.mark.parametrize("prefix", ["", "outer.model."])
@pytest.mark.parametrize("surplus", ["norm", "block.norm", "block.adapter.down", "block.fc.gate"])
def test_a_submodule_that_the_module_lacks_is_refused(surplus, prefix, tmp_path):
    sp.save(tmp_path / "c", sp.from_torch(saved := module(f"{prefix}block.fc", prefix + surplus)))
    params = sp.from_torch(model := module("block.fc"))
    with pytest.raises(sp.CheckpointError, match="has no submodule"):
        sp.load(tmp_path / "c", params, stored_name=lambda name: prefix + name)
    sp.load(tmp_path / "c", params, strict=False, stored_name=lambda name: prefix + name)
    assert model.block.fc.weight.equal(saved.get_submodule(f"{prefix}block.fc").weight)


def test_what_lies_outside_the_module_is_passed_over(tmp_path):
    others = [sp.Parameter(1.0, name) for name in ("epoch", "loss.scale", "loss.count")]
    sp.save(tmp_path / "c", [*sp.from_torch(saved := module("actor.fc", "critic.fc")), *others])
    actor, both = module("fc"), module("actor.fc", "critic.fc")
    sp.load(tmp_path / "c", sp.from_torch(actor), stored_name=lambda name: f"actor.{name}")
    sp.load(tmp_path / "c", [*sp.from_torch(both), others[1]])
    sp.load(tmp_path / "c", sp.from_torch(module("actor.fc"))[:1])
    assert actor.fc.weight.equal(saved.actor.fc.weight) and both.critic.fc.bias.equal(saved.critic.fc.bias)


def test_a_bias_that_the_module_itself_lacks_is_refused(tmp_path):
    sp.save(tmp_path / "c", sp.from_torch(nn.Linear(2, 2)))
    with pytest.raises(sp.CheckpointError, match="the module has no 'bias'"):
        sp.load(tmp_path / "c", sp.from_torch(nn.Linear(2, 2, bias=False)))


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}


def build(name, **settings):
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**SIZES, **settings))


@pytest.mark.parametrize("saved", ["Qwen3ForCausalLM", "Qwen3Model"])
@pytest.mark.parametrize("loaded", ["LlamaForCausalLM", "LlamaModel"])
def test_another_architecture_is_refused_under_either_prefix(saved, loaded, tmp_path):
    settings = {"num_key_value_heads": 2, "head_dim": 4, "tie_word_embeddings": True}
    build(saved, **settings).save_pretrained(tmp_path)
    with pytest.raises(sp.CheckpointError, match="self_attn' has no submodule 'k_norm'"):
        sp.load(tmp_path, sp.from_torch(build(loaded, **settings)))


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ("BertForPreTraining", "BertForMaskedLM"),
        ("BertForPreTraining", "BertModel"),
        ("LlamaForCausalLM", "LlamaModel"),
        ("LlamaForSequenceClassification", "LlamaModel"),
    ],
)
def test_another_tasks_head_is_passed_over(saved, loaded, tmp_path):
    (source := build(saved)).save_pretrained(tmp_path)
    sp.load(tmp_path, sp.from_torch(model := build(loaded)))
    assert model.get_input_embeddings().weight.equal(source.get_input_embeddings().weight)
