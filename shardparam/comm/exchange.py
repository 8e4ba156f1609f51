"""`Exchange`: one run of a plan, which may sum, call back and distribute.

In each round a rank gets the values of its own segments, calls back while they are in the cache, and distributes the
result. Tensors are given by address, one int64 each, and their owner keeps them alive.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.addresses import address
from shardparam.comm.lanes import Job, Lane, Purpose, Span, Work
from shardparam.comm.plan import Plan, Round
from shardparam.comm.rounds import count_slots, run_rounds
from shardparam.comm.route import OWN, Inward
lazy from shardparam.comm import exchange_kernels

_BYTE = np.dtype(np.uint8)
_NOWHERE = np.zeros(1, np.int64)
Visit = Callable[[int, int], object]  # called with a round's first segment, and the one after its last


class Sum(NamedTuple):
    """`out = sum(weights[j] * rank j's floats) / divisor + earlier`, for each of this rank's segments."""

    at: np.ndarray  # this rank's terms, by tensor
    out: np.ndarray  # by segment
    earlier: np.ndarray  # by segment; 0 for none
    weights: np.ndarray  # by rank of the group
    divisor: float
    senders: range | None = None  # if only these ranks have terms. The sum is then a part of one, and stays wide


class Fold(NamedTuple):
    """For a plan of one tensor: the ranks' values, combined by a function whose order does not matter."""

    flat: np.ndarray
    ufunc: np.ufunc
    out: np.ndarray  # this rank's share


class FromRoot(NamedTuple):
    """The root hands each owner its segments. For a plan from `broadcast_edges`."""

    root: int


