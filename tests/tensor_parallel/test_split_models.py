"""Whole models under tensor parallelism, against one process."""

import copy

import pytest
from expect import close
from split_modules import Mlp, Twins, forms, nn, numbers
from torch_models import PLANS, VOCABULARY, assert_trains_as_one_process, batch_for, build, torch, transformers

import shardparam as sp


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", ["plain", "llama", "qwen3", "gpt2", "bert", "lora", "checkpointed", "reentrant"])
def test_a_split_model_trains_as_one_process(name):
    assert_trains_as_one_process(name, sp.Mesh(dp=1, tp=-1)["dp"], tensor_parallel="tp")


@pytest.mark.ranks(6)
@pytest.mark.parametrize("shard", [None, "dp"])
@pytest.mark.parametrize(
    ("name", "autocast"), [("plain", False), ("bert", False), ("qwen3", False), ("lora", False), ("llama", True)]
)
def test_it_combines_with_replicas_and_sharding(name, autocast, shard):
    mesh = sp.Mesh(dp=2, tp=-1)
    options = {"mesh": mesh, "shard": shard, "tensor_parallel": "tp", "plan": PLANS.get(name)}
    assert_trains_as_one_process(name, mesh["dp"], autocast, **options)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["llama", "qwen3", "bert", "lora"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_usual_blocks_run_in_the_fast_form(name, dtype):
    model = build(name, dtype)
    params = sp.from_torch(model, tensor_parallel="tp")
    assert list(forms(params).values()) == ["decided at its first call"] * 4
    model(batch_for(name, 0))
    assert list(forms(params).values()) == ["fast"] * 4


@pytest.mark.ranks(6)
@pytest.mark.parametrize("units", [None, [nn.Linear, nn.PReLU]])
def test_a_lazy_sharded_module_has_its_gradients_in_hooks(units):
    def make():
        return nn.Sequential(*(Mlp(nn.PReLU()) for _ in range(2))).double()

    with sp.torch.lazy():
        model = make()
    mesh, reference, seen = sp.Mesh(dp=2, tp=-1), make(), []
    params = sp.from_torch(model, mesh=mesh, shard="dp", units=units, tensor_parallel="tp")
    params.init_data()
    reference.load_state_dict({p.name: torch.from_numpy(p.gather()) for p in params})
    for module in model, reference:
        module[0].up.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        module(numbers(3, 5)).sin().mean().backward()
    close(seen[0], seen[1].tensor_split(mesh["tp"].size)[mesh["tp"].rank], 1e-10)
    close(model[0].middle.weight.grad.norm(), reference[0].middle.weight.grad.norm(), 1e-10)
    assert list(forms(params).values()) == ["fast"] * 2


def decoder(config=transformers.LlamaConfig, **options):
    sizes = {"hidden_size": 24, "intermediate_size": 35, "num_attention_heads": 6, "num_hidden_layers": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config(**sizes, **tokens, **options)).double().eval()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("options", "attention"),
    [
        ({}, "fast"),
        ({"num_key_value_heads": 2}, "safe"),
        ({"num_key_value_heads": 1}, "safe"),
        ({"attn_implementation": "eager"}, "safe"),  # which returns every head's weights
        ({"config": transformers.Phi3Config}, "safe"),  # whose projections are fused
    ],
)
@pytest.mark.parametrize("prompt_length", [1, 4])
def test_generate_gives_the_same_tokens(options, attention, prompt_length):
    model, prompt = decoder(**options), batch_for("llama", 0)[:2, :prompt_length]
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **settings)
    params = sp.from_torch(model, tensor_parallel="tp")
    found = model.generate(prompt, **settings)
    close(torch.stack(found.logits), torch.stack(expected.logits), 1e-6)
    assert forms(params)["model.layers.1.self_attn"].startswith(attention)
    with sp.torch.gathered(model):
        assert sp.world().rank or model.generate(prompt, **settings).sequences.equal(expected.sequences)


