"""Sums that begin during the last backward pass of a step, for replicas on several hosts.

They are a bet: a copy of each gradient leaves as soon as it is made, and the gradient itself stays as it is. The step
uses a sum only if no rank's gradient has changed since, and else makes it again. The bits are the same either way.
With a `Forecast`, the values that the step is expected to give travel back early too, on the same terms.
"""

import functools
import math
from collections import Counter, deque
from collections.abc import Callable

import numpy as np

from shardparam.base import allocation
from shardparam.base.dtypes import float64
from shardparam.comm.communicator import Communicator
from shardparam.comm.exchange import Exchange, Sum, Visit
from shardparam.comm.lanes import Job, Purpose, Work
from shardparam.comm.plan import Plan
from shardparam.gradients.buckets import Weighing
from shardparam.gradients.gradient import Gradient, Parts
from shardparam.kernels.table import Expected, Table
from shardparam.layout.layout import Layout
from shardparam.slices.comparison import hash_of

_BATCH_BYTES = 4 << 20  # the last batch cannot overlap anything, and each leaves the link idle for a moment
_CALL = "the sums of the gradients that left during backward"


# Given some gradients, their plan, and by segment where their sums lie and the values should go: how to make those.
Forecast = Callable[[list[Gradient], Plan, np.ndarray, np.ndarray], Visit]


class _Batch:
    """Gradients that leave together."""

    def __init__(self, world: Communicator, weighing: Weighing, gradients: list[Gradient]) -> None:
        self.gradients, self.weighing = gradients, weighing
        edges = [gradient.slice.placement.share_edges(world.rank) for gradient in gradients]
        self.plan = Plan(world.among(weighing.ranks), gradients[0].slice.dtype, edges)
        self.shares, self.out = self.plan.new_shares(self.plan.dtype)

    @functools.cached_property
    def values(self) -> Table:
        """Room for a forecast."""
        return Table.of([allocation.zeros(g.slice.shape, self.plan.dtype) for g in self.gradients], written=True)


class Order:
    """The batches for gradients that are expected in this order. Those of different `kinds` stay apart."""

    def __init__(self, world: Communicator, gradients: list[Gradient], kinds: dict[Gradient, int]) -> None:
        self.gradients, self.batches = gradients, list[_Batch]()
        filling: dict[tuple[Weighing, np.dtype, int], list[Gradient]] = {}
        sizes: Counter[object] = Counter()
        for gradient in gradients:
            slice = gradient.slice
            filling.setdefault(key := (Weighing.of(slice), slice.dtype, kinds[gradient]), []).append(gradient)
            sizes[key] += math.prod(slice.shape) * slice.dtype.itemsize
            if sizes[key] >= _BATCH_BYTES:
                self.batches.append(_Batch(world, key[0], filling.pop(key)))
                del sizes[key]
        self.batches += [_Batch(world, key[0], members) for key, members in filling.items()]
        self.places = {gradient: (batch, k) for batch in self.batches for k, gradient in enumerate(batch.gradients)}


def is_worth_sending(gradient: Gradient) -> bool:
    """The same on every rank."""
    placement, hosts = gradient.slice.placement, gradient.slice.world.transport.hosts
    return not (placement.layerwise or gradient.frozen) and _spans_hosts(placement.grid, hosts)


@functools.lru_cache(maxsize=256)
def _spans_hosts(grid: Layout, hosts: tuple[int, ...]) -> bool:
    return any(hosts[rank] != hosts[grid.replicas(rank)[0]] for rank in range(len(hosts)))


def _term(gradient: Gradient, samples: float) -> np.ndarray | Parts | None:
    """The array that a step would add for this rank, `None` for zeros, or the parts if it is neither."""
    offer = gradient.offer()
    if isinstance(offer, np.ndarray):
        return offer if samples else None
    return None if offer is not None and all(part is None for part in offer) else offer or Parts()


