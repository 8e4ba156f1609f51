"""`ModelAverage`: the mean of each parameter over a sliding window of steps."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from shardparam.base.dtypes import float64
from shardparam.base.errors import check_flag, check_integer, check_number
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan
from shardparam.optim.state import State, count_in, counter
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.slices.interim import AVERAGED

if TYPE_CHECKING:
    from shardparam.optim.pipeline import Task


class ModelAverage:
    """Averages the float parameters that have `do_model_average` when it is made, which is collective.

    After `t` steps a window closes at `max(min_average_window, min(max_average_window, t * average_window_rate))`
    steps, and replaces the one before. The average is over the last closed window and the open one.
    """

    kind = "average"
    dormant_state = ()

    def __init__(
        self, params: Iterable[Any], average_window_rate: float, min_average_window: int = 10000,
        max_average_window: int = 10000,
    ) -> None:  # fmt: skip
        self._rate = check_number(average_window_rate, "average_window_rate", least=0)
        self._least = check_integer(min_average_window, "min_average_window", 1)
        self._most = check_integer(max_average_window, "max_average_window", self._least)
        self.params = as_tuple(params).init_data()
        self._members = self.params._members
        # Replicas that are not trained together may differ, as running statistics do, so each averages its own.
        self._frozen = {p for p in self._members.parameters if not p.requires_grad}
        self._state = State(self._members, self.slots, counted=False, uncut=self._frozen)
        self._averaged = [i for i, p in enumerate(self._state.parameters) if p.do_model_average]
        self._counters = [counter(self._members, name) for name in ("steps", "window_steps", "last_window_steps")]
        self._token, self._applied = object(), False

    @classmethod
    def slots(cls, dtype: np.dtype) -> dict[str, np.dtype]:
        """Sums over thousands of steps need float64."""
        return {"window": float64, "last_window": float64}

    own_slots = slots

    @property
    def state(self) -> ParameterTuple:
        """The two windows' sums, cut over the replicas, and the counters."""
        return ParameterTuple([*self._state.clones(self._averaged), *self._counters])

    def _tasks(self, action: str) -> "list[Task]":
        from shardparam.optim.pipeline import Task

        self._members.begin(action)
        if self._applied:
            raise RuntimeError(f"cannot {action} inside apply(), where the parameters are already the average")

        def build() -> list[Task]:
            state, groups, tasks = self._state, defaultdict(list), []
            state.refresh_if_edited()
            for i in self._averaged:
                groups[state.routes[i].ranks, state.parameters[i].dtype].append(i)
            for (ranks, dtype), indices in groups.items():
                plan = Plan(self._members.world.among(ranks), dtype, [state.routes[i].edges for i in indices])
                tasks.append(Task(plan, *state.segments(plan, np.array(indices))))
            return tasks

        return self._members.cached(self._token, build)

    def step(self) -> None:
        """Add the parameters' present values to the window. Every rank calls it, but nothing is sent."""
        from shardparam.optim.kernels import add_to_window

        for task in self._tasks("step the average"):
            task.everywhere(lambda first, last, task=task: add_to_window(task.plan.dtype, first, last, task.segments))  # type: ignore[misc]
        steps, length, last_length = (count_in(c) + step for c, step in zip(self._counters, (1, 1, 0)))
        if length >= max(self._least, min(self._most, int(steps * self._rate))):
            length, last_length = 0, length
            for slots in map(self._state.of, self._averaged):
                slots["last_window"].data = slots["window"].data
                slots["window"].data.fill(0)
        for kept, value in zip(self._counters, (steps, length, last_length)):
            kept.data = value

    @contextlib.contextmanager
    def apply(self, need_restore: bool = True) -> Iterator[None]:
        """Collective over the world: inside the block, the parameters hold their averages."""
        check_flag(need_restore, "need_restore")
        tasks, state = self._tasks("apply the average"), self._state
        counts = [count_in(c) for c in self._counters]
        lines = (
            f"{state.keys[i]!r} averaged{', frozen' * (state.parameters[i] in self._frozen)}" for i in self._averaged
        )
        chosen = Details([*self._members.details.lines, *lines])
        self._members.world.agree(f"ModelAverage.apply() after {counts[0]} steps", details=chosen)
        if not counts[0]:
            raise RuntimeError("there is no average yet; call step() before apply()")
        arrays = [state.parameters[i].data for i in self._averaged]
        backups = [array.copy() for array in arrays] if need_restore else []
        restored = {(p := state.parameters[i]): p._interim for i in self._averaged if need_restore}
        for p in restored:
            p._set_interim(AVERAGED)
        self._applied = True
        try:
            for i, array in zip(self._averaged, arrays):
                route, slots = state.routes[i], state.of(i)
                start = route.edges[route.ranks.index(self._members.world.rank)]
                total = (slots["window"].data + slots["last_window"].data).reshape(-1)
                np.divide(total, sum(counts[1:]), out=array.reshape(-1)[start : start + total.size], casting="unsafe")
            for task in tasks:
                for round in task.plan.rounds:
                    task.plan.share(round, task.data)
            yield
        finally:
            self._applied = False
            for p, interim in restored.items():
                p._set_interim(interim)
            for array, backup in zip(arrays, backups):
                np.copyto(array, backup)
