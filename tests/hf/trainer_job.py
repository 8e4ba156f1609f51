"""Trains a small model as `trainer_job.py SETTINGS` says, and writes the results to the output folder."""

import json
import sys
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

import shardparam as sp

BATCH = 4  # sequences in each of a step's two micro-batches, over all ranks


def examples(count, seed, stream):
    """With unequally many labels, so that a mean of means would be wrong."""
    ids = torch.randint(3, 37, (count, 8), generator=torch.Generator().manual_seed(seed)).tolist()
    labels = [[-100] * (k % 5) + row[k % 5 :] for k, row in enumerate(ids)]
    rows = datasets.Dataset.from_dict({"input_ids": ids, "labels": labels})
    return rows.to_iterable_dataset(num_shards=3) if stream else rows


def run(model, out, split=None, tp=1, lora=False, sft=False, stream=False, resume=None):
    mesh = sp.Mesh(dp=-1, tp=tp)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if split is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    else:
        with sp.torch.lazy():
            model = transformers.AutoModelForCausalLM.from_pretrained(model)
    if lora:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"])
        model = peft.get_peft_model(model, config)
    kind, arguments = (trl.SFTTrainer, trl.SFTConfig) if sft else (transformers.Trainer, transformers.TrainingArguments)
    if split is not None:
        sp.from_torch(model, mesh=mesh, **split)
        kind = type("Mine", (sp.hf.Trainer, kind), {}) if sft else sp.hf.Trainer
    size = BATCH // mesh["dp"].size
    args = arguments(
        out,
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        gradient_accumulation_steps=2,
        max_steps=5,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        max_grad_norm=0.02,
        warmup_steps=1,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        greater_is_better=lora,  # so that the best is sometimes not the last
        bf16=False,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    data = {"train_dataset": examples(24, 0, stream), "eval_dataset": examples(8, 0, stream)}
    trainer = kind(model, args, processing_class=tokenizer, **data)
    trainer.train(resume)
    trainer.save_model(f"{out}/final")
    results = {"history": trainer.state.log_history}
    if not sft:
        results["predictions"] = trainer.predict(examples(7, 1, stream)).predictions.tolist()
    if trainer.is_world_process_zero():
        Path(out, "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    runs = json.loads(sys.argv[1])
    if sp.world().size > 1:
        sp.torch.init_process_group()
    for settings in runs:
        run(**settings)
