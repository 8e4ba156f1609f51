"""`Fetcher`: makes some slices whole along an axis. Across hosts it fetches the next ones while these are used.

What comes next is guessed from the last time. Values that were fetched ahead count only if no rank's slice has changed
since, so a wrong guess costs time and nothing else.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardparam.base import pages
from shardparam.base.addresses import address, dense
from shardparam.comm.group import Details, Group
from shardparam.comm.lanes import Job, Purpose
from shardparam.comm.views import spread, spreading
from shardparam.layout.boxes import piece_of
from shardparam.slices.slice import Slice

Ref = Callable[[], "Fetcher | None"]


def _nobody() -> None:
    return None


@dataclass
class _Guess:
    """Which fetcher has followed two others."""

    following: Ref
    is_trusted: bool = True  # it has not been wrong since
    was_stale: bool = False  # its values changed before their use, as they do in a step


@dataclass
class _History:
    """Of one group's fetches."""

    last: Ref = _nobody
    guess: _Guess | None = None  # that the last one has made
    ahead: Ref = _nobody


_HISTORIES: "weakref.WeakKeyDictionary[Group, _History]" = weakref.WeakKeyDictionary()


class Fetcher:
    """For slices that stay where they are, each with its whole stand-in. Its memory is new each time."""

    def __init__(self, group: Group, split: dict[Slice, Slice], details: Details) -> None:
        self._group, self._split, self.digest = group, split, details.digest
        self._dims = [inside.placement.undone.dim for inside in split.values() if inside.placement.undone]
        self._placements = [slice.placement for slice in split]
        self._history = _HISTORIES.setdefault(group, _History())
        self._guesses: weakref.WeakKeyDictionary[Fetcher, _Guess] = weakref.WeakKeyDictionary()  # by the one before
        self._job: Job | None = None
        self._guessed_by: _Guess | None = None  # while it holds values that were fetched ahead
        self.wholes: list[np.ndarray] | None = None
        self.follows_itself = False  # as the last unit's backward does its forward

    def take_memory(self) -> list[np.ndarray]:
        return [np.empty(inside.shape, inside.dtype) for inside in self._split.values()]

    def give_memory_back(self, job: Job | None) -> None:
        """A job that is still writing to it keeps it alive."""

    def fetch(self, checker: Group, call: str, details: Details | None = None, keep: bool = False) -> list[np.ndarray]:
        """Collective over `checker`, which includes the group. With `keep`, the last fetch's values will do."""
        history, mine = self._history, self._slices()
        guess = self._guesses.setdefault(history.last() or self, _Guess(_nobody))
        following = guess.following() if guess.is_trusted and not guess.was_stale else None
        theirs = (
            following.slices_for_a_guess() if following and following is not self and self._group.overlaps else None
        )
        is_there = self.wholes is not None and (not self.edited() if self._guessed_by else keep)
        wish = following.digest if following and theirs else None
        is_there, is_agreed = checker.agree(call, (is_there, wish), _both, details)
        self._learn(guess)
        self.follows_itself = following is self
        if not is_there:
            if self._guessed_by:
                self.drop()
            self._begin(call, mine)
        self._guessed_by = None
        if is_agreed and following and theirs:
            following.fetch_ahead(f"the fetch after {call}", theirs, guess)
        if self._job:
            self._job.wait()
        assert self.wholes is not None
        return self.wholes

    def _slices(self) -> list[np.ndarray]:
        return [slice.values("gather") for slice in self._split]

    def slices_for_a_guess(self) -> list[np.ndarray] | None:
        """Unless it cannot be fetched just now."""
        is_in_place = all(s.array is not None and s.placement is p for s, p in zip(self._split, self._placements))
        return self._slices() if self.wholes is None and is_in_place else None

    def _learn(self, guess: _Guess) -> None:
        history = self._history
        if (last := history.guess) and (before := last.following()) is not self:
            last.following, last.is_trusted, last.was_stale = weakref.ref(self), before is None, False
        elif last:
            last.is_trusted = True
        if (ahead := history.ahead()) and ahead is not self:
            ahead.drop_guess()
        history.last, history.guess, history.ahead = weakref.ref(self), guess, _nobody

    def fetch_ahead(self, call: str, mine: list[np.ndarray], guess: _Guess) -> None:
        self._begin(call, mine)
        self._guessed_by, self._history.ahead = guess, weakref.ref(self)

    def _begin(self, call: str, mine: list[np.ndarray]) -> None:
        group = self._group
        self.wholes = wholes = self.take_memory()
        pieces = [self._pieces(wholes, rank) for rank in range(group.size)]
        if not group.overlaps:
            spread(group, mine, pieces)
            return
        for piece, values in zip(pieces[group.rank], mine):  # it is sent from here, where the program cannot change it
            np.copyto(piece, values)
        lane = group.transport.lanes[Purpose.FETCHES]
        self._job = lane.start(call, spreading(group, lane, pieces), wholes)

    def _pieces(self, wholes: list[np.ndarray], rank: int) -> list[np.ndarray]:
        return [piece_of(whole, dim, self._group.size, rank) for whole, dim in zip(wholes, self._dims)]

    def edited(self) -> list[Slice]:
        """The slices that differ from their own piece of what was fetched."""
        assert self.wholes is not None
        found = []
        for slice, piece in zip(self._split, map(dense, self._pieces(self.wholes, self._group.rank))):
            assert slice.array is not None
            if not pages.are_equal(address(piece), address(slice.array), piece.nbytes):
                found.append(slice)
        return found

    def drop_guess(self) -> None:
        if self._guessed_by:
            self._guessed_by = None
            self.drop()

    def drop(self) -> None:
        """The whole values are no longer needed, or no longer right."""
        if self._guessed_by:
            self._guessed_by.was_stale, self._guessed_by = True, None
        if self.wholes is not None:
            self.give_memory_back(self._job)
            self.wholes = self._job = None


def _both(first: tuple[bool, int | None], second: tuple[bool, int | None]) -> tuple[bool, int | None]:
    return first[0] and second[0], first[1] if first[1] == second[1] else None
