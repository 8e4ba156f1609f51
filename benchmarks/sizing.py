"""`sizing.py NUMBER SPLIT`: what `summary` says of a step of one of the five shapes, beside what the step takes."""

import sys

import torch
from cases_models import SHAPES, own_loss
from cases_training import users_loop
from programs import extra, tell

import shardparam as sp


def train(build, split):
    """Returns the summary, the bytes that the last step has sent, and those of a forward's activations."""
    with sp.torch.lazy():
        model, batch = build()
    params = sp.from_torch(model, **split).init_data()
    loop, saved = users_loop(model, batch, None, sp.torch.shard_optimizer, own_loss), {}

    def note(tensor):
        if tensor.grad_fn and type(tensor) is torch.Tensor:
            saved[id(tensor.untyped_storage())] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loop.step()
    before = sum(sp.world().traffic())
    loop.step()
    return params.summary(sp.optim.AdamW), sum(sp.world().traffic()) - before, sum(saved.values())


def main(number, split):
    sp.torch.init_process_group()
    options, found = {"shard": "dp"} if split == "sharded" else {}, []
    tiny = torch.nn.Linear(4, 4)  # loads Numba
    sp.from_torch(tiny, **options)
    tiny(torch.ones(4)).sum().backward()
    torch.nn.utils.clip_grad_norm_(tiny.parameters(), 1.0)
    sp.torch.shard_optimizer(torch.optim.AdamW(tiny.parameters())).step()
    peak = extra(lambda: found.extend(train(list(SHAPES.values())[int(number)], options))) * 2**20
    summary, sent, activations = found
    tell([list(SHAPES)[int(number)], summary.peak_bytes, peak - activations, summary.sent_bytes, sent])


if __name__ == "__main__":
    main(*sys.argv[1:])
