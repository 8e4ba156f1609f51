"""Fine-tune a Hugging Face language model on a text file, without any rank holding the model while it trains.

pip install torch transformers
shardparam run -n 6 examples/finetune_torch.py --tp 3 --text README.md --out tuned

It saves as it goes and when it gets SIGTERM or SIGUSR1, and resumes on any number of ranks. At the end it writes
a folder for `from_pretrained`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

import shardparam as sp


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text to learn")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the model")
    parser.add_argument("--run", type=Path, metavar="DIR", help="for checkpoints (default: the same, ending in -run)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="sequences per step; at least one for each replica")
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"{args.out} is in use; choose a new folder")
    args.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    args.tokens = torch.tensor(args.tokenizer(text)["input_ids"])
    if len(args.tokens) < args.length:
        parser.error(f"{args.text} has {len(args.tokens)} tokens; give a longer text, or a --length of at most that")
    return args


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args = arguments()
    mesh = sp.Mesh(dp=-1, tp=args.tp)
    with sp.torch.lazy():  # each rank will read its slices only
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    params = sp.from_torch(model, mesh=mesh, shard="dp", tensor_parallel="tp" if args.tp > 1 else None)
    rate = sp.optim.warmup_cosine(3e-4, args.steps // 10, args.steps)
    opt = sp.optim.AdamW(params, rate, grad_clip=sp.ClipGradByGlobalNorm(1.0))
    runs, stop = sp.Checkpoints(args.run or f"{args.out}-run", keep=2), sp.StopSignal()
    runs.resume(params, opt)  # on any number of ranks

    while opt.steps < args.steps and not stop.received():
        starts = np.random.default_rng(opt.steps).integers(len(args.tokens) - args.length + 1, size=args.batch)
        mine = [args.tokens[None, start : start + args.length] for start in starts[mesh["dp"].rank :: mesh["dp"].size]]
        loss = sp.torch.backward(opt, lambda ids: model(ids, labels=ids).loss, mine)
        opt.step()
        if sp.world().rank == 0:
            print(f"step {opt.steps:3}  loss {loss:.4f}")
        if opt.steps % 100 == 0:
            runs.save(opt.steps, params, opt, wait=False)
    runs.save(opt.steps, params, opt)
    if opt.steps >= args.steps:
        sp.hf.save_pretrained(model, args.out)
        if sp.world().rank == 0:
            args.tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
