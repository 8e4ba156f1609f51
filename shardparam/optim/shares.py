"""`Shares`: this rank's shares of some gradients in one step, which may still have to be summed."""

import ctypes
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from shardparam.base import pages
from shardparam.base.addresses import address
from shardparam.comm.exchange import Exchange, Visit
from shardparam.comm.plan import Plan
from shardparam.gradients.buckets import Bucket, DenseTerms
from shardparam.gradients.early import EarlySums
from shardparam.gradients.reduction import Sums
from shardparam.gradients.sparse import SelectedRows
from shardparam.kernels.jit import Kernel
from shardparam.kernels.table import Table, Written
from shardparam.optim import columns as c
from shardparam.optim import kernels
from shardparam.optim.state import State
from shardparam.optim.tasks import Locations, Task

# Given where each segment's reduced gradient lies, what to do with a stretch of segments.
Visitor = Callable[[np.ndarray], Visit]
Room = tuple[list[np.ndarray], np.ndarray]  # from `Plan.new_shares`


class Shares:
    """Either its `terms` are still to be summed, or it has been given the sums."""

    def __init__(self, task: Task, terms: DenseTerms | None = None) -> None:
        self.task, self._terms = task, terms
        self._gradients: np.ndarray | None = None  # where each segment's sum lies
        self._arrays: list[np.ndarray] = []  # by tensor
        self._are_whole = False
        self._forecast: Table | None = None
        self.was_foreseen: bool | None = None  # after an update that had a forecast

    def given_whole(self, arrays: list[np.ndarray], at: np.ndarray) -> Self:
        """Each tensor's whole sum lies `at` its place in these arrays."""
        self._arrays, self._gradients, self._are_whole = arrays, self.task.plan.mine(at), True
        return self

    def given(self, shares: list[np.ndarray], forecast: list[np.ndarray] | None) -> Self:
        """A `forecast` holds each tensor's values after the step, as their owners expected them."""
        self._forecast = Table.of(forecast) if forecast else None
        self._arrays, self._gradients = shares, self.task.plan.mine_in_shares(Table.of(shares).at)
        return self

    def hold(self, room: Room | None, visitor: Visitor | None = None) -> None:
        """Finish the sums now, and keep this rank's shares of them in `room`."""
        if self._terms and room:
            self._arrays, self._gradients = room
            Exchange(self.task.plan, self._terms.sum_into(room[1]), visitor and visitor(room[1])).finish()
            self._terms = None
        elif visitor and self._gradients is not None:
            self.task.everywhere(visitor(self._gradients))

    @property
    def is_summed(self) -> bool:
        return self._terms is None

    def share(self, k: int) -> np.ndarray:
        """This rank's share of tensor `k`, once it is summed, as a flat array."""
        plan = self.task.plan
        first, last = plan.edges[k, plan.group.rank : plan.group.rank + 2].tolist()
        return self._arrays[k].reshape(-1)[first:last] if self._are_whole else self._arrays[k]

    def measure(self, kernel: Kernel, *args: Any) -> None:
        """Once it is summed: run a kernel over all segments and their sums, on this thread alone."""
        task = self.task
        kernel(task.plan.dtype, 0, len(task.segments), task.segments, self._gradients, *args)

    def update(self, visitor: Visitor, on_threads: bool) -> None:
        """Sum what is left to sum, have each segment updated while it is in the cache, and distribute the values."""
        plan = self.task.plan
        if self._terms:
            total = self._terms.sum_into(Exchange.passing(plan))
            Exchange(plan, total, visitor(total.out), self.task.data).finish()
            return
        assert self._gradients is not None
        if on_threads and plan.group.size == 1:
            self.task.everywhere(visitor(self._gradients))
        elif self._forecast:
            self.task.everywhere(visitor(self._gradients))
            self._distribute_unless_foreseen(self._forecast)
        else:
            Exchange(plan, None, visitor(self._gradients), self.task.data).finish()

    def _distribute_unless_foreseen(self, forecast: Table) -> None:
        plan, data = self.task.plan, self.task.data.tolist()
        edges = plan.edges[:, [plan.group.rank, plan.group.rank + 1, -1]] * plan.dtype.itemsize
        tensors = list(zip(data, forecast.at.tolist(), edges.tolist()))
        is_right = all(pages.are_equal(at + a, other + a, b - a) for at, other, (a, b, _) in tensors)
        self.was_foreseen = plan.group.agree("the check of the values that left early", is_right, operator.and_)
        if not self.was_foreseen:
            Exchange(plan, distribute=self.task.data).finish()
            return
        for at, other, (start, stop, end) in tensors:
            ctypes.memmove(at, other, start)
            ctypes.memmove(at + stop, other + stop, end - stop)


