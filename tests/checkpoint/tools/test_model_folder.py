"""`merge --config-from` writes a folder that opens as the model that was saved, or nothing."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import shardparam as sp
from shardparam.hf import internals

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
IDS = torch.arange(5)[None]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(kind=transformers.LlamaForCausalLM, **settings):
    return kind(transformers.LlamaConfig(**SIZES | {"vocab_size": 31, "pad_token_id": 0} | settings)).eval()


def gpt2():
    config = transformers.GPT2Config(vocab_size=31, n_positions=8, n_embd=12, n_layer=2, n_head=3)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture
def merge(run, tmp_path):
    """Merges `c` into `out`, with the configuration in `base`."""
    return lambda *words: run("merge", tmp_path / "c", tmp_path / "out", "--config-from", tmp_path / "base", *words)


def assert_opens_as(model, folder):
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    opened, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(opened(IDS).logits, model(IDS).logits, atol=1e-5, rtol=1e-4)


def adapted(model, **settings):
    """With LoRA, and with other values than at the start in all that it trains."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 5} | settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.normal_(std=0.2)
    return model


def test_hugging_faces_base_models_and_heads_load_each_others_files_and_merged_folders_open(run, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=31, n_positions=8, n_embd=12, n_layer=2, n_head=3)
    base, head = transformers.GPT2Model(config), transformers.GPT2LMHeadModel(config)
    base.save_pretrained(tmp_path / "base")
    sp.load(tmp_path / "base", params := sp.from_torch(torch.compile(head)))
    assert torch.equal(head.lm_head.weight, base.wte.weight)
    sp.save(tmp_path / "c", params, sp.optim.Adam(params))
    optimizer = sp.optim.Adam(sp.from_torch(again := transformers.GPT2Model(config)))
    sp.load(tmp_path / "c", optimizer.params, optimizer)
    assert torch.equal(again.h[1].mlp.c_fc.weight, base.h[1].mlp.c_fc.weight)
    assert (
        run("merge", tmp_path / "c", tmp_path / "out", "--dtype=bfloat16", "--config-from", tmp_path / "base")[0] == 0
    )
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(opened.lm_head.weight, base.wte.weight.bfloat16())
    config.n_layer = 1
    with pytest.raises(sp.CheckpointError, match="another architecture"):
        sp.load(tmp_path / "base", sp.from_torch(transformers.GPT2LMHeadModel(config)), stored_name=str)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (llama, {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"v_proj": 9}}),
        (llama, {"target_modules": ["v_proj", "embed_tokens"], "rank_pattern": {"v_proj": 3}}),
        (llama, {"target_modules": ["q_proj"], "init_lora_weights": "pissa", "modules_to_save": ["norm"]}),
        (gpt2, {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
        (gpt2, {"target_modules": ["lm_head"]}),
        (lambda: llama(tie_word_embeddings=True), {"target_modules": ["embed_tokens"]}),
        (lambda: llama(tie_word_embeddings=True), {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}),
        (lambda: llama(transformers.LlamaForSequenceClassification), {"task_type": "SEQ_CLS"}),
    ],
)
def test_lora_is_folded_in(make, settings, merge, tmp_path, monkeypatch):
    monkeypatch.setattr("shardparam.checkpoint.tools.merge._CHUNK_BYTES", 256)
    (base := make()).config.save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "adapter_config.json").write_text('{"base_model_name_or_path": "the untuned one"}')
    model = adapted(base, **settings)
    params = sp.from_torch(model).init_data()
    sp.save(tmp_path / "c", params, sp.optim.Adam(params))
    status, printed = merge()
    assert status == 0 and "folded LoRA" in printed
    assert_opens_as(model, tmp_path / "out")


def test_only_the_active_adapter_of_a_sharded_model_is_folded_in_after_any_renaming(merge, tmp_path):
    def make():
        torch.manual_seed(0)
        model = adapted(llama(), target_modules=["v_proj"])
        settings = {"r": 3, "target_modules": ["v_proj", "up_proj"], "init_lora_weights": False}
        model.add_adapter("second", type(model.peft_config["default"])(**settings))
        model.set_adapter("second")
        return model.eval()

    make().config.save_pretrained(tmp_path / "base")
    sp.simulate(lambda: sp.save(tmp_path / "c", sp.from_torch(make(), shard="dp")), ranks=3)
    assert merge("--rename", "base_model.model=", "--rename", "v_proj.base_layer=v_proj")[0] == 0
    assert_opens_as(make(), tmp_path / "out")


