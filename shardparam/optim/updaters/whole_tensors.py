"""`WholeTensors`: a rule in Python that needs each tensor whole, applied on the rank that holds its state."""

import math
from collections import defaultdict

import numpy as np

from shardparam.base import allocation
from shardparam.base.addresses import address
from shardparam.base.dtypes import widened
from shardparam.comm.views import move, spread
from shardparam.layout.boxes import view_of
from shardparam.optim.updaters import columns as c
from shardparam.optim.updaters import kernels
from shardparam.optim.updaters.updater import Update, Updater

_ADJUSTMENTS, _NONE = [c.L1, c.L2, c.LOW, c.HIGH, c.SCALE], [0, 0, -np.inf, np.inf, 1]  # of a gradient
_WAVE_ELEMENTS = 1 << 20  # a rank takes up to so many elements of smaller whole tensors at a time


class WholeTensors(Updater):
    """Sends each tensor and its gradient to the rank that holds its state, and the new values back.

    Ranks take their tensors in waves, largest first, so that they work at the same time and hold few at once.
    """

    def _run(self, updates: list[Update], settings: np.ndarray, rate: float) -> None:
        mine: dict[int, np.ndarray] = {}  # by parameter, this rank's share of its gradient
        for update in updates:
            mine.update(zip(update.segments.owners.tolist(), update.held().shares))
        slices, queues = self._state.slices, defaultdict(list)
        for i in sorted(mine, key=lambda i: (self._size(i), i)):
            if not slices[i].placement.is_averaged or slices[i].world.size == 1:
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
            if world.rank in sources:
                sends.append((holder, values))
            if world.rank == holder:
                gradient = allocation.empty(shares.shape, slice.dtype)
                values = allocation.empty(placement.shape, slice.dtype) if sources else values
                receives += [(rank, view_of(gradient, shares.box(rank))) for rank in range(world.size)]
                receives += [(rank, view_of(values, placement.box(rank))) for rank in sources]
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
                sends += [(rank, view_of(wholes[i][0], slice.placement.box(rank))) for rank in takers]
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
        self.has_changed = True
        if master is None and settings[i, _ADJUSTMENTS].tolist() == _NONE:
            self._call(i, values.view(), gradient, state, settings, rate)
            return
        segment = np.array([[values.size, i, address(values), 0 if master is None else address(master)]], np.int64)
        data, grad = (allocation.empty(values.shape, widened(values.dtype)) for _ in range(2))
        kernels.stage(
            values.dtype, 0, 1, segment, np.array([address(gradient)]), settings, address(data), address(grad)
        )
        if self._call(i, data.view(), grad, state, settings, rate):
            kernels.commit(values.dtype, 0, 1, segment, address(data))
