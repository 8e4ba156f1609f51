"""The simulated back end: a thread per rank, of which only one runs at a time."""

import contextvars
import ctypes
import inspect
import pickle
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from sys import _current_frames  # documented, despite its name
from typing import Any, NoReturn, TypeVar

from shardparam.base import ambient
from shardparam.base.errors import CollectiveError, check_integer
from shardparam.base.text import name_ranks
from shardparam.comm.communicator import Communicator
from shardparam.comm.transport import Span, Transport, report_seconds, user_line
from shardparam.runtime import jax_threads, workers
from shardparam.runtime.process_state import ProcessState

Result = TypeVar("Result")


class _Released(BaseException):
    """Unwinds a rank after another has raised."""


class SimulatedTransport(Transport):
    def __init__(self, rank: int, simulation: "_Simulation") -> None:
        super().__init__(rank, simulation.size)
        self.notes = 0  # how many this rank has sent
        self.turn = threading.Lock()
        self.turn.acquire()
        self.thread: threading.Thread | None = None
        self.done = False
        self.line = ""  # where it last waited
        self.awaited: dict[int, int] = {}  # open operations by peer; the rank sleeps until there is none
        self._simulation = simulation
        self._notes: dict[int, deque[bytes]] = defaultdict(deque)
        self._wants_note_from: int | None = None
        # Spans that this rank has posted before their peer came, by whether they are sent and by peer.
        self._posted: dict[tuple[bool, int], deque[Span]] = defaultdict(deque)

    def send_note(self, peer: int, note: Any) -> None:
        self.notes += 1
        self._simulation.ranks[peer].deliver(self.rank, pickle.dumps(note))  # as under MPI, it gets a copy

    def deliver(self, sender: int, note: bytes) -> None:
        self._notes[sender].append(note)
        if self._wants_note_from == sender:
            self._wants_note_from = None
            self._served_by(sender)

    def receive_note(self, peer: int) -> Any:
        if not self._notes[peer]:
            self._wants_note_from, self.awaited[peer] = peer, 1
            self._sleep()
        return pickle.loads(self._notes[peer].popleft())

    def flush_notes(self) -> None:
        pass

    def transfer(self, sends: list[Span], receives: list[Span]) -> None:
        for sending, spans in ((True, sends), (False, receives)):
            for span in spans:
                peer, at, size = span
                if not self._simulation.ranks[peer].meet(self.rank, sending, at, size):
                    self._posted[sending, peer].append(span)
                    self.awaited[peer] = self.awaited.get(peer, 0) + 1
        if self.awaited:
            self._sleep()

    def meet(self, peer: int, sending: bool, theirs: int, size: int) -> bool:
        """Copy to or from a peer's span, if this rank has posted its counterpart."""
        if not (waiting := self._posted.get((not sending, peer))):
            return False
        _, mine, posted_size = waiting.popleft()
        assert size == posted_size
        ctypes.memmove(*((mine, theirs) if sending else (theirs, mine)), size)
        self._served_by(peer)
        return True

    def fail(self, reason: str) -> NoReturn:
        self._simulation.fail(reason)
        super().fail(reason)

    def _served_by(self, peer: int) -> None:
        self.awaited[peer] -= 1
        if not self.awaited[peer]:
            del self.awaited[peer]
            if not self.awaited:
                self._simulation.ready.append(self)

    def wake(self) -> None:
        """Stop waiting, and withdraw what was posted: its memory is about to go."""
        if self.awaited:
            self.awaited.clear()
            self._posted.clear()
            self._wants_note_from = None
            self._simulation.ready.append(self)

    def _sleep(self) -> None:
        simulation = self._simulation
        self.line = user_line()
        frame: Any = inspect.currentframe()
        while frame.f_code is not _Simulation.run_rank.__code__ and frame.f_back:
            if frame.f_code.co_name == "_find_and_load":  # the next rank would block on Python's import lock
                simulation.fail(
                    f"rank {self.rank} calls {self.call} at {self.line} while importing {frame.f_locals['name']!r}, "
                    "but simulated ranks cannot switch there; move the call into a function"
                )
            frame = frame.f_back
        if simulation.error is not None:
            simulation.release()
        if self.awaited:
            simulation.pass_turn(self)
            self.turn.acquire()
        else:  # woken already: unwind before another rank runs
            simulation.ready.remove(self)
        if simulation.error is not None:
            raise _Released
        if self.failure:
            raise CollectiveError(self.failure)

    def present_line(self) -> str:
        assert self.thread and self.thread.ident
        return user_line(_current_frames().get(self.thread.ident))


