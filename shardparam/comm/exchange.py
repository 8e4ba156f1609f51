"""`Exchange`: the one loop over a plan's rounds.

In each round a rank gets the values of its own segments, calls back while they are in the cache, and distributes the
result. Tensors are given by address, one int64 each, and their owner keeps them alive.
"""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from shardparam.comm.plan import Plan, Round
from shardparam.comm.transport import Span

_BYTE = np.dtype(np.uint8)
Visit = Callable[[int, int], object]  # called with a round's first segment, and the one after its last


@functools.cache
def _kernels() -> ModuleType:
    """On first use, since they load Numba."""
    from shardparam.comm import exchange_kernels

    return exchange_kernels


class Sum(NamedTuple):
    """`out = sum(weights[j] * rank j's floats) / divisor + earlier`, for each of this rank's segments."""

    at: np.ndarray  # this rank's terms, by tensor
    out: np.ndarray  # by segment
    earlier: np.ndarray  # by segment; 0 for none
    weights: np.ndarray  # by rank of the group
    divisor: float


class Fold(NamedTuple):
    """For a plan of one tensor: `combine(start, terms)` is given every rank's values for a segment, in rank order."""

    at: np.ndarray
    flat: np.ndarray  # the array that lies there
    combine: Callable[[int, list[np.ndarray]], object]


class FromRoot(NamedTuple):
    """The root hands each owner its segments. For a plan from `broadcast_edges`."""

    root: int


class Exchange:
    """One run of a plan, which is collective over its group once the ranks have agreed on the call.

    It may be taken a round at a time with `advance`. Scratch memory is used only within a round, so other
    collectives can run in between.
    """

    def __init__(
        self, plan: Plan, get: Sum | Fold | FromRoot | None = None, visit: Visit | None = None,
        distribute: np.ndarray | None = None,
    ) -> None:  # fmt: skip
        """`distribute` holds the addresses of the tensors in which every rank is to get every owner's segments."""
        self._plan, self._get, self._visit, self._targets = plan, get, visit, distribute
        self._ranks, self._me, self._transport = plan.group.ranks, plan.group.rank, plan.group.transport
        self._own = plan.mine(get.at) if isinstance(get, Sum) else None
        self._rounds: Iterator[Round] = iter(plan.rounds)

    @staticmethod
    def passing(plan: Plan) -> np.ndarray:
        """Addresses for this rank's segments that are good for one round, for a sum that a visit uses up.

        They hold until the next collective, so an exchange that uses them must run without a break.
        """
        return plan.packed_in_round + _boxes(plan)[2]

    def advance(self) -> bool:
        """Run the next round. Returns false if there was none."""
        round, get = next(self._rounds, None), self._get
        if round is None:
            return False
        inbox, outbox, _ = _boxes(self._plan)
        if isinstance(get, Sum):
            self._collect(round, get.at, inbox, outbox)
            self._add(round, get, inbox)
        elif isinstance(get, Fold):
            self._collect(round, get.at, inbox, outbox)
            self._fold(round, get, inbox)
        elif get:
            self._hand_out(round, get.root, outbox)
        if self._visit:
            self._visit(round.first, round.last)
        if self._targets is not None and self._plan.others:
            self._distribute(round, self._targets, outbox, get.root if isinstance(get, FromRoot) else None)
        return True

    def finish(self) -> None:
        """Run the rounds that are left."""
        while self.advance():
            pass

    def _collect(self, round: Round, at: np.ndarray, inbox: int, outbox: int) -> None:
        """Send each owner its part, and receive the others' parts of this rank's in the inbox."""
        plan, size = self._plan, round.sizes[self._me]
        if plan.others:
            self._pack(round, at, plan.not_me, outbox)
            receives = [(self._ranks[j], inbox + j * plan.stride, size) for j in plan.others if size]
            self._transport.exchange(self._with_owners(round, self._places(round, at, outbox)), receives)

    def _add(self, round: Round, total: Sum, inbox: int) -> None:
        plan = self._plan
        _kernels().add(
            plan.dtype, round.first, round.last, plan.counts, self._own, total.out, total.earlier, inbox, plan.stride,
            self._me, total.weights, total.divisor,
        )  # fmt: skip

    def _fold(self, round: Round, fold: Fold, inbox: int) -> None:
        plan = self._plan
        start, count = plan.starts.item(round.first), plan.counts.item(round.first)
        terms = [self._transport.scratch_array(inbox + j * plan.stride, (count,), plan.dtype) for j in plan.others]
        terms.insert(self._me, fold.flat[start : start + count])
        fold.combine(start, terms)

    def _hand_out(self, round: Round, root: int, box: int) -> None:
        at, me = self._targets, self._me
        assert at is not None
        places = self._places(round, at, box)
        if me == root:
            self._pack(round, at, self._plan.not_me, box)
            self._transport.exchange(self._with_owners(round, places), [])
        elif round.sizes[me]:
            self._transport.exchange([], [(self._ranks[root], places[me], round.sizes[me])])
            self._pack(round, at, self._plan.only_me, box, unpack=True)

    def _distribute(self, round: Round, at: np.ndarray, box: int, root: int | None) -> None:
        """Give every rank each owner's part, in place. A `root` has them all, and with it one other rank has too."""
        plan, me = self._plan, self._me
        if root is None or (root != me and len(plan.others) > 1):
            places, size = self._places(round, at, box), round.sizes[me]
            self._pack(round, at, plan.only_me, box)
            sends = [(self._ranks[j], places[me], size) for j in plan.others if size and j != root]
            self._transport.exchange(sends, self._with_owners(round, places))
            self._pack(round, at, plan.not_me, box, unpack=True)

    def _places(self, round: Round, at: np.ndarray, box: int) -> list[int]:
        """Where each owner's part of a round is sent from or received."""
        plan = self._plan
        if round.offsets is None:
            return list(range(box, box + plan.stride * len(self._ranks), plan.stride))
        start = at.item(plan.tensors.item(round.first))
        return [start + offset for offset in round.offsets]

    def _with_owners(self, round: Round, places: list[int]) -> list[Span]:
        return [(self._ranks[j], places[j], round.sizes[j]) for j in self._plan.others if round.sizes[j]]

    def _pack(self, round: Round, at: np.ndarray, owners: np.ndarray, box: int, unpack: bool = False) -> None:
        if round.offsets is None:
            plan = self._plan
            _kernels().pack(_BYTE, round.first, round.last, *plan.segments, at, owners, box, plan.stride, unpack)


def _boxes(plan: Plan) -> tuple[int, int, int]:
    """Scratch memory: an inbox and an outbox with a row per rank, and one more row."""
    rows = plan.stride * plan.group.size
    inbox = plan.group.transport.scratch(2 * rows + plan.stride)
    return inbox, inbox + rows, inbox + 2 * rows
