"""`Updater`: applies a parameter group's rule to the `Update`s of a step."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from shardparam.comm.exchange import Exchange
from shardparam.comm.lanes import Purpose
from shardparam.gradients.reduction.buckets import DenseSum, HeldSum, Visitor, hold_with_squares
from shardparam.kernels.jit import Kernel
from shardparam.optim.state import State
from shardparam.optim.updaters import columns as c
from shardparam.optim.updaters.segments import Segments
from shardparam.slices.link import by_link


class Update:
    """One bucket's way through a step: this rank's segments of its parameters, and the sum of their gradients."""

    def __init__(self, segments: Segments, total: DenseSum) -> None:
        self.segments, self._total = segments, total
        self.is_undistributed = False  # this rank has updated its shares, and the replicas have yet to get them

    def held(self) -> HeldSum:
        """Collective over the replicas: finishes the sums, and keeps this rank's shares of them."""
        self._total = self._total.hold()
        return self._total

    def squares(self, parameters: int) -> np.ndarray:
        """`held`, which returns for each of so many parameters the sum of the squares in this rank's share."""
        self._total, by_tensor = hold_with_squares(self._total)
        return np.bincount(self.segments.owners, by_tensor, parameters)

    def measure(self, kernel: Kernel, *args: Any) -> None:
        """`held`, which then runs a kernel over all segments and their sums, on this thread alone."""
        table = self.segments.table
        kernel(self.segments.plan.dtype, 0, len(table), table, self.held().at, *args)

    def apply(self, visitor: Visitor, on_threads: bool) -> None:
        """Collective over the replicas: sums what is left, has each segment updated in the cache, and distributes it.

        Across hosts, a model that can wait for its values gets them later, through `distribute_in_background`.
        """
        segments, total = self.segments, self._total
        if not isinstance(total, HeldSum):
            total.stream(visitor, segments.data)
            return
        self.is_undistributed = segments.plan.group.overlaps and segments.can_arrive_late
        if on_threads and (self.is_undistributed or segments.plan.group.size == 1):
            total.hold(visitor)
        else:
            total.stream(visitor, None if self.is_undistributed else segments.data)

    def distribute_in_background(self) -> None:
        """Collective over the replicas: starts sending the new values, and tells their models to wait for them."""
        segments = self.segments
        job = Exchange(segments.plan, distribute=segments.data).start(Purpose.FETCHES, "the end of a step", segments)
        for link, slices in by_link(segments.slices).items():
            link.expect_values(slices, job)


class Updater(ABC):
    """Applies a rule. After a run, `failure` is what the rule did wrong, and `has_changed` whether anything has."""

    runs_user_code = True  # so that it may fail on one rank, and change the rule's attributes

    def __init__(self, rule: Any, title: str, state: State) -> None:
        self._rule, self._title, self._state = rule, title, state
        self.failure: Exception | None = None
        self.has_changed = False

    def moves_rows_only(self, settings: np.ndarray) -> bool:
        """Whether, for a parameter with this row of settings, a sparse gradient leaves the other rows as they are."""
        return False

    def run(self, updates: list[Update], settings: np.ndarray, rate: float) -> None:
        """Collective over the world. It runs to its end even if the rule fails, so that no rank is left waiting."""
        self.failure, self.has_changed = None, False
        self._run(updates, settings, rate)

    @abstractmethod
    def _run(self, updates: list[Update], settings: np.ndarray, rate: float) -> None: ...

    def _call(
        self, i: int, data: np.ndarray, grad: np.ndarray, state: dict[str, Any], settings: np.ndarray, rate: float
    ) -> bool:
        """Has the rule update elements that start with those of parameter `i`. Returns whether that went well."""
        world, given = self._state.world, dict(state)
        rate, step = rate * settings.item(i, c.RATE), int(settings.item(i, c.STEP))
        try:
            with world.operation.closed(f"the update of {self._title}"):
                returned = self._rule.update(data, grad, state, rate, step)
            if returned is not None and returned is not data:
                raise TypeError("update() returned a value; it must change data in place, as in data -= ...")
            for slot in given.keys() | state.keys():
                if state.get(slot) is not given.get(slot):
                    raise TypeError(
                        f"update() set state[{slot!r}] to another object, which would be lost; declare it in state(), "
                        f"and change it in place, as in state[{slot!r}][...] = ..."
                    )
        except Exception as error:
            self.failure = RuntimeError(
                f"{self._title} failed on {self._state.keys[i]!r}, on rank {world.rank}: "
                f"{type(error).__name__}: {error}"
            )
            self.failure.__cause__ = error
        return self.failure is None
