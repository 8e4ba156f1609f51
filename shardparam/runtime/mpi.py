"""The MPI back end, and the only module that imports mpi4py. Importing it starts MPI.

It uses non-blocking point-to-point messages of bytes on one private communicator, so every wait can be watched.
"""

import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from shardparam.comm.lanes import Job, Lane, Span, Work
from shardparam.comm.transport import report_seconds, user_line
from shardparam.runtime import watch
from shardparam.runtime.background import Background
from shardparam.runtime.watch import NOTES, Need, WatchedTransport

_CONTROL = NOTES + 1  # the tag after those of the channels
_UNUSED = NOTES + 2  # a tag that no message has
_SHORT_QUEUE = 64  # jobs of a lane
_memory, _all_done = MPI.buffer.fromaddress, MPI.Request.Testall

WORLD = MPI.COMM_WORLD


class _Posted(NamedTuple):
    """MPI's requests for the spans that a lane has posted together, the receives first."""

    requests: list[MPI.Request]
    tag: int
    receives: list[Span]
    sends: list[Span]

    def needs(self) -> list[tuple[int, int]]:
        """For each request, the peer, and the channel on which that does its part."""
        return [(span[0], 2 * self.tag + k) for k, spans in enumerate((self.receives, self.sends)) for span in spans]


def _until(is_done: Callable[[], object]) -> Iterator[bool]:
    while not is_done():
        yield False


class MpiTransport(WatchedTransport):
    """A real rank's transport, which sends MPI's non-blocking messages on a communicator of its own."""

    def __init__(
        self, private: MPI.Intracomm, hosts: tuple[int, ...] = (), has_background: bool = False, is_second: bool = False
    ) -> None:
        super().__init__(private.rank, private.size, is_second)
        self.hosts, self.has_background = hosts or self.hosts, has_background
        self._comm = private
        self._notes: list[MPI.Request] = []
        self._received = defaultdict[int, int](int)
        self._posted: dict[tuple[int, Any], MPI.Request] = {}
        self._failed_anywhere = 0
        self.undelivered: str | None = None  # once all have finished: the messages of this rank's that nobody took
        self._interrupted: BaseException | None = None
        self._background = Background(self, lambda posted: _all_done(posted.requests))

    def find_hosts(self) -> None:
        """Collective over a world whose ranks are all known to be here. A host is what MPI says can share memory."""
        host = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        lowest = host.group.Translate_ranks([0], self._comm.group)[0]
        host.Free()
        self.hosts, threaded = zip(*self._comm.allgather((lowest, MPI.Query_thread() == MPI.THREAD_MULTIPLE)))
        self.has_background = all(threaded)

    def post_note(self, peer: int, raw: bytes) -> None:
        self._notes.append(self._comm.Isend(raw, peer, NOTES))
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

    def post_spans(self, lane: Lane, sends: list[Span], receives: list[Span]) -> _Posted:
        comm, tag = self._comm, int(lane.purpose)
        requests, received, sent = [], self.served[2 * tag + 1], self.served[2 * tag]
        for peer, at, size in receives:
            requests.append(comm.Irecv(_memory(at, size), peer, tag))
            received[peer] += 1
        for peer, at, size in sends:
            requests.append(comm.Isend(_memory(at, size), peer, tag))
            sent[peer] += 1
        return _Posted(requests, tag, receives, sends)

    def _needs(self, posted: _Posted | None) -> list[Need]:
        if posted is None:
            return []
        with self._background.lock:
            needs = {need for need, request in zip(posted.needs(), posted.requests) if not request.Test()}
        return [Need(peer, channel, self.served[channel ^ 1][peer]) for peer, channel in sorted(needs)]

    def complete(self, posted: _Posted) -> None:
        if not _all_done(posted.requests):
            self.wait(lambda: _all_done(posted.requests), lambda: self._needs(posted))

    def run(self, work: Work) -> None:
        try:
            super().run(work)
        except BaseException as error:
            # MPI may still touch the spans. The traceback holds the frames that own them.
            self._interrupted = error
            raise

    def drive(self, lane: Lane) -> None:
        # While a receiver stays outside MPI, each poll of Open MPI's retries every send that is queued for it. So a
        # long queue is polled from here only when it has doubled.
        queued = len(lane.jobs)
        if queued <= _SHORT_QUEUE or queued.bit_count() == 1:
            self._background.wake()

    def await_job(self, job: Job) -> None:
        self.wait(lambda: self._background.has_done(job), lambda: self._needs(job.lane.posted))

    def post(self, peer: int, message: tuple[Any, ...], topic: Any) -> None:
        last = self._posted.get((peer, topic))
        if last is None or last.Test():
            self._posted[peer, topic] = self._comm.issend(message, peer, _CONTROL)

    def poll(self) -> tuple[int, tuple[Any, ...]] | None:
        status = MPI.Status()
        arrived = self._comm.improbe(MPI.ANY_SOURCE, _CONTROL, status)
        return (status.source, arrived.recv()) if arrived else None

    def take_in(self, seconds: float) -> None:
        deadline, request = time.monotonic() + seconds, self._comm.Irecv(bytearray(), self.rank, _UNUSED)
        try:
            while time.monotonic() < deadline:
                request.Test()
        finally:
            request.Cancel()
            request.Wait()

    def finish(self) -> Callable[[], bool]:
        """Say that this rank makes no more calls. The result polls whether every rank has said so."""
        self.end_calls()
        return functools.partial(next, self._finishing(), True)

    def _finishing(self) -> Iterator[bool]:
        """Yields false until all have finished. Then nobody probes, so a last round leaves no control message."""
        mail = self.mail
        has_failed, has_mail = yield from self._anywhere(self.failure, mail.sent)
        if has_mail and not has_failed:
            taken = np.array([mail.taken[peer] for peer in range(self.size)])
            taken_there = np.empty_like(taken)
            yield from _until(self._comm.Ialltoall(taken, taken_there).Test)
            self.undelivered = next(
                filter(None, map(mail.undelivered, range(self.size), taken_there.tolist(), strict=False)), None
            )
        yield from _until(lambda: _all_done(list(self._posted.values())))
        yield from _until(lambda: self._background.is_idle() or has_failed or self.undelivered)
        self._background.stop()
        (self._failed_anywhere,) = yield from self._anywhere(has_failed or self.undelivered)

    def _anywhere(self, *values: object) -> Generator[bool, None, list[int]]:
        flags = np.array(list(map(bool, values)), np.int32)
        yield from _until(self._comm.Iallreduce(MPI.IN_PLACE, flags, MPI.MAX).Test)
        return flags.tolist()

    def first_ranks(self, count: int, per_host: int | None = None, is_second: bool = False) -> MpiTransport | None:
        """Collective over a world whose ranks are all known to be here: a new world of its first ranks.

        It belongs to the current `Ambient`. With `per_host`, it acts as if each host had so many ranks.
        """
        private = self._comm.Split(0 if self.rank < count else MPI.UNDEFINED, self.rank)
        if not private:
            return None
        hosts = tuple(rank // per_host for rank in range(count)) if per_host else self.hosts[:count]
        return MpiTransport(MPI.Intracomm(private), hosts, self.has_background, is_second)

    def close(self) -> None:
        """Give the communicator back, unless stray messages could reach the next one that takes its place."""
        watch.live.remove(self)
        self._background.stop()
        while stray := self._comm.improbe(MPI.ANY_SOURCE, NOTES):
            stray.recv()
        if self.failure or self._failed_anywhere:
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