@pytest.mark.ranks(3)
def test_the_trial_leaves_a_cache_that_is_written_in_place_alone():
    model, prompt = decoder(), batch_for("llama", 0)[:2, :3]
    settings = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    expected = copy.deepcopy(model).generate(prompt, **settings)
    params = sp.from_torch(model, tensor_parallel="tp")
    assert model.generate(prompt, **settings).equal(expected)
    assert set(forms(params).values()) == {"fast"}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_lora_drops_out_as_in_one_process(options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], lora_dropout=0.5, init_lora_weights=False, **options)
    twins = Twins(lambda: peft.get_peft_model(nn.Sequential(nn.Linear(5, 14), nn.Tanh(), nn.Linear(14, 5)), config))
    twins.assert_train_alike()
    assert twins.forms == ["safe" if options else "fast"]


class FusedAttention(nn.Module):
    """As timm's, with one projection for the queries, keys and values."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.proj = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1).transpose(1, 2).flatten(2))


class VisionBlock(nn.Module):
    """As timm's, with layer scales, stochastic depth and a dropout on each side of the MLP's row."""

    def __init__(self, width=10):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), FusedAttention(width, 5), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 23), nn.GELU(), nn.Dropout(0.2), nn.Linear(23, width), nn.Dropout())
        self.scales = nn.Parameter(torch.full((2, width), 0.5))

    def forward(self, x):
        x = x + self.scales[0] * self.attn(self.norm1(x)) * (torch.rand(len(x), 1, 1) < 0.8)
        return x + self.scales[1] * self.mlp(self.norm2(x))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: FusedAttention(10, 2), ["safe"]),
        (lambda: nn.Sequential(VisionBlock(), VisionBlock()), ["safe", "fast"] * 2),
        (lambda: nn.TransformerEncoderLayer(10, 2, 13, batch_first=True), ["fast"]),
    ],
)
def test_modules_that_have_no_plan_train_and_evaluate_as_in_one_process(make, expected):
    twins = Twins(make)
    assert all(p.slice_shape != p.shape for p in twins.params if p.ndim == 2 and p.name.endswith(".weight"))
    twins.assert_train_alike((3, 4, 10))
    assert twins.forms == expected
    with torch.no_grad():
        close(*(torch.manual_seed(0) and model.eval()(numbers(3, 4, 10)) for model in twins), 1e-10)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_block", [False, True])
def test_a_split_module_can_be_compiled(by_block):
    graphs, twins = [], Twins(lambda: nn.Sequential(VisionBlock(), nn.Linear(10, 3)))

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    sp.world().barrier()
    (twins.split[0] if by_block else twins.split).compile(backend=backend)
    twins.assert_train_alike((3, 4, 10))
    assert twins.forms == ["safe", "fast"] and sp.world().all_reduce(len(graphs))


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("table", [nn.Embedding, ScaledEmbedding])
def test_the_vocabulary_is_split(table, is_tied):
    def make():
        model = nn.Sequential(table(11, 5, padding_idx=6), nn.Linear(5, 11))
        if is_tied:
            model[1].weight = model[0].weight
        return model

    twins, ids = Twins(make), torch.arange(22).view(2, 11) % 11
    assert (
        twins.params["0.weight"].slice_shape == twins.params["1.weight"].slice_shape == ([4, 4, 3][sp.world().rank], 5)
    )
    twins.assert_train_alike((11,), lambda model, x: (model(ids) * x).logsumexp(-1).mean())
    for wrong in -1, 11:
        with pytest.raises(IndexError, match=f"index {wrong} is out of range"):
            twins.split(torch.tensor([3, wrong]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("entry", ["", "model", "model.embed_tokens"])
def test_ranks_along_the_axis_need_the_same_inputs(entry):
    model = build("llama")
    reference, tokens = copy.deepcopy(model), batch_for("llama", 0)
    sp.from_torch(model, tensor_parallel="tp")
    close(model.get_submodule(entry)(tokens)[0].detach(), reference.get_submodule(entry)(tokens)[0].detach(), 1e-6)
    with pytest.raises(sp.CollectiveError, match="different inputs"):
        model.get_submodule(entry)(tokens.roll(sp.world().rank, 0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("entry", ["blocks.0", "blocks.0.0"])
def test_inputs_that_differ_in_one_bit_are_refused(entry):
    model, x = build("plain"), numbers(50, 7)
    sp.from_torch(model, tensor_parallel="tp")
    x.view(torch.int64)[3, 3] += sp.world().rank
    with pytest.raises(sp.CollectiveError, match="different inputs"):
        model.get_submodule(entry)(x)
