"""`Plan`: many flat tensors, each divided among the ranks of a group, and cut into cache-sized rounds.

Every rank owns one share of each tensor. Shares are cut into segments, and a round holds one large segment of every
owner, which travels from where it lies, or many small ones, which are packed together. An `Exchange` runs a plan.
"""

from typing import Any, NamedTuple

import numpy as np

from shardparam.base import allocation
from shardparam.base.addresses import address
from shardparam.comm.group import Group

ROUND_BYTES = 2 << 20  # a round stays in the cache, ...
LEAST_MESSAGE_BYTES = 128 << 10  # ... unless that would make messages smaller than this, ...
MOST_ROUND_BYTES = 16 << 20  # ... and never outgrows its part of the scratch budget.
SHORT_ROUND_BYTES = 512 << 10  # for when a call check must pass on the same link, behind the rounds under way
_UNCACHED_MESSAGES = 16  # how many messages' worth a segment holds where nothing is computed on it


def message_bytes(ranks: int, round_bytes: int = ROUND_BYTES) -> int:
    """The most that a rank sends to one peer in one round."""
    return max(64, min(max(round_bytes // ranks, LEAST_MESSAGE_BYTES), MOST_ROUND_BYTES // ranks) // 64 * 64)


class Round(NamedTuple):
    """The segments that travel at one time."""

    first: int  # its segments
    last: int
    sizes: list[int]  # bytes by owner
    offsets: list[int] | None  # for a single segment, where each owner's part lies in the tensor


class Segments(NamedTuple):
    """A row for each segment. The last two have a column for each owner, in bytes."""

    tensors: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray


def _cut_shares(edges: np.ndarray, longest: int) -> Segments:
    """Cut each tensor's shares, which lie between its `edges`, into equally many segments of at most `longest`."""
    shares = np.diff(edges)
    counts = -(-shares.max(axis=1) // longest)
    tensors = np.repeat(np.arange(len(edges)), counts)
    number_in_tensor = np.arange(len(tensors)) - np.repeat(np.cumsum(counts) - counts, counts)
    skipped = number_in_tensor[:, None] * longest
    return Segments(tensors, edges[tensors, :-1] + skipped, np.clip(shares[tensors] - skipped, 0, longest))


def _deal_into_rounds(segments: Segments, room: int) -> tuple[Segments, np.ndarray]:
    """The segments in the order of their rounds, small ones first, and the first segment of each round."""
    longest, small = segments.sizes.max(axis=1), min(room // 2, LEAST_MESSAGE_BYTES)
    order = np.argsort(longest > small, kind="stable")
    longest = longest[order]
    # A small segment joins the round in whose stretch it would start. That leaves room for it to end there too.
    packed_into = (np.cumsum(longest) - longest) // (room - small)
    labels = np.where(longest > small, -1 - np.arange(len(order)), packed_into)
    starts_a_round = np.concatenate([[len(order) > 0], labels[1:] != labels[:-1]])
    return Segments(*(column[order] for column in segments)), np.flatnonzero(starts_a_round)


class Plan:
    """Says which bytes of which tensor each rank owns in each round."""

    def __init__(
        self, group: Group, dtype: np.dtype, edges: Any, in_cache: bool = True, round_bytes: int = ROUND_BYTES
    ) -> None:
        """`edges[t]` says where each owner's share of tensor `t` starts, in elements, and where the last stops.

        A plan that only broadcasts need not work `in_cache`, and moves longer segments.
        """
        self.group, self.dtype, room = group, dtype, message_bytes(group.size, round_bytes)
        self.edges = np.asarray(edges, np.int64).reshape(-1, group.size + 1)
        self.everyone = np.arange(group.size)
        self.only_me, self.not_me = np.array([group.rank]), np.delete(self.everyone, group.rank)
        cut = _cut_shares(self.edges * dtype.itemsize, room * (1 if in_cache else _UNCACHED_MESSAGES))
        self.segments, firsts = _deal_into_rounds(cut, room)
        self.tensors, offsets, sizes = self.segments
        lengths = np.diff(np.append(firsts, len(sizes)))
        totals = np.add.reduceat(sizes, firsts)
        self.stride = min(room, -(-int(totals.max(initial=1)) // 64) * 64)  # of the rows of scratch memory
        self.rounds = [
            Round(first, first + length, total, places if length == 1 else None)
            for first, length, total, places in zip(
                firsts.tolist(), lengths.tolist(), totals.tolist(), offsets[firsts].tolist()
            )
        ]
        # By segment, this rank's part: its first element in the tensor, its length, and its place in a packed round.
        self._offsets, mine = offsets[:, group.rank].copy(), sizes[:, group.rank]
        self.starts, self.counts = self._offsets // dtype.itemsize, mine // dtype.itemsize
        self.elements = int(self.counts.sum())
        packed = np.cumsum(mine) - mine
        self.packed_in_round = packed - np.repeat(packed[firsts], lengths)
        self.nowhere = np.zeros(len(sizes), np.int64)

    def mine(self, at: np.ndarray) -> np.ndarray:
        """The addresses of this rank's segments of the tensors that lie `at` these."""
        return at[self.tensors] + self._offsets

    def mine_in_shares(self, at: np.ndarray, itemsize: int | None = None) -> np.ndarray:
        """The same, where only this rank's share of each tensor lies there, perhaps in elements of another size."""
        skipped = self.starts - self.edges[self.tensors, self.group.rank]
        return at[self.tensors] + skipped * (itemsize or self.dtype.itemsize)

    def new_shares(self, dtype: np.dtype) -> tuple[list[np.ndarray], np.ndarray]:
        """Memory for this rank's share of each tensor, and the addresses of its segments there."""
        sizes = np.diff(self.edges[:, self.group.rank : self.group.rank + 2]).ravel()
        room, starts = allocation.zeros((int(sizes.sum()),), dtype), np.cumsum(sizes) - sizes
        shares = [room[start : start + size] for start, size in zip(starts.tolist(), sizes.tolist())]
        return shares, self.mine_in_shares(address(room) + starts * dtype.itemsize, dtype.itemsize)


def broadcast_edges(sizes: list[int], ranks: int, root: int) -> np.ndarray:
    """Even shares for all but the root, so that no rank sends more than the tensors' size."""
    owners_before = np.arange(ranks + 1) - (np.arange(ranks + 1) > root)
    whole, rest = np.divmod(np.array(sizes, np.int64)[:, None], ranks - 1)
    return whole * owners_before + np.minimum(rest, owners_before)
