"""Moving views of arrays between ranks: in place where they are contiguous, else in chunks through scratch memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

import numpy as np

from shardparam.base.addresses import address
from shardparam.comm.group import Group
from shardparam.comm.lanes import Lane, Span, Work
from shardparam.comm.plan import message_bytes
from shardparam.comm.rounds import count_slots, run_rounds
from shardparam.comm.route import Hop
from shardparam.layout.boxes import chunks, piece_of, view_of
from shardparam.layout.placement import piece_edges

Views = Iterable[tuple[int, np.ndarray]]  # each with the rank of the group at its other end


def _chunked(views: list[np.ndarray], limit: int) -> Iterator[np.ndarray]:
    for view in views:
        if view.nbytes > limit:
            yield from (view_of(view, box) for box in chunks(view.shape, limit // view.itemsize))
        elif view.size:
            yield view


def _room_for(view: np.ndarray) -> int:
    return -(-view.nbytes // 16) * 16


def _by_round(views: list[np.ndarray], limit: int) -> Iterator[list[np.ndarray]]:
    """The views' chunks by round, as many in each as a row of `limit` bytes holds."""
    batch, used = list[np.ndarray](), 0
    for chunk in _chunked(views, limit):
        if used + _room_for(chunk) > limit:
            yield batch
            batch, used = [], 0
        batch.append(chunk)
        used += _room_for(chunk)
    if batch:
        yield batch


class _Mover:
    """Moves queues of views along some hops, whose messages name a queue in place of an owner."""

    def __init__(self, group: Group, queues: list[list[np.ndarray]], sent: Container[int], hops: list[Hop]) -> None:
        self._group, self._queues, self._sent, self._hops = group, queues, sent, hops
        self._limit = message_bytes(group.size)
        strided = (sum(_room_for(view) for view in views if not view.flags.c_contiguous) for views in queues)
        self._stride = min(self._limit, max(strided, default=0))  # of a queue's row of scratch memory

    def work(self, lane: Lane) -> Work:
        rounds = itertools.zip_longest(*(_by_round(queue, self._limit) for queue in self._queues), fillvalue=[])
        slots = count_slots(self._group, len(self._hops), self._limit)
        return run_rounds(lane, rounds, self._round, slots, self._stride * len(self._queues))

    def _round(self, views_by_queue: Iterable[list[np.ndarray]], lane: Lane, slot: int) -> Work:
        """A strided view travels from or to a place in its queue's row."""
        places: list[list[tuple[int, int]]] = []
        staged: list[tuple[np.ndarray, np.ndarray]] = []
        for queue, views in enumerate(views_by_queue):
            places.append([])
            free = slot + queue * self._stride
            for view in views:
                dense = view
                if not view.flags.c_contiguous:
                    dense, free = lane.scratch_array(free, view.shape, view.dtype), free + _room_for(view)
                    if queue in self._sent:
                        np.copyto(dense, view)
                    else:
                        staged.append((view, dense))
                places[queue].append((address(dense), view.nbytes))
        for sends, receives in self._hops:
            yield lane.post(self._spans(sends, places), self._spans(receives, places))
        for view, dense in staged:
            np.copyto(view, dense)

    def _spans(self, messages: list[tuple[int, int, int]], places: list[list[tuple[int, int]]]) -> list[Span]:
        ranks = self._group.ranks
        return [(ranks[peer], at, size) for peer, queue, _ in messages for at, size in places[queue]]


def move(group: Group, sends: Views, receives: Views) -> None:
    """Copy each sent view into the view that its peer lists for it. Views between two ranks match in order."""
    outgoing, incoming = defaultdict[int, list[np.ndarray]](list), defaultdict[int, list[np.ndarray]](list)
    for by_peer, views in ((outgoing, sends), (incoming, receives)):
        for peer, view in views:
            by_peer[peer].append(view)
    for source, target in zip(outgoing.pop(group.rank, ()), incoming.pop(group.rank, ()), strict=True):
        np.copyto(target, source)
    queues = [*outgoing.values(), *incoming.values()]
    messages = [(peer, queue, 0) for queue, peer in enumerate([*outgoing, *incoming])]
    hop, transport = Hop(messages[: len(outgoing)], messages[len(outgoing) :]), group.transport
    transport.run(_Mover(group, queues, range(len(outgoing)), [hop]).work(transport.in_line))


def spreading(group: Group, lane: Lane, views: list[list[np.ndarray]]) -> Work:
    """Fill each list of views with what the rank of its number has in its own. A byte crosses to a host once."""
    return _Mover(group, views, (group.rank,), group.outward()).work(lane) if group.size > 1 else iter(())


def spread(group: Group, mine: list[np.ndarray], views: list[list[np.ndarray]]) -> None:
    """Fill `views[j]` on every rank with rank `j`'s `mine`."""
    for target, source in zip(views[group.rank], mine, strict=True):
        if target is not source:
            np.copyto(target, source)
    transport = group.transport
    transport.run(spreading(group, transport.in_line, [*views[: group.rank], mine, *views[group.rank + 1 :]]))


def end_to_end(array: np.ndarray, dim: int, pieces: int) -> np.ndarray:
    """The array's pieces along `dim`, one after another in flat memory."""
    if math.prod(array.shape[:dim]) == 1 or pieces == 1:
        return array.ravel()
    flat = np.empty(array.size, array.dtype)
    for index, (start, stop) in enumerate(itertools.pairwise(piece_edges(array.shape, dim, pieces))):
        piece = piece_of(array, dim, pieces, index)
        flat[start:stop].reshape(piece.shape)[...] = piece
    return flat
