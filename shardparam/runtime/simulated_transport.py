"""A simulated rank's transport. Whichever side of a message comes second copies it."""

import ctypes
import pickle
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any, NoReturn, Protocol

from shardparam.comm.lanes import Job, Lane, Span
from shardparam.comm.transport import Transport, user_line


class Turns(Protocol):
    """What a transport needs of its simulation."""

    ranks: list[SimulatedTransport]
    ready: deque[SimulatedTransport]
    due: deque[Lane]  # background lanes that can advance

    def sleep(self, rank: SimulatedTransport) -> None: ...

    def fail(self, reason: str) -> None: ...


class _Posted:
    """The spans that a lane has posted together, counted until their peers have met them."""

    def __init__(self, lane: Lane) -> None:
        self.lane, self.open = lane, Counter[int]()  # how many spans each peer has yet to meet


class SimulatedTransport(Transport):
    """A simulated rank's transport: it copies within the process, and gives up its turn to wait."""

    def __init__(self, rank: int, hosts: tuple[int, ...], turns: Turns) -> None:
        super().__init__(rank, len(hosts))
        self.hosts, self.has_background, self._turns = hosts, True, turns
        self.turn = threading.Lock()  # released to let this rank run
        self.turn.acquire()
        self.thread = self.home.owner.main
        self.done = False
        self.line = ""  # where it last waited
        self.awaited: Callable[[], Collection[int]] | None = None  # the peers for which it sleeps, until none is left
        self._notes: dict[int, deque[bytes]] = {}
        # Spans that this rank has posted before their peer came, by lane, whether they are sent, and peer.
        self._unmet: dict[tuple[int, bool, int], deque[tuple[int, int, _Posted]]] = defaultdict(deque)

    def post_note(self, peer: int, raw: bytes) -> None:
        self._turns.ranks[peer].deliver(self.rank, raw)

    def deliver(self, sender: int, raw: bytes) -> None:
        self._notes.setdefault(sender, deque()).append(raw)
        self.poke()

    def receive_note(self, peer: int) -> Any:
        self._wait(lambda: () if self._notes.get(peer) else (peer,))
        return pickle.loads(self._notes[peer].popleft())

    def flush_notes(self) -> None:
        pass

    def post_spans(self, lane: Lane, sends: list[Span], receives: list[Span]) -> _Posted:
        posted = _Posted(lane)
        for sending, spans in ((True, sends), (False, receives)):
            for peer, at, size in spans:
                if not self._turns.ranks[peer].meet((lane.purpose, not sending, self.rank), at, size):
                    self._unmet[lane.purpose, sending, peer].append((at, size, posted))
                    posted.open[peer] += 1
        return posted

    def meet(self, key: tuple[int, bool, int], theirs: int, size: int) -> bool:
        """Copy to or from a peer's span, if this rank has posted its counterpart."""
        if not (waiting := self._unmet.get(key)):
            return False
        (mine, posted_size, posted), (_, is_sent, peer) = waiting.popleft(), key
        if not waiting:
            del self._unmet[key]
        assert size == posted_size
        ctypes.memmove(*((theirs, mine) if is_sent else (mine, theirs)), size)
        posted.open[peer] -= 1
        if not posted.open[peer]:
            del posted.open[peer]
        if not posted.open:
            if posted is posted.lane.posted:
                self._turns.due.append(posted.lane)
            self.poke()
        return True

    def complete(self, posted: _Posted) -> None:
        self._advance_lanes()  # those whose mail it has taken
        self._wait(lambda: posted.open)

    def drive(self, lane: Lane) -> None:
        """Lanes have no threads. The rank that makes any of them due advances them all."""
        if lane.posted is None:
            self._turns.due.append(lane)
        self._advance_lanes()

    def _advance_lanes(self) -> None:
        due = self._turns.due
        while due:
            lane = due.popleft()
            while lane.jobs and not (lane.posted and lane.posted.open):
                lane.advance()
            lane.transport.poke()

    def await_job(self, job: Job) -> None:
        self._wait(lambda: () if job.is_done else job.lane.posted.open or (self.rank,))

    def fail(self, reason: str) -> NoReturn:
        self._turns.fail(reason)
        super().fail(reason)

    def note_failure(self, reason: str) -> None:
        self.failure = self.failure or reason

    def end(self) -> None:
        """The rank has ended, or will never start."""
        self.done = True
        if self.size > 1:
            self.refusal = "the simulated rank that it belongs to has ended"

    def poke(self) -> None:
        """Make the rank ready to run, if what it awaits has come."""
        if self.awaited and not self.awaited():
            self.awaited = None
            self._turns.ready.append(self)

    def wake(self) -> None:
        """Stop waiting, and withdraw what was posted: its memory is about to go."""
        if self.awaited:
            self.awaited = None
            self._unmet.clear()
            self._turns.ready.append(self)

    def _wait(self, awaited: Callable[[], Collection[int]]) -> None:
        if awaited():
            self.awaited, self.line = awaited, user_line()
            self._turns.sleep(self)
