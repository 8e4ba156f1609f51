"""Applying a rule to a step's gradients: in a fused kernel, to runs of elements, or to whole tensors."""

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.addresses import address
from shardparam.base.dtypes import widened
from shardparam.comm.exchange import Visit
from shardparam.comm.views import move, spread
from shardparam.layout.boxes import part
from shardparam.optim import columns as c
from shardparam.optim import kernels
from shardparam.optim.fused import FusedRule
from shardparam.optim.rule import Rule, title
from shardparam.optim.shares import Sharer, Shares
from shardparam.optim.state import State
from shardparam.optim.tasks import Task

_BYTE = np.dtype(np.uint8)
_ADJUSTMENTS, _NONE = [c.L1, c.L2, c.LOW, c.HIGH, c.SCALE], [0, 0, -np.inf, np.inf, 1]  # of a gradient
_WAVE_ELEMENTS = 1 << 20  # a rank takes up to so many elements of smaller whole tensors at a time


class Updater(ABC):
    """After a run, `failure` is what the rule did wrong, and `has_changed` whether any value or state has."""

    def __init__(self, rule: Rule, state: State, sharer: Sharer) -> None:
        self._rule, self._state, self._sharer = rule, state, sharer
        self.failure: Exception | None = None
        self.has_changed = False

    def run(self, gradients: list[Shares], settings: np.ndarray, rate: float) -> None:
        """Collective over the world. It runs to its end even if the rule fails, so that no rank is left waiting."""
        self.failure, self.has_changed = None, False
        self._run(gradients, settings, rate)

    @abstractmethod
    def _run(self, gradients: list[Shares], settings: np.ndarray, rate: float) -> None: ...

    def _call(self, i: int, data: np.ndarray, grad: np.ndarray, state: dict[str, Any], rate: float, step: int) -> bool:
        """Have the rule update elements that start with those of parameter `i`. Returns whether that went well."""
        world, given = self._state.world, dict(state)
        try:
            world.operation.closed_by = f"the update of {title(self._rule)}"
            returned: object = self._rule.update(data, grad, state, rate, step)  # type: ignore[func-returns-value]
            if returned is not None and returned is not data:
                raise TypeError("update() returned a value; it must change data in place, as in data -= ...")
            for slot in (slot for slot in given.keys() | state.keys() if state.get(slot) is not given.get(slot)):
                raise TypeError(
                    f"update() set state[{slot!r}] to another object, which would be lost; declare it in state(), "
                    f"and change it in place, as in state[{slot!r}][...] = ..."
                )
        except Exception as error:
            self.failure = RuntimeError(
                f"{title(self._rule)} failed on {self._state.keys[i]!r}, on rank {world.rank}: "
                f"{type(error).__name__}: {error}"
            )
            self.failure.__cause__ = error
        finally:
            world.operation.closed_by = None
        return self.failure is None


class Fused(Updater):
    _rule: FusedRule

    def _run(self, gradients: list[Shares], settings: np.ndarray, rate: float) -> None:
        arguments = (settings, rate, *self._rule.kernel_arguments())
        self.has_changed = bool(gradients)
        for shares in gradients:
            shares.update(functools.partial(self._visitor, shares.task, arguments), on_threads=True)

    @staticmethod
    def _visitor(task: Task, arguments: tuple[Any, ...], gradients: np.ndarray) -> Visit:
        return lambda first, last: kernels.update(task.plan.dtype, first, last, task.segments, gradients, *arguments)


class ByRuns(Updater):
    """A round's segments are laid end to end in scratch memory, so thousands of small tensors take one call."""

    def __init__(self, rule: Rule, state: State, sharer: Sharer) -> None:
        super().__init__(rule, state, sharer)
        self._rooms: dict[int, np.ndarray] = {}

    def _run(self, gradients: list[Shares], settings: np.ndarray, rate: float) -> None:
        for shares in gradients:
            update = functools.partial(self._update, shares.task, settings, rate)
            shares.update(functools.partial(functools.partial, update), on_threads=False)

    def _room(self, number: int, count: int, dtype: np.dtype) -> np.ndarray:
        if len(self._rooms.get(number, ())) < count * dtype.itemsize:
            self._rooms[number] = allocation.zeros((count * dtype.itemsize,), _BYTE)
        return np.ndarray((count,), dtype, self._rooms[number])

    def _update(self, task: Task, settings: np.ndarray, rate: float, gradients: np.ndarray, a: int, b: int) -> None:
        rows, dtype, span = task.segments[a:b], task.plan.dtype, (a, b, task.segments)
        stops = np.cumsum(rows[:, c.COUNT])
        if self.failure or not (count := stops.item(-1)):
            return
        slots = [item for item in self._state.needs[rows.item(0, c.PARAMETER)].recipes.items() if item[0] != "master"]
        data, grad = self._room(0, count, widened(dtype)), self._room(1, count, widened(dtype))
        state = {slot: self._room(2 + k, count, recipe.dtype) for k, (slot, recipe) in enumerate(slots)}
        kernels.stage(dtype, *span, gradients, settings, address(data), address(grad))
        self._copy_state(span, state, back=False)
        for i, run in _runs(rows[:, c.PARAMETER], stops, settings):
            arrays = {slot: array[run] for slot, array in state.items()}
            if not self._call(i, data[run], grad[run], arrays, rate * settings.item(i, c.RATE), _step(settings, i)):
                return
        self.has_changed = True
        kernels.commit(dtype, *span, address(data))
        self._copy_state(span, state, back=True)

    @staticmethod
    def _copy_state(span: tuple[int, int, np.ndarray], state: dict[str, np.ndarray], back: bool) -> None:
        for column, array in enumerate(state.values(), c.STATE):
            kernels.copy_state(_BYTE, *span, column, array.itemsize, address(array), back)


