"""`Plan`: many flat tensors, each divided among the ranks of a group, moved in cache-sized rounds.

Every rank owns one share of each tensor. Shares are cut into segments, and a round moves one large segment of every
owner where it lies, or many small ones packed together. Tensors are given by address, one int64 each.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.comm.group import Group
from shardparam.comm.transport import Span
from shardparam.layout.boxes import cut

ROUND_BYTES = 2 << 20  # a round stays in the cache, ...
LEAST_MESSAGE_BYTES = 128 << 10  # ... unless that would make messages smaller than this, ...
MOST_ROUND_BYTES = 16 << 20  # ... and never outgrows its part of the scratch budget.
_BYTE = np.dtype(np.uint8)


def message_bytes(ranks: int) -> int:
    """The most that a rank sends to one peer in one round."""
    return max(64, min(max(ROUND_BYTES // ranks, LEAST_MESSAGE_BYTES), MOST_ROUND_BYTES // ranks) // 64 * 64)


def even_edges(size: int, ranks: int) -> list[int]:
    return [0, *(cut(size, ranks, rank).stop for rank in range(ranks))]


class Round(NamedTuple):
    first: int  # its segments
    last: int
    sizes: list[int]  # bytes by owner
    offsets: list[int] | None  # for a single segment, where each owner's part lies in the tensor


class Terms(NamedTuple):
    """One reduction over a plan. The first three hold an address for each segment of this rank's shares."""

    own: np.ndarray
    out: np.ndarray
    earlier: np.ndarray  # added to the result; 0 for none
    weights: np.ndarray  # by rank of the group
    divisor: float


