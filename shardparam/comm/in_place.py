"""`InPlace`: collectives that write into their caller's arrays, now or in the background."""

import functools
import operator

import numpy as np
import xxhash

from shardparam.base import allocation
from shardparam.base.addresses import dense
from shardparam.base.dtypes import FLOATS, NAMES
from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator, alone
from shardparam.comm.lanes import Job, Lane, Purpose, Work
from shardparam.comm.transport import Transport
from shardparam.comm.views import move, spreading
from shardparam.layout.placement import piece_edges

Ends = dict[int, np.ndarray]  # arrays by the rank at their other end


class Call:
    """One collective call: its fingerprint, and stand-ins for the arrays that cannot be written directly."""

    def __init__(self, text: str, may_overlap: bool = False) -> None:
        self.text, self.may_overlap = text, may_overlap
        self._stand_ins: list[tuple[np.ndarray, np.ndarray]] = []

    def target(self, array: np.ndarray, apart_from: np.ndarray | None = None) -> np.ndarray:
        """Flat memory in which to leave the array's new values. It shares none with `apart_from`."""
        flags = array.flags
        if flags.c_contiguous and flags.aligned and (apart_from is None or not np.may_share_memory(array, apart_from)):
            return array.reshape(-1)
        self._stand_ins.append((array, stand_in := allocation.empty(array.shape, array.dtype)))
        return stand_in.reshape(-1)

    def finish(self) -> None:
        """Copy the stand-ins' values to their arrays."""
        for array, stand_in in self._stand_ins:
            np.copyto(array, stand_in)


def _flat(array: np.ndarray) -> np.ndarray:
    return dense(array).reshape(-1)


def _parcels(sends: Ends, receives: Ends, rank: int) -> tuple[dict[tuple[int, int], str], ...]:
    """What a rank sends, and what it expects, by sender and receiver."""
    return (
        {(rank, peer): f"{array.size} {NAMES[array.dtype]}" for peer, array in sends.items()},
        {(peer, rank): f"{array.size} {NAMES[array.dtype]}" for peer, array in receives.items()},
    )


class InPlace(Communicator):
    """A communicator whose results land in given arrays, of any strides.

    Each method checks its call first, and returns the job that moves the data, or `None` if that has been done.
    """

    def __init__(self, transport: Transport, ranks: tuple[int, ...]) -> None:
        super().__init__(transport, ranks)
        self._overlaps = self.overlaps

    @alone
    def check(self, text: str) -> None:
        """Collective over this communicator: a call that moves no data."""
        self.agree(text)

    @alone
    def all_reduce_in(self, call: Call, array: np.ndarray, op: str) -> Job | None:
        """Collective over this communicator: combine every rank's `array` into each."""
        if self._is_carried(array.nbytes * self.size):
            array[...] = self._reduce_carried(call.text, array, op)
            return None
        terms, edges = _flat(array), piece_edges((array.size,), 0, self.size)
        is_sum = op in ("sum", "mean") and array.dtype in FLOATS  # only that reads a term before it writes over it
        out = call.target(array, None if is_sum else terms)
        self.agree(call.text)
        return self._run(call, self._reducing(self._lane(call), terms, op, edges, out, everywhere=True))

    @alone
    def reduce_into(
        self, call: Call, array: np.ndarray, op: str, edges: tuple[int, ...], out: np.ndarray
    ) -> Job | None:
        """Collective over this communicator: rank `j` gets the combined elements from `edges[j]` to `edges[j + 1]`."""
        if self._is_carried(array.nbytes * self.size):
            total = self._reduce_carried(call.text, array, op).reshape(-1)
            out[...] = total[edges[self.rank] : edges[self.rank + 1]].reshape(out.shape)
            return None
        terms = _flat(array)
        share = call.target(out, apart_from=terms)
        self.agree(call.text)
        return self._run(call, self._reducing(self._lane(call), terms, op, edges, share, everywhere=False))

    @alone
    def broadcast_in(self, call: Call, array: np.ndarray, root: int) -> Job | None:
        """Collective over this communicator: copy `root`'s array into the others'."""
        is_root = self.rank == root
        if self._is_carried(array.nbytes):
            raw = self.agree(call.text, array.tobytes() if is_root else b"", operator.add)
            if not is_root:
                array[...] = np.ndarray(array.shape, array.dtype, raw)
            return None
        flat = _flat(array) if is_root else call.target(array)
        self.agree(call.text)
        return self._run(call, self._broadcasting(self._lane(call), flat, root))

    @alone
    def all_gather_into(self, call: Call, array: np.ndarray, places: list[np.ndarray]) -> Job | None:
        """Collective over this communicator: copy rank `j`'s array into `places[j]` on every rank."""
        if self._is_carried(sum(place.nbytes for place in places)):
            for place, raw in zip(places, self.collect(call.text, array.tobytes())):
                place[...] = np.ndarray(place.shape, place.dtype, raw)
            call.finish()
            return None
        flats = [call.target(place) for place in places]
        self.agree(call.text)
        np.copyto(flats[self.rank].reshape(array.shape), array)
        return self._run(call, spreading(self, self._lane(call), [[flat] for flat in flats]))

    @alone
    def move_into(self, call: Call, sends: Ends, receives: Ends) -> None:
        """Collective over this communicator: copy each sent array into the one that its peer has for it.

        Only the two ends know an array's size. Their digests cancel if they agree, so the check carries one number.
        """
        parcels, balance = _parcels(sends, receives, self.rank), 0
        for side in parcels:
            for parcel in side.items():
                balance ^= xxhash.xxh3_64_intdigest(repr(parcel).encode())
        if self.agree(call.text, balance, operator.xor):
            raise CollectiveError(self._explain_parcels(call, parcels))
        sources = {peer: _flat(array) for peer, array in sends.items()}
        targets = {peer: call.target(array, sources.get(peer)) for peer, array in receives.items()}
        move(self, sources.items(), targets.items())
        call.finish()

    def _explain_parcels(self, call: Call, parcels: tuple[dict[tuple[int, int], str], ...]) -> str:
        everyones = self.collect(f"the sizes of {call.text}", parcels)
        sent, expected = (functools.reduce(operator.or_, side) for side in zip(*everyones))
        pair = next(pair for pair in sent if sent[pair] != expected[pair])
        return (
            f"ranks disagree in {call.text}: rank {self.ranks[pair[0]]} sends {sent[pair]} values to rank "
            f"{self.ranks[pair[1]]}, which expects {expected[pair]}"
        )

    def _lane(self, call: Call) -> Lane:
        return self.transport.lanes[Purpose.REQUESTS if call.may_overlap and self._overlaps else Purpose.IN_LINE]

    def _run(self, call: Call, work: Work) -> Job | None:
        def whole() -> Work:
            yield from work
            call.finish()

        if (lane := self._lane(call)) is not self.transport.in_line:
            return lane.start(call.text, whole(), call)
        self.transport.run(whole())
        return None


class Tagged(Communicator):
    """A communicator whose `send` and `recv` meet only those with the same name and tag."""

    def __init__(self, transport: Transport, ranks: tuple[int, ...], name: str, tag: int) -> None:
        super().__init__(transport, ranks)
        self._number = xxhash.xxh3_64_intdigest(repr((ranks, name, int(tag))).encode())