def _step(settings: np.ndarray, i: int) -> int:
    return int(settings.item(i, c.STEP))


def _runs(owners: np.ndarray, stops: np.ndarray, settings: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Stretches of segments whose parameters have one rate and step count, each with its first parameter."""
    lasts = [len(owners) - 1]
    if len(owners) > 1:
        keys = settings[owners][:, (c.RATE, c.STEP)]
        lasts[:0] = np.flatnonzero((keys[1:] != keys[:-1]).any(axis=1)).tolist()
    first = start = 0
    for last in lasts:
        if stops.item(last) > start:
            yield owners.item(first), slice(start, stops.item(last))
        first, start = last + 1, stops.item(last)


class ByTensors(Updater):
    """Each tensor and its gradient travel to the rank that holds its state, and the new values back.

    Ranks take their tensors in waves, largest first, so that they work at the same time and hold few at once.
    """

    def _run(self, gradients: list[Shares], settings: np.ndarray, rate: float) -> None:
        mine = {}  # by parameter, this rank's share of its gradient
        for shares in gradients:
            self._sharer.hold(shares)
            mine.update({i: shares.share(k) for k, i in enumerate(shares.task.owners.tolist())})
        slices, queues = self._state.slices, defaultdict(list)
        for i in sorted(mine, key=lambda i: (self._size(i), i)):
            if slices[i].placement.layerwise or slices[i].world.size == 1:
                self._update(i, slices[i].values("update"), mine[i].copy(), settings, rate)
            else:
                queues[self._holder(i)].append(i)
        while wave := self._next_wave([queues[holder] for holder in sorted(queues)]):
            wholes = self._fetch(wave, mine)
            for i, (values, gradient) in wholes.items():
                self._update(i, values, gradient, settings, rate)
            self._deliver(wave, wholes)

    def _holder(self, i: int) -> int:
        assert self._state.holders
        return self._state.holders[i]

    def _next_wave(self, queues: list[list[int]]) -> list[int]:
        """From the end of each rank's queue, about as many elements as the largest tensor that is left has."""
        wave: list[int] = []
        limit = max([_WAVE_ELEMENTS, *(self._size(queue[-1]) for queue in queues if queue)])
        for queue in queues:
            elements = 0
            while queue and elements + self._size(queue[-1]) <= limit:
                elements += self._size(queue[-1])
                wave.append(queue.pop())
        return wave

    def _size(self, i: int) -> int:
        return math.prod(self._state.slices[i].placement.shape)

    def _fetch(self, wave: list[int], mine: dict[int, np.ndarray]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Collective over the world: the whole values and gradients of this rank's tensors."""
        world, sends, receives, wholes = self._state.world, [], [], {}
        for i in wave:
            slice, holder = self._state.slices[i], self._holder(i)
            placement, shares, values = slice.placement, slice.placement.shares(), slice.values("update")
            sources = placement.sources(holder) if placement.is_distributed else ()  # else it has them all
            sends.append((holder, mine[i].reshape(shares.slice_shape(world.rank))))
            sends += [(holder, values)] * (world.rank in sources)
            if world.rank == holder:
                gradient = allocation.empty(shares.shape, slice.dtype)
                values = allocation.empty(placement.shape, slice.dtype) if sources else values
                receives += [(rank, part(gradient, shares.box(rank))) for rank in range(world.size)]
                receives += [(rank, part(values, placement.box(rank))) for rank in sources]
                wholes[i] = values, gradient
        move(world, sends, receives)
        return wholes

    def _deliver(self, wave: list[int], wholes: dict[int, tuple[np.ndarray, np.ndarray]]) -> None:
        """Collective over the world: give every rank its slices of the new values."""
        world, sends, receives = self._state.world, [], []
        replicated: list[list[np.ndarray]] = [[] for _ in range(world.size)]  # by holder, which has updated its own
        for i in wave:
            slice, holder = self._state.slices[i], self._holder(i)
            if slice.placement.is_distributed:
                takers = range(world.size) if i in wholes else ()
                sends += [(rank, part(wholes[i][0], slice.placement.box(rank))) for rank in takers]
                receives.append((holder, slice.values("update")))
            else:
                replicated[holder].append(slice.values("update"))
        move(world, sends, receives)
        spread(world, replicated[world.rank], replicated)

    def _update(self, i: int, values: np.ndarray, gradient: np.ndarray, settings: np.ndarray, rate: float) -> None:
        """`gradient` is for this call alone."""
        if self.failure or not values.size:
            return
        clones, recipes = self._state.of(i), self._state.needs[i].recipes
        state = {slot: clones[slot].slice.materialize().reshape(recipe.shape) for slot, recipe in recipes.items()}
        master, gradient = state.pop("master", None), gradient.reshape(values.shape)
        rate, step = rate * settings.item(i, c.RATE), _step(settings, i)
        self.has_changed = True
        if master is None and settings[i, _ADJUSTMENTS].tolist() == _NONE:
            self._call(i, values.view(), gradient, state, rate, step)
            return
        segment = np.array([[values.size, i, address(values), 0 if master is None else address(master)]], np.int64)
        data, grad = (allocation.empty(values.shape, widened(values.dtype)) for _ in range(2))
        kernels.stage(
            values.dtype, 0, 1, segment, np.array([address(gradient)]), settings, address(data), address(grad)
        )
        if self._call(i, data.view(), grad, state, rate, step):
            kernels.commit(values.dtype, 0, 1, segment, address(data))
