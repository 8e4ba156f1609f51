"""The simulated back end: a thread per rank, of which only one runs at a time."""

import concurrent.futures
import contextlib
import contextvars
import inspect
import queue
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from sys import _current_frames  # documented, despite its name
from typing import Any

from shardparam.base import ambient
from shardparam.base.errors import CheckpointError, CollectiveError, check_integer
from shardparam.base.ownership import Owner
from shardparam.base.text import name_ranks
from shardparam.comm.communicator import Communicator
from shardparam.comm.lanes import Lane
from shardparam.comm.transport import report_seconds, user_line
from shardparam.runtime import jax_threads, job, workers
from shardparam.runtime.process_state import ProcessState
from shardparam.runtime.simulated_transport import SimulatedTransport

Errand = Callable[[], object]


class _Released(BaseException):
    """Unwinds a rank after another has raised."""


class _Simulation:
    """Runs simulated ranks in turns: a rank's turn lasts until it waits, and a deadlock is found when none can run."""

    def __init__(self, size: int, ranks_per_host: int, state: ProcessState) -> None:
        self.size, self.state, self._hosts = size, state, tuple(rank // ranks_per_host for rank in range(size))
        self._outer = ambient.current().in_main_thread
        self.due: deque[Lane] = deque()
        self.ranks: list[SimulatedTransport] = []
        self.ready: deque[SimulatedTransport] = deque()
        self.running: SimulatedTransport | None = None
        self.turns = 0
        self.results: list[Any] = [None] * size
        self.error: BaseException | None = None
        self._errands: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()  # `None` once all ranks have ended
        self._patience = 5.0 if size > 1 else 0.0  # seconds, for what a rank leaves running, such as a last save

    def add_rank(self, work: Callable[[], Any]) -> None:
        """Run in a context of the new rank's own."""
        number = len(self.ranks)
        thread = threading.Thread(
            target=lambda: context.run(self.run_rank, rank, work), name=f"{workers.RANK_PREFIX}{number}", daemon=True
        )
        here = ambient.current().child(owner=Owner(thread), in_main_thread=self.in_main_thread)
        ambient.CURRENT.set(here)
        context, rank = contextvars.copy_context(), SimulatedTransport(number, self._hosts, self)
        here.join(Communicator.over(rank))
        self.ranks.append(rank)
        self.ready.append(rank)

    def run_rank(self, rank: SimulatedTransport, work: Callable[[], Any]) -> None:
        try:
            if self.error is None:
                with jax_threads.own_traces():
                    self.results[rank.rank] = work()
                rank.home.owner.catch_up()
                if not rank.home.owner.await_adopted(self._patience) and self.size > 1:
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
            if self.error is None:
                rank.keep_promises()
            rank.end()
        self.pass_turn(rank)

    def sleep(self, rank: SimulatedTransport) -> None:
        """Let other ranks run, until this one has what it awaits."""
        frame: Any = inspect.currentframe()
        while frame.f_code is not _Simulation.run_rank.__code__ and frame.f_back:
            if frame.f_code.co_name == "_find_and_load":  # the next rank would block on Python's import lock
                self.fail(
                    f"rank {rank.rank} calls {rank.call} at {rank.line} while importing {frame.f_locals['name']!r}, "
                    "but simulated ranks cannot switch there; move the call into a function"
                )
            frame = frame.f_back
        if self.error is not None:
            self.release()
        if rank.awaited:
            self.pass_turn(rank)
            rank.turn.acquire()
        else:  # woken already: unwind before another rank runs
            self.ready.remove(rank)
        if self.error is not None:
            raise _Released
        if rank.failure:
            raise CollectiveError(rank.failure)

    def release(self) -> None:
        for rank in self.ranks:
            rank.wake()

    def fail(self, reason: str) -> None:
        for rank in self.ranks:
            rank.note_failure(reason)
        self.release()

    def pass_turn(self, leaving: SimulatedTransport | None) -> None:
        if not self.ready and not all(rank.done for rank in self.ranks):
            self.fail(self._describe_deadlock())
        self.running = following = self.ready.popleft() if self.ready else None
        self.turns += 1
        self.state.switch(leaving.rank if leaving else None, following.rank if following else None)
        if following is None:
            self._errands.put(None)
        elif following.thread.ident is None:
            self._start(following)
        else:
            following.turn.release()

    def _start(self, rank: SimulatedTransport) -> None:
        try:
            rank.thread.start()
        except (RuntimeError, MemoryError) as cause:
            self.error = self.error or RuntimeError(
                f"cannot start the thread of simulated rank {rank.rank} of {self.size} ({cause}); simulate fewer "
                "ranks, or raise the limits on threads and memory (ulimit -u and -v, or a container's pids limit)"
            )
            for other in self.ranks:
                if other.thread.ident is None:
                    other.end()
            self.ready = deque(other for other in self.ready if not other.done)
            self.release()
            self.pass_turn(rank)

    def _describe_deadlock(self) -> str:
        waits = defaultdict(list)
        awaited = {rank: sorted(rank.awaited()) for rank in self.ranks if rank.awaited}
        for rank, peers in awaited.items():
            waits[f"in {rank.call} at {rank.line} for {name_ranks(peers)}"].append(rank.rank)
        lines = ""
        for text, ranks in waits.items():
            lines += f"\n  {name_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'} {text}"
        gone = sorted({peer for peers in awaited.values() for peer in peers if self.ranks[peer].done})
        if not gone:
            return f"deadlock: ranks wait for each other in a cycle:{lines}"
        return (
            f"deadlock: {name_ranks(gone)} {'has' if len(gone) == 1 else 'have'} finished; every rank must make the "
            f"same collective calls, so look for an early exit, an `if rank == 0`, or unequal batch counts:{lines}"
        )

    def _check_mail(self) -> None:
        if self.error is not None or any(rank.failure for rank in self.ranks):
            return
        for rank in self.ranks:
            for peer in rank.mail.sent:
                if left := rank.mail.undelivered(peer, self.ranks[peer].mail.taken[rank.rank]):
                    self.error = self.error or CollectiveError(left)

    def in_main_thread[Result](self, work: Callable[[], Result]) -> Result:
        """For a rank: have the thread that began the simulation do something, as only it may set a signal's handler."""
        done: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def errand() -> None:
            try:
                done.set_result(self._outer(work))
            except BaseException as error:
                done.set_exception(error)

        self._errands.put(errand)
        return done.result()

    def _is_over_within(self, seconds: float) -> bool:
        with contextlib.suppress(queue.Empty):
            while errand := self._errands.get(timeout=seconds):
                errand()
            return True
        return False

    def supervise(self) -> None:
        seconds, turns = report_seconds(), 1
        try:
            self.pass_turn(None)
            while not self._is_over_within(seconds):
                running = self.running
                if running and turns == self.turns and any(rank.awaited for rank in self.ranks):
                    assert running.thread.ident
                    line = user_line(_current_frames().get(running.thread.ident))
                    sys.stderr.write(f"shardparam: simulated ranks wait for rank {running.rank}, at {line}\n")
                turns = self.turns
        except KeyboardInterrupt as interrupt:
            self.error = interrupt  # the running rank stops at its next collective
            self._is_over_within(1)
            raise

    def outcome(self) -> list[Any]:
        """Once all ranks have ended: clean up after them, and return their results or raise the first error."""
        for rank in self.ranks:
            rank.home.at_end.close()
            if rank.thread.ident:
                rank.thread.join()
        self._check_mail()
        failure = job.failure_of_saves([rank.home for rank in self.ranks])
        results, error = self.results, self.error or (CheckpointError(failure) if failure else None)
        self.results, self.error = [], None  # transports outlive the simulation, and would keep these
        if error is not None:
            raise error
        return results


def simulate[Result](
    fn: Callable[..., Result], *args: Any, ranks: int, ranks_per_host: int | None = None
) -> list[Result]:
    """Run `fn(*args)` once per rank, in this process, and return the results by rank.

    Ranks take turns, switching only inside collectives, so a simulation is repeatable. If a rank raises, the
    others are released and its exception is raised here. With `ranks_per_host`, each host has so many consecutive
    ranks, and collectives take the ways that they would across hosts; `sp.world().traffic()` shows the bytes.
    """
    return run_ranks(lambda: fn(*args), ranks, ranks_per_host, ProcessState(check_integer(ranks, "ranks", 1)))


def run_ranks[Result](
    work: Callable[[], Result], ranks: int, per_host: int | None, state: ProcessState
) -> list[Result]:
    per_host = ranks if per_host is None else check_integer(per_host, "ranks_per_host", 1)
    simulation = _Simulation(ranks, per_host, state)
    for _ in range(ranks):
        contextvars.copy_context().run(simulation.add_rank, work)
    with workers.passing_on_ranks(), jax_threads.pool_for(ranks):
        simulation.supervise()
    return simulation.outcome()
