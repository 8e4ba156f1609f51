"""An unchanged Mixtral in pipeline stages. Within each stage the experts are split, and the other weights sharded.

shardparam run -n 4 examples/stages_and_experts.py --stages 2
"""

import argparse

import torch
import transformers

import shardparam as sp

WORDS, MICRO_BATCHES = 50, 6

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--stages", type=int, default=1, help="ranks that split the layers; the rest split the batch")
parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
parser.add_argument("--checkpoint", metavar="DIR", help="resume from here, and save here at the end")
args = parser.parse_args()

mesh = sp.Mesh(pp=args.stages, dp=-1)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 8}
config = transformers.MixtralConfig(vocab_size=WORDS, num_local_experts=5, output_router_logits=True, **sizes)
torch.manual_seed(0)
with sp.torch.lazy():
    model = transformers.MixtralForCausalLM(config)
params = sp.from_torch(model, mesh=mesh, pipeline="pp", shard="dp", experts="dp")
optimizer = sp.optim.AdamW(params, 0.003, grad_clip=sp.ClipGradByGlobalNorm(1.0))

if args.checkpoint and sp.checkpoint_exists(args.checkpoint):
    sp.load(args.checkpoint, params, optimizer)
while optimizer.steps < args.steps:
    starts = torch.randint(WORDS, (MICRO_BATCHES, 2, 1), generator=torch.Generator().manual_seed(optimizer.steps))
    batches = (starts + 7 * torch.arange(8)) % WORDS
    mine = batches[mesh["dp"].rank :: mesh["dp"].size]  # the same on all the stages of one pipeline
    loss = sp.torch.backward(optimizer, lambda ids: model(ids, labels=ids).loss, mine)
    optimizer.step()
    if sp.world().rank == 0 and optimizer.steps % 10 == 0:
        print(f"step {optimizer.steps:3}  loss {loss:.6f}")
if args.checkpoint:
    sp.save(args.checkpoint, params, optimizer)
