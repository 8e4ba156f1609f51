"""Opening a model's folder, by `sp.load` or by `from_pretrained` inside `lazy()`, gives `from_pretrained`'s values."""

import copy
import json
import shutil
import sys

import jobs
import pytest
from architectures import ARCHITECTURES, auto_class, build, saved, tokens
from expect import close
from torch_models import torch, transformers

import shardparam as sp

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")
CausalLM = transformers.AutoModelForCausalLM


def opened(folder, kind=CausalLM, **options):
    with sp.torch.lazy():
        return kind.from_pretrained(folder, **options)


def loaded(folder, kind=CausalLM, **split):
    with sp.torch.lazy():
        model = kind.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    sp.load(folder, sp.from_torch(model, **split))
    return model


def assert_equal_weights(model, expected):
    with sp.torch.gathered(model):
        found = model.state_dict()
        assert found.keys() == expected.state_dict().keys()
        for key, tensor in expected.state_dict().items():
            assert found[key].dtype == tensor.dtype
            assert torch.equal(found[key], tensor), key


def edit_file(folder, change):
    tensors = safetensors.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["mixtral", "vit", "t5", "gpt2", "bert"])
def test_both_ways_give_the_values_of_from_pretrained(name, shared_tmp_path):
    folder, kind = saved(build(name), shared_tmp_path / "m", max_shard_size="20KB"), auto_class(name)
    expected, model = kind.from_pretrained(folder), opened(folder, kind)
    params = sp.from_torch(model, shard="dp")
    assert not any(params[key].is_init for key, weight in expected.named_parameters() if weight.ndim > 1)
    assert_equal_weights(model, expected)
    assert_equal_weights(loaded(folder, kind, tensor_parallel="tp"), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", [{}, {"shard": "dp"}, {"tensor_parallel": "tp"}, None], ids=str)
def test_the_first_call_reads_the_weights(split, shared_tmp_path):
    folder = saved(expected := build("mixtral"), shared_tmp_path / "m")
    model = opened(folder)
    if split is not None:
        params = sp.from_torch(model, **split)
    with torch.inference_mode():
        close(model(tokens(0)).logits, expected(tokens(0)).logits, 1e-5)
    if split is not None:
        model(tokens(0), labels=tokens(0)).loss.backward()
        sp.optim.SGD(params, 0.1).step()


def test_a_load_converts_in_place_and_a_plain_state_dict_needs_no_conversion(tmp_path):
    expected, model = build("mixtral"), build("mixtral")
    params = sp.from_torch(model)
    safetensors.save_file(expected.state_dict(), tmp_path / "plain.safetensors")
    for path in saved(expected, tmp_path / "m"), tmp_path / "plain.safetensors":
        for parameter in params:
            parameter.data[...] = 7
        sp.load(path, params)
        assert_equal_weights(model, expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_what_transformers_keeps_in_float32_stays_so(dtype, tmp_path):
    folder, kind = saved(build("t5"), tmp_path / "m"), auto_class("t5")
    sp.from_torch(model := opened(folder, kind, dtype=dtype), shard="dp")
    assert_equal_weights(model, kind.from_pretrained(folder, dtype=dtype))


def test_fp8_experts_are_scaled_before_they_are_stacked(tmp_path):
    folder = saved(build("mixtral"), tmp_path / "m")
    shutil.copytree(folder, tmp_path / "plain")

    def quantize(tensors, keep_codes):
        for number, name in enumerate(sorted(key for key in tensors if ".experts." in key or "q_proj" in key)):
            scale = torch.full((1, 1), 0.01 * (1 + number))
            codes = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale_inv": scale} if keep_codes else {name: codes.float() * scale}

    edit_file(folder, lambda tensors: quantize(tensors, True))
    edit_file(tmp_path / "plain", lambda tensors: quantize(tensors, False))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    expected = CausalLM.from_pretrained(tmp_path / "plain")
    sp.from_torch(model := opened(folder), shard="dp")
    assert_equal_weights(model, expected)
    assert_equal_weights(loaded(folder), expected)


@pytest.mark.parametrize("way", [opened, loaded])
@pytest.mark.parametrize("damage", ["cut", "missing", "pointer"])
def test_a_damaged_folder_names_the_file(way, damage, tmp_path):
    folder = saved(build("llama"), tmp_path / "m", max_shard_size="20KB")
    path = sorted(folder.glob("*.safetensors"))[1]
    path.write_bytes(path.read_bytes()[:-9] if damage == "cut" else b"version https://git-lfs.github.com/spec/v1\n")
    if damage == "missing":
        path.unlink()
    with pytest.raises((sp.CheckpointError, OSError), match=path.name):
        way(folder)


def test_a_missing_expert_and_a_layer_too_many_are_errors(tmp_path):
    folder = saved(build("mixtral"), tmp_path / "m")
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=1)
    with pytest.raises(sp.CheckpointError, match=r"layers\.1.*has only 1 members"):
        sp.load(folder, sp.from_torch(CausalLM.from_config(config)))
    edit_file(folder, lambda tensors: tensors.pop("model.layers.0.block_sparse_moe.experts.2.w1.weight"))
    with pytest.raises(sp.CheckpointError, match=r"cannot convert 'model\.layers\.0\.block_sparse_moe"):
        loaded(folder)


def test_a_name_that_the_files_may_lack_is_initialized(tmp_path):
    sizes = ARCHITECTURES["bart"][1] | {"decoder_start_token_id": 0, "decoder_vocab_size": 37}
    expected = transformers.MarianMTModel(transformers.MarianConfig(**sizes))
    assert_equal_weights(loaded(saved(expected, tmp_path / "m"), auto_class("bart")), expected)


@pytest.mark.parametrize("option", [{"device_map": "cpu"}, {"distributed_config": {}}, {"quantization_config": {}}])
def test_other_placements_and_quantizations_are_refused(option, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        opened(saved(build("llama"), tmp_path / "m"), **option)


def test_the_files_may_be_replaced_once_they_are_open(tmp_path):
    model = opened(saved(expected := build("llama"), tmp_path / "m"))
    shutil.rmtree(tmp_path / "m")
    sp.from_torch(model)
    assert_equal_weights(model, expected)


def with_adapter(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_split", [False, True])
def test_pefts_own_merge_writes_through(is_split, shared_tmp_path):
    folder, models = saved(build("llama"), shared_tmp_path / "m"), []
    for base in opened(folder), CausalLM.from_pretrained(folder):
        torch.manual_seed(0)
        models.append(with_adapter(base, init_lora_weights=False))
    if is_split:
        sp.from_torch(models[0], shard="dp")
    for model in models:
        model.merge_adapter()
    close(*(model(tokens(0)).logits.detach() for model in models), 1e-5)


def test_a_copy_that_is_made_inside_the_block_reads_its_weights_too(tmp_path):
    folder = saved(expected := build("llama"), tmp_path / "m")
    with sp.torch.lazy():
        reference = copy.deepcopy(CausalLM.from_pretrained(folder))
    sp.from_torch(reference, shard="dp")
    close(reference(tokens(0)).logits.detach(), expected(tokens(0)).logits.detach(), 1e-5)


@pytest.mark.launches
@pytest.mark.parametrize("module", ["transformers", "transformers.models.auto"])
def test_transformers_may_be_a_lazy_import_that_the_block_is_the_first_to_use(module, tmp_path):
    code = f"""
        lazy from {module} import AutoModelForCausalLM
        with sp.torch.lazy():
            model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
        print(sum(p.is_init for p in sp.from_torch(model) if p.name.endswith("proj.weight")))
        """
    assert jobs.passes([sys.executable, jobs.script(tmp_path, code), saved(build("llama"), tmp_path / "m")]) == "0\n"


@pytest.mark.launches
def test_a_lazy_import_of_transformers_need_not_be_installed(tmp_path):
    code = """
        import torch
        lazy import transformers
        with sp.torch.lazy():
            model = torch.nn.Linear(2, 2)
        print(len(sp.from_torch(model)))
        """
    # The import system then finds no such package.
    hiding = """
        from importlib.machinery import PathFinder
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *where: None if name == "transformers" else find(name, *where)"""
    assert jobs.passes([sys.executable, jobs.script(tmp_path, hiding + code)]) == "2\n"


def resized(model):
    model.resize_token_embeddings(41)
    return model


CHANGES = {
    "LoRA": lambda model: with_adapter(model, modules_to_save=["lm_head"]),
    "DoRA": lambda model: with_adapter(model, use_dora=True),
    "PiSSA": lambda model: with_adapter(model, init_lora_weights="pissa"),
    "more tokens": resized,
    "float64": lambda model: model.double(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_lazy_model_can_be_changed_inside_the_block_and_after_it(change, is_inside, shared_tmp_path):
    folder = saved(expected := build("llama"), shared_tmp_path / "m")
    with sp.torch.lazy():
        model = CausalLM.from_pretrained(folder)
        model = CHANGES[change](model) if is_inside else model
    model = model if is_inside else CHANGES[change](model)
    params = sp.from_torch(model, shard="dp")
    assert change == "float64" or not any(p.is_init for p in params if "up_proj" in p.name)
    close(model(tokens(0)).logits[..., :37].float().detach(), expected(tokens(0)).logits.detach(), 1e-5)


@pytest.mark.ranks(2)
def test_a_new_head_is_the_same_on_all_ranks(shared_tmp_path):
    folder = saved(base := build("bert"), shared_tmp_path / "m")
    torch.manual_seed(sp.world().rank)
    model = opened(folder, transformers.AutoModelForSequenceClassification, num_labels=5)
    params = sp.from_torch(model)
    assert model(tokens(0)).logits.std() > 0
    params.check_replicas()
    assert torch.equal(model.bert.embeddings.word_embeddings.weight, base.bert.embeddings.word_embeddings.weight)


@pytest.mark.parametrize("change", ["DoRA", "PiSSA"])
def test_a_load_that_would_leave_an_adapter_stale_is_refused(change, tmp_path):
    folder = saved(build("llama"), tmp_path / "m")
    with sp.torch.lazy():
        model = CHANGES[change](build("llama"))
    params = sp.from_torch(model, shard="dp")
    base = params.select(lambda p: "lora_" not in p.name)
    with pytest.raises(sp.CheckpointError, match=r"lora_.*was computed from.*from_pretrained"):
        sp.load(folder, base, stored_name=lambda n: n.removeprefix("base_model.model.").replace("base_layer.", ""))
    sp.save(tmp_path / "c", params)
    sp.load(tmp_path / "c", params)
    sp.load(tmp_path / "c", base)
