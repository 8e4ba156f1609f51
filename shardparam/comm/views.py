"""Moving views of arrays between ranks: in place where they are contiguous, else in chunks through scratch memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from shardparam.base.addresses import address
from shardparam.comm.group import Group
from shardparam.comm.plan import message_bytes
from shardparam.comm.transport import Span
from shardparam.layout.boxes import chunks, part, piece_of
from shardparam.layout.placement import piece_edges

Views = Iterable[tuple[int, np.ndarray]]  # each with the rank of the group at its other end


def _chunked(views: list[np.ndarray], limit: int) -> Iterator[np.ndarray]:
    for view in views:
        if view.nbytes > limit:
            yield from (part(view, box) for box in chunks(view.shape, limit // view.itemsize))
        elif view.size:
            yield view


def move(group: Group, sends: Views, receives: Views) -> None:
    """Copy each sent view into the view that its peer lists for it. Views between two ranks match in order."""
    queues: dict[tuple[bool, int], list[np.ndarray]] = defaultdict(list)
    for sending, views in ((True, sends), (False, receives)):
        for peer, view in views:
            queues[sending, peer].append(view)
    for source, target in zip(queues.pop((True, group.rank), ()), queues.pop((False, group.rank), ()), strict=True):
        np.copyto(target, source)
    transport, limit = group.transport, message_bytes(group.size)
    scratch = transport.scratch(limit * len(queues))
    for chunk_by_peer in itertools.zip_longest(*(_chunked(views, limit) for views in queues.values())):
        spans: dict[bool, list[Span]] = {True: [], False: []}
        staged = []
        for slot, ((sending, peer), view) in enumerate(zip(queues, chunk_by_peer)):
            if view is None:
                continue
            dense = view
            if not view.flags.c_contiguous:
                dense = transport.scratch_array(scratch + slot * limit, view.shape, view.dtype)
                if sending:
                    np.copyto(dense, view)
                else:
                    staged.append((view, dense))
            spans[sending].append((group.ranks[peer], address(dense), view.nbytes))
        transport.exchange(spans[True], spans[False])
        for view, dense in staged:
            np.copyto(view, dense)


def end_to_end(array: np.ndarray, dim: int, pieces: int) -> np.ndarray:
    """The array's pieces along `dim`, one after another in flat memory."""
    if math.prod(array.shape[:dim]) == 1 or pieces == 1:
        return array.ravel()
    flat = np.empty(array.size, array.dtype)
    for index, (start, stop) in enumerate(itertools.pairwise(piece_edges(array.shape, dim, pieces))):
        piece = piece_of(array, dim, pieces, index)
        flat[start:stop].reshape(piece.shape)[...] = piece
    return flat
