"""`sp.hf.save_pretrained` writes what the model's own method does, and `merge` no folder of another model."""

import copy
import json

import jobs
import pytest
from architectures import DECODER, build, saved, tokens
from expect import close
from torch_models import torch, transformers

import shardparam as sp

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")
CausalLM = transformers.AutoModelForCausalLM


def assert_same_folder(found, expected):
    assert sorted(path.name for path in found.iterdir()) == sorted(path.name for path in expected.iterdir())
    for path in expected.glob("*.json"):
        ours, theirs = (json.loads((folder / path.name).read_text()) for folder in (found, expected))
        assert ours | {"target_modules": None} == theirs | {"target_modules": None}  # peft writes a set
    for path in expected.glob("*.safetensors"):
        ours, theirs = (safetensors.load_file(folder / path.name) for folder in (found, expected))
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[key], tensor) for key, tensor in theirs.items())


def split(model):
    sp.from_torch(model, mesh=sp.Mesh(dp=-1, tp=2 - sp.world().size % 2), shard="dp", tensor_parallel="tp")
    return model


def adapted(name="gemma2", targets=("q_proj", "down_proj"), **options):
    model = peft.get_peft_model(build(name), peft.LoraConfig(r=2, target_modules=list(targets), **options)).eval()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.detach().add_(0.1 * torch.randn_like(weight))
    return model


@pytest.mark.ranks(1, 6)
@pytest.mark.parametrize("name", ["mixtral", "vit", "t5", "gemma2", "adapter"])
def test_the_folder_is_that_of_the_models_own_method(name, shared_tmp_path):
    model = adapted(modules_to_save=["norm"]) if name == "adapter" else build(name).bfloat16()
    expected = saved(copy.deepcopy(model), shared_tmp_path / "own", max_shard_size="9KB")
    sp.hf.save_pretrained(split(model), shared_tmp_path / "ours", max_shard_size="9KB")
    assert_same_folder(shared_tmp_path / "ours", expected)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"targets": ["lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"name": "gpt2", "targets": ["c_attn"], "fan_in_fan_out": True},
        {"name": "mixtral", "targets": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
    ids=str,
)
def test_a_merged_model_computes_what_the_adapted_one_does(options, shared_tmp_path):
    model = adapted(**options)
    expected = model(tokens(0)).logits.detach()
    sp.from_torch(model, **({"shard": "dp"} if options else {}))
    sp.hf.save_pretrained(model, shared_tmp_path, merge_lora=True)
    merged, info = CausalLM.from_pretrained(shared_tmp_path, output_loading_info=True)
    assert not any(info.values())
    close(merged(tokens(0)).logits.detach(), expected, 1e-5)
    close(model(tokens(0)).logits.detach(), expected, 1e-5)


@pytest.mark.ranks(2)
def test_a_lazy_model_can_replace_its_own_folder(shared_tmp_path):
    folder = saved(expected := build("mixtral"), shared_tmp_path / "m")
    with sp.torch.lazy():
        model = CausalLM.from_pretrained(folder)
    sp.hf.save_pretrained(split(model), folder, max_shard_size="20KB")
    assert not (folder / "model.safetensors").exists()  # which would be opened in place of the new files
    assert torch.equal(CausalLM.from_pretrained(folder)(tokens(0)).logits, expected(tokens(0)).logits)


@pytest.mark.ranks(2)
def test_a_failure_raises_on_every_rank_and_leaves_the_folder(shared_tmp_path):
    class Failing(transformers.LlamaForCausalLM):
        def save_pretrained(self, folder):
            super().save_pretrained(folder)
            raise OSError("no space left")

    folder = saved(build("llama"), shared_tmp_path / "m")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(sp.CheckpointError, match="no space left"):
        sp.hf.save_pretrained(split(Failing(transformers.LlamaConfig(**DECODER))), folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_merged_model_is_not_written_beside_an_adapter(tmp_path):
    sp.hf.save_pretrained(model := adapted(), tmp_path)
    with pytest.raises(sp.CheckpointError, match="holds an adapter"):
        sp.hf.save_pretrained(model, tmp_path, merge_lora=True)


def test_merge_keeps_in_float32_what_transformers_does(tmp_path):
    folder = saved(build("t5"), tmp_path / "m")
    jobs.passes(jobs.cli("merge", folder, tmp_path / "out", "--dtype", "float16", "--config-from", folder))
    found, expected = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(path, dtype="float16").state_dict()
        for path in (tmp_path / "out", folder)
    )
    assert {tensor.dtype for tensor in expected.values()} == {torch.float16, torch.float32}
    assert all(torch.equal(found[key], tensor) for key, tensor in expected.items())
