"""Who sends what to whom in a round, so that a byte crosses to a host once. Ranks are those of the group.

Each host has a *relay* for every owner on another host. It adds up its host's terms for that owner, and hands out what
comes back. On one host there is none, and every part goes straight to its rank.
"""

import bisect
import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from shardparam.comm import tree

OWN = NO_RANK = -1  # in place of a term's row, and of its rank


class Hosts:
    """The host of each rank of a group."""

    def __init__(self, by_rank: tuple[int, ...]) -> None:
        self.by_rank, self.members = by_rank, defaultdict[int, list[int]](list)
        for rank, host in enumerate(by_rank):
            self.members[host].append(rank)
        self.are_several = len(self.members) > 1

    def relay(self, host: int, owner: int) -> int:
        """The rank of `host` that stands for an owner there. The host's ranks take the outside owners in turn."""
        members = self.members[host]
        if self.by_rank[owner] == host:
            return owner
        return members[(owner - bisect.bisect(members, owner)) % len(members)]

    def nodes(self, senders: range) -> list[range]:
        """Those of a sum over some ranks that one host can add up by itself."""
        return _nodes(self.by_rank, senders)


@functools.lru_cache(maxsize=64)
def _nodes(by_rank: tuple[int, ...], senders: range) -> list[range]:
    return [senders[node.start : node.stop] for node in tree.nodes_by_place(by_rank[senders.start : senders.stop])]


hosts_of = functools.lru_cache(maxsize=256)(Hosts)  # simulated ranks share them


class Hop(NamedTuple):
    """One stage's messages, each as a peer, the owner whose part it is, and its row of the inbox if it has one."""

    sends: list[tuple[int, int, int]]
    receives: list[tuple[int, int, int]]


class Partial(NamedTuple):
    """A node that a relay adds up for an owner, into a row of its inbox."""

    owner: int
    terms: np.ndarray
    row: int


class Inward:
    """The way of the senders' terms to their owners: `first` as they are, and then as relays' `partials`.

    A table of terms has a line for each: its row of the inbox or `OWN`, its rank or for a partial sum `NO_RANK`, and
    its `tree.merges`. A partial sum takes `width` rows, as it may be in wider floats.
    """

    def __init__(self, hosts: Hosts, me: int, senders: range, width: int) -> None:
        self.first, self.second, self.partials = Hop([], []), Hop([], []), list[Partial]()
        self.rows, self._me, self._width, self._offset = 0, me, width, senders.start
        nodes, host_of = hosts.nodes(senders), hosts.by_rank
        self.has_relays = hosts.are_several and any(len(node) > 1 for node in nodes)
        here = [node for node in nodes if host_of[node.start] == host_of[me] and len(node) > 1]
        is_in_a_node = any(me in node for node in here)
        for owner in range(len(host_of)):
            relay = hosts.relay(host_of[me], owner)
            if me in senders and (target := relay if is_in_a_node else owner) != me:
                self.first.sends.append((target, owner, 0))
            if owner == me:
                self.terms = self._table([term for node in nodes for term in self._terms_for_me(hosts, node)])
            elif relay == me:
                for node in here:
                    terms = self._table([self._leaf(rank, owner) for rank in node])
                    self.partials.append(Partial(owner, terms, self._new_rows(width)))
                    self.second.sends.append((owner, owner, self.partials[-1].row))

    def _new_rows(self, count: int) -> int:
        self.rows += count
        return self.rows - count

    def _leaf(self, rank: int, owner: int) -> tuple[int, int, int]:
        """A term's number, row and rank."""
        if rank == self._me:
            return rank, OWN, rank
        self.first.receives.append((rank, owner, row := self._new_rows(1)))
        return rank, row, rank

    def _terms_for_me(self, hosts: Hosts, node: range) -> list[tuple[int, int, int]]:
        host, me = hosts.by_rank[node.start], self._me
        if len(node) == 1 or host == hosts.by_rank[me]:
            return [self._leaf(rank, me) for rank in node]
        self.second.receives.append((hosts.relay(host, me), me, row := self._new_rows(self._width)))
        return [(node.start, row, NO_RANK)]

    def _table(self, terms: list[tuple[int, int, int]]) -> np.ndarray:
        numbers, rows, ranks = zip(*terms)
        return np.array([rows, ranks, tree.merges([number - self._offset for number in numbers])], np.int64).T.copy()


def outward(hosts: Hosts, me: int, root: int | None) -> list[Hop]:
    """The way of each owner's part to all ranks. A `root` has them all, and first gives each owner its own."""
    host_of, size = hosts.by_rank, len(hosts.by_rank)
    host, root_host = host_of[me], None if root is None else host_of[root]
    neighbours = [rank for rank in hosts.members[host] if rank not in (me, root)]
    handing, first, second = Hop([], []), Hop([], []), Hop([], [])
    for owner in range(size):
        relay = hosts.relay(host, owner)
        if me == root:
            if owner != me:
                handing.sends.append((owner, owner, 0))
            if relay not in (owner, me):
                first.sends.append((relay, owner, 0))  # in the owner's place
        elif owner == me:
            handing.receives.extend([] if root is None else [(root, me, 0)])
        elif relay == me:
            first.receives.append((owner if root is None or host != root_host else root, owner, 0))
        else:
            (first if relay == owner else second).receives.append((relay, owner, 0))
        if owner == me:
            far = [hosts.relay(other, me) for other in hosts.members if other not in (host, root_host)]
            first.sends.extend((rank, me, 0) for rank in (*far, *neighbours))
        elif relay == me:
            second.sends.extend((rank, owner, 0) for rank in neighbours)
    hops = [first, second] if 1 < len(hosts.members) < size else [first]  # only relays need a second
    return hops if root is None else [handing, *hops]
