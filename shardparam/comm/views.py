"""Moving views of arrays between ranks: in place where they are contiguous, else in chunks through scratch memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

import numpy as np

from shardparam.base.addresses import address
from shardparam.comm.exchange import count_slots, in_turns
from shardparam.comm.group import Group
from shardparam.comm.lanes import Lane, Span, Work
from shardparam.comm.plan import message_bytes
from shardparam.comm.route import Hop
from shardparam.layout.boxes import chunks, part, piece_of
from shardparam.layout.placement import piece_edges

Views = Iterable[tuple[int, np.ndarray]]  # each with the rank of the group at its other end


def _chunked(views: list[np.ndarray], limit: int) -> Iterator[np.ndarray]:
    for view in views:
        if view.nbytes > limit:
            yield from (part(view, box) for box in chunks(view.shape, limit // view.itemsize))
        elif view.size:
            yield view


def _room_for(view: np.ndarray) -> int:
    return -(-view.nbytes // 16) * 16


def _batches(views: list[np.ndarray], limit: int) -> Iterator[list[np.ndarray]]:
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


class _Round:
    """Where a batch for each of some queues lies while it travels: strided views get a place in the queue's row."""

    def __init__(
        self, lane: Lane, box: int, stride: int, batches: Iterable[list[np.ndarray]], sent: Container[int]
    ) -> None:
        self._places: list[list[tuple[int, int]]] = []
        self._staged: list[tuple[np.ndarray, np.ndarray]] = []
        for queue, batch in enumerate(batches):
            self._places.append(places := [])
            free = box + queue * stride
            for view in batch:
                dense = view
                if not view.flags.c_contiguous:
                    dense, free = lane.scratch_array(free, view.shape, view.dtype), free + _room_for(view)
                    if queue in sent:
                        np.copyto(dense, view)
                    else:
                        self._staged.append((view, dense))
                places.append((address(dense), view.nbytes))

    def spans(self, ranks: tuple[int, ...], messages: list[tuple[int, int, int]]) -> list[Span]:
        return [(ranks[peer], at, size) for peer, queue, _ in messages for at, size in self._places[queue]]

    def work(self, lane: Lane, ranks: tuple[int, ...], hops: list[Hop]) -> Work:
        for sends, receives in hops:
            yield lane.post(self.spans(ranks, sends), self.spans(ranks, receives))
        for view, dense in self._staged:
            np.copyto(view, dense)


def _work(group: Group, lane: Lane, queues: list[list[np.ndarray]], sent: Container[int], hops: list[Hop]) -> Work:
    """The messages of the hops name a queue in place of an owner."""
    limit = message_bytes(group.size)
    strided = (sum(_room_for(view) for view in views if not view.flags.c_contiguous) for views in queues)
    stride, slots = min(limit, max(strided, default=0)), count_slots(group, len(hops), limit)
    size = stride * len(queues)
    scratch = lane.scratch(slots * size)
    rounds = itertools.zip_longest(*(_batches(q, limit) for q in queues), fillvalue=[])
    made = (_Round(lane, scratch + k % slots * size, stride, batches, sent) for k, batches in enumerate(rounds))
    yield from in_turns((round.work(lane, group.ranks, hops) for round in made), slots)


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
    transport.run(_work(group, transport.in_line, queues, range(len(outgoing)), [hop]))


def spreading(group: Group, lane: Lane, views: list[list[np.ndarray]]) -> Work:
    """Fill each list of views with what the rank of its number has in its own. A byte crosses to a host once."""
    return _work(group, lane, views, (group.rank,), group.outward()) if group.size > 1 else iter(())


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
