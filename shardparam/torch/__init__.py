"""PyTorch: lazy and sharded modules, differentiable collectives, and sharded `torch.optim` optimizers.

Importing it imports PyTorch, so `import shardparam` leaves that to the first use of `sp.torch` or `sp.from_torch`.
"""

from shardparam.base import versions as _versions

_versions.require("torch", "2.16", "sp.torch")

from shardparam.torch.collectives import all_gather, all_reduce, all_to_all, exchange, fan_out, reduce_scatter, split
from shardparam.torch.construction.recording import lazy
from shardparam.torch.distributed import init_process_group
from shardparam.torch.optim.micro_batches import backward
from shardparam.torch.optim.shard_optimizer import shard_optimizer
from shardparam.torch.optim.torch_rule import optimizer
from shardparam.torch.whole import gathered

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "backward",
    "exchange",
    "fan_out",
    "gathered",
    "init_process_group",
    "lazy",
    "optimizer",
    "reduce_scatter",
    "shard_optimizer",
    "split",
]
