"""A DDP script that has moved to shardparam: shardparam run -n 2 examples/ddp_port.py [--checkpoint PATH]"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardparam as sp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=4, help="stop after so many of the schedule's 4")
parser.add_argument("--checkpoint", help="resume from here, and save here after each epoch")
args = parser.parse_args()

sp.torch.init_process_group()
torch.manual_seed(0)
inputs = torch.randn(240, 10)
data = TensorDataset(inputs, inputs[:, :3].argmax(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=24 // sampler.num_replicas, sampler=sampler)

blocks = [nn.Sequential(nn.LayerNorm(10), nn.Linear(10, 35), nn.GELU(), nn.Linear(35, 10)) for _ in range(2)]
model = nn.Sequential(*blocks, nn.Linear(10, 3))
sp.from_torch(model, shard="dp")
groups = [
    {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.1},
    {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
]
optimizer = sp.torch.shard_optimizer(torch.optim.AdamW(groups))
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=4 * len(loader) // 2)

first_epoch = 0
if args.checkpoint and os.path.exists(args.checkpoint):
    saved = sp.load(args.checkpoint, optimizer.params, optimizer)
    scheduler.load_state_dict(saved["scheduler"])
    first_epoch = saved["epoch"] + 1

for epoch in range(first_epoch, args.epochs):
    sampler.set_epoch(epoch)
    total_loss, norms = torch.zeros(()), []
    for number, (x, label) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(x), label)
        (loss / 2).backward()
        total_loss += loss.detach()
        if number % 2:  # two batches make a step
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.25))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    losses = [None] * dist.get_world_size()
    dist.all_gather_object(losses, total_loss.item() / len(loader))
    if dist.get_rank() == 0:
        print(f"epoch {epoch}  loss {sum(losses) / len(losses):.5f}  norm {max(norms):.5f}")
    if args.checkpoint:
        saved = {"epoch": epoch, "scheduler": scheduler.state_dict()}
        sp.save(args.checkpoint, optimizer.params, optimizer, extra=saved)

dist.destroy_process_group()
