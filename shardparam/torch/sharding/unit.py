"""`Unit`: some sharded weights, which are made whole together and whose gradients leave together."""

from typing import Any

import numpy as np
import torch

from shardparam.comm.group import Details
from shardparam.comm.lanes import Job
from shardparam.gradients.sharding.prefetch import Fetcher
from shardparam.gradients.sharding.reduce_scatter import Gathering
from shardparam.gradients.terms import Alike
from shardparam.parameters.parameter import Parameter
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import tensor_over
from shardparam.torch.gradients.mean import as_value
from shardparam.torch.guards import Guard, gradient_of, own_grad, set_own_grad
from shardparam.torch.internals import ignoring_subclasses, set_versions, version_of
from shardparam.torch.sharding.memory import MemoryPool

_ALIGNMENT = 64
_UNWEIGHTED = Alike("a sharded module's gradients have left during backward,")


class _FetcherInPlace(Fetcher):
    """Fetches into the memory of a unit's storage, where the whole weights lie side by side."""

    def __init__(self, plan: Gathering, pool: MemoryPool) -> None:
        super().__init__(plan.group, plan.split, plan.details)
        self._insides = list(plan.split.values())
        sizes = [-(-int(np.prod(s.shape)) * s.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for s in self._insides]
        self._starts = np.cumsum([0, *sizes]).tolist()
        self.memory = pool.memory_for(sum(sizes), len(sizes))

    def tensors(self, dtypes: list[Any]) -> list[Any]:
        """The whole weights, in the storage."""
        places = zip(dtypes, self._insides, self._starts)
        return [tensor_over(self.memory.storage, dtype, inside.shape, start) for dtype, inside, start in places]

    def take_memory(self) -> list[np.ndarray]:
        memory = self.memory.take()
        return [np.ndarray(s.shape, s.dtype, memory, start) for s, start in zip(self._insides, self._starts)]

    def give_memory_back(self, job: Job | None) -> None:
        if job:
            job.wait()
        self.memory.give_back()

    def edited(self) -> list[Slice]:
        return super().edited() if self.memory.is_intact() else list(self._split)


class Unit:
    """The whole weights keep their storage for good, so what autograd has saved of them is right again after each
    fetch. Between fetches the storage has no memory, and their versions are raised, so that autograd objects.
    A view that the program has kept then reads as NaN.
    """

    def __init__(self, name: str, axis: str, weights: dict[Parameter, Any], pool: MemoryPool) -> None:
        self.name, self._tensors = name, list(weights.values())
        slices, gradients = [p.slice for p in weights], [p.gradient for p in weights]
        self._world = world = slices[0].world
        details = Details.of(f"{slice.name!r} {slice.declaration}" for slice in slices)
        self._plan = Gathering(world, slices, gradients, axis, details)
        self._fetcher = _FetcherInPlace(self._plan, pool)
        self._siblings = gradient_of(self._tensors[0]).siblings
        self._guards = [Guard.of(tensor) for tensor in self._tensors]
        self._reason = (
            f"outside {name}, the unit that holds it, where this rank has only a slice; use it inside "
            "`with sp.torch.gathered(module):`, or choose units= so that one unit covers every use"
        )
        with ignoring_subclasses():
            wholes = self._fetcher.tensors([tensor.dtype for tensor in self._tensors])
            for tensor, whole in zip(self._tensors, wholes):
                tensor.data = whole
        self._users, self._is_fetched = 0, False
        self._versions: list[int] | None = None  # those under which autograd has saved the present values
        self._block()

    def holds(self, tensor: Any) -> bool:
        """Whether a tensor lies in the unit's memory."""
        return tensor.layout == torch.strided and tensor.untyped_storage() is self._fetcher.memory.storage

    def open(self, call: str, is_kept_good: bool) -> None:
        """Collective along the axis, unless the unit is open. What it has kept will do if that `is_kept_good`."""
        if not self._users:
            self._fetch(call, is_kept_good)
            for tensor, guard in zip(self._tensors, self._guards):
                guard.lift(tensor, "shard")
        self._users += 1

    @property
    def is_wanted_next(self) -> bool:
        return self._fetcher.follows_itself

    def _fetch(self, call: str, is_kept_good: bool) -> None:
        for guard in self._guards:
            if "lazy" in guard.reasons:
                raise guard.refusal(call)
        with self._world.operation:
            self._fetcher.fetch(self._plan.group, call, keep=is_kept_good)
        self._fetcher.memory.attach()
        with ignoring_subclasses():
            if self._versions:
                set_versions(self._tensors, self._versions)
            self._versions, self._is_fetched = list(map(version_of, self._tensors)), True

    def close(self, keep: bool, after_forward: bool = False) -> None:
        self._users -= 1
        if self._users:
            return
        with ignoring_subclasses():
            versions = list(map(version_of, self._tensors))
        edited = [guard.name for guard, a, b in zip(self._guards, versions, self._versions or versions) if a != b]
        if after_forward:  # an edit through `data` raises no version
            edited += [repr(slice.name) for slice in self._fetcher.edited()]
        self._block()
        if edited:
            self.outdate()
            raise RuntimeError(
                f"{edited[0]} was changed in place while {self.name} ran, as Embedding's max_norm does, but that is a "
                "temporary copy; change the slice instead, as params[name].data"
            )
        if not keep:
            self.release()

    def _block(self) -> None:
        for tensor, guard in zip(self._tensors, self._guards):
            guard.block(tensor, "shard", self._reason)

    def release(self) -> None:
        if self._users:
            return
        self._fetcher.drop()
        if self._is_fetched:
            self._is_fetched = False
            torch.autograd.graph.increment_version(self._tensors)
            if torch.is_autocast_enabled("cpu"):
                torch.clear_autocast_cache()  # which would hold a copy of every unit

    def outdate(self) -> None:
        """The slices have changed, so no graph that has saved the old values may run."""
        self.release()
        self._versions = None

    def reset(self) -> None:
        """After a backward that has failed half way."""
        self._users = 0
        self._block()
        self.release()
        for tensor in self._tensors:
            set_own_grad(tensor, None)

    def has_gradients(self) -> bool:
        return any(own_grad(tensor) is not None for tensor in self._tensors)

    def reduce_scatter(self) -> None:
        """Collective along the axis: averages what PyTorch has made, and gives each rank its slices of that."""
        loop, siblings = self._plan.running_loop(), self._siblings
        grads = list(map(own_grad, self._tensors))
        made = [
            None if grad is None else as_value(slice, grad) for slice, grad in zip(self._plan.split.values(), grads)
        ]
        for tensor in self._tensors:
            set_own_grad(tensor, None)
        assumed = siblings.assumed if loop else siblings.assumed | {_UNWEIGHTED}
        with self._world.operation:
            call = f"the end of the backward of {self.name}"
            self._plan.reduce_scatter(made, call, loop.pass_weight if loop else None, assumed, are_ours=True)
        siblings.note_backward()
