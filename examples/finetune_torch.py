"""Fine-tune a PyTorch language model on a text file, with shardparam in place of DDP and its optimizer.

pip install torch transformers
shardparam run -n 2 examples/finetune_torch.py --text README.md --out tuned
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

import shardparam as sp


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text to learn")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="sequences per step, over all ranks")
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"{args.out} is in use; choose a new folder")

    world = sp.world()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text)["input_ids"])
    if len(tokens) < args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens; give a longer text, or a --length of at most that")
    # The model stays in eval mode: without dropout, the result does not depend on the number of ranks.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    optimizer = sp.optim.AdamW(sp.from_torch(model), learning_rate=1e-4, grad_clip=sp.ClipGradByGlobalNorm(1.0))

    for step in range(args.steps):
        starts = np.random.default_rng(step).integers(len(tokens) - args.length + 1, size=args.batch)
        sequences, total = [tokens[None, start : start + args.length] for start in starts], 0.0
        for batch in optimizer.accumulate(sequences[world.rank :: world.size]):  # a rank may have none
            loss = model(batch, labels=batch).loss
            loss.backward()
            total += loss.item()
        optimizer.step()
        mean = world.all_reduce(total) / args.batch
        if world.rank == 0:
            print(f"step {step + 1:3}  loss {mean:.4f}")

    if world.rank == 0:
        model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)
        print(f"saved to {args.out}")


if __name__ == "__main__":
    main()
