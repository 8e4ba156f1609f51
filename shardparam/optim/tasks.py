"""`Task`: this rank's segments of some parameters and their state, as the table that the kernels work on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardparam.base import threads
from shardparam.comm.plan import Plan
from shardparam.kernels.jit import Kernel
from shardparam.kernels.table import Expected, Table
from shardparam.optim import columns as c
from shardparam.optim.state import State


class Task:
    def __init__(self, plan: Plan, owners: np.ndarray, segments: np.ndarray, data: np.ndarray) -> None:
        self.plan, self.segments = plan, segments
        self.owners, self.data = owners, data  # by tensor of the plan: its parameter, and the address of its values
        self.elements = int(plan.counts.sum())

    def everywhere(self, kernel: Callable[[int, int], object]) -> None:
        """Call `kernel(first, last)` for all segments, on this rank's threads."""
        threads.spread(kernel, 0, len(self.segments), self.elements)

    def apply(self, kernel: Kernel, *args: Any) -> None:
        self.everywhere(lambda first, last: kernel(self.plan.dtype, first, last, self.segments, *args))


class Locations:
    """Where the parameters and this rank's shares of their state lie, while the slices stay where they are.

    It keeps those arrays alive, so it must outlive its tasks.
    """

    def __init__(self, state: State) -> None:
        self._state, slices = state, state.slices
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

    def task(self, plan: Plan, owners: np.ndarray, starts: Any = 0) -> Task:
        """For a plan whose tensor `t` starts at element `starts[t]` of parameter `owners[t]`. It makes the state."""
        if not self._is_located[owners].all():
            self._locate(np.unique(owners[~self._is_located[owners]]).tolist())
        starts, by_segment = np.broadcast_to(starts, owners.shape), owners[plan.tensors]
        table = self._origins[by_segment] + self._itemsizes[by_segment] * (starts[plan.tensors] + plan.starts)[:, None]
        table[:, c.COUNT], table[:, c.PARAMETER] = plan.counts, by_segment
        return Task(plan, owners, table, self.data.at[owners] + starts * plan.dtype.itemsize)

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
