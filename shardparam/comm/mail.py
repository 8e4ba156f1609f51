"""Messages between two ranks: a label of a fixed size, and then the array in chunks."""

import enum
from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.addresses import address, dense
from shardparam.base.dtypes import NAMES, named
from shardparam.base.text import counted
from shardparam.comm.lanes import Lane, Purpose, Span, Work

_CHUNK_BYTES = 1 << 20  # the receiver takes one while the sender copies the next
_MOST_DIMS = 64
_LABEL = np.dtype([("group", "u8"), ("dtype", "S15"), ("kind", "u1"), ("ndim", "i8"), ("shape", "i8", _MOST_DIMS)])
_MOST_SPARE_CHUNKS = 48


class _Kind(enum.IntEnum):
    """What was given to `send`, and so what `recv` returns."""

    ARRAY = 0
    NUMPY_NUMBER = 1
    PYTHON_NUMBER = 2


def _kind_of(given: Any) -> _Kind:
    if isinstance(given, np.generic):
        return _Kind.NUMPY_NUMBER
    return _Kind.PYTHON_NUMBER if isinstance(given, int | float) else _Kind.ARRAY


def _as_sent(array: np.ndarray, kind: int) -> Any:
    if kind == _Kind.ARRAY:
        return array
    return array[()] if kind == _Kind.NUMPY_NUMBER else array.item()


def _span(peer: int, array: np.ndarray) -> Span:
    return peer, address(array), array.nbytes


def _chunks(array: np.ndarray) -> list[np.ndarray]:
    raw = array.reshape(-1).view(np.uint8)
    return [raw[start : start + _CHUNK_BYTES] for start in range(0, len(raw), _CHUNK_BYTES)]


class Mail:
    """One rank's outgoing and incoming messages, which keep their order between two ranks of a group.

    Peers are ranks of the world, and a group is known by a number that all its ranks have for it.
    """

    def __init__(self, lane: Lane, rank: int) -> None:
        self._lane, self._rank = lane, rank
        self.sent, self.taken = Counter[int](), Counter[int]()
        self._last_line: dict[int, str] = {}  # where the program last sent to each peer
        self._outgoing: dict[int, Lane] = {}  # a lane for each peer, so that a late one delays no other's messages
        self._early: dict[tuple[int, int], deque[Any]] = defaultdict(deque)  # what came before it was asked for
        self._spare: list[np.ndarray] = []  # chunks whose pages are at hand
        self._torn: list[Any] = []  # the memory of an interrupted send, which MPI may still read

    def send(self, group: int, peer: int, given: Any, array: np.ndarray, line: str) -> None:
        """Start sending a copy. If this raises, either nothing has left, or the world has failed."""
        if peer == self._rank:
            self._early[peer, group].append(_as_sent(array.copy(), _kind_of(given)))
        else:
            shape = array.shape + (0,) * (_MOST_DIMS - array.ndim)
            label = np.array([(group, NAMES[array.dtype], _kind_of(given), array.ndim, shape)], _LABEL)
            chunks = _chunks(dense(array))
            self._post(peer, label, chunks, [self._buffer_for(chunk) for chunk in chunks])
        self.sent[peer] += 1
        self._last_line[peer] = line

    def _buffer_for(self, chunk: np.ndarray) -> np.ndarray:
        if len(chunk) <= _CHUNK_BYTES // 8:
            return np.empty_like(chunk)
        return self._spare.pop() if self._spare else allocation.zeros((_CHUNK_BYTES,), np.dtype(np.uint8))

    def _post(self, peer: int, label: np.ndarray, chunks: list[np.ndarray], buffers: list[np.ndarray]) -> None:
        transport, call = self._lane.transport, f"the send to rank {peer}"
        if peer not in self._outgoing:
            self._outgoing[peer] = Lane(Purpose.MAIL, transport)
            transport.lanes.append(self._outgoing[peer])
        lane = self._outgoing[peer]
        try:
            posted = [lane.post([_span(peer, label)], [])]
            for chunk, buffer in zip(chunks, buffers):
                copy = buffer[: len(chunk)]
                copy[:] = chunk
                posted.append(lane.post([_span(peer, copy)], []))
            lane.start(call, self._until_sent(posted, buffers), label)
        except BaseException:
            self._torn.append((label, buffers))
            transport.break_off(call)
            raise

    def _until_sent(self, posted: list[Any], buffers: list[np.ndarray]) -> Work:
        yield from posted
        reusable = [buffer for buffer in buffers if len(buffer) == _CHUNK_BYTES]
        self._spare += reusable[: _MOST_SPARE_CHUNKS - len(self._spare)]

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
            f"rank {peer} has finished without receiving {counted(left, 'message')} from rank {self._rank}, "
            f"which sent its last at {self._last_line[peer]}; every send needs a recv"
        )
