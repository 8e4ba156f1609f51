"""`sp.hf.Trainer` on real ranks gives the results of the stock `Trainer` in one process."""

import json

import jobs
import numpy as np
import pytest
from architectures import build
from expect import close
from torch_models import transformers

import shardparam as sp

pytest.importorskip("trl")
tokenizers = pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.numpy")
SHARD, BOTH = {"shard": "dp"}, {"shard": "dp", "tensor_parallel": "tp"}
KINDS = {"full": {}, "lora": {"lora": True}, "sft": {"sft": True}, "stream": {"stream": True}}


def train(ranks, folder, runs):
    runs = [{"model": str(folder / "model"), "out": str(folder / name), **its} for name, its in runs.items()]
    jobs.passes(jobs.launch("run", ranks, jobs.ROOT / "tests/hf/trainer_job.py", json.dumps(runs)), timeout=600)


def assert_same_run(found, expected):
    ours, theirs = (json.loads((folder / "results.json").read_text()) for folder in (found, expected))
    # TRL's own `eval_loss` is a mean of the ranks' means.
    compared = {"loss", "grad_norm", "learning_rate", "mean_token_accuracy" if "sft" in found.name else "eval_loss"}
    assert len(ours["history"]) == len(theirs["history"])
    for entry, other in zip(ours["history"][:-1], theirs["history"]):
        for key in other.keys() & compared:
            assert entry[key] == pytest.approx(other[key], rel=1e-4), (found.name, key, other["step"])
    assert ours["history"][-1]["total_flos"] == theirs["history"][-1]["total_flos"]
    close(np.array(ours.get("predictions", 0)), np.array(theirs.get("predictions", 0)), 1e-4)
    assert {path.name for path in (found / "final").iterdir()} == {path.name for path in (expected / "final").iterdir()}
    (path,) = (expected / "final").glob("*.safetensors")
    weights = safetensors.load_file(found / "final" / path.name)
    for key, weight in safetensors.load_file(path).items():
        close(weights[key], weight, 1e-4)


@pytest.mark.launches
def test_runs_and_resumes_match_the_stock_trainer(tmp_path):
    build("llama").save_pretrained(tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{k}": k for k in range(37)}, "w0"))
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(tmp_path / "model")

    def resuming(name):
        return {"resume": str(tmp_path / name / "checkpoint-2")}

    train(1, tmp_path, {f"{kind}-stock": its for kind, its in KINDS.items()})
    train(4, tmp_path, {f"{kind}-both": its | {"split": BOTH, "tp": 2} for kind, its in KINDS.items()})
    train(4, tmp_path, {"stream-again": KINDS["stream"] | {"split": BOTH, "tp": 2} | resuming("stream-both")})
    runs = {f"{kind}-resumed": its | {"split": SHARD} | resuming(f"{kind}-both") for kind, its in KINDS.items()}
    runs |= {"full-replicated": {"split": {}}, "full-moved": {"split": SHARD} | resuming("full-stock")}
    train(2, tmp_path, runs)
    assert all(name.startswith("optimizer/") for name in sp.open_checkpoint(next(tmp_path.glob("*/*/sharded_*"))))
    for found in tmp_path.glob("*-*"):
        if not found.name.endswith("stock"):
            assert_same_run(found, tmp_path / f"{found.name.partition('-')[0]}-stock")


def test_a_model_that_has_not_been_through_from_torch_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"sp\.from_torch"):
        sp.hf.Trainer(build("llama"), transformers.TrainingArguments(tmp_path))


def test_an_option_that_would_convert_the_weights_is_refused_before_training(tmp_path):
    sp.from_torch(model := build("llama"))
    with pytest.raises(ValueError, match="bf16_full_eval"):
        sp.hf.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True, bf16_full_eval=True))


def test_simulated_ranks_are_refused(tmp_path):
    def job():
        sp.from_torch(model := build("llama"))
        sp.hf.Trainer(model, args)

    args = transformers.TrainingArguments(tmp_path)
    with pytest.raises(RuntimeError, match="real ranks"):
        sp.simulate(job, ranks=2)