class EarlySums:
    """For one loop. Once the ranks have agreed on an order, each is bound to send all its batches, come what may."""

    def __init__(self, world: Communicator, gradients: list[Gradient], order: Order, forecast: Forecast | None) -> None:
        self._world, self._gradients, self._order, self._forecast = world, gradients, order, forecast
        self._lane, self._unsent = world.transport.lanes[Purpose.EARLY_SUMS], deque(order.batches)
        self.seen: dict[int, None] = {}  # the gradients that a library has made in the last pass, in their order
        self._copies: dict[Gradient, np.ndarray] = {}
        self._digests: dict[Gradient, int | None] = {}  # of what has left, or `None` for zeros
        self._unhook: list[Callable[[], object]] = []
        self._weights: np.ndarray | None = None  # by rank, once the first job is done
        self._last: Job | None = None
        world.transport.promises.add(self.abandon)

    def watch(self, samples: float, preview: Callable[[int, np.ndarray], np.ndarray]) -> None:
        """At the start of the last pass. `preview` gives a copy of what a gradient will be after the loop."""
        self._send_weight(samples)
        for i, gradient in enumerate(self._gradients):
            hook = functools.partial(self._on_gradient, i, preview)
            if is_worth_sending(gradient) and (unhook := gradient.when_made(hook)):
                self._unhook.append(unhook)

    def _on_gradient(self, i: int, preview: Callable[[int, np.ndarray], np.ndarray]) -> None:
        gradient = self._gradients[i]
        if isinstance(term := gradient.offer(), np.ndarray):
            self.seen[i] = None
            if gradient in self._order.places and gradient not in self._digests:
                self._copies[gradient] = preview(i, term)
                while self._unsent and all(member in self._copies for member in self._unsent[0].gradients):
                    self._send_next()

    def _send_weight(self, samples: float) -> None:
        world = self._world
        if self._weights is None and self._unsent:
            self._weights = np.where(np.arange(world.size) == world.rank, samples, 0.0)
            plan, table = Plan(world, float64, [range(world.size + 1)]), Table.of([self._weights.copy(), self._weights])
            total = Sum(table.at[:1], plan.mine(table.at[1:]), plan.nowhere, np.ones(world.size), 1.0)
            Exchange(plan, total, distribute=table.at[1:]).start(Purpose.EARLY_SUMS, _CALL, table)

    def _send_next(self) -> None:
        with self._world.operation:
            batch, arrays = self._unsent[0], []
            for gradient in batch.gradients:
                copy = self._copies.pop(gradient, None)
                self._digests[gradient] = None if copy is None else hash_of(copy)
                arrays.append(np.zeros(gradient.slice.shape, batch.plan.dtype) if copy is None else copy)
            table = Table(arrays, Expected([batch.plan.dtype] * len(arrays), batch.plan.edges[:, -1].tolist()))
            visit = None
            if self._forecast:
                visit = self._forecast(batch.gradients, batch.plan, batch.out, batch.plan.mine(batch.values.at))
            self._last = self._lane.start(_CALL, self._work(batch, table, visit), None)
            self._unsent.popleft()

    def _work(self, batch: _Batch, table: Table, visit: Visit | None) -> Work:
        total = Sum(table.at, batch.out, batch.plan.nowhere, *batch.weighing.factors(True, self._weights))
        yield from Exchange(batch.plan, total, visit, batch.values.at if visit else None).work(self._lane)

    def finish(self, samples: float) -> None:
        """After the loop: send what is left, as it now is."""
        self._send_weight(samples)
        while self._unsent:
            for gradient in self._unsent[0].gradients:
                self._copies.pop(gradient, None)
                if isinstance(term := _term(gradient, samples), np.ndarray):
                    self._copies[gradient] = term.copy()
            self._send_next()
        self.abandon()

    def abandon(self) -> None:
        """Send zeros for what is left."""
        self._world.transport.promises.discard(self.abandon)
        while self._unhook:
            self._unhook.pop()()
        if not self._world.transport.failure:
            self._send_weight(0.0)
            while self._unsent:
                self._send_next()

    def unchanged(self, samples: float) -> set[Gradient]:
        """The gradients that are what has left."""
        terms = ((gradient, _term(gradient, samples), sent) for gradient, sent in self._digests.items())
        return {g for g, term, sent in terms if (hash_of(term) if isinstance(term, np.ndarray) else term) == sent}

    def results(self, gradients: list[Gradient]) -> tuple[list[np.ndarray], list[np.ndarray] | None]:
        """Once all ranks have finished their loops: this rank's shares of some sums, and any forecast of the values."""
        assert self._last
        self._last.wait()
        places = [self._order.places[gradient] for gradient in gradients]
        values = [batch.values.arrays[k] for batch, k in places] if self._forecast else None
        return [batch.shares[k] for batch, k in places], values
