"""Messages between two ranks: a label of a fixed size, and then the array in chunks."""

from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.addresses import address, dense
from shardparam.base.dtypes import NAMES, named
from shardparam.comm.lanes import Lane, Span, Work

_CHUNK_BYTES = 1 << 20  # the receiver takes one while the sender copies the next
_MOST_DIMS = 64
_LABEL = np.dtype([("group", "u8"), ("dtype", "S15"), ("kind", "u1"), ("ndim", "i8"), ("shape", "i8", _MOST_DIMS)])
_ARRAY, _NUMPY_NUMBER, _PYTHON_NUMBER = range(3)
_MOST_SPARE_CHUNKS = 48


def _span(peer: int, array: np.ndarray) -> Span:
    return peer, address(array), array.nbytes


def _chunks(array: np.ndarray) -> list[np.ndarray]:
    raw = array.reshape(-1).view(np.uint8)
    return [raw[start : start + _CHUNK_BYTES] for start in range(0, len(raw), _CHUNK_BYTES)]


def _as_sent(array: np.ndarray, kind: int) -> Any:
    return array if kind == _ARRAY else array[()] if kind == _NUMPY_NUMBER else array.item()


class Mail:
    """One rank's. Peers are ranks of the world, and a group is known by a number that all its ranks have for it."""

    def __init__(self, lane: Lane, rank: int) -> None:
        self._lane, self._rank = lane, rank
        self.sent, self.taken = Counter[int](), Counter[int]()
        self.last_line: dict[int, str] = {}  # where the program last sent to each peer
        self._early: dict[tuple[int, int], deque[Any]] = defaultdict(deque)  # what came before it was asked for
        self._spare: list[np.ndarray] = []  # chunks whose pages are at hand

    def send(self, group: int, peer: int, given: Any, array: np.ndarray, line: str) -> None:
        kind = _NUMPY_NUMBER if isinstance(given, np.generic) else _PYTHON_NUMBER * isinstance(given, int | float)
        self.sent[peer], self.last_line[peer] = self.sent[peer] + 1, line
        if peer == self._rank:
            self._early[peer, group].append(_as_sent(array.copy(), kind))
            return
        shape = array.shape + (0,) * (_MOST_DIMS - array.ndim)
        label = np.array([(group, NAMES[array.dtype], kind, array.ndim, shape)], _LABEL)
        posted, copies = [self._lane.post([_span(peer, label)], [])], []
        for chunk in _chunks(dense(array)):
            is_large = len(chunk) > _CHUNK_BYTES // 8
            copies.append(self._new_chunk() if is_large else np.empty_like(chunk))
            copies[-1][: len(chunk)] = chunk
            posted.append(self._lane.post([_span(peer, copies[-1][: len(chunk)])], []))
        self._lane.start(f"the send to rank {peer}", self._until_sent(posted, copies), label)

    def _new_chunk(self) -> np.ndarray:
        return self._spare.pop() if self._spare else allocation.zeros((_CHUNK_BYTES,), np.dtype(np.uint8))

    def _until_sent(self, posted: list[Any], copies: list[np.ndarray]) -> Work:
        yield from posted
        self._spare += [copy for copy in copies if len(copy) == _CHUNK_BYTES][: _MOST_SPARE_CHUNKS - len(self._spare)]

    def has_arrived(self, group: int, peer: int) -> bool:
        return bool(self._early.get((peer, group)))

    def receiving(self, group: int, peer: int) -> Work:
        """Until the peer's next message for this group is here."""
        while not self.has_arrived(group, peer):
            label = np.zeros(1, _LABEL)
            yield self._lane.post([], [_span(peer, label)])
            its_group, dtype, kind, ndim, shape = label[0].tolist()
            array = allocation.empty(tuple(shape[:ndim].tolist()), named(dtype.decode()))
            yield self._lane.post([], [_span(peer, chunk) for chunk in _chunks(array)])
            self._early[peer, its_group].append(_as_sent(array, kind))

    def take(self, group: int, peer: int) -> Any:
        self.taken[peer] += 1
        return self._early[peer, group].popleft()

    def undelivered(self, peer: int, taken_there: int) -> str | None:
        """At the end: what a peer that has taken so many has left."""
        if not (left := self.sent[peer] - taken_there):
            return None
        return (
            f"rank {peer} has finished without receiving {left} message{'s' * (left > 1)} from rank {self._rank}, "
            f"which sent its last at {self.last_line[peer]}; every send needs a recv"
        )
