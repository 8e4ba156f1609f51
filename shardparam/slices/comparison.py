"""Checking that replicas hold the same bits.

A slice's lowest replica counts its digest negatively, once for each of the others. So the sum over all ranks and slices
is zero if replicas agree, and one number travels, however many there are.
"""

import operator
from collections.abc import Mapping

import numpy as np
import xxhash

from shardparam.base.errors import CollectiveError
from shardparam.base.text import name_ranks
from shardparam.comm.group import Details, Group
from shardparam.parameters.variable import Variable

_MODULUS = 1 << 64


def count_of(replicas: tuple[int, ...], rank: int) -> int:
    """How often a rank counts its digest of a slice."""
    return 1 - len(replicas) if rank == replicas[0] else 1


def compare(world: Group, variables: Mapping[str, Variable], call: str, details: Details | None = None) -> None:
    """Collective over the world: raise `CollectiveError` on every rank if replicas differ in any bit."""
    shared = {key: v for key, v in variables.items() if len(v._replicas) > 1}
    digests = [xxhash.xxh3_64_intdigest(v.data.reshape(-1).view(np.uint8), i) for i, v in enumerate(shared.values())]
    mine = sum(count_of(v._replicas, world.rank) * digest for v, digest in zip(shared.values(), digests))
    if not world.agree(call, mine, operator.add, details) % _MODULUS:
        return
    table = np.array(world.collect("the comparison of replicas", digests), np.uint64)
    for (key, v), by_rank in zip(shared.items(), table.T):
        if len(set(by_rank.tolist())) == 1:
            continue
        lowest = np.array([v._placement.replicas(rank)[0] for rank in range(world.size)])
        if len(differing := np.flatnonzero(by_rank != by_rank[lowest])):
            raise CollectiveError(
                f"replicas of {key!r} differ: {name_ranks(differing.tolist())} against "
                f"{name_ranks(np.unique(lowest[differing]).tolist())}; start them equal with params.init_data(), "
                "and make an edit on every replica or call params.broadcast() after it"
            )
