"""What a back end must provide: notes and raw bytes between pairs of ranks, each pair's in order."""

import contextlib
import inspect
import os
import pickle
import site
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from shardparam.base import ambient
from shardparam.base.activity import Activity, doing
from shardparam.base.errors import CollectiveError
from shardparam.comm.lanes import Job, Lane, Purpose, Span, Work
from shardparam.comm.mail import Mail

_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_NOT_THE_USERS = (_PACKAGE, contextlib.__file__)
_LIBRARIES = ("<frozen ", os.path.dirname(contextlib.__file__), *site.getsitepackages())


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line of a stack that is not shardparam's, nor, if there is a choice, an installed library's."""
    frame, in_a_library = frame or inspect.currentframe(), ""
    while frame:
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS):
            if not file.startswith(_LIBRARIES):
                return f"{file}:{frame.f_lineno}"
            in_a_library = in_a_library or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return in_a_library or "its exit"


def report_seconds() -> float:
    """How long a wait may last before it is reported."""
    text = os.environ.get("SHARDPARAM_REPORT_SECONDS", "60")
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"SHARDPARAM_REPORT_SECONDS must be a number of seconds above 0, not {text!r}")
    return float(text)


class Section(NamedTuple):
    """A stretch of the program that ranks must all be in, or all outside, when they call together."""

    name: str
    advice: str  # for when they are not


class Traffic(NamedTuple):
    """The bytes that a rank has sent."""

    within_host: int
    between_hosts: int


class Transport(ABC):
    """One rank's end of a world. Every group of ranks in that world talks through it."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.home = ambient.current()
        self.call = ""  # the collective under way, for messages
        self.calls = 0  # how many have been checked
        self.failure: str | None = None  # set once messages may be out of step; no collective runs after that
        self.refusal: str | None = None  # why this process may not use the transport at all
        self.groups: dict[tuple[int, ...], Any] = {}  # communicators by their ranks
        self.hosts = (0,) * size  # by rank, a number for its host
        self.has_background = False  # whether, on every rank, lanes can work while the program computes
        self.section: Section | None = None  # its name is a part of each call's fingerprint
        self.lanes = [Lane(purpose, self) for purpose in Purpose]
        self.in_line = self.lanes[Purpose.IN_LINE]
        self.mail = Mail(self.lanes[Purpose.MAIL], rank)
        self._passing = Lane(Purpose.IN_LINE, self)
        # Of what this rank has sent: within its host, and between hosts.
        self.messages, self.data_bytes, self.notes, self.note_bytes = [0, 0], [0, 0], [0, 0], [0, 0]
        if size > 1:
            _CONNECTED.add(self)

    @property
    def neighbours(self) -> tuple[int, ...]:
        """The ranks on this rank's host."""
        return tuple(rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank])

    def traffic(self) -> Traffic:
        return Traffic(*(data + notes for data, notes in zip(self.data_bytes, self.note_bytes)))

    def count(self, sends: list[Span]) -> None:
        hosts, mine = self.hosts, self.hosts[self.rank]
        for peer, _, size in sends:
            self.messages[is_far := hosts[peer] != mine] += 1
            self.data_bytes[is_far] += size

    def send_note(self, peer: int, note: Any) -> None:
        """Start sending a small Python value."""
        raw, is_far = pickle.dumps(note, pickle.HIGHEST_PROTOCOL), self.hosts[peer] != self.hosts[self.rank]
        self.notes[is_far] += 1
        self.note_bytes[is_far] += len(raw)
        self.post_note(peer, raw)

    @abstractmethod
    def post_note(self, peer: int, raw: bytes) -> None: ...

    @abstractmethod
    def receive_note(self, peer: int) -> Any:
        """Wait for `peer`'s next note."""

    @abstractmethod
    def flush_notes(self) -> None:
        """Wait until no sent note needs this rank's attention."""

    @abstractmethod
    def post_spans(self, lane: Lane, sends: list[Span], receives: list[Span]) -> Any:
        """Start moving them, and return something to wait for."""

    @abstractmethod
    def complete(self, posted: Any) -> None:
        """Wait for spans that were posted in line."""

    @abstractmethod
    def drive(self, lane: Lane) -> None:
        """See to it that a lane, which has a new job, advances whenever it can."""

    @abstractmethod
    def await_job(self, job: Job) -> None: ...

    def run(self, work: Work) -> None:
        """In line."""
        try:
            with doing(Activity.MOVING, "transfer"):
                for posted in work:
                    if posted is not None:
                        self.complete(posted)
        except BaseException:
            self.break_off(self.call)
            raise

    def run_as(self, call: str, work: Work) -> None:
        """In line, for a call that has no call check to name it."""
        self.call = call
        with doing(Activity.WAITING, "wait"):
            self.run(work)

    def break_off(self, call: str) -> None:
        """A call has ended half way. Refuse further ones, which would take its messages for their own."""
        self.failure = self.failure or f"{call} was interrupted on rank {self.rank}"

    def finish_job(self, job: Job) -> None:
        """Wait for work in the background."""
        self.check_usable(job.call)
        with self.home.owner.lock, doing(Activity.MOVING, "wait for a transfer"):
            self.call = job.call
            self.await_job(job)

    def passing_row(self, size: int) -> int:
        """The address of bytes that last from one collective to the next call of this."""
        return self._passing.scratch(size)

    def enter(self, section: Section | None) -> Section | None:
        """Makes the following calls a part of a section, or of none. Returns the one that they were in."""
        before, self.section = self.section, section
        return before

    def keep_promises(self) -> None:
        """At the end of the program: starts the work that peers are counting on."""
        for lane in self.lanes:
            lane.keep_promise()

    def begin_call(self, call: str) -> None:
        self.call, self.calls = call, self.calls + 1

    def check_usable(self, call: str) -> None:
        if self.refusal:
            raise CollectiveError(f"cannot run {call}: {self.refusal}")
        if self.failure:
            raise CollectiveError(f"cannot run {call} after an earlier failure: {self.failure}")

    def note_failure(self, reason: str) -> None:
        """Refuses further collectives on this rank, for a failure that every rank has seen."""
        self.failure = reason

    def disconnect(self) -> None:
        """For a worker process, which has inherited it."""
        self.refusal = _IN_A_WORKER.format(self.rank)

    def fail(self, reason: str) -> NoReturn:
        """Raise here and on the other ranks, and refuse further collectives."""
        self.failure = reason
        raise CollectiveError(reason)

    def check_home(self, what: str) -> None:
        here = ambient.current()
        if here is not self.home and here.sealed:
            raise RuntimeError(
                f"{what} was made outside this simulated rank or multi-rank test, as in a fixture or a shared module; "
                "make meshes and parameters inside the function that each rank runs"
            )


_CONNECTED: weakref.WeakSet[Transport] = weakref.WeakSet()
_IN_A_WORKER = (
    "this is a worker process of rank {}, which knows the rank's number but cannot speak for it; make collective "
    "calls in the rank itself, or give the worker a world of its own with sp.simulate(fn, ranks=1)"
)


def _disconnect() -> None:
    for transport in _CONNECTED:
        transport.disconnect()


os.register_at_fork(after_in_child=_disconnect)


class Alone(Transport):
    """A process with nobody to talk to: a world of one, or a rank's worker, which only knows who the rank is."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        super().__init__(rank, size)
        if size > 1:
            self.disconnect()

    def _no_peers(self, *_: Any) -> NoReturn:
        raise AssertionError("it has no peers")

    post_note = receive_note = flush_notes = post_spans = complete = drive = await_job = _no_peers  # type: ignore[assignment]
