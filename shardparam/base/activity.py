"""What a rank is doing, for `shardparam run --profile` and as ranges in a library's profiler."""

import contextlib
import enum
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any


class Activity(enum.Enum):
    """Every moment of a rank's main thread counts as one of these."""

    COMPUTING = "computing"
    WAITING = "waiting"
    MOVING = "moving data"
    UPDATING = "updating"


class Clock:
    """Adds up the time of the thread that makes it, from that thread's first activity on."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(Activity, 0.0)
        self._thread, self._current, self._since = threading.get_ident(), Activity.COMPUTING, 0.0

    def switch(self, activity: Activity) -> None:
        now = time.perf_counter()
        self.seconds[self._current] += now - (self._since or now)
        self._current, self._since = activity, now

    @contextlib.contextmanager
    def counting(self, activity: Activity) -> Iterator[None]:
        """Data that moves as a part of an update or of a wait counts for that."""
        outer = self._current
        if threading.get_ident() != self._thread or (activity is Activity.MOVING and outer is not Activity.COMPUTING):
            yield
            return
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(outer)


class Observers:
    """Those that are told of this process's activities. Without any, an activity costs one call."""

    def __init__(self) -> None:
        self._clock: Clock | None = None
        self._is_tracing: Callable[[], bool] = bool
        self._range: Callable[[str], AbstractContextManager[Any]] = contextlib.nullcontext
        self._nothing = contextlib.nullcontext()

    def start_clock(self) -> Clock:
        self._clock = Clock()
        return self._clock

    def use_profiler(self, is_on: Callable[[], bool], named: Callable[[str], AbstractContextManager[Any]]) -> None:
        self._is_tracing, self._range = is_on, named

    def doing(self, activity: Activity, name: str) -> AbstractContextManager[Any]:
        """A context for one activity. Its range is called "shardparam: " and the name."""
        return self._observed(activity, name) if self._clock or self._is_tracing() else self._nothing

    @contextlib.contextmanager
    def _observed(self, activity: Activity, name: str) -> Iterator[None]:
        with (
            self._range(f"shardparam: {name}") if self._is_tracing() else self._nothing,
            self._clock.counting(activity) if self._clock else self._nothing,
        ):
            yield


OBSERVERS = Observers()
doing = OBSERVERS.doing
