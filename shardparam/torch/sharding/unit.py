"""`Unit`: some sharded weights, which are made whole together and whose gradients leave together."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardparam.base.activity import Activity, doing
from shardparam.comm.group import Details
from shardparam.comm.lanes import Job
from shardparam.gradients.sharding.prefetch import Fetcher
from shardparam.gradients.sharding.reduce_scatter import Gathering
from shardparam.gradients.terms import Alike
from shardparam.parameters.parameter import Parameter
from shardparam.slices.slice import Slice
from shardparam.torch.gradients.mean import as_value
from shardparam.torch.guards import Guard, gradient_of, own_grad, set_own_grad
from shardparam.torch.internals import ignoring_subclasses, set_versions, share_memory, version_of
from shardparam.torch.sharding.memory import MemoryPool, UnitMemory
from shardparam.torch.sharding.turns import Moment, Turns

_ALIGNMENT = 64
_UNWEIGHTED = Alike("a sharded module's gradients have left during backward,")


class _FetcherInPlace(Fetcher):
    """Fetches into the memory of a unit's storage, where the whole weights lie side by side."""

    def __init__(self, plan: Gathering, pool: MemoryPool, dtypes: list[Any]) -> None:
        super().__init__(plan.group, plan.split, plan.details)
        self._insides = list(plan.split.values())
        sizes = [-(-int(np.prod(s.shape)) * s.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for s in self._insides]
        self._starts = np.cumsum([0, *sizes]).tolist()
        self.memory = UnitMemory(pool, sum(sizes), list(zip(dtypes, (s.shape for s in self._insides), self._starts)))

    def take_memory(self) -> list[np.ndarray]:
        memory = self.memory.take()
        return [np.ndarray(s.shape, s.dtype, memory, start) for s, start in zip(self._insides, self._starts)]

    def give_memory_back(self, job: Job | None) -> None:
        if job:
            job.wait()
        self.memory.give_back()

    def edited(self) -> list[Slice]:
        return super().edited() if self.memory.is_intact() else list(self._split)


class _Hold:
    """While it lives, a unit stays whole."""


class Unit:
    """Gathers some weights for the calls of their module, forward and backward, and reduce-scatters their gradients.

    The whole weights keep their storage for good, so what autograd has saved of them is right again after each fetch.
    Between fetches the storage has no memory, and their versions are raised, so that autograd objects.
    """

    def __init__(self, name: str, axis: str, weights: dict[Parameter, Any], pool: MemoryPool, turns: Turns) -> None:
        self.name, self._tensors = name, list(weights.values())
        slices, gradients = [p.slice for p in weights], [p.gradient for p in weights]
        world = slices[0].world
        details = Details.of(f"{slice.name!r} {slice.declaration}" for slice in slices)
        self._plan = Gathering(world, slices, gradients, axis, details)
        self._fetcher = _FetcherInPlace(self._plan, pool, [tensor.dtype for tensor in self._tensors])
        self._in_forward_turn = turns.offer(Moment.FORWARD, self._help_fetch)
        self._in_scatter_turn = turns.offer(Moment.BACKWARD, self._help_reduce_scatter)
        self._in_backward_turn = turns.offer(Moment.BACKWARD, self._help_fetch)
        self._siblings = gradient_of(self._tensors[0]).siblings
        self._guards = [Guard.of(tensor) for tensor in self._tensors]
        self._reason = (
            f"outside {name}, the unit that holds it, where this rank has only a slice; use it inside "
            "`with sp.torch.gathered(module):`"
        )
        with ignoring_subclasses():
            wholes = self._fetcher.memory.hand_out_tensors()
            for tensor, whole, guard, inside in zip(self._tensors, wholes, self._guards, self._plan.split.values()):
                tensor.data = whole
                guard.split.place_in(self, inside.placement.grid.axes_named((axis,))[0], turns)
        self._forwards: dict[object, Callable[[list[Any]], None]] = {}  # by call, what learns of the weights' uses
        self._backwards: set[object] = set()
        self._holds: weakref.WeakSet[_Hold] = weakref.WeakSet()
        self._is_fetched = False
        self._versions: list[int] | None = None  # those under which autograd has saved the present values
        self.writes: Counter[Slice] = Counter()
        self._block()

    @property
    def is_open(self) -> bool:
        """Whether a call is running, so that every rank along the axis has the whole weights."""
        return bool(self._forwards or self._backwards)

    @property
    def is_readable(self) -> bool:
        """Whether a function may take the weights as they lie. Outside a forward, nothing may save them."""
        return bool(self._forwards or (self._backwards and not torch.is_grad_enabled()))

    @property
    def is_wanted_next(self) -> bool:
        return self._fetcher.follows_itself

    @property
    def is_held(self) -> bool:
        return bool(self._holds)

    def hold(self) -> object:
        """Once it is whole, it stays so while the result lives, or until its slices change."""
        self._holds.add(hold := _Hold())
        return hold

    def holds(self, tensor: Any) -> bool:
        """Whether a tensor lies in the unit's memory."""
        return share_memory(tensor, self._tensors[0])

    def note_results(self, results: list[Any]) -> None:
        """These were computed from its weights, for the innermost call."""
        if self._forwards:
            next(reversed(self._forwards.values()))(results)

    def begin_forward(self, call: object, on_results: Callable[[list[Any]], None], is_kept_good: bool) -> None:
        """Collective along the axis, unless the unit is open. What it has kept will do if that `is_kept_good`."""
        was_open, self._forwards[call] = self.is_open, on_results
        if not was_open:
            self._fetch_in(self._in_forward_turn, f"the forward of {self.name}", is_kept_good)
        for tensor, guard in zip(self._tensors, self._guards):
            guard.open(tensor)

    def begin_backward(self, call: object) -> None:
        """Collective along the axis, unless the unit is open."""
        was_open = self.is_open
        self._backwards.add(call)
        if not was_open:
            self._fetch_in(self._in_backward_turn, f"the backward of {self.name}", is_kept_good=True)

    def _fetch_in(self, turn: Callable[..., object], call: str, is_kept_good: bool) -> None:
        for guard in self._guards:
            guard.check(call)
        turn(call, functools.partial(self._fetch, call, is_kept_good))

    def _help_fetch(self, call: str) -> None:
        """Gives this rank's slices to those that run the unit."""
        was_fetched = self._is_fetched
        self._fetch(call, is_kept_good=was_fetched)
        if not was_fetched:
            self._drop()

    def _fetch(self, call: str, is_kept_good: bool) -> None:
        with doing(Activity.MOVING, "fetch"):
            self._fetcher.fetch(self._plan.group, call, keep=is_kept_good)
        self._fetcher.memory.attach()
        self._is_fetched = True
        if self._versions:
            with ignoring_subclasses():
                set_versions(self._tensors, self._versions)
        else:
            self.note_in_step()

    def note_in_step(self) -> None:
        """The whole weights have the slices' values, as they are now."""
        with ignoring_subclasses():
            self._versions = list(map(version_of, self._tensors))

    def end_forward(self, call: object, keep: bool) -> None:
        """Raises if a weight has been written unseen, as by a compiled graph or an extension's kernel."""
        edited = self._fetcher.edited()
        self.leave(call, keep)
        if edited:
            self.outdate(edited[0])
            raise RuntimeError(
                f"{edited[0].name!r} was changed in place while {self.name} ran, in a way that cannot reach its "
                "slices, as in compiled code or through its memory; change the slice instead, as params[name].data"
            )

    def leave(self, call: object, keep: bool = False) -> None:
        """Ends a call's forward or backward, if that is still running."""
        if call not in self._forwards and call not in self._backwards:
            return
        if list(self._forwards) == [call]:
            self._block()
        self._forwards.pop(call, None)
        self._backwards.discard(call)
        if not keep:
            self.release()

    def _block(self) -> None:
        for tensor, guard in zip(self._tensors, self._guards):
            guard.block(tensor, "shard", self._reason)

    def release(self) -> None:
        """Gives the memory back, unless it is in use."""
        if not (self.is_open or self._holds):
            self._drop()

    def _drop(self) -> None:
        self._fetcher.drop()
        if self._is_fetched:
            self._is_fetched = False
            torch.autograd.graph.increment_version(self._tensors)
            if torch.is_autocast_enabled("cpu"):
                torch.clear_autocast_cache()  # which would hold a copy of every unit

    def outdate(self, slice: Slice) -> None:
        """A slice has changed, so no graph that has saved the old values may run."""
        if self._holds:
            self._holds.clear()
        self.release()
        self._versions = None
        self.writes[slice] += 1

    def drop_gradients(self) -> None:
        for tensor in self._tensors:
            set_own_grad(tensor, None)

    def has_gradients(self) -> bool:
        return any(own_grad(tensor) is not None for tensor in self._tensors)

    def reduce_scatter(self) -> None:
        """Collective along the axis: averages what PyTorch has made, and gives each rank its slices of that."""
        grads = list(map(own_grad, self._tensors))
        made = [
            None if grad is None else as_value(slice, grad) for slice, grad in zip(self._plan.split.values(), grads)
        ]
        self.drop_gradients()
        call = f"the end of the backward of {self.name}"
        self._in_scatter_turn(call, functools.partial(self._reduce_scatter, made, call))

    def _help_reduce_scatter(self, call: str) -> None:
        """Takes this rank's slices of the other ranks' gradients."""
        self._reduce_scatter([None] * len(self._tensors), call)

    def _reduce_scatter(self, made: list[Any], call: str) -> None:
        loop, siblings = self._plan.running_loop(), self._siblings
        assumed = siblings.assumed if loop else siblings.assumed | {_UNWEIGHTED}
        with doing(Activity.MOVING, "reduce"):
            self._plan.reduce_scatter(made, call, loop.pass_weight if loop else None, assumed, are_ours=True)
        siblings.note_backward()
