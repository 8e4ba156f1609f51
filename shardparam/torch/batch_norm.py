"""`nn.SyncBatchNorm` over our ranks. PyTorch's own needs its process group and a GPU."""

import weakref
from typing import Any

import torch

from shardparam.comm.communicator import Communicator
from shardparam.gradients.accumulation.accumulator import loop_of
from shardparam.gradients.terms import Alike
from shardparam.torch.collectives import unwatched
from shardparam.torch.module_link import ModuleLink


def _with_scaled_gradient(x: Any, factor: float) -> Any:
    return x if factor == 1 else x.detach() + (x - x.detach()) * factor


class SyncForward:
    """Takes the place of one module's `forward`. A copy of the module is an ordinary one until it is linked itself."""

    def __init__(self, module: Any, comm: Communicator, link: ModuleLink) -> None:
        self._module, self._comm, self._link = module, comm, weakref.ref(link)

    def __reduce__(self) -> Any:
        return _own_forward, (self._module,)

    def _sum(self, x: Any, weight: float | None) -> Any:
        """Over the ranks. Each one's loss will count by its weight, so the gradients that cross must too."""
        if weight is None:
            return unwatched.all_reduce(x, self._comm, grad="sum")
        inner = _with_scaled_gradient(x, 1 / weight) if weight else x * 0  # padding stays out of the statistics
        return _with_scaled_gradient(unwatched.all_reduce(inner, self._comm, grad="sum"), weight)

    @staticmethod
    def _weight(link: ModuleLink | None) -> float | None:
        """That of this rank's micro-batch, or `None` if all count alike."""
        if link is None:
            return None
        if (loop := loop_of(link.gradients.gradients)) and loop.is_running:
            return loop.pass_weight
        if torch.is_grad_enabled():
            link.gradients.assume(Alike("SyncBatchNorm has mixed the ranks' gradients"))
        return 0.0 if link.is_padding else None

    def __call__(self, x: Any) -> Any:
        module, link = self._module, self._link()
        if not module.training or x.dim() < 2 or (link and link.is_whole):
            return type(module).forward(module, x)
        weight = self._weight(link)
        dims, shape = [0, *range(2, x.dim())], (1, -1) + (1,) * (x.dim() - 2)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        count = self._comm.all_reduce(0 if weight == 0 else x.numel() // x.shape[1])
        if count < 2:
            if weight == 0 == count:  # a micro-batch that is padding on every rank
                return x
            raise ValueError(f"SyncBatchNorm needs more than one value per channel over all ranks, not {count}")
        mean = self._sum(wide.sum(dims), weight) / count
        centred = wide - mean.view(shape)
        variance = self._sum(centred.square().sum(dims), weight) / count
        if module.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1))
        out = centred * torch.rsqrt(variance + module.eps).view(shape)
        out = out if module.weight is None else out * module.weight.view(shape)
        return (out if module.bias is None else out + module.bias.view(shape)).to(x.dtype)

    def _track(self, mean: Any, variance: Any) -> None:
        module = self._module
        module.num_batches_tracked += 1
        momentum = 1 / int(module.num_batches_tracked) if module.momentum is None else module.momentum
        for running, value in ((module.running_mean, mean), (module.running_var, variance)):
            running.lerp_(value.to(running.dtype), momentum)


def _own_forward(module: Any) -> Any:
    return type(module).forward.__get__(module)
