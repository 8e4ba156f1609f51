"""Where a rank's shares of parameters and their state lie, as the tables that the kernels work on."""

import functools
import math
from typing import Any

import numpy as np

from shardparam.base import threads
from shardparam.base.addresses import address
from shardparam.comm.plan import Plan
from shardparam.gradients.reduction.buckets import HeldSum
from shardparam.gradients.sparse import SelectedRows
from shardparam.kernels.jit import Kernel
from shardparam.kernels.table import Expected, Table
from shardparam.optim.state import State
from shardparam.optim.updaters import columns as c
from shardparam.slices.slice import Slice


class Segments:
    """This rank's segments of a plan's tensors: a `table` with a row for each, as `columns` describes it."""

    def __init__(self, plan: Plan, owners: np.ndarray, table: np.ndarray, data: np.ndarray, locations: Locations):
        self.plan, self.table, self._locations = plan, table, locations
        self.owners, self.data = owners, data  # by tensor of the plan: its parameter, and the address of its values

    def apply(self, kernel: Kernel, *args: Any) -> None:
        """Runs a kernel over all segments, on this rank's threads."""
        dtype, table = self.plan.dtype, self.table
        threads.spread(lambda first, last: kernel(dtype, first, last, table, *args), 0, len(table), self.plan.elements)

    @functools.cached_property
    def slices(self) -> list[Slice]:
        return [self._locations.slices[i] for i in np.unique(self.owners).tolist()]

    @functools.cached_property
    def can_arrive_late(self) -> bool:
        """Whether its parameters belong to a model that can wait for each one's new values."""
        return bool(self.slices) and all(slice.link for slice in self.slices)

    @functools.cached_property
    def place_in_model(self) -> int:
        """Of the first of its parameters."""
        first: Any = self.slices[0]
        return first.link.slices.index(first)


class Locations:
    """Knows the addresses of some parameters and of this rank's shares of their state, and keeps those arrays alive.

    It is good until a slice is moved.
    """

    def __init__(self, state: State) -> None:
        self._state, self.slices = state, state.slices
        slices = self.slices
        expected = Expected(
            [s.dtype for s in slices], [math.prod(s.placement.slice_shape(s.world.rank)) for s in slices]
        )
        self.data = Table([slice.values("update") for slice in slices], expected, written=True)
        width = c.STATE + max([2, *(len(need.recipes) for need in state.needs)])
        # Where element 0 of each slice lies in each of its arrays, as if a share's array covered the whole slice.
        self._origins, self._itemsizes = np.zeros((2, len(slices), width), np.int64)
        self._origins[:, c.DATA], self._itemsizes[:, c.DATA] = self.data.at, [s.dtype.itemsize for s in slices]
        self._is_located = np.full(len(slices), state.holders is not None)  # whole state is in no table
        self._tables: list[Table] = []

    def segments(self, plan: Plan, owners: np.ndarray, starts: Any = 0) -> Segments:
        """For a plan whose tensor `t` starts at element `starts[t]` of parameter `owners[t]`. It makes the state."""
        if not self._is_located[owners].all():
            self._locate(np.unique(owners[~self._is_located[owners]]).tolist())
        starts, by_segment = np.broadcast_to(starts, owners.shape), owners[plan.tensors]
        table = self._origins[by_segment] + self._itemsizes[by_segment] * (starts[plan.tensors] + plan.starts)[:, None]
        table[:, c.COUNT], table[:, c.PARAMETER] = plan.counts, by_segment
        return Segments(plan, owners, table, self.data.at[owners] + starts * plan.dtype.itemsize, self)

    def for_rows(self, i: int, gradient: SelectedRows, rows_only: bool) -> tuple[Segments, HeldSum]:
        """For a reduced sparse gradient. Each touched row is a small tensor; or the slice one, if all rows move."""
        slice, (ranks, edges) = self.slices[i], self.edges(i)
        if rows_only:
            array, size = gradient.values, math.prod(slice.shape[1:])
            starts = (gradient.rows - slice.box[0].start) * size
        else:
            array, size, starts = gradient.to_dense(slice.box[0]), edges[-1], np.zeros(1, np.int64)
        plan = Plan(slice.world.among(ranks), slice.dtype, np.clip(np.array(edges) - starts[:, None], 0, size))
        at = address(array) + np.arange(len(starts)) * size * array.itemsize
        first, last = self.share_of(i)
        kept = array if rows_only else array.reshape(-1)[first:last]
        return self.segments(plan, np.full(len(starts), i), starts), HeldSum(plan, [kept], plan.mine(at))

    def _locate(self, indices: list[int]) -> None:
        state, arrays, found = self._state, [], []
        for i in indices:
            first, last = self.share_of(i)
            for k, (slot, recipe) in enumerate(state.needs[i].recipes.items()):  # the master comes last
                arrays.append(state.of(i)[slot].slice.materialize())
                found.append((i, c.MASTER if slot == "master" else c.STATE + k, first, last - first, recipe.dtype))
        if found:
            rows, columns, firsts, sizes, dtypes = map(list, zip(*found))
            self._tables.append(Table(arrays, Expected(dtypes, sizes), written=True))
            itemsizes = self._itemsizes[rows, columns] = np.array([dtype.itemsize for dtype in dtypes])
            self._origins[rows, columns] = self._tables[-1].at - firsts * itemsizes
        self._is_located[indices] = True

    def edges(self, i: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ranks among which a parameter's state is cut, and where their shares start."""
        slice = self._state.slices[i]
        if i in self._state.uncut:
            return (slice.world.rank,), (0, math.prod(slice.shape))
        return slice.replicas, slice.placement.share_edges(slice.world.rank)

    def share_of(self, i: int) -> tuple[int, int]:
        """Where this rank's share of a parameter starts and stops in its flattened slice."""
        ranks, edges = self.edges(i)
        place = ranks.index(self._state.slices[i].world.rank)
        return edges[place], edges[place + 1]
