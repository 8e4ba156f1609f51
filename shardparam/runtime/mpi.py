"""The MPI back end, and the only module that imports mpi4py. Importing it starts MPI.

It uses non-blocking point-to-point messages of bytes on one private communicator, so every wait can be watched.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from shardparam.comm.transport import Span, report_seconds, user_line
from shardparam.runtime import watch
from shardparam.runtime.watch import DATA, NOTES, Need, WatchedTransport

_CONTROL = 2  # the third tag, after the two channels
_memory, _all_done = MPI.buffer.fromaddress, MPI.Request.Testall

WORLD = MPI.COMM_WORLD


class MpiTransport(WatchedTransport):
    def __init__(self, private: MPI.Intracomm) -> None:
        super().__init__(private.rank, private.size)
        self._comm = private
        self._notes: list[MPI.Request] = []
        self._received: Counter[int] = Counter()
        self._posted: dict[tuple[int, Any], MPI.Request] = {}
        self._failed_anywhere = np.zeros(1, np.int32)
        self._interrupted: BaseException | None = None

    def send_note(self, peer: int, note: Any) -> None:
        self._notes.append(self._comm.isend(note, peer, NOTES))
        self.served[NOTES][peer] += 1

    def receive_note(self, peer: int) -> Any:
        self._received[peer] += 1
        probe = self._comm.improbe
        for _ in range(8):
            if arrived := probe(peer, NOTES):
                return arrived.recv()
        return self.wait(lambda: probe(peer, NOTES), lambda: [Need(peer, NOTES, self._received[peer])]).recv()

    def flush_notes(self) -> None:
        notes, self._notes = self._notes, []
        if not _all_done(notes):
            self.wait(lambda: _all_done(notes), list)

    def transfer(self, sends: list[Span], receives: list[Span]) -> None:
        comm, served = self._comm, self.served[DATA]
        requests = [comm.Irecv(_memory(at, size), peer, DATA) for peer, at, size in receives]
        requests += [comm.Isend(_memory(at, size), peer, DATA) for peer, at, size in sends]
        spans = receives + sends
        for peer, _, _ in spans:
            served[peer] += 1

        def needs() -> list[Need]:
            return [
                Need(span[0], DATA, served[span[0]]) for span, request in zip(spans, requests) if not request.Test()
            ]

        try:
            if not _all_done(requests):
                self.wait(lambda: _all_done(requests), needs)
        except BaseException as error:
            # MPI may still touch the spans. The traceback holds the frames that own them.
            self._interrupted = error
            self.failure = self.failure or f"{self.call} was interrupted on rank {self.rank}"
            raise

    def post(self, peer: int, message: tuple[Any, ...], topic: Any) -> None:
        last = self._posted.get((peer, topic))
        if last is None or last.Test():
            self._posted[peer, topic] = self._comm.issend(message, peer, _CONTROL)

    def poll(self) -> tuple[int, tuple[Any, ...]] | None:
        status = MPI.Status()
        arrived = self._comm.improbe(MPI.ANY_SOURCE, _CONTROL, status)
        return (status.source, arrived.recv()) if arrived else None

    def finish(self) -> Callable[[], bool]:
        """Say that this rank makes no more calls. The result polls whether every rank has said so."""
        self.finished = True
        self._failed_anywhere[0] = self.failure is not None
        first = self._comm.Iallreduce(MPI.IN_PLACE, self._failed_anywhere, MPI.MAX)
        second: list[MPI.Request] = []

        def done() -> bool:
            # Once all have finished nobody probes, so a second round leaves no control message in flight.
            if not second and first.Test() and _all_done(list(self._posted.values())):
                second.append(self._comm.Ibarrier())
            return bool(second) and second[0].Test()

        return done

    def first_ranks(self, count: int) -> "MpiTransport | None":
        """Collective over a world whose ranks are all known to be here: a new world of its first ranks."""
        private = self._comm.Split(0 if self.rank < count else MPI.UNDEFINED, self.rank)
        return MpiTransport(MPI.Intracomm(private)) if private else None

    def close(self) -> None:
        """Give the communicator back, unless stray messages could reach the next one that takes its place."""
        watch.live.remove(self)
        while stray := self._comm.improbe(MPI.ANY_SOURCE, NOTES):
            stray.recv()
        if self.failure or self._failed_anywhere[0]:
            _abandoned.append(self)
        else:
            self._comm.Free()
        self.failure = self.failure or "its communicator has been freed"


_abandoned: list[MpiTransport] = []
_ATTACHED = MPI.Comm.Create_keyval(
    delete_fn=lambda comm, key, transport: transport.close() if transport in watch.live else None
)


def attached(comm: MPI.Intracomm) -> Any:
    """The transport of `comm`, or `None`."""
    return comm.Get_attr(_ATTACHED)


_DUPLICATING = MPI.Comm.Create_keyval()


def attaching(comm: MPI.Intracomm) -> bool:
    """Begin or go on to duplicate `comm`. Returns true at the end, which attaches a transport until `comm` is freed."""
    if not attached(comm):
        if comm.Get_attr(_DUPLICATING) is None:
            comm.Set_attr(_DUPLICATING, comm.Idup())
        private, request = comm.Get_attr(_DUPLICATING)  # type: ignore[misc]
        if request.Test():
            comm.Set_attr(_ATTACHED, MpiTransport(private))
    return attached(comm) is not None


def attach(comm: Any) -> MpiTransport:
    """Collective over `comm`, the first time: its transport."""
    if not isinstance(comm, MPI.Intracomm) or not comm:
        raise TypeError(f"expected an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
    seconds = report_seconds()
    while not watch.serve_until(lambda: attaching(comm), seconds):
        sys.stderr.write(f"shardparam: rank {comm.rank} waits at {user_line()} for the other ranks to join\n")
        seconds *= 2
    return attached(comm)


def before_finalize(action: Callable[[], object]) -> None:
    """Run `action` if the program calls `MPI.Finalize` itself, which begins by freeing COMM_SELF."""

    def on_free(*_: Any) -> None:
        action()

    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=on_free), True)


def library() -> str:
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"