class _Simulation:
    def __init__(self, size: int, state: ProcessState) -> None:
        self.size, self.state = size, state
        self.ranks: list[SimulatedTransport] = []
        self.ready: deque[SimulatedTransport] = deque()
        self.running: SimulatedTransport | None = None
        self.turns = 0
        self.results: list[Any] = [None] * size
        self.error: BaseException | None = None
        self.over = threading.Event()
        self._patience = 5.0 * (size > 1)  # seconds, for what a rank leaves running, such as a last save

    def add_rank(self, work: Callable[[], Any]) -> None:
        """Run in a context of the new rank's own."""
        here = ambient.current().child()
        ambient.CURRENT.set(here)
        rank = SimulatedTransport(len(self.ranks), self)
        here.world = Communicator.over(rank)
        context = contextvars.copy_context()
        rank.thread = threading.Thread(
            target=context.run, args=(self.run_rank, rank, work), daemon=True,
            name=f"{workers.RANK_PREFIX}{rank.rank}",
        )  # fmt: skip
        here.owner.main, here.owner.started = rank.thread, []
        self.ranks.append(rank)
        self.ready.append(rank)

    def run_rank(self, rank: SimulatedTransport, work: Callable[[], Any]) -> None:
        try:
            if self.error is None:
                with jax_threads.own_traces():
                    self.results[rank.rank] = work()
                rank.home.owner.catch_up()
                if not workers.await_background(rank.home, self._patience) and self.size > 1:
                    self._patience = 0.0
                    sys.stderr.write(
                        f"shardparam: simulated rank {rank.rank} has ended with a thread or task at work, which can "
                        "make no more collective calls; join it first\n"
                    )
        except BaseException as error:
            if self.error is None:
                error.add_note(f"raised on rank {rank.rank} of {self.size} simulated ranks")
                self.error = error
            self.release()
        with rank.home.owner.lock:  # a thread of the rank may still be in a collective
            rank.done = True
            rank.refusal = "the simulated rank that it belongs to has ended" if self.size > 1 else None
        self.pass_turn(rank)

    def release(self) -> None:
        for rank in self.ranks:
            rank.wake()

    def fail(self, reason: str) -> None:
        for rank in self.ranks:
            rank.failure = rank.failure or reason
        self.release()

    def pass_turn(self, leaving: SimulatedTransport | None) -> None:
        if not self.ready and not all(rank.done for rank in self.ranks):
            self.fail(self._describe_deadlock())
        self.running = following = self.ready.popleft() if self.ready else None
        self.turns += 1
        self.state.switch(leaving.rank if leaving else None, following.rank if following else None)
        if following is None:
            self.over.set()
        elif following.thread and following.thread.ident is None:
            self._start(following, following.thread)
        else:
            following.turn.release()

    def _start(self, rank: SimulatedTransport, thread: threading.Thread) -> None:
        try:
            thread.start()
        except (RuntimeError, MemoryError) as cause:
            self.error = self.error or RuntimeError(
                f"cannot start the thread of simulated rank {rank.rank} of {self.size} ({cause}); simulate fewer "
                "ranks, or raise the limits on threads and memory (ulimit -u and -v, or a container's pids limit)"
            )
            for unborn in (other for other in self.ranks if other.thread and other.thread.ident is None):
                unborn.done = True
            self.ready = deque(other for other in self.ready if not other.done)
            self.release()
            self.pass_turn(rank)

    def _describe_deadlock(self) -> str:
        waits = defaultdict(list)
        for rank in self.ranks:
            if not rank.done:
                waits[f"in {rank.call} at {rank.line} for {name_ranks(sorted(rank.awaited))}"].append(rank.rank)
        lines = "".join(
            f"\n  {name_ranks(ranks)} wait{'s' * (len(ranks) == 1)} {text}" for text, ranks in waits.items()
        )
        gone = sorted({peer for rank in self.ranks for peer in rank.awaited if self.ranks[peer].done})
        if not gone:
            return f"deadlock: ranks wait for each other in a cycle:{lines}"
        return (
            f"deadlock: {name_ranks(gone)} {'has' if len(gone) == 1 else 'have'} finished; every rank must make the "
            f"same collective calls, so look for an early exit, an `if rank == 0`, or unequal batch counts:{lines}"
        )

    def supervise(self) -> None:
        seconds, turns = report_seconds(), 1
        try:
            self.pass_turn(None)
            while not self.over.wait(seconds):
                running = self.running
                if running and turns == self.turns and any(rank.awaited for rank in self.ranks):
                    sys.stderr.write(
                        f"shardparam: simulated ranks wait for rank {running.rank}, at {running.present_line()}\n"
                    )
                turns = self.turns
        except KeyboardInterrupt as interrupt:
            self.error = interrupt  # the running rank stops at its next collective
            self.over.wait(1)
            raise


def simulate(fn: Callable[..., Result], *args: Any, ranks: int) -> list[Result]:
    """Run `fn(*args)` once per rank, in this process, and return the results by rank.

    Ranks take turns, switching only inside collectives, so a simulation is repeatable. If a rank raises, the
    others are released and its exception is raised here.
    """
    return run_ranks(lambda: fn(*args), ranks, ProcessState(check_integer(ranks, "ranks", 1)))


def run_ranks(work: Callable[[], Result], ranks: int, state: ProcessState) -> list[Result]:
    simulation = _Simulation(ranks, state)
    for _ in range(ranks):
        contextvars.copy_context().run(simulation.add_rank, work)
    with workers.passing_on_ranks(), jax_threads.pool_for(ranks):
        simulation.supervise()
    for rank in simulation.ranks:
        if rank.thread and rank.thread.ident:
            rank.thread.join()
    results, error = simulation.results, simulation.error
    simulation.results, simulation.error = [], None  # transports outlive the simulation, and would keep these
    if error is not None:
        raise error
    return results
