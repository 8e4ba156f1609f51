"""Refuses a module that is in both DDP and `from_torch`, whose gradients would be averaged before they are weighed."""

import functools
import gc
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from shardparam.torch.arrays import with_subclasses
from shardparam.torch.guards import gradient_of


def _refusal() -> ValueError:
    return ValueError(
        "a module cannot be in both DistributedDataParallel and sp.from_torch, which does its work; drop the wrapper, "
        "and with it model.module and model.no_sync()"
    )


def _on_submodule(parent: Any, _: str, child: Any) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None and any(map(gradient_of, child.parameters())):
        raise _refusal()


@functools.cache
def _watch_new_wrappers() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_submodule)


def refuse_ddp(module: Any) -> None:
    """Raises if a DDP has any of the module's weights, and has any that is given them later raise."""
    _watch_new_wrappers()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        weights = set(map(id, module.parameters()))
        # A module knows nothing of its wrapper, but each wrapper refers to its class.
        for found in gc.get_referrers(*with_subclasses(DistributedDataParallel)):
            is_wrapper = issubclass(type(found), DistributedDataParallel) and hasattr(found, "module")
            if is_wrapper and not weights.isdisjoint(map(id, found.parameters())):
                raise _refusal()
