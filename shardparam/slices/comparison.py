"""Checking that replicas hold the same bits.

A slice's lowest replica counts its digest negatively, once for each of the others. So the sum over all ranks and slices
is zero if replicas agree, and one number travels, however many there are.
"""

import operator
from collections.abc import Iterable

import numpy as np
import xxhash

from shardparam.base.errors import CollectiveError
from shardparam.base.text import name_ranks
from shardparam.comm.group import Details, Group
from shardparam.slices.slice import Slice
lazy from shardparam.kernels.table import Table
lazy from shardparam.slices.sample_kernels import sample_digest

_MODULUS = 1 << 64
_INT64 = np.dtype(np.int64)


def _count(slice: Slice) -> int:
    """How often this rank counts its digest of a slice."""
    return 1 - len(slice.replicas) if slice.world.rank == slice.replicas[0] else 1


def hash_of(array: np.ndarray, seed: int = 0) -> int:
    """Of a contiguous array's bytes."""
    return xxhash.xxh3_64_intdigest(array.reshape(-1).view(np.uint8).data, seed)


def _hash(slice: Slice, seed: int) -> int:
    return hash_of(slice.values("compare"), seed)


def digest(slice: Slice, number: int) -> int:
    """For `is_balanced`: of all of a slice, which has this number on every rank."""
    return _count(slice) * _hash(slice, number) if len(slice.replicas) > 1 else 0


def compare(world: Group, slices: Iterable[Slice], call: str, details: Details | None = None) -> None:
    """Collective over the world: raise `CollectiveError` on every rank if replicas differ in any bit."""
    listed = list(slices)
    if is_balanced(
        world.agree(call, sum(map(digest, listed, range(len(listed)), strict=False)), operator.add, details)
    ):
        return
    mine = [_hash(slice, 0) if len(slice.replicas) > 1 else 0 for slice in listed]
    table = np.array(world.collect("the comparison of replicas", mine), np.uint64)
    for slice, by_rank in zip(listed, table.T):
        lowest = np.array([slice.placement.replicas(rank)[0] for rank in range(world.size)])
        if len(differing := np.flatnonzero(by_rank != by_rank[lowest])):
            raise CollectiveError(
                f"replicas of {slice.name!r} differ: {name_ranks(differing.tolist())} against "
                f"{name_ranks(np.unique(lowest[differing]).tolist())}; start them equal with params.init_data(), "
                "and make an edit on every replica or call params.broadcast() after it"
            )


def is_balanced(total: int) -> bool:
    """Whether the ranks' digests, which add up to this, show equal replicas."""
    return not total % _MODULUS


class ReplicaProbe:
    """A digest of a few elements of each float slice, cheap enough for every step. It keeps their arrays alive."""

    def __init__(self, slices: list[Slice]) -> None:
        self._table = Table.of([slice.values("compare") for slice in slices])
        rows = [(at, a.size, a.itemsize) for at, a in zip(self._table.at.tolist(), self._table.arrays)]
        self._rows = np.array(rows, np.int64).reshape(-1, 3)
        self._counts = np.array(list(map(_count, slices)), np.int64)
        self._is_needed = bool(self._counts.any())

    def digest(self, turn: int, flags: bytearray, skipped: int) -> int:
        """For `is_balanced`, without the slices whose flags have the bit `skipped`. Each turn takes other elements."""
        return sample_digest(_INT64, self._rows, self._counts, flags, skipped, turn) if self._is_needed else 0