class Exchange:
    """One run of a plan, which is collective over its group once the ranks have agreed on the call."""

    def __init__(
        self,
        plan: Plan,
        get: Sum | Fold | FromRoot | None = None,
        visit: Visit | None = None,
        distribute: np.ndarray | None = None,
    ) -> None:
        """`distribute` holds the addresses of the tensors in which every rank is to get every owner's segments."""
        self._plan, self._get, self._visit, self._targets = plan, get, visit, distribute
        group = plan.group
        self._ranks, self._me, self._root = group.ranks, group.rank, get.root if isinstance(get, FromRoot) else None
        self._outward = group.outward(self._root) if distribute is not None and group.size > 1 else []
        self._inward: Inward | None = None
        stages, rows = len(self._outward), group.size
        if isinstance(get, Sum):
            self._sources, self._width = get.at, 2 if plan.dtype.itemsize == 2 else 1  # partial sums are float32
            self._inward = group.inward(get.senders or range(group.size), self._width)
        elif isinstance(get, Fold):
            self._sources, self._width = np.array([address(get.flat)]), 1
            self._inward = group.inward(range(group.size), 1)
        if self._inward:
            self._own = plan.mine(self._sources)
            stages, rows = stages + 1 + self._inward.has_relays, rows + self._inward.rows
        self._slots, self._slot_bytes = count_slots(group, stages, plan.stride), rows * plan.stride

    @staticmethod
    def passing(plan: Plan) -> np.ndarray:
        """Addresses for this rank's segments, for a sum that a visit uses up. Each round overwrites the last."""
        return plan.packed_in_round + plan.group.transport.passing_row(plan.stride)

    def finish(self) -> None:
        """Run it in line."""
        transport = self._plan.group.transport
        transport.run(self.work(transport.in_line))

    def start(self, purpose: Purpose, call: str, kept: Any) -> Job:
        """Run it in the background. `kept` holds the memory that it uses."""
        lane = self._plan.group.transport.lanes[purpose]
        return lane.start(call, self.work(lane), kept)

    def work(self, lane: Lane) -> Work:
        rounds = self._plan.rounds
        return run_rounds(lane, rounds, self._round, max(1, min(self._slots, len(rounds))), self._slot_bytes)

    def _round(self, round: Round, lane: Lane, box: int) -> Work:
        """`box` has a row for each owner's part, where that must be packed, and then the inbox."""
        plan, inward, targets = self._plan, self._inward, self._targets
        if inward:
            inbox, places = box + plan.stride * len(self._ranks), self._places(round, self._sources, box)
            self._pack(round, self._sources, plan.not_me, box)
            first = inward.first
            yield lane.post(self._spans(first.sends, round, places), self._in_rows(first.receives, round, inbox, 1))
            if inward.has_relays:
                for owner, terms, row in inward.partials:
                    self._relay(terms, lane, inbox, places[owner], inbox + row * plan.stride, round.sizes[owner])
                yield lane.post(*(self._in_rows(side, round, inbox, self._width) for side in inward.second))
            self._total(round, inward.terms, lane, inbox)
        if self._visit:
            self._visit(round.first, round.last)
        if self._outward and targets is not None:
            places, is_root = self._places(round, targets, box), self._root == self._me
            if is_root or self._root is None:
                self._pack(round, targets, plan.everyone if is_root else plan.only_me, box)
            for sends, receives in self._outward:
                yield lane.post(self._spans(sends, round, places), self._spans(receives, round, places))
            if not is_root:
                self._pack(round, targets, plan.not_me if self._root is None else plan.everyone, box, unpack=True)

    def _total(self, round: Round, terms: np.ndarray, lane: Lane, inbox: int) -> None:
        plan, get = self._plan, self._get
        if isinstance(get, Sum):
            exchange_kernels.add(
                plan.dtype,
                round.first,
                round.last,
                plan.counts,
                self._own,
                get.out,
                get.earlier,
                inbox,
                plan.stride,
                terms,
                get.weights,
                get.divisor,
                get.senders is not None,
            )
        elif isinstance(get, Fold):
            start = plan.starts.item(round.first) - plan.edges.item(0, self._me)
            out = get.out[start : start + plan.counts.item(round.first)]
            self._fold(get, terms, lane, inbox, self._own.item(round.first), out)

    def _relay(self, terms: np.ndarray, lane: Lane, inbox: int, own: int, out: int, nbytes: int) -> None:
        plan, get = self._plan, self._get
        count = nbytes // plan.dtype.itemsize
        if isinstance(get, Sum):
            counts, owns, outs = np.array([[count], [own], [out]])
            exchange_kernels.add(
                plan.dtype, 0, 1, counts, owns, outs, _NOWHERE, inbox, plan.stride, terms, get.weights, 1.0, True
            )
        elif isinstance(get, Fold):
            self._fold(get, terms, lane, inbox, own, lane.scratch_array(out, (count,), plan.dtype))

    @np.errstate(all="ignore")
    def _fold(self, fold: Fold, terms: np.ndarray, lane: Lane, inbox: int, own: int, out: np.ndarray) -> None:
        mine = fold.flat[(own - address(fold.flat)) // out.itemsize :][: len(out)]
        first, *rest = (
            mine if row == OWN else lane.scratch_array(inbox + row * self._plan.stride, out.shape, out.dtype)
            for row in terms[:, 0].tolist()
        )
        np.copyto(out, first)
        for term in rest:
            fold.ufunc(out, term, out=out)

    def _places(self, round: Round, at: np.ndarray, box: int) -> list[int]:
        """Where each owner's part of a round is sent from or received."""
        plan = self._plan
        if round.offsets is None:
            return list(range(box, box + plan.stride * len(self._ranks), plan.stride))
        start = at.item(plan.tensors.item(round.first))
        return [start + offset for offset in round.offsets]

    def _spans(self, messages: list[tuple[int, int, int]], round: Round, places: list[int]) -> list[Span]:
        ranks, sizes = self._ranks, round.sizes
        return [(ranks[peer], places[owner], sizes[owner]) for peer, owner, _ in messages if sizes[owner]]

    def _in_rows(self, messages: list[tuple[int, int, int]], round: Round, inbox: int, width: int) -> list[Span]:
        ranks, sizes, stride = self._ranks, round.sizes, self._plan.stride
        return [(ranks[peer], inbox + row * stride, sizes[k] * width) for peer, k, row in messages if sizes[k]]

    def _pack(self, round: Round, at: np.ndarray, owners: np.ndarray, box: int, unpack: bool = False) -> None:
        if round.offsets is None and len(owners):
            plan = self._plan
            exchange_kernels.pack(_BYTE, round.first, round.last, *plan.segments, at, owners, box, plan.stride, unpack)
