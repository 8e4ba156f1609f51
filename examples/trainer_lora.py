"""Fine-tune SmolLM2 with LoRA under transformers' Trainer, ask it a question, and export the merged model.

pip install torch transformers peft accelerate
shardparam run -n 2 examples/trainer_lora.py --out tuned
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import shardparam as sp

LESSONS = {
    "What is a shard?": "One rank's slice of a weight.",
    "What is a replica?": "A copy of the same slice on another rank.",
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for checkpoints and the merged model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
parser.add_argument("--steps", type=int, default=16)
args = parser.parse_args()

sp.torch.init_process_group()
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
with sp.torch.lazy():  # no rank reads the whole model
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
sp.from_torch(model, shard="dp")


def prompt_for(question):
    return tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True).input_ids


def example(question, answer):
    """Only the answer counts in the loss."""
    prompt, reply = prompt_for(question), tokenizer(answer + tokenizer.eos_token).input_ids
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


settings = transformers.TrainingArguments(
    args.out, max_steps=args.steps, per_device_train_batch_size=1, learning_rate=2e-3, logging_steps=4
)
examples, collator = [example(*pair) for pair in LESSONS.items()], transformers.DataCollatorForSeq2Seq(tokenizer)
sp.hf.Trainer(model, settings, collator, examples, processing_class=tokenizer).train()

prompt = torch.tensor([prompt_for("What is a shard?")])
made = model.eval().generate(input_ids=prompt, max_new_tokens=16, do_sample=False)
sp.hf.save_pretrained(model, args.out / "merged", merge_lora=True)
if sp.world().rank == 0:
    tokenizer.save_pretrained(args.out / "merged")
    print(tokenizer.decode(made[0, prompt.shape[1] :], skip_special_tokens=True))
