"""`Fetcher`: gathers some slices along an axis and, across hosts, prefetches the next ones while these are used.

What comes next is guessed from the last time. Prefetched values count only if no rank's slice has changed since, so a
wrong guess costs time and nothing else.
"""

import weakref
from collections.abc import Callable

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


class _Guess:
    """Which fetcher follows a certain two."""

    def __init__(self) -> None:
        self._following: Ref = _nobody
        self._is_trusted = True  # it has not been wrong since
        self._was_stale = False  # the values changed before their use, as they do in a step

    def predict(self) -> Fetcher | None:
        return self._following() if self._is_trusted and not self._was_stale else None

    def learn(self, actual: Fetcher) -> None:
        if (before := self._following()) is actual:
            self._is_trusted = True
        else:
            self._following, self._is_trusted, self._was_stale = weakref.ref(actual), before is None, False

    def note_stale(self) -> None:
        self._was_stale = True


class _Sequence:
    """Follows the order of one group's fetches."""

    def __init__(self) -> None:
        self.last: Ref = _nobody
        self._guess: _Guess | None = None  # that the last one has made
        self._prefetched: Ref = _nobody

    def advance(self, fetcher: Fetcher, guess: _Guess) -> None:
        """This one fetches now, with its guess of the next. Another one's prefetch was a mistake."""
        if self._guess:
            self._guess.learn(fetcher)
        if (prefetched := self._prefetched()) and prefetched is not fetcher:
            prefetched.drop_prefetch()
        self.last, self._guess, self._prefetched = weakref.ref(fetcher), guess, _nobody

    def note_prefetch(self, fetcher: Fetcher) -> None:
        self._prefetched = weakref.ref(fetcher)


class Fetcher:
    """Gathers some slices, each into an array of its stand-in's shape. That memory is new each time."""

    def __init__(self, group: Group, split: dict[Slice, Slice], details: Details) -> None:
        self._group, self._split, self.digest = group, split, details.digest
        self._dims = [inside.placement.undone.dim for inside in split.values() if inside.placement.undone]
        self._placements = [slice.placement for slice in split]
        self._sequence = group.kept(_Sequence, _Sequence)
        self._guesses: weakref.WeakKeyDictionary[Fetcher, _Guess] = weakref.WeakKeyDictionary()  # by the one before
        self._job: Job | None = None
        self._guessed_by: _Guess | None = None  # while it holds prefetched values
        self.wholes: list[np.ndarray] | None = None
        self.follows_itself = False  # as the last unit's backward does its forward

    def take_memory(self) -> list[np.ndarray]:
        return [np.empty(inside.shape, inside.dtype) for inside in self._split.values()]

    def give_memory_back(self, job: Job | None) -> None:
        """A job that is still writing to it keeps it alive."""

    def fetch(self, checker: Group, call: str, details: Details | None = None, keep: bool = False) -> list[np.ndarray]:
        """Collective over `checker`, which includes the group. With `keep`, the last fetch's values will do."""
        mine = self._slices()
        guess = self._guesses.setdefault(self._sequence.last() or self, _Guess())
        following = guess.predict()
        theirs = following.prefetchable() if following and following is not self and self._group.overlaps else None
        is_there = self.wholes is not None and (not self.edited() if self._guessed_by else keep)
        wish = following.digest if following and theirs else None
        is_there, is_agreed = checker.agree(call, (is_there, wish), _both, details)
        self._sequence.advance(self, guess)
        self.follows_itself = following is self
        if not is_there:
            if self._guessed_by:
                self.drop()
            self._begin(call, mine)
        self._guessed_by = None
        if is_agreed and following and theirs:
            following.prefetch(f"the fetch after {call}", theirs, guess)
        if self._job:
            self._job.wait()
        assert self.wholes is not None
        return self.wholes

    def _slices(self) -> list[np.ndarray]:
        return [slice.values("gather") for slice in self._split]

    def prefetchable(self) -> list[np.ndarray] | None:
        """The slices' arrays, if they are in memory, where they were, and not gathered already."""
        is_in_place = all(s.array is not None and s.placement is p for s, p in zip(self._split, self._placements))
        return self._slices() if self.wholes is None and is_in_place else None

    def prefetch(self, call: str, mine: list[np.ndarray], guess: _Guess) -> None:
        self._begin(call, mine)
        self._guessed_by = guess
        self._sequence.note_prefetch(self)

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

    def drop_prefetch(self) -> None:
        if self._guessed_by:
            self._guessed_by = None
            self.drop()

    def drop(self) -> None:
        """The whole values are no longer needed, or no longer right."""
        if self._guessed_by:
            self._guessed_by.note_stale()
            self._guessed_by = None
        if self.wholes is not None:
            self.give_memory_back(self._job)
            self.wholes = self._job = None


def _both(first: tuple[bool, int | None], second: tuple[bool, int | None]) -> tuple[bool, int | None]:
    return first[0] and second[0], first[1] if first[1] == second[1] else None
