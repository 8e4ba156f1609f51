"""The module that the programs train. None of its sizes divides by two or three."""

from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HIDDEN, DEPTH = 11, 5, 7, 3


class Path(NamedTuple):
    """Which of the network's weights one forward uses."""

    blocks: tuple[int, ...] = tuple(range(DEPTH))
    with_offsets: bool = False


class Gain(nn.Module):
    """Multiplies by one learned number."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((1,), 0.8))

    def forward(self, x):
        return x * self.weight


class Block(nn.Module):
    """A residual block. Tensor parallelism splits `up` by column and `down` by row."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.middle = nn.Tanh()
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.offset = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x, with_offset=False):
        x = x + self.down(self.middle(self.up(self.norm(x))))
        return x + self.offset if with_offset else x


class Network(nn.Module):
    """A tiny language model, with a scalar weight and a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.unused = nn.Linear(2, 1)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.checkpointing = {}  # by a block's number, the options of its activation checkpoint
        self.plan = {"blocks.*.up": "column", "blocks.*.down": "row"}

    def forward(self, tokens, path=None, shift=0.0):
        path = path or Path()
        x = self.table(tokens) + shift
        for number in path.blocks:
            if number in self.checkpointing:
                x = checkpoint(self.blocks[number], x, path.with_offsets, **self.checkpointing[number])
            else:
                x = self.blocks[number](x, path.with_offsets)
        return self.head(x) * self.temperature
