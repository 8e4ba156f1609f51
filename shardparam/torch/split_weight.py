"""`SplitWeight`: fetches a sharded or tensor-parallel weight for one use, wherever this rank has only a slice.

The use gets a copy, whose gradient flows into the weight. Along a tensor-parallel axis the ranks compute the same
thing, so each takes its piece of that. Along the sharded axis it leaves with those of the weight's unit.
"""

from collections import Counter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from shardparam.base import allocation
from shardparam.base.dtypes import as_array
from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.comm.views import spread
from shardparam.layout.boxes import piece_of
from shardparam.slices.comparison import hash_of
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import to_torch
from shardparam.torch.collectives import all_gather, unwatched
from shardparam.torch.guards import Guard, find_guard
from shardparam.torch.internals import ignoring_subclasses, registries, share_memory, version_of
from shardparam.torch.sharding.turns import Moment, Turns
from shardparam.torch.uses import WHOLE_ADVICE


class Holder(Protocol):
    """The `Unit` of a sharded weight."""

    writes: Counter[Slice]

    @property
    def is_open(self) -> bool: ...

    @property
    def is_readable(self) -> bool: ...

    def note_results(self, results: list[Any]) -> None: ...

    def note_in_step(self) -> None: ...


class _Cut(NamedTuple):
    """The ranks along an axis, and the dim of a weight that they split."""

    comm: Communicator
    dim: int
    is_routed: bool  # then their samples differ, so that a use's gradients are added up


class _StandIn(torch.autograd.Function):
    """Gives values a watched tensor's place in the graph. They come in a list, so as not to count as an input."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Any, values: list[Any]) -> Any:
        return values[0].detach()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """`torch.func` needs this form of a function."""

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient, None


def stand_in(tensor: Any, values: Any) -> Any:
    """The values, with a gradient that flows into the watched tensor."""
    return _StandIn.apply(tensor, [values])


def _cannot_become(values: Any) -> str:
    return f"it cannot become {values.dtype} {tuple(values.shape)} on {values.device}; do that before sp.from_torch"


def _first_byte(tensor: Any) -> int:
    return tensor.storage_offset() * tensor.element_size()


class SplitWeight:
    """One split weight. It is the `Source` of its own tensor, and of the views that lie in its unit's memory."""

    def __init__(self, slice: Slice, tensor: Any, guard: Guard) -> None:
        self._slice, self._tensor, self._guard = slice, tensor, guard
        grid, world = slice.placement.grid, slice.world
        self._parallel_cuts = {
            axis: _Cut(world.among(grid.along((axis,), world.rank)), dim, axis in slice.placement.routed_axes)
            for dim, axes in enumerate(grid.axes_by_dim)
            for axis in axes
        }
        self._unit: Holder | None = None
        self._shard_cuts: list[_Cut] = []  # one, if it has a unit
        self._bytes = range(0)  # in the unit's memory

    def place_in(self, unit: Holder, axis: int, turns: Turns) -> None:
        """The weight is sharded along this axis, and its tensor now lies in the unit's memory."""
        self._in_turn: Any = turns.offer(Moment.USE, self._gather_shards)
        self._unit, self._shard_cuts = unit, [self._parallel_cuts.pop(axis)]
        with ignoring_subclasses():
            self._bytes = range(first := _first_byte(self._tensor), first + self._tensor.nbytes)

    def _needs_join(self, tensor: Any) -> bool:
        """Whether the tensor is a tensor-parallel piece that must count as the whole weight just now."""
        return tensor is self._tensor and "split" in self._guard.reasons

    def whole_shape(self, tensor: Any) -> tuple[int, ...] | None:
        return self._slice.placement.shape if self._needs_join(tensor) else None

    def whole_gradient(self, tensor: Any, gradient: Any) -> Any:
        return self._join(gradient) if self._needs_join(tensor) else gradient

    def serve(self, tensor: Any, use: str) -> tuple[Any, Any]:
        is_joined = self._needs_join(tensor)
        if not is_joined and (self._unit is None or self._unit.is_readable):
            return tensor, self
        if tensor is not self._tensor:
            return FetchedCopy(self, False, self._bytes.start).serve(tensor, use)
        whole = self.fetch(is_joined, use, torch.is_grad_enabled())
        return whole, FetchedCopy(self, is_joined, 0, whole)

    def fetch(self, is_joined: bool, use: str, with_gradient: bool) -> Any:
        """Collective along its axes: a copy that is whole along the sharded one, and the others if it `is_joined`."""
        call = f"the use of {self._guard.name} (in {use})"
        # A tensor that is made in inference mode has no version, by which writes are noticed.
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradient), self._slice.world.operation:
            piece = self._tensor
            if self._unit:
                if self._unit.is_open:
                    values = piece.detach().clone()
                else:
                    values = to_torch(self._in_turn(call, lambda: self._gather_shards(call)))
                piece = stand_in(piece, values)
            else:
                self._slice.values("gather")  # which checks that the tensor is still the slice
            if not is_joined:
                return piece
            for cut in self._parallel_cuts.values():
                cut.comm.agree(call)
            return self._join(piece)

    def _gather_shards(self, call: str) -> np.ndarray:
        ((comm, dim, _),), mine = self._shard_cuts, self._slice.values("gather")
        comm.agree(call)
        with ignoring_subclasses():
            whole = allocation.empty(tuple(self._tensor.shape), self._slice.dtype)
        spread(comm, [mine], [[piece_of(whole, dim, comm.size, rank)] for rank in range(comm.size)])
        return whole

    def _join(self, piece: Any) -> Any:
        for comm, dim, is_routed in reversed(self._parallel_cuts.values()):
            gather = all_gather if is_routed else unwatched.all_gather
            piece = gather(piece, comm, dim, grad="sum" if is_routed else "same")
        return piece

    @property
    def edition(self) -> int:
        """A number that changes whenever the slice does."""
        return self._unit.writes[self._slice] if self._unit else version_of(self._tensor)

    def holds(self, tensor: Any) -> bool:
        return share_memory(tensor, self._tensor) and _first_byte(tensor) in self._bytes

    def note_results(self, results: list[Any]) -> None:
        if self._unit:
            self._unit.note_results(results)

    def write_back(self, use: str) -> None:
        if self._unit:
            self.store(self._tensor, False, use)
            self._unit.note_in_step()

    def store(self, whole: Any, is_joined: bool, use: str) -> None:
        """Collective along its axes: the slice takes its piece of new values, which the ranks must agree on."""
        values, name = as_array(whole, self._guard.name), self._guard.name
        cuts = [*self._parallel_cuts.values(), *self._shard_cuts] if is_joined else self._shard_cuts
        with self._slice.world.operation:
            for comm, dim, _ in cuts:
                digests = comm.collect(f"the write to {name} (in {use})", hash_of(np.ascontiguousarray(values)))
                if other := next((k for k, digest in enumerate(digests) if digest != digests[0]), None):
                    raise CollectiveError(
                        f"ranks disagree: ranks {comm.ranks[0]} and {comm.ranks[other]} have written different values "
                        f"to {name} (in {use}), which is split over them. Write the same on all, or change this "
                        "rank's slice as params[name].data"
                    )
                values = piece_of(values, dim, comm.size, comm.rank)
            self._slice.write(values)
        self._guard.gradient.note_weight_written()  # so that the step compares its replicas along the other axes

    def replace(self, tensor: Any, values: Any) -> None:
        raise self.refuse("data", _cannot_become(values))

    def refuse(self, use: str, reason: str) -> RuntimeError:
        return RuntimeError(f"cannot use {self._guard.name} (in {use}): {reason}")


