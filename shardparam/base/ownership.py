"""One owner of a rank's state at a time.

An operation is a step, a save, a load or any other collective. While one is under way, another thread's operation
waits for it, and a signal handler is held back or, where that would cost too much, refused.
"""

import contextlib
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from shardparam.base import signals
from shardparam.base.threads import OWN_PREFIX

_get_ident = threading.get_ident
_PAUSE_SECONDS = 0.1  # assignments that are closer than this count as one update


class Owner:
    """Lets one thread at a time work on a rank's state, and knows the rank's threads.

    As a context it is an operation, inside which others may run. A simulated rank gives the thread that runs it.
    """

    def __init__(self, simulated: threading.Thread | None = None) -> None:
        self.lock = threading.RLock()
        self.closed_by: str | None = None  # an operation inside which no other may run
        self.main = simulated or threading.main_thread()  # the thread that runs the rank's program
        self.is_simulated = simulated is not None
        self._started: list[threading.Thread] = []  # by a simulated rank; a real one has all the process's
        self._outstanding: list[Any] = []  # the threads and pools' tasks that a simulated rank waits for at its end
        self.is_agreeing = False  # an operation has yet to find the other ranks, so it has changed nothing
        self.writers: list[None] = []  # an entry for each thread that waits to assign values
        self.stand_in: int | None = None  # a library's thread that is making a call for the program, as under `jit`
        self.await_stand_ins: Callable[[], object] | None = None  # waits for the calls that this thread has left to it
        self._last_assignment = 0, 0.0  # by which thread, and when
        self._helper: threading.Thread | None = None
        self._holds: list[bool] = []  # for each open operation, whether it began to hold back signals
        _OWNERS.add(self)

    def __enter__(self) -> None:
        if self.await_stand_ins:
            self.catch_up()
        holds = _get_ident() == threading.main_thread().ident and signals.hold()
        try:
            self.lock.acquire()
        except BaseException:
            if holds:
                signals.release()
            raise
        self._holds.append(holds)
        if self.closed_by:
            self.__exit__()
            raise self.refusal()
        if holds:
            self.is_agreeing = True

    def __exit__(self, *_: Any) -> None:
        holds = self._holds.pop()
        if holds:
            self.is_agreeing = False
        self.lock.release()
        if holds:
            signals.release()

    @contextlib.contextmanager
    def closed(self, by: str) -> Iterator[None]:
        """Inside an operation: a stretch in which no other may start."""
        self.closed_by = by
        try:
            yield
        finally:
            self.closed_by = None

    def catch_up(self) -> None:
        """Before an operation: those that the program has left to a stand-in come first."""
        if self.await_stand_ins and self.stand_in != _get_ident():
            self.await_stand_ins()

    def expect_stand_ins(self, await_them: Callable[[], object]) -> None:
        """From now on a library's threads may make calls for the program, which `await_them` waits for."""
        self.await_stand_ins = await_them

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """This thread's calls count as the main thread's."""
        with self.lock:
            self.stand_in = _get_ident()
            try:
                yield
            finally:
                self.stand_in = None

    @contextlib.contextmanager
    def assigning(self) -> Iterator[None]:
        """Around one assignment. It may be one of many, so a save that makes it wait cannot trust what it has read."""
        self.writers.append(None)
        try:
            self.lock.acquire()
        finally:
            self.writers.pop()
        try:
            yield
        finally:
            self._last_assignment = _get_ident(), time.monotonic()
            self.lock.release()

    def has_interrupted_assignments(self) -> bool:
        """Inside an operation: whether another thread waits to assign, or was assigning and is about to go on."""
        thread, last = self._last_assignment
        while not self.writers and thread != _get_ident() and time.monotonic() < last + _PAUSE_SECONDS:
            time.sleep(0.002)
        return bool(self.writers)

    def close(self, by: str) -> None:
        """With the lock: refuse other operations, such as a signal handler's, until `reopen`."""
        self.closed_by = by

    def reopen(self) -> None:
        self.closed_by = None

    def note_agreement(self) -> None:
        """The operation has found the other ranks, and may now change things."""
        self.is_agreeing = False

    def refusal(self) -> RuntimeError:
        return RuntimeError(
            f"cannot start a step, save, load or collective in the middle of {self.closed_by}, as from a signal "
            "handler or a callback; set a flag there, and act on it between steps"
        )

    def let_signals_through(self) -> None:
        """During a long wait: run the held handlers, if the operation can still be left without harm."""
        if self.is_agreeing:
            closed, self.closed_by = self.closed_by, self.closed_by or "a wait for other ranks"
            try:
                signals.run_pending()
            finally:
                self.closed_by = closed

    def adopt_thread(self, thread: threading.Thread, is_awaited: bool) -> None:
        """Note a thread that a simulated rank is starting."""
        if self.is_simulated:
            self._started.append(thread)
            if is_awaited:
                self._outstanding.append(thread)

    def adopt_task(self, future: Any) -> None:
        """Note a task that a simulated rank has given to a pool."""
        if self.is_simulated:
            self._outstanding.append(future)
            future.add_done_callback(self._outstanding.remove)

    def await_adopted(self, seconds: float) -> bool:
        """Wait for those threads and tasks, as Python does at a process's exit. Returns whether they ended in time."""
        deadline = time.monotonic() + seconds
        while any(map(_is_at_work, self._outstanding.copy())):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def threads(self) -> list[threading.Thread]:
        """The rank's living threads, oldest first, but for shardparam's own."""
        self._started[:] = [thread for thread in self._started if thread.ident is None or thread.is_alive()]
        found = [self.main, *self._started] if self.is_simulated else threading.enumerate()
        return [thread for thread in found if not thread.name.startswith(OWN_PREFIX)]

    def name_helper(self) -> str:
        """For a thread other than the main one, a name that its counterparts on the other ranks have too.

        Nothing tells which of several threads' calls belong together, so it is empty while another that has made
        collective calls is alive.
        """
        me = threading.current_thread()
        if self._helper and self._helper is not me and self._helper.is_alive():
            return ""
        self._helper, kind = me, _kind(me)
        alike = [thread for thread in self.threads() if _kind(thread) == kind]
        return f"{kind!r} number {alike.index(me) + 1 if me in alike else 1}"

    def after_fork(self) -> None:
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:  # its holder has not come along, and may have left the parameters half changed
            self.lock, self._holds = threading.RLock(), []
            self.closed_by = "the operation that another thread was making when this process was forked"


def _is_at_work(work: Any) -> bool:
    return work.is_alive() if isinstance(work, threading.Thread) else not work.done()


def _kind(thread: threading.Thread) -> str:
    return re.sub(r"[-_]?\d+", "", thread.name)


_OWNERS: weakref.WeakSet[Owner] = weakref.WeakSet()


def _after_fork() -> None:
    for owner in _OWNERS:
        owner.after_fork()


os.register_at_fork(after_in_child=_after_fork)
