"""`SecondThread`: a transport on which one more thread makes collective calls, while the main thread makes its own."""

import dataclasses
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from shardparam.base import ambient
from shardparam.base.ownership import Owner
from shardparam.comm.communicator import Communicator
from shardparam.runtime import watch

if TYPE_CHECKING:
    from shardparam.runtime.mpi import MpiTransport

_ENDING_SECONDS = 1.0  # how long a thread that has handed over its result may take to end
_open: dict[watch.WatchedTransport, SecondThread] = {}  # by the first transport


class SecondThread:
    """A real rank's second transport. It has an owner of its own, so neither thread ever waits for the other's call."""

    def __init__(self, first: MpiTransport) -> None:
        home = dataclasses.replace(first.home, owner=Owner())
        self._first = first
        self.transport = cast("MpiTransport", ambient.run_as(home, first.first_ranks, first.size, is_second=True))
        self._last: threading.Thread | None = None
        if first.home.sealed:
            first.home.at_end.callback(self._close)

    @staticmethod
    def of(world: Communicator) -> SecondThread | None:
        """Collective over the world: the one that it has, unless its ranks are simulated or MPI allows no threads."""
        with world.operation:
            world.agree("the start of a second thread's transport")
            transport = world.transport
            if not isinstance(transport, watch.WatchedTransport) or not transport.has_background:
                return None
            if transport not in _open:
                _open[transport] = SecondThread(cast("MpiTransport", transport))
            return _open[transport]

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that uses this transport. Threads may take turns, each once the last has ended."""
        last, self._last = self._last, threading.current_thread()
        if last and last is not self._last:
            last.join(_ENDING_SECONDS)
        return ambient.run_as(self.transport.home, function, *args, **kwargs)

    def _close(self) -> None:
        """At the end of a multi-rank test, in which others may still wait for this rank on the first transport."""
        del _open[self._first]
        self._first.end_calls()
        watch.serve_until(self.transport.finish())
        self.transport.close()
