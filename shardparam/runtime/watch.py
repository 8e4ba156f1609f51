"""Waiting between processes without hanging.

A rank that has waited for a while sends a probe to the rank it awaits. A receiver that has indeed not served it yet
answers if it has finished, and otherwise passes the probe on to the rank that it awaits itself. A probe that comes
back to its sender, still in the same wait, has gone round a cycle (edge chasing, after Chandy, Misra and Haas).
"""

import contextlib
import itertools
import os
import sys
import threading
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from sys import _current_frames  # documented, despite its name
from typing import Any, NamedTuple, NoReturn

from shardparam.base.errors import CollectiveError
from shardparam.base.text import name_ranks
from shardparam.comm.lanes import Purpose
from shardparam.comm.transport import Transport, report_seconds, user_line

# Between a pair of ranks, each lane has a channel of sends and one of receives. The last is that of notes.
NOTES = 2 * len(Purpose)
_SPIN_SECONDS, _PROBE_SECONDS, _NAP_SECONDS = 0.05, 0.25, 0.0005
_BACKLOG_FACTOR = 4
_HOLD_SECONDS = 5.0  # how long a signal handler waits for an operation that waits for other ranks to begin it
_PROCESS = os.urandom(8)
_wait_numbers = itertools.count()

live: list[WatchedTransport] = []  # all open transports of this process: a probe may arrive on any of them
os.register_at_fork(after_in_child=live.clear)
program_ended = threading.Event()  # the main thread has left the script, though other threads may go on


def _main_thread_awaits_another() -> bool:
    frame = _current_frames().get(threading.main_thread().ident or 0)
    innermost = [frame.f_code, frame.f_back.f_code] if frame and frame.f_back else []
    return Future.result.__code__ in innermost or threading.Thread.join.__code__ in innermost


class Need(NamedTuple):
    """What a wait lacks: `peer`'s operation number `count` towards this rank on `channel`."""

    peer: int
    channel: int
    count: int  # type: ignore[assignment]


class Wait(NamedTuple):
    """One wait of this process that has lasted a while, as probes describe it to other ranks."""

    transport: WatchedTransport
    identity: tuple[bytes, int]
    text: str
    needs: list[Need]
    in_program: bool  # the main thread waits, so only the peer's main thread can serve it

    def holds_up(self, transport: WatchedTransport) -> bool:
        """Whether this process can make no call on a transport before this wait is over."""
        if transport.is_second == self.transport.is_second:
            return True
        if transport.is_second:
            return all(thread.daemon for thread in self.transport.home.owner.threads()[1:])
        return _main_thread_awaits_another()

    def probe(self, path: tuple[Any, ...]) -> None:
        for need in self.needs:
            step = (self.identity, f"{self.text} for rank {need.peer}")
            origin = (path or (step,))[0][0][0]
            self.transport.post(need.peer, ("probe", need, (*path, step), self.in_program), origin)


