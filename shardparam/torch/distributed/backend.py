"""Making shardparam known to `torch.distributed`, and starting it."""

import functools
import os
import sys
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shardparam.base import ambient
from shardparam.comm.communicator import Communicator
from shardparam.runtime.second_thread import SecondThread
from shardparam.runtime.simulated_transport import SimulatedTransport
from shardparam.runtime.world import world
from shardparam.torch.distributed import shared_process
from shardparam.torch.distributed.private_names import Store
from shardparam.torch.distributed.process_group import NAME, ProcessGroup

_monitored_barrier = dist.monitored_barrier


class _NoStore(Store):
    """In place of the key-value server at which other back ends meet. With a local one, readers would hang."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "shardparam's process groups have no store; share values with broadcast_object_list, or make a TCPStore"
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse


_NO_STORE = _NoStore()  # PyTorch holds only its C++ half


def start() -> None:
    """Collective over the world: make the default process group."""
    ranks = world()
    shared_process.enter()
    if dist.is_initialized():
        if (running := dist.get_backend()) != NAME:
            raise RuntimeError(
                f"torch.distributed already runs on {running!r}; call sp.torch.init_process_group() in place of "
                "dist.init_process_group(...), and before any library that starts it, such as accelerate"
            )
        raise RuntimeError("sp.torch.init_process_group() has been called already; destroy_process_group() ends that")
    register()
    report_exception = sys.excepthook
    dist.init_process_group(NAME, store=_NO_STORE, rank=ranks.rank, world_size=ranks.size)
    sys.excepthook = report_exception  # PyTorch's would hold back the traceback, while ours ends the job
    if not isinstance(ranks.transport, SimulatedTransport):
        _set_variables(ranks)


@functools.cache
def register() -> None:
    """Make the name known. Beside another default back end, `dist.new_group(backend="shardparam")` then works too."""
    dist.Backend.register_backend(NAME, _make_group, extended_api=True, devices=["cpu"])
    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def _make_group(options: Any, _: Any) -> ProcessGroup:
    everyone = world()
    members = tuple(options.global_ranks_in_group) or everyone.ranks
    if len(members) != options.group_size or members[options.group_rank] != everyone.rank:
        raise RuntimeError(
            f"torch.distributed takes this for rank {options.group_rank} of {options.group_size}, but it is rank "
            f"{everyone.rank} of shardparam's {everyone.size}; use sp.torch.init_process_group()"
        )
    second = SecondThread.of(everyone) if len(members) == everyone.size else None
    return ProcessGroup(everyone.among(members), options.group_id, second)


@functools.wraps(_monitored_barrier)
def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    # PyTorch's own refuses every back end that is not named "gloo".
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, ProcessGroup):
        chosen.monitored_barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout)
    else:
        _monitored_barrier(group, timeout, wait_all_ranks)


def _set_variables(ranks: Communicator) -> None:
    """Those of `torchrun`, which accelerate and many scripts read."""
    here, neighbours = ambient.current(), ranks.transport.neighbours
    variables = {
        "RANK": ranks.rank,
        "WORLD_SIZE": ranks.size,
        "LOCAL_RANK": neighbours.index(ranks.rank),
        "LOCAL_WORLD_SIZE": len(neighbours),
        "ACCELERATE_USE_CPU": "true",  # without which accelerate takes each rank for a job of its own
    }
    for name, value in variables.items():
        if here.sealed:  # a multi-rank test leaves nothing to the next
            here.at_end.callback(_restore_variable, name, os.environ.get(name))
        os.environ[name] = str(value)


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
