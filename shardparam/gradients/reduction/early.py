"""`EarlySums`: gradients leave for other hosts while the backward pass still runs, and no rank waits for another.

It is a bet. Each reduction promises the next one's buckets, in the order in which the gradients were last made. A
gradient leaves once it has been made as often as last time. The next reduction uses a sum only if no rank's gradient
has changed since, and else makes it again. The bits are the same either way.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardparam.base.dtypes import float64
from shardparam.comm.communicator import Communicator
from shardparam.comm.exchange import Exchange, Sum
from shardparam.comm.lanes import Job, Purpose, Work
from shardparam.comm.plan import Plan
from shardparam.gradients.reduction.buckets import Bucket, PendingSum
from shardparam.gradients.reduction.reducer import Reducer
from shardparam.gradients.terms import EarlyShare
from shardparam.kernels.table import Table

_CALL = "the sums of the gradients that left during backward"
_UNWEIGHTED, _ABSENT = -1.0, -2.0  # in place of a rank's weight
_LONGEST_PAUSE = 1024


class _Bet:
    """The early sums for one reduction. A rank that enters is bound to send every bucket, come what may.

    Each rank first sends its weight, or that it stays out. If any stays out, no bucket travels.
    """

    def __init__(self, world: Communicator, buckets: list[Bucket]) -> None:
        self._world, self._buckets, self._lane = world, buckets, world.transport.lanes[Purpose.EARLY_SUMS]
        self._places = {i: (b, k) for b, bucket in enumerate(buckets) for k, i in enumerate(bucket.indices)}
        self._missing = [set(bucket.indices) for bucket in buckets]
        self._ready: dict[int, np.ndarray] = {}  # gradients that wait for the rest of their bucket
        self._jobs: list[Job] = []  # by bucket
        self._weights = np.zeros(world.size)  # by rank, once the first job is done
        self._spoiled: set[int] = set()
        self.weight: float | None = None
        self.has_entered = self.is_over = False

    def enter(self, weight: float | None) -> None:
        self.weight, self.has_entered = weight, True
        self._send_weight(_UNWEIGHTED if weight is None else weight)

    def _send_weight(self, mine: float) -> None:
        world = self._world
        term = np.where(np.arange(world.size) == world.rank, mine, 0.0)
        plan, table = Plan(world, float64, [range(world.size + 1)]), Table.of([term, self._weights])
        total = Sum(table.at[:1], plan.mine(table.at[1:]), plan.nowhere, np.ones(world.size), 1.0)
        Exchange(plan, total, distribute=table.at[1:]).start(Purpose.EARLY_SUMS, _CALL, table)

    def awaits(self, i: int) -> bool:
        return not self.is_over and i in self._places and i in self._missing[self._places[i][0]]

    def awaited(self) -> list[int]:
        return [i for missing in self._missing for i in missing]

    def put(self, i: int, term: np.ndarray | None) -> None:
        """Takes an awaited gradient, or `None` for zeros, and sends the buckets that are next and full."""
        self._missing[self._places[i][0]].remove(i)
        if term is not None:
            self._ready[i] = term
        while len(self._jobs) < len(self._buckets) and not self._missing[len(self._jobs)]:
            bucket = self._buckets[len(self._jobs)]
            terms = [self._ready.pop(i, None) for i in bucket.indices]
            self._jobs.append(self._lane.start(_CALL, self._sum(bucket, terms), None))

    def _sum(self, bucket: Bucket, terms: list[np.ndarray | None]) -> Work:
        weights = self._weights
        if (weights == _ABSENT).any() or 0 < (weights == _UNWEIGHTED).sum() < len(weights):
            return
        sizes, dtype = bucket.expected.sizes.tolist(), bucket.plan.dtype
        arrays = [np.zeros(size, dtype) if term is None else term for term, size in zip(terms, sizes)]
        pending = PendingSum(bucket, arrays, bucket.factors(None if self.weight is None else weights))
        yield from pending.exchange(bucket.room.at).work(self._lane)

    def spoil(self, i: int) -> None:
        """A gradient is no longer what has left, or may not be."""
        if i in self._places and not self.awaits(i):
            self._spoiled.add(i)

    @property
    def is_mostly_sound(self) -> bool:
        return 2 * len(self._spoiled) <= len(self._places)

    def end(self) -> None:
        """Keeps this rank's promise: stays out, or sends zeros for what is left."""
        if self.has_entered:
            for i in self.awaited():
                self.put(i, None)
                self._spoiled.add(i)
        else:
            self._send_weight(_ABSENT)
        self.is_over = True

    def share(self, i: int) -> EarlyShare | None:
        if not (self.is_over and self.has_entered) or i not in self._places or i in self._spoiled:
            return None
        return EarlyShare(self.weight, functools.partial(self._await_share, *self._places[i]))

    def _await_share(self, b: int, k: int) -> np.ndarray:
        self._jobs[b].wait()
        return self._buckets[b].room.shares[k]


