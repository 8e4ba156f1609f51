"""A group of ranks, and the call check with which each of its collectives begins."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NoReturn, Self

import xxhash

from shardparam.base.activity import Activity, doing
from shardparam.base.errors import CollectiveError
from shardparam.base.ownership import Owner
from shardparam.base.text import name_ranks
from shardparam.comm import route
from shardparam.comm.transport import Transport, user_line

_FROM_THREAD = " from the thread "
_FAN = 16  # of the tree along which a call is checked


class Details:
    """The long part of a call's fingerprint, a line per parameter. Only its digest travels, unless ranks differ."""

    def __init__(self, digest: int, lines: Callable[[], Iterable[str]]) -> None:
        self.digest, self.lines = digest, lines

    @classmethod
    def of(cls, lines: Iterable[str]) -> Details:
        listed = list(lines)
        return cls(xxhash.xxh3_64_intdigest("\n".join(listed).encode("utf-8", "surrogatepass")), listed.__iter__)

    def __add__(self, other: Details) -> Details:
        return Details(hash((self.digest, other.digest)), lambda: itertools.chain(self.lines(), other.lines()))


class Group:
    """Some ranks of a world, in a given order. Making one sends nothing and takes no MPI resource."""

    def __init__(self, transport: Transport, ranks: tuple[int, ...]) -> None:
        self.transport, self.ranks = transport, ranks
        self.rank, self.size = ranks.index(transport.rank), len(ranks)
        self._name = name_ranks(ranks)
        self._kept: dict[Hashable, Any] = {}
        self._wish: Any = None
        # Each subtree is a stretch of ranks, so values combine in rank order.
        self._parent: int | None = None
        self._children: list[int] = []
        stride = 1
        while stride < self.size and self._parent is None:
            if self.rank % (stride * _FAN):
                self._parent = ranks[self.rank - self.rank % (stride * _FAN)]
            else:
                self._children += ranks[self.rank + stride : self.rank + stride * _FAN : stride]
            stride *= _FAN

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._name}, on rank {self.transport.rank}>"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def operation(self) -> Owner:
        """A context in which this rank's state has no other owner."""
        return self.transport.home.owner

    @functools.cached_property
    def hosts(self) -> route.Hosts:
        everyone = self.transport.hosts
        return route.hosts_of(tuple(everyone[rank] for rank in self.ranks))

    @property
    def overlaps(self) -> bool:
        """Whether its traffic belongs in the background. On one host, copying needs the cores that computing does."""
        return self.transport.has_background and self.hosts.are_several

    def kept[Kept](self, key: Hashable, build: Callable[[], Kept]) -> Kept:
        """What `build` has returned for this group before, such as a route."""
        if key not in self._kept:
            self._kept[key] = build()
        return self._kept[key]

    def inward(self, senders: range, width: int) -> route.Inward:
        return self.kept((senders, width), lambda: route.Inward(self.hosts, self.rank, senders, width))

    def outward(self, root: int | None = None) -> list[route.Hop]:
        return self.kept(root, lambda: route.outward(self.hosts, self.rank, root))

    @classmethod
    def over(cls, transport: Transport, ranks: tuple[int, ...] | None = None) -> Self:
        """The one group of these ranks, or of the whole world."""
        ranks = ranks or tuple(range(transport.size))
        if ranks not in transport.groups:
            transport.groups[ranks] = cls(transport, ranks)
        return transport.groups[ranks]

    def among(self, ranks: tuple[int, ...]) -> Self:
        """The group of these ranks of the same world."""
        return self.over(self.transport, ranks)

    def agree(
        self,
        call: str,
        value: Any = None,
        combine: Callable[[Any, Any], Any] | None = None,
        details: Details | None = None,
    ) -> Any:
        """Collective over the group: check that all make the same call, and fold their values in rank order.

        Each rank sends one note up a tree and gets one back. Without `combine`, the first rank's value is returned.
        """
        transport = self.transport
        transport.check_home("a communicator, mesh or parameter")
        if transport.refusal or transport.failure:
            transport.check_usable(call)
        if self.size == 1:
            return value
        owner = transport.home.owner
        if transport.section:
            call += f" inside {transport.section.name}"
        if threading.get_ident() not in (owner.main.ident, owner.stand_in):
            call += _FROM_THREAD + (owner.name_helper() or self._refuse_second_helper(call))
        value, conflict = self._compare(call, value, combine, details)
        owner.note_agreement()
        if conflict:
            reason, wishes = self._explain(conflict, details)
            if any(_FROM_THREAD in fingerprint[0] for _, fingerprint in conflict):
                transport.note_failure(reason)  # the threads' next calls could be paired wrongly, and look alike
            raise CollectiveError(reason, wishes)
        return value

    def wishing[Kept](self, wish: Any, work: Callable[[], Kept]) -> Kept:
        """Runs `work`. If a call check in it fails, every rank's error has this value among its `wishes`."""
        self._wish = wish
        try:
            return work()
        finally:
            self._wish = None

    def _refuse_second_helper(self, call: str) -> NoReturn:
        self.transport.fail(
            f"rank {self.transport.rank} calls {call} from one thread while another that makes collective calls is "
            "alive, so ranks could pair their calls wrongly; use the main thread and at most one more, as with "
            "ThreadPoolExecutor(1)"
        )

    def _compare(self, call: str, value: Any, combine: Any, details: Details | None) -> tuple[Any, Any]:
        """The folded value, and two ranks' fingerprints if they differ."""
        mine = (call, self._name, details and details.digest)
        return self._undisturbed(call, self._in_pair if self.size == 2 else self._along_tree, mine, value, combine)

    def _undisturbed(self, call: str, pass_notes: Callable[..., Any], *args: Any) -> Any:
        transport = self.transport
        transport.begin_call(call)
        try:
            with doing(Activity.WAITING, "wait"):
                outcome = pass_notes(*args)
                transport.flush_notes()
        except BaseException:  # a note that is left over would be taken for that of the next call
            transport.break_off(call)
            raise
        return outcome

    def _in_pair(self, mine: tuple[Any, ...], value: Any, combine: Any) -> tuple[Any, Any]:
        """Two ranks need no verdict: each judges the other's note, which saves a trip."""
        peer = self.ranks[1 - self.rank]
        self.transport.send_note(peer, (mine, value if combine or not self.rank else None, None))
        theirs, other, _ = self._receive(peer, mine)
        if theirs != mine:
            return value, tuple(zip(self.ranks, (theirs, mine) if self.rank else (mine, theirs)))
        first, second = (other, value) if self.rank else (value, other)
        return combine(first, second) if combine else first, None

    def _along_tree(self, mine: tuple[Any, ...], value: Any, combine: Any) -> tuple[Any, Any]:
        transport, conflict = self.transport, None
        for child in self._children:
            theirs, their_value, their_conflict = self._receive(child, mine)
            conflict = conflict or their_conflict or (theirs != mine and ((transport.rank, mine), (child, theirs)))
            if combine and not conflict:
                value = combine(value, their_value)
        if self._parent is not None:
            transport.send_note(self._parent, (mine, value, conflict))
            _, value, conflict = self._receive(self._parent, mine)
        for child in self._children:
            transport.send_note(child, (mine, value, conflict))
        return value, conflict

    def collect(self, call: str, value: Any, details: Details | None = None) -> list[Any]:
        """Collective over the group: `agree`, and return every rank's value."""
        return self.agree(call, [value], operator.add, details)

    def swap_notes(self, notes: list[Any]) -> list[Any]:
        """Collective over the group, once agreed: send each other rank a small value, and return theirs."""
        transport, peers = self.transport, [rank for rank in self.ranks if rank != self.transport.rank]

        def swap() -> list[Any]:
            for peer, note in zip(peers, notes):
                transport.send_note(peer, note)
            return [transport.receive_note(peer) for peer in peers]

        return self._undisturbed(transport.call, swap) if peers else []

    def _receive(self, peer: int, mine: tuple[Any, ...]) -> Any:
        note = self.transport.receive_note(peer)
        call, group, _ = note[0]
        if group != self._name:
            self.transport.fail(
                f"ranks disagree: rank {self.transport.rank} calls {mine[0]} among {self._name}, but rank {peer} "
                f"calls {call} among {group}; ranks must make their common collective calls in the same order"
            )
        return note

    def _explain(self, conflict: Any, details: Details | None) -> tuple[str, list[Any]]:
        """Collective over the group: what is wrong, and every rank's wish."""
        (a, (call_a, *_)), (b, (call_b, *_)) = conflict
        # A third rank may be in another call, so this round has a name of its own.
        section = self.transport.section
        shown = (user_line(), list(details.lines()) if details and call_a == call_b else [], section)
        mine = [(shown if self.transport.rank in (a, b) else None, self._wish)]
        found, second_conflict = self._compare("the comparison of two calls", mine, operator.add, None)
        if second_conflict:
            return f"ranks disagree: rank {a} calls {call_a}, but rank {b} calls {call_b}", []
        sides, wishes = zip(*found)
        return self._describe(conflict, sides), list(wishes)

    def _describe(self, conflict: Any, sides: tuple[Any, ...]) -> str:
        (a, (call_a, *_)), (b, (call_b, *_)) = conflict
        (at_a, lines_a, in_a), (at_b, lines_b, in_b) = (sides[self.ranks.index(rank)] for rank in (a, b))
        if call_a != call_b:
            where = f" (rank {a} is at {at_a}, and rank {b} at {at_b})" if at_a != at_b else ""
            where += f". {(in_a or in_b).advice}" if in_a != in_b else ""
            return (
                f"ranks disagree: rank {a} calls {call_a}, but rank {b} calls {call_b}; "
                f"{self._name} must make the same collective calls in the same order{where}"
            )
        pairs = itertools.zip_longest(lines_a, lines_b, fillvalue="nothing more")
        line_a, line_b = next((pair for pair in pairs if pair[0] != pair[1]), ("one declaration", "another"))
        return (
            f"ranks disagree in {call_a}: rank {a} has {line_a}, but rank {b} has {line_b}; "
            "declare the same parameters, in the same order, on every rank"
        )