class Fetchable(Protocol):
    """A weight of which a use gets a copy, as `SplitWeight` describes."""

    @property
    def edition(self) -> int: ...

    def fetch(self, is_joined: bool, use: str, with_gradient: bool) -> Any: ...

    def store(self, whole: Any, is_joined: bool, use: str) -> None: ...

    def refuse(self, use: str, reason: str) -> RuntimeError: ...


class FetchedCopy:
    """A weight's fetched values, as the `Source` of views. They are fetched again if the slices have changed."""

    def __init__(self, weight: Fetchable, is_joined: bool, start: int, whole: Any = None) -> None:
        """The views count their offsets from `start` bytes before the weight."""
        self._weight, self._is_joined, self._start = weight, is_joined, start
        self._whole: Any = None if whole is None else whole.detach()
        self._edition = weight.edition

    def serve(self, tensor: Any, use: str) -> tuple[Any, Any]:
        if self._whole is None or self._edition != self._weight.edition:
            self._whole, self._edition = self._weight.fetch(self._is_joined, use, False), self._weight.edition
        has_gradient = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradient):
            offset = (_first_byte(tensor) - self._start) // tensor.element_size()
            values = self._whole.view(-1).view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
            passed = stand_in(tensor, values)
        return passed, FetchedCopy(self._weight, self._is_joined, 0, self._whole) if self._start else self

    def whole_shape(self, tensor: Any) -> tuple[int, ...] | None:
        return None

    def whole_gradient(self, tensor: Any, gradient: Any) -> Any:
        return gradient

    def holds(self, tensor: Any) -> bool:
        return share_memory(tensor, self._whole)

    def note_results(self, results: list[Any]) -> None:
        """Their backward keeps the copy alive."""

    def write_back(self, use: str) -> None:
        if self._edition != self._weight.edition:
            raise self.refuse(use, "that writes to two of its views at once; write to one after the other")
        whole, self._whole = self._whole, None
        self._weight.store(whole, self._is_joined, use)
        self._whole, self._edition = whole, self._weight.edition

    def replace(self, tensor: Any, values: Any) -> None:
        raise self.refuse("data", _cannot_become(values))

    def refuse(self, use: str, reason: str) -> RuntimeError:
        self._whole = None
        return self._weight.refuse(use, reason)


def _refuse_state_dict(module: Any, prefix: str, keep_vars: bool) -> None:
    """It would fetch the whole model, on whichever ranks happen to call it."""
    for weight in registries(module)[0].values():
        if weight is not None and not keep_vars and (guard := find_guard(weight)) and guard.reasons:
            raise RuntimeError(
                f"cannot use {guard.name} (in state_dict), which this rank does not hold whole; {WHOLE_ADVICE}"
            )


def fetch_on_use(slice: Slice, tensor: Any, owners: list[Any]) -> None:
    """From now on the weight is fetched for any use while its guard blocks it as "shard" or "split"."""
    guard = Guard.of(tensor)
    guard.serve_from(SplitWeight(slice, tensor, guard))
    for owner in owners:
        owner.register_state_dict_pre_hook(_refuse_state_dict)