class Plan:
    def __init__(self, group: Group, dtype: np.dtype, edges: Any, in_cache: bool = True) -> None:
        """`edges[t]` says where each owner's share of tensor `t` starts, in elements, and where the last stops.

        A plan that only broadcasts need not work `in_cache`, and moves longer segments.
        """
        from shardparam.comm import plan_kernels

        self._kernels, self.group, self.dtype = plan_kernels, group, dtype
        self._stride = message_bytes(group.size)
        self._others = [j for j in range(group.size) if j != group.rank]
        self._only_me, self._not_me = np.array([group.rank], np.int64), np.array(self._others, np.int64)
        edges = np.asarray(edges, np.int64).reshape(-1, group.size + 1) * dtype.itemsize
        shares = np.diff(edges)
        longest_segment = self._stride * (1 if in_cache else 16)
        pieces = -(-shares.max(axis=1) // longest_segment)
        tensors = np.repeat(np.arange(len(edges)), pieces)
        skipped = (np.arange(len(tensors)) - np.repeat(np.cumsum(pieces) - pieces, pieces))[:, None] * longest_segment
        sizes = np.clip(shares[tensors] - skipped, 0, longest_segment)
        # Small segments come first, in rounds that they cannot overfill. Each large one is a round.
        longest, small = sizes.max(axis=1), min(self._stride // 2, LEAST_MESSAGE_BYTES)
        order = np.argsort(longest > small, kind="stable")
        longest = longest[order]
        label = np.where(
            longest > small, -1 - np.arange(len(order)), (np.cumsum(longest) - longest) // (self._stride - small)
        )
        firsts = np.flatnonzero(np.concatenate([[len(order) > 0], label[1:] != label[:-1]]))
        lengths = np.diff(np.append(firsts, len(order)))
        self.tensors = tensors[order]  # by segment, as are the next
        self._offsets, self._sizes = (edges[tensors, :-1] + skipped)[order], sizes[order]
        self.starts = self._offsets[:, group.rank] // dtype.itemsize  # of this rank's part, in its tensor
        self.counts = self._sizes[:, group.rank] // dtype.itemsize
        self.packed = (np.cumsum(self.counts) - self.counts) * dtype.itemsize  # where it lies if all are packed
        self._packed_in_round = self.packed - np.repeat(self.packed[firsts], lengths)
        self._own_offsets = self.starts * dtype.itemsize
        self.nowhere = np.zeros(len(order), np.int64)
        totals = np.add.reduceat(self._sizes, firsts).tolist()
        self.rounds = [
            Round(first, first + length, total, offsets if length == 1 else None)
            for first, length, total, offsets in zip(
                firsts.tolist(), lengths.tolist(), totals, self._offsets[firsts].tolist()
            )
        ]

    def mine(self, at: np.ndarray) -> np.ndarray:
        """The addresses of this rank's segments of the tensors `at`."""
        return at[self.tensors] + self._own_offsets

    def _boxes(self) -> tuple[int, int, int]:
        """Scratch memory: an inbox and an outbox with a row per rank, and one more row."""
        rows = self._stride * self.group.size
        inbox = self.group.transport.scratch(2 * rows + self._stride)
        return inbox, inbox + rows, inbox + 2 * rows

    def passing(self) -> np.ndarray:
        """Addresses for this rank's segments that are good for one round."""
        return self._packed_in_round + self._boxes()[2]

    def _places(self, round: Round, at: np.ndarray, box: int) -> list[int]:
        """Where each owner's part of a round is sent from or received."""
        if round.offsets is None:
            return list(range(box, box + self._stride * self.group.size, self._stride))
        start = at.item(self.tensors.item(round.first))
        return [start + offset for offset in round.offsets]

    def _pack(self, round: Round, at: np.ndarray, owners: np.ndarray, box: int, unpack: bool = False) -> None:
        if round.offsets is None:
            part = slice(round.first, round.last)
            tables = self.tensors[part], self._offsets[part], self._sizes[part]
            self._kernels.pack(_BYTE, *tables, at, owners, box, self._stride, unpack)

    def _to_owners(self, round: Round, places: list[int]) -> list[Span]:
        return [(self.group.ranks[j], places[j], round.sizes[j]) for j in self._others if round.sizes[j]]

    def _collect(self, round: Round, at: np.ndarray) -> int:
        """Send each owner its part, and return the inbox that holds the others' parts of this rank's."""
        inbox, outbox, _ = self._boxes()
        if self._others:
            self._pack(round, at, self._not_me, outbox)
            size, ranks = round.sizes[self.group.rank], self.group.ranks
            receives = [(ranks[j], inbox + j * self._stride, size) for j in self._others if size]
            self.group.transport.exchange(self._to_owners(round, self._places(round, at, outbox)), receives)
        return inbox

    def reduce(self, round: Round, at: np.ndarray, terms: Terms) -> None:
        """Add all ranks' floats for this rank's part of a round."""
        self._kernels.add(
            self.dtype, round.first, round.last, self.counts, terms.own, terms.out, terms.earlier,
            self._collect(round, at), self._stride, self.group.rank, terms.weights, terms.divisor,
        )  # fmt: skip

    def terms_of(self, round: Round, flat: np.ndarray, at: np.ndarray) -> Iterator[np.ndarray]:
        """In a plan of the one tensor `flat`: every rank's values for this rank's part of a round."""
        inbox, start, count = self._collect(round, at), self.starts[round.first], self.counts[round.first]
        for j in range(self.group.size):
            if j == self.group.rank:
                yield flat[start : start + count]
            else:
                yield self.group.transport.scratch_array(inbox + j * self._stride, (count,), self.dtype)

    def share(self, round: Round, at: np.ndarray, root: int | None = None) -> None:
        """Give every rank each owner's part of a round, in place. A `root` already has them all."""
        if self._others and root != self.group.rank:
            box, me, ranks = self._boxes()[1], self.group.rank, self.group.ranks
            places, size = self._places(round, at, box), round.sizes[me]
            self._pack(round, at, self._only_me, box)
            sends = [(ranks[j], places[me], size) for j in self._others if size and j != root]
            self.group.transport.exchange(sends, self._to_owners(round, places))
            self._pack(round, at, self._not_me, box, unpack=True)

    def broadcast(self, at: np.ndarray, root: int) -> None:
        """In a plan from `broadcast_edges`: the root hands each owner its share, and the owners swap them."""
        box, me, transport = self._boxes()[1], self.group.rank, self.group.transport
        for round in self.rounds:
            places = self._places(round, at, box)
            if me == root:
                self._pack(round, at, self._not_me, box)
                transport.exchange(self._to_owners(round, places), [])
            elif round.sizes[me]:
                transport.exchange([], [(self.group.ranks[root], places[me], round.sizes[me])])
                self._pack(round, at, self._only_me, box, unpack=True)
            if self.group.size > 2:
                self.share(round, at, root)


def broadcast_edges(sizes: list[int], ranks: int, root: int) -> np.ndarray:
    """Even shares for all but the root, so that no rank sends more than the tensors' size."""
    owners_before = np.arange(ranks + 1) - (np.arange(ranks + 1) > root)
    whole, rest = np.divmod(np.array(sizes, np.int64)[:, None], ranks - 1)
    return whole * owners_before + np.minimum(rest, owners_before)
