"""Real models from Hugging Face."""

import jobs
import numpy as np
import pytest
from expect import same_bits
from safetensors.numpy import load_file

import shardparam as sp

pytestmark = pytest.mark.models
EXAMPLES, SMOL = jobs.ROOT / "examples", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("model", ["openai-community/gpt2", SMOL])
def test_in_through_a_mesh_and_out_bit_for_bit(model, tmp_path):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(model, allow_patterns=["config.json", "model.safetensors"])
    code = """
        mesh = sp.Mesh(dp=2, tp=2)
        axes = [None, None, "dp", "tp"]
        params = [
            sp.Parameter(sp.initializer(0, t.shape, t.dtype), name, layout=mesh.layout(*axes[4 - t.ndim:]))
            for name, t in sp.open_checkpoint(sys.argv[1]).items()
        ]
        sp.load(sys.argv[1], params)
        sp.save(sys.argv[2], params)
        """
    jobs.passes(jobs.launch("run", 4, jobs.script(tmp_path, code), folder, tmp_path / "c"))
    jobs.passes(jobs.cli("merge", tmp_path / "c", tmp_path / "out.safetensors"))
    original, merged = load_file(f"{folder}/model.safetensors"), load_file(tmp_path / "out.safetensors")
    assert merged.keys() == original.keys()
    for name, tensor in original.items():
        same_bits(merged[name], tensor)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_gpt2_matches_transformers(ranks, tmp_path):
    import transformers

    name, prompt = "openai-community/gpt2", "The capital of France is"
    words = ["--prompt", prompt, "--tokens", 5, "--logits", tmp_path / "logits.npy"]
    out = jobs.passes(jobs.launch("run", ranks, EXAMPLES / "gpt2_generate.py", *words))
    model, tokenizer = (
        kind.from_pretrained(name) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    tokens = tokenizer(prompt, return_tensors="pt")
    assert np.abs(np.load(tmp_path / "logits.npy") - model(**tokens).logits[0].detach().numpy()).max() < 1e-3
    assert out.strip() == tokenizer.decode(model.generate(**tokens, max_new_tokens=5, do_sample=False)[0]).strip()


def test_fine_tuning_exports_a_better_model(tmp_path):
    import transformers

    text = "Each rank holds a slice, and every slice has its replicas. " * 20
    (tmp_path / "text").write_text(text)
    words = ["--text", tmp_path / "text", "--out", tmp_path / "out", "--steps", 3, "--batch", 3, "--length", 12]
    jobs.passes(jobs.launch("run", 2, EXAMPLES / "finetune_torch.py", *words), timeout=600)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text, return_tensors="pt").input_ids[:, :12]
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(name)(tokens, labels=tokens).loss.item()
        for name in (SMOL, tmp_path / "out")
    )
    assert after < before - 1


def test_lora_under_the_trainer_learns_its_answer_and_exports_it(tmp_path):
    import transformers

    out = jobs.passes(jobs.launch("run", 2, EXAMPLES / "trainer_lora.py", "--out", tmp_path), timeout=900)
    chat = transformers.pipeline("text-generation", tmp_path / "merged", dtype="float32")
    (result,) = chat([{"role": "user", "content": "What is a shard?"}], max_new_tokens=16, do_sample=False)
    answer = result["generated_text"][-1]["content"]
    assert "slice" in answer
    assert out.splitlines()[-1] == answer


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        (SMOL, "AutoModelForCausalLM"),
    ],
)
def test_a_real_model_opens_lazily_with_its_values(name, kind):
    import torch
    import transformers

    def job():
        with sp.torch.lazy():
            model = getattr(transformers, kind).from_pretrained(name)
        params = sp.from_torch(model, shard="dp")
        assert not any(parameter.is_init for parameter in params)
        with sp.torch.gathered(model):
            assert all(torch.equal(tensor, expected[key]) for key, tensor in model.state_dict().items())

    expected = getattr(transformers, kind).from_pretrained(name).state_dict()
    sp.simulate(job, ranks=2)


def test_smollm2_trains_on_two_by_three_ranks_and_resumes_on_two_as_one_process(tmp_path):
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    folder = snapshot_download(SMOL, allow_patterns=["config.json", "model.safetensors"])
    code = """
        import torch, transformers
        folder, checkpoint, tp = sys.argv[1:]
        mesh, config = sp.Mesh(dp=2, tp=int(tp)), transformers.AutoConfig.from_pretrained(folder)
        with sp.torch.lazy():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        params = sp.from_torch(model, mesh=mesh, shard="dp", tensor_parallel="tp")
        sp.load(folder, params)
        opt, tokens = sp.optim.AdamW(params, 1e-4), torch.arange(100, 116).view(2, 8)
        if tp == "1":
            sp.load(checkpoint, params, opt)
        mine = tokens[None, mesh["dp"].rank]
        model(mine, labels=mine).loss.backward()
        opt.step()
        if tp == "3":
            sp.save(checkpoint, params, opt)
        else:
            with torch.no_grad(), sp.torch.gathered(model):
                if sp.world().rank == 0:
                    made = model.generate(tokens[:1, :2], max_new_tokens=8, do_sample=False)
                    print(model(tokens, labels=tokens).loss.item(), *made[0].tolist())
        """
    script = jobs.script(tmp_path, code)
    jobs.passes(jobs.launch("run", 6, script, folder, tmp_path / "c", 3), timeout=600)
    loss, *made = jobs.passes(jobs.launch("run", 2, script, folder, tmp_path / "c", 1), timeout=600).split()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 1e-4), torch.arange(100, 116).view(2, 8)
    for _ in range(2):
        optimizer.zero_grad(), model(tokens, labels=tokens).loss.backward(), optimizer.step()
    assert float(loss) == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-3)
    assert list(map(int, made)) == model.generate(tokens[:1, :2], max_new_tokens=8, do_sample=False)[0].tolist()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("openai-community/gpt2", "AutoModelForCausalLM"), ("google-bert/bert-base-uncased", "AutoModel")],
)
def test_a_models_own_folder_loads_with_no_mapping(name, kind):
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    expected = getattr(transformers, kind).from_pretrained(folder)
    with sp.torch.lazy():
        model = getattr(transformers, kind).from_config(expected.config)
    sp.load(folder, sp.from_torch(model))
    for key, tensor in expected.state_dict().items():
        assert torch.equal(model.state_dict()[key], tensor), key