class Wish(NamedTuple):
    """What some ranks want of the next bet."""

    order: list[int]  # in which the first of them has made its gradients
    is_worth_it: bool  # on all of them

    def combine(self, other: Wish) -> Wish:
        return Wish(self.order or other.order, self.is_worth_it and other.is_worth_it)


class EarlySums:
    """Opens and closes the bets for the gradients of a reducer over the world, by their numbers there."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer, self._world = reducer, reducer.group
        self._lane = self._world.transport.lanes[Purpose.EARLY_SUMS]
        self._is_far = [self._world.among(slice.replicas).overlaps for slice in reducer.slices]
        self._counts, self._last_counts = Counter[int](), Counter[int]()  # how often each was made, in their order
        self._order: list[int] = []
        self._buckets: list[Bucket] = []
        self._open: _Bet | None = None
        self._stays_out = False  # of the open one
        self._closed: _Bet | None = None  # whose sums the present gradients may use
        self._rival: object = None  # another model's promise, which held the lane last time
        self._pause = self._pause_left = 0
        self.last_weight: float | None = None

    def note_made(
        self, i: int, weight: float | None, term: Callable[[], np.ndarray | None], may_enter: Callable[[], bool]
    ) -> None:
        """In the backward pass: a gradient has been made or added to. `term` gives what the reduction would add.

        A rank `may_enter` a bet only if nothing refers to the last one's sums any more, which are overwritten.
        """
        self.spoil(i)
        if not self._is_far[i]:
            return
        self._counts[i] = self._counts.pop(i, 0) + 1
        bet = self._open
        if not (bet and bet.awaits(i) and self._counts[i] >= self._last_counts[i]) or self._stays_out:
            return
        if not bet.has_entered and (weight == 0 or not may_enter()):  # without samples, a gradient may be NaN
            self._stays_out = True
        elif (array := term()) is not None:
            with self._world.operation:
                if not bet.has_entered:
                    self._closed = None
                    bet.enter(weight)
                bet.put(i, array)

    def spoil(self, i: int) -> None:
        """The program has changed a gradient, or has been given the means to."""
        for bet in self._open, self._closed:
            if bet:
                bet.spoil(i)

    def share(self, i: int) -> EarlyShare | None:
        return self._closed.share(i) if self._closed else None

    @property
    def has_entered(self) -> bool:
        return bool(self._open and self._open.has_entered and not self._open.is_over)

    def wish(self, weight: float | None) -> Wish:
        """For the reduction that is about to begin. Losses in a row give pauses of 0, 4, 16 and so on."""
        bet, pause = self._open, self._pause_left
        if bet and self.has_entered and not (bet.is_mostly_sound and bet.weight == weight):
            pause = self._pause
        return Wish(list(self._counts), not pause)

    def close_bet(self, wish: Wish, weight: float | None, terms: Callable[[int], np.ndarray | None]) -> None:
        """Collective over the world, once the ranks have agreed on `wish`: ends the open bet, and promises the next.

        What has not left yet leaves now, as `terms` gives it.
        """
        self._pause_left = max(0, self._pause_left - 1)
        if (bet := self._open) and not bet.is_over:
            if bet.has_entered:
                self._learn(bet.is_mostly_sound and bet.weight == weight)
                for i in bet.awaited():
                    bet.put(i, terms(i))
                self._closed = bet
            self._lane.keep_promise()
        self._open, self._stays_out, self.last_weight = None, False, weight
        self._counts, self._last_counts = Counter(), self._counts
        if self._lane.promised is self._rival:  # that model has had no reduction between two of ours
            self._lane.keep_promise()
        self._rival = self._lane.promised
        if wish.order and wish.is_worth_it and not self._rival:
            self._promise(wish.order)

    def _learn(self, has_won: bool) -> None:
        self._pause_left = 0 if has_won else self._pause
        self._pause = 0 if has_won else min(_LONGEST_PAUSE, max(4, 4 * self._pause))

    def _promise(self, order: list[int]) -> None:
        if order != self._order:
            keys = ((i, self._reducer.key_of(i, is_early=True)) for i in order)
            self._order, self._buckets = order, self._reducer.buckets(keys)
        self._open = _Bet(self._world, self._buckets)
        self._lane.promise(self._open.end)
