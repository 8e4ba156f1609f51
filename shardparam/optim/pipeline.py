"""One step: reduce a chunk of gradients, update this rank's share while it is in the cache, and exchange it."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardparam.base import allocation, threads
from shardparam.base.addresses import address
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan
from shardparam.gradients.buckets import DenseSum, Written
from shardparam.gradients.reduction import Reducer
from shardparam.gradients.sparse import SelectedRows
from shardparam.kernels.table import Table
from shardparam.optim import columns as c
from shardparam.optim import kernels
from shardparam.optim.clipping import Norms
from shardparam.optim.state import COUNTER, State


class Task:
    """Tensors under one plan: where their data and state lie, and for one step, their gradients."""

    def __init__(self, plan: Plan, segments: np.ndarray, data: np.ndarray) -> None:
        self.plan, self.segments, self.data = plan, segments, data
        self.elements = int(plan.counts.sum())

    @functools.cached_property
    def _held(self) -> np.ndarray:
        return allocation.zeros((self.elements,), self.plan.dtype)

    def held(self) -> np.ndarray:
        """Addresses that keep this rank's share of the reduced gradients until the norms are known."""
        return self.plan.packed + address(self._held)

    def everywhere(self, kernel: Callable[[int, int], object]) -> None:
        threads.spread(kernel, 0, len(self.segments), self.elements)


class _Work(NamedTuple):
    task: Task
    total: DenseSum | None  # the sum still to be made, or else
    gradients: np.ndarray | None  # where each segment's reduced gradient lies
    keep: object = None  # the owner of that memory


class Pipeline:
    """Everything about a step that lasts until a parameter or a setting is edited."""

    def __init__(
        self, world: Communicator, state: State, details: Details, rule: c.Rule, settings: np.ndarray, norms: Norms,
        rows_only: list[bool],
    ) -> None:  # fmt: skip
        self._world, self._state, self._settings, self._norms = world, state, settings, norms
        self._rule = rule
        self._rows_only = rows_only  # by parameter: rows without a gradient stay as they are
        self._reducer = Reducer(world, state.parameters, state.routes, details)
        arrays = [p.data for p in state.parameters]
        self._written = Written(Table.of(arrays).at, np.array([array.nbytes for array in arrays], np.int64))

    def run(self, call: str, weight: float | None, rate: float) -> tuple[bool, float | None]:
        """Collective over the world. Returns whether a step was made, and the global norm if one was computed."""
        schedule, dense, sparse, weights = self._reducer.begin(call, True, weight)
        if weights is not None and not weights.any():
            return False, None
        works = [*map(self._dense_work, dense), *(self._sparse_work(*entry) for entry in sparse)]
        norm = None
        if self._norms.needed:
            squares = np.zeros(len(self._settings))
            works = [self._measure(work, squares) for work in works]
            self._settings[:, c.SCALE], norm = self._norms.factors(self._world, squares)
        if schedule.prepared is None:
            counters = [self._state.of(i)["step"]._materialize() for i in schedule.active]
            schedule.prepared = np.array(schedule.active, np.int64), Table.of(counters).at
        rule = self._rule
        unbiased = (rule.beta1, rule.beta2) if rule.kind == c.ADAM else (0.0, 0.0)
        kernels.advance(COUNTER.dtype, *schedule.prepared, self._settings, *unbiased)
        for work in works:
            self._update(work, rule, rate)
        return True, norm

    def _dense_work(self, total: DenseSum) -> _Work:
        bucket = total.bucket
        if bucket.prepared is None:
            bucket.prepared = Task(bucket.plan, *self._state.segments(bucket.plan, np.array(bucket.indices)))
        total.stay_clear_of(self._written)
        if total.complete:
            return _Work(bucket.prepared, None, bucket.plan.mine(total.at), total)
        return _Work(bucket.prepared, total, None)

    def _sparse_work(self, i: int, gradient: SelectedRows) -> _Work:
        """Each touched row becomes a small tensor of its own; or the whole slice one, if every row must move."""
        p, route = self._state.parameters[i], self._state.routes[i]
        if self._rows_only[i]:
            values, size = gradient.values, math.prod(p.slice_shape[1:])
            origins = (gradient.rows - p.slices[0].start) * size
        else:
            values, size, origins = p._dense(gradient), route.edges[-1], np.zeros(1, np.int64)
        plan = Plan(self._world.among(route.ranks), p.dtype, np.clip(np.array(route.edges) - origins[:, None], 0, size))
        task = Task(plan, *self._state.segments(plan, np.full(len(origins), i), origins))
        return _Work(task, None, plan.mine(address(values) + np.arange(len(origins)) * size * p.dtype.itemsize), values)

    def _measure(self, work: _Work, squares: np.ndarray) -> _Work:
        """Finish the reduction of this rank's shares, and add their squares to `squares`."""
        task, plan = work.task, work.task.plan
        gradients = task.held() if work.total else work.gradients
        sums = np.empty(len(task.segments))

        def measure(first: int, last: int) -> None:
            kernels.square_sums(plan.dtype, first, last, task.segments, gradients, sums)

        if work.total:
            terms = work.total.terms(task.held())
            for round in plan.rounds:
                plan.reduce(round, work.total.at, terms)
                measure(round.first, round.last)
        else:
            task.everywhere(measure)
        squares += np.bincount(task.segments[:, c.PARAMETER], sums, len(squares))
        return _Work(task, None, gradients, work.keep)

    def _update(self, work: _Work, rule: c.Rule, rate: float) -> None:
        task, plan, total = work.task, work.task.plan, work.total
        terms = total.terms(plan.passing()) if total else None
        gradients = terms.out if terms else work.gradients

        def update(first: int, last: int) -> None:
            kernels.update(
                plan.dtype, first, last, task.segments, gradients, self._settings, rule.kind, rate, *rule[1:]
            )

        if total is None and plan.group.size == 1:
            task.everywhere(update)
            return
        for round in plan.rounds:
            if total and terms:
                plan.reduce(round, total.at, terms)
            update(round.first, round.last)
            plan.share(round, task.data)