@pytest.mark.parametrize("case", ["dora", "adapter alone", "no records"])
def test_an_adapter_that_cannot_be_folded_is_refused(case, merge, tmp_path):
    model = adapted(llama(), use_dora=case == "dora")
    model.config.save_pretrained(tmp_path / "base")
    params = [p for p in sp.from_torch(model) if "lora" in p.name or case != "adapter alone"]
    sp.save(tmp_path / "c", [sp.Parameter(p.data, p.name) for p in params] if case == "no records" else params)
    assert "merge_and_unload" in merge()[0] and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "words", "cause"),
    [
        ({"vocab_size": 33}, [], "needs 'lm_head.weight' as (31, 16), not (33, 16)"),
        ({"num_hidden_layers": 1}, [], "would get random values for 'model.layers.1"),
        ({"num_hidden_layers": 3}, [], "has no place for 'model.layers.2"),
        ({"attention_bias": True}, [], "has no place for 'model.layers.0.self_attn.k_proj.bias'"),
        ({}, ["--rename", "=module"], "would get random values"),
    ],
)
def test_weights_of_another_model_are_refused(settings, words, cause, merge, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    sp.save(tmp_path / "c", sp.from_torch(llama(**settings)))
    assert cause in merge(*words)[0] and not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", [transformers.LlamaForCausalLM, transformers.LlamaForSequenceClassification])
def test_the_configuration_follows_another_head(kind, merge, tmp_path):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    sp.save(tmp_path / "c", sp.from_torch(model := llama(kind)))
    assert merge()[0] == 0
    assert_opens_as(model, tmp_path / "out")
    is_tied = json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"]
    assert is_tied == (kind is not transformers.LlamaForCausalLM)


def test_experts_that_transformers_stacks_pass_in_either_form(merge, run, tmp_path):
    config = transformers.MixtralConfig(**SIZES, vocab_size=31, num_key_value_heads=2, num_local_experts=3)
    (model := transformers.MixtralForCausalLM(config).eval()).save_pretrained(tmp_path / "base")
    config.save_pretrained(tmp_path / "config")
    sp.save(tmp_path / "c", sp.from_torch(model))
    assert (
        merge()[0] == run("merge", tmp_path / "base", tmp_path / "again", "--config-from", tmp_path / "config")[0] == 0
    )
    assert_opens_as(model, tmp_path / "out")
    assert_opens_as(model, tmp_path / "again")


def test_a_weight_that_from_pretrained_would_convert_under_its_own_name_is_refused(merge, tmp_path, monkeypatch):
    """Its files hold a square weight transposed, so the model's own form would open, and wrongly."""
    loading = internals.loading()
    transposing = loading.WeightConverter("q_proj.weight", "q_proj.weight", [loading.Transpose()])
    llama().save_pretrained(tmp_path / "base")
    sp.save(tmp_path / "c", sp.from_torch(llama()))
    monkeypatch.setattr(internals, "transforms_of", lambda model: [transposing])
    assert "sp.hf.save_pretrained" in merge()[0] and not (tmp_path / "out").exists()


def test_without_transformers_the_vocabulary_is_checked_and_the_rest_is_said_not_to_be(merge, tmp_path, monkeypatch):
    llama().config.save_pretrained(tmp_path / "base")
    larger, same = sp.from_torch(llama(vocab_size=33)), sp.from_torch(llama())
    monkeypatch.setitem(sys.modules, "transformers", None)
    sp.save(tmp_path / "c", larger)
    assert "its vocab_size is 31" in merge()[0]
    sp.save(tmp_path / "c", same)
    assert "not checked" in merge()[1]


def test_the_quantization_is_named_exactly_if_the_weights_have_it(run, tmp_path):
    def merged_config(out, source, config_from, *words):
        status, _ = run("merge", tmp_path / source, tmp_path / out, "--config-from", tmp_path / config_from, *words)
        return status or json.loads((tmp_path / out / "config.json").read_text())

    model, quantization = llama(vocab_size=999), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model.config.save_pretrained(tmp_path / "plain")
    tensors = {name: weight.numpy() for name, weight in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        codes = (tensors[name] * 64).astype(ml_dtypes.float8_e4m3fn)
        tensors[name][...] = codes.astype(np.float32) / 64
        tensors |= {name: codes, f"{name}_scale_inv": np.float32([[1 / 64]])}
    (tmp_path / "fp8").mkdir()
    save_file(tensors, tmp_path / "fp8" / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": quantization}
    (tmp_path / "fp8" / "config.json").write_text(json.dumps(config))
    assert merged_config("kept", "fp8", "fp8")["quantization_config"] == quantization
    assert "merge with --dtype" in merged_config("refused", "fp8", "plain")
    assert "quantization_config" not in merged_config("floats", "fp8", "fp8", "--dtype", "float32")
    assert_opens_as(model, tmp_path / "floats")
    sp.save(tmp_path / "codes", [sp.Parameter(value.astype(np.float32), name) for name, value in tensors.items()])
    assert "has no place for" in merged_config("refused", "codes", "fp8")