class Sharer:
    """Turns a reduction's sums into shares, for slices that stay where they are."""

    def __init__(self, state: State) -> None:
        self._slices, self.locations = state.slices, Locations(state)
        self._gradients = [p.gradient for p in state.parameters]
        self._tasks: weakref.WeakKeyDictionary[Bucket, Task] = weakref.WeakKeyDictionary()
        self._rooms: weakref.WeakKeyDictionary[Task, Room] = weakref.WeakKeyDictionary()

    def shares(
        self, sums: Sums, written: Written, moves_rows_only: Callable[[int], bool], early: EarlySums | None
    ) -> list[Shares]:
        found = [self._dense(terms, written, early) for terms in sums.dense]
        return found + [self._sparse(i, rows, moves_rows_only(i)) for i, rows in sums.sparse]

    def _dense(self, terms: DenseTerms, written: Written, early: EarlySums | None) -> Shares:
        bucket = terms.bucket
        if (task := self._tasks.get(bucket)) is None:
            task = self._tasks[bucket] = self.locations.task(bucket.plan, np.array(bucket.indices))
        if bucket.is_early and early:
            return Shares(task).given(*early.results([self._gradients[i] for i in bucket.indices]))
        terms.stay_clear_of(written)
        return Shares(task).given_whole(terms.table.arrays, terms.table.at) if terms.is_the_sum else Shares(task, terms)

    def _sparse(self, i: int, gradient: SelectedRows, rows_only: bool) -> Shares:
        """Each touched row becomes a small tensor of its own; or the whole slice one, if every row must move."""
        slice, (ranks, edges) = self._slices[i], self.locations.edges(i)
        if rows_only:
            array, size = gradient.values, math.prod(slice.shape[1:])
            starts = (gradient.rows - slice.box[0].start) * size
        else:
            array, size, starts = gradient.to_dense(slice.box[0]), edges[-1], np.zeros(1, np.int64)
        plan = Plan(slice.world.among(ranks), slice.dtype, np.clip(np.array(edges) - starts[:, None], 0, size))
        at = address(array) + np.arange(len(starts)) * size * array.itemsize
        return Shares(self.locations.task(plan, np.full(len(starts), i), starts)).given_whole([array], at)

    def hold(self, shares: Shares, visitor: Visitor | None = None) -> None:
        """Finish the sums, in memory that lasts from step to step."""
        task, room = shares.task, None
        if not shares.is_summed and (room := self._rooms.get(task)) is None:
            room = self._rooms[task] = task.plan.new_shares(task.plan.dtype)
        shares.hold(room, visitor)

    def measure(self, shares: Shares, kernel: Kernel, *args: Any) -> None:
        self.hold(shares)
        shares.measure(kernel, *args)

    def squares(self, shares: Shares) -> np.ndarray:
        """Finish the sums, and return for each parameter the sum of the squares in this rank's shares."""
        task, sums = shares.task, np.empty(len(shares.task.segments))
        self.hold(shares, lambda at: lambda a, b: kernels.square_sums(task.plan.dtype, a, b, task.segments, at, sums))
        return np.bincount(task.segments[:, c.PARAMETER], sums, len(self._slices))