class WatchedTransport(Transport):
    """A transport between processes, whose waits find cycles and finished peers, and report slow ones."""

    def __init__(self, rank: int, size: int, is_second: bool = False) -> None:
        super().__init__(rank, size)
        self.served = [defaultdict[int, int](int) for _ in range(NOTES + 1)]  # operations begun, by channel and peer
        self.finished = False
        self.is_second = is_second  # it carries the calls of a second thread, beside the main thread's
        self._most_seconds = float("inf")  # after which a wait fails
        self.crashed: set[int] = set()  # peers that have said that they are about to end the job
        self._report_seconds = report_seconds()
        live.append(self)

    @abstractmethod
    def post(self, peer: int, message: tuple[Any, ...], topic: Any) -> None:
        """Start sending a control message, unless `peer` has yet to take the last one on this topic."""

    @abstractmethod
    def poll(self) -> tuple[int, tuple[Any, ...]] | None:
        """A control message that has arrived, and its sender."""

    @abstractmethod
    def take_in(self, seconds: float) -> None:
        """Let messages arrive for so long, without looking for any."""

    def _serve_backlog(self, wait: Wait) -> None:
        """Serve, and work off messages that are queued ahead of the awaited one.

        Each look for a message lets only one more arrive, and searches all that the program has yet to receive. So a
        slow look shows a backlog, and cheap polls get a multiple of its time.
        """
        start = time.thread_time()
        serve(wait)
        self.take_in(min(_SPIN_SECONDS, _BACKLOG_FACTOR * (time.thread_time() - start)))

    @contextlib.contextmanager
    def timeout(self, seconds: float) -> Iterator[None]:
        """Inside it, a wait that lasts longer fails."""
        self._most_seconds = seconds
        try:
            yield
        finally:
            self._most_seconds = float("inf")

    def end_calls(self) -> None:
        """This rank makes no more calls, so a peer that waits for one is told."""
        self.keep_promises()
        self.finished = True

    def tell_all(self, *message: Any) -> None:
        for peer in range(self.size):
            if peer != self.rank:
                self.post(peer, message, message[0])

    def fail(self, reason: str) -> NoReturn:
        self.tell_all("failure", reason)
        super().fail(reason)

    def wait(self, done: Callable[[], Any], needs: Callable[[], list[Need]]) -> Any:
        """Poll `done` until it returns something. First yield the core, later sleep, probe and report."""
        start = time.monotonic()
        while time.monotonic() - start < _SPIN_SECONDS:
            for _ in range(16):
                if result := done():
                    return result
            os.sched_yield()
        text = f"rank {self.rank} waits in {self.call} at {user_line()}"
        in_program = threading.current_thread() is threading.main_thread() and not program_ended.is_set()
        wait = Wait(self, (_PROCESS, next(_wait_numbers)), text, needs(), in_program)
        next_probe, next_report = _PROBE_SECONDS, self._report_seconds
        while not (result := done()):
            time.sleep(_NAP_SECONDS)
            waited = time.monotonic() - start
            self._serve_backlog(wait)
            if self.failure:
                raise CollectiveError(self.failure)
            if waited > _HOLD_SECONDS:
                self.home.owner.let_signals_through()
            if waited > next_probe:
                next_probe = waited + _PROBE_SECONDS
                wait.needs[:] = needs()
                wait.probe(())
            if waited > self._most_seconds:
                self.fail(f"{text} for {name_ranks(sorted({need.peer for need in needs()}))}, past its timeout")
            if waited > next_report:
                next_report *= 2
                awaited = name_ranks(sorted({need.peer for need in wait.needs}))
                sys.stderr.write(f"shardparam: {text} for {awaited}, for {waited:.0f} s so far\n")
        return result

    def _has_yet_to_serve(self, peer: int, need: Need) -> bool:
        """A lane that is at work will come to it without the program."""
        is_at_work = need.channel // 2 < Purpose.MAIL and bool(self.lanes[need.channel // 2].jobs)
        return not is_at_work and self.served[need.channel][peer] < need.count

    def handle(self, peer: int, message: tuple[Any, ...], wait: Wait | None) -> None:
        match message:
            case ("crashed",):
                self.crashed.add(peer)
            case ("failure", reason):
                self.failure = self.failure or reason
            case ("finished", identity) if wait and wait.identity == identity and not wait.transport.failure:
                wait.transport.fail(
                    f"rank {peer} has finished, but {wait.text} for it; every rank must make the same collective "
                    "calls, so look for an early exit, an `if rank == 0`, or unequal numbers of batches"
                )
            case ("probe", need, path, in_program) if self._has_yet_to_serve(peer, need):
                seen = [identity for identity, _ in path]
                if self.finished or (in_program and wait is None and program_ended.is_set()):
                    if len(path) == 1:
                        self.post(peer, ("finished", seen[0]), "finished")
                elif wait and seen[0] == wait.identity:
                    wait.transport.fail("ranks wait for each other in a cycle:" + "".join(f"\n  {t}" for _, t in path))
                elif wait and wait.identity not in seen:
                    wait.probe(path)


def serve(wait: Wait | None = None) -> None:
    """Handle the control messages that have arrived."""
    for transport in live:
        while (wait is None or wait.holds_up(transport)) and (arrived := transport.poll()):
            transport.handle(*arrived, wait)


def serve_until(done: Callable[[], Any], seconds: float = float("inf")) -> bool:
    """Idle, answering probes, until `done` or for `seconds`. Return whether it is done."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        serve()
        time.sleep(min(0.02, waited / 10))
    return True
