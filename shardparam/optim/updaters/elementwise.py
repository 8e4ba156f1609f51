"""`Elementwise`: a rule in Python that treats each element by itself, applied to runs of elements."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.addresses import address
from shardparam.base.dtypes import widened
from shardparam.optim.state import State
from shardparam.optim.updaters import columns as c
from shardparam.optim.updaters import kernels
from shardparam.optim.updaters.segments import Segments
from shardparam.optim.updaters.updater import Update, Updater

_BYTE = np.dtype(np.uint8)


class Elementwise(Updater):
    """Lays a round's segments end to end in scratch memory, so that thousands of small tensors take one call.

    A parameter's scalar state is the same on all ranks. Each call gets a copy, and it advances once, at the end.
    """

    def __init__(self, rule: Any, title: str, state: State) -> None:
        super().__init__(rule, title, state)
        self._rooms: dict[int, np.ndarray] = {}
        self._classes = np.zeros(len(state.slices))  # parameters of one class have equal scalar state

    def _run(self, updates: list[Update], settings: np.ndarray, rate: float) -> None:
        alike = self._classify(updates, settings)
        for update in updates:
            visit = functools.partial(self._update, update.segments, settings, rate)
            update.apply(functools.partial(functools.partial, visit), on_threads=False)
        for members in alike:
            self._advance_scalars(members, settings, rate)

    def _classify(self, updates: list[Update], settings: np.ndarray) -> list[list[int]]:
        """The parameters that have scalar state, in classes whose state, rate and count of steps are equal."""
        state, classes = self._state, dict[Any, list[int]]()
        if state.has_scalars:
            for i in sorted({i for update in updates for i in update.segments.owners.tolist()}):
                scalars = [array.tobytes() for array in state.scalars(i).values()]
                classes.setdefault((settings.item(i, c.RATE), settings.item(i, c.STEP), *scalars), []).append(i)
        for number, members in enumerate(classes.values()):
            self._classes[members] = number
        return list(classes.values())

    def _copied_scalars(self, i: int) -> dict[str, np.ndarray]:
        return {slot: array.copy() for slot, array in self._state.scalars(i).items()}

    def _advance_scalars(self, members: list[int], settings: np.ndarray, rate: float) -> None:
        """By an update of one made-up element, since a rank may have no share of a parameter."""
        first, need = members[0], self._state.needs[members[0]]
        dtype, scalars = widened(self._state.slices[first].dtype), self._copied_scalars(first)
        state = {slot: np.ones(1, recipe.dtype) for slot, recipe in need.recipes.items() if slot != "master"}
        if not self.failure and self._call(
            first, np.ones(1, dtype), np.ones(1, dtype), state | scalars, settings, rate
        ):
            for i in members:
                for slot, array in self._state.scalars(i).items():
                    array[...] = scalars[slot]

    def _room(self, number: int, count: int, dtype: np.dtype) -> np.ndarray:
        if len(self._rooms.get(number, ())) < count * dtype.itemsize:
            self._rooms[number] = allocation.zeros((count * dtype.itemsize,), _BYTE)
        return np.ndarray((count,), dtype, self._rooms[number])

    def _update(self, segments: Segments, settings: np.ndarray, rate: float, sums: np.ndarray, a: int, b: int) -> None:
        rows, dtype, span = segments.table[a:b], segments.plan.dtype, (a, b, segments.table)
        stops = np.cumsum(rows[:, c.COUNT])
        if self.failure or not (count := stops.item(-1)):
            return
        slots = [item for item in self._state.needs[rows.item(0, c.PARAMETER)].recipes.items() if item[0] != "master"]
        data, grad = self._room(0, count, widened(dtype)), self._room(1, count, widened(dtype))
        state = {slot: self._room(2 + k, count, recipe.dtype) for k, (slot, recipe) in enumerate(slots)}
        kernels.stage(dtype, *span, sums, settings, address(data), address(grad))
        _copy_state(span, state, back=False)
        for i, run in self._runs(rows[:, c.PARAMETER], stops, settings):
            arrays = {slot: array[run] for slot, array in state.items()} | self._copied_scalars(i)
            if not self._call(i, data[run], grad[run], arrays, settings, rate):
                return
        self.has_changed = True
        kernels.commit(dtype, *span, address(data))
        _copy_state(span, state, back=True)

    def _runs(self, owners: np.ndarray, stops: np.ndarray, settings: np.ndarray) -> Iterator[tuple[int, slice]]:
        """Stretches of segments whose parameters can share a call, each with its first parameter."""
        lasts = [len(owners) - 1]
        if len(owners) > 1:
            keys = np.stack([settings[owners, c.RATE], settings[owners, c.STEP], self._classes[owners]], axis=1)
            lasts[:0] = np.flatnonzero((keys[1:] != keys[:-1]).any(axis=1)).tolist()
        first = start = 0
        for last in lasts:
            if stops.item(last) > start:
                yield owners.item(first), slice(start, stops.item(last))
            first, start = last + 1, stops.item(last)


def _copy_state(span: tuple[int, int, np.ndarray], state: dict[str, np.ndarray], back: bool) -> None:
    for column, array in enumerate(state.values(), c.STATE):
        kernels.copy_state(_BYTE, *span, column, array.itemsize, address(array), back)
