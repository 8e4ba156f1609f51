"""`gathered`: a sharded or tensor-parallel module, whole for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shardparam.base.errors import WrongTypeError
from shardparam.slices import reshard
from shardparam.slices.comparison import hash_of
from shardparam.slices.interim import GATHERED, Use
from shardparam.torch.arrays import to_torch
from shardparam.torch.guards import Guard, find_guard, own_grad, set_own_grad
from shardparam.torch.module_link import ModuleLink


@contextlib.contextmanager
def _whole_weight(slice: Any, tensor: Any, guard: Guard) -> Iterator[None]:
    slice.check_use(Use.READ, "gather")
    values = reshard.gather(slice)
    digest, interim, grad, reasons = hash_of(values), slice.interim, own_grad(tensor), dict(guard.reasons)
    for kind in reasons:
        guard.lift(tensor, kind)
    own = tensor.data
    set_own_grad(tensor, None)
    try:
        tensor.data = to_torch(values)
        slice.set_interim(GATHERED)
        yield
        is_replaced = values.size and (tensor.data_ptr(), tensor.shape) != (values.ctypes.data, values.shape)
        if is_replaced or hash_of(values) != digest or own_grad(tensor) is not None:
            raise RuntimeError(
                f"{slice.name!r} was {'changed' if own_grad(tensor) is None else 'given a gradient'} inside "
                "sp.torch.gathered, where it is a temporary copy; use sp.load or params[name].set_parameter_data, "
                "and train outside the block"
            )
    finally:
        set_own_grad(tensor, None)
        tensor.data = own
        set_own_grad(tensor, grad)
        slice.set_interim(interim)
        for kind, reason in reasons.items():
            guard.block(tensor, kind, reason)


@contextlib.contextmanager
def _whole_model(link: ModuleLink) -> Iterator[None]:
    link.prepare_for_reading("sp.torch.gathered")
    with contextlib.ExitStack() as weights:
        for slice, tie in link.ties.items():
            if (guard := find_guard(tie.tensor)) and (guard.reasons or slice.placement.is_split):
                weights.enter_context(_whole_weight(slice, tie.tensor, guard))
            elif slice.placement.is_split:  # a buffer that only some stages keep up to date
                tie.tensor.data.copy_(to_torch(reshard.gather(slice)))
        weights.callback(torch.clear_autocast_cache)  # which would keep casts of the copies
        torch.clear_autocast_cache()
        with link.whole():
            yield


@contextlib.contextmanager
def gathered(module: Any) -> Iterator[None]:
    """Collective over the world: inside the block the module is whole on every rank, and makes no collective call.

    It is for `generate`, `state_dict` and `save_pretrained`, which one rank may then call alone. The weights are
    copies, so changing or training them raises. A module that is not split is left as it is.
    """
    if not isinstance(module, torch.nn.Module):
        raise WrongTypeError(f"sp.torch.gathered takes the torch.nn.Module, not {type(module).__name__}")
    guards = filter(None, map(find_guard, module.parameters()))
    with contextlib.ExitStack() as models:
        for link in dict.fromkeys(guard.link for guard in guards if guard.link and not guard.link.is_whole):
            models.enter_context(_whole_model(link))
        yield
