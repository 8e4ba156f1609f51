"""What a call with `async_op=True` returns: a `Work`, and its future."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from shardparam.base.errors import CollectiveError
from shardparam.base.threads import OWN_PREFIX
from shardparam.comm.lanes import Job, Work
from shardparam.runtime.watch import WatchedTransport
from shardparam.torch.internals import never_compiled

_FAILURE_POLL_SECONDS = 0.1
# DDP waits for a future in C++, where no lane can advance, so a thread must complete it. It starts on first use.
_COMPLETER = ThreadPoolExecutor(1, f"{OWN_PREFIX}futures")


class Request(dist.Work):
    """The handle of a call. Unless a subclass says otherwise, its results are in place already."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def result(self) -> list[Any]:
        self.wait()
        return self._results

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future


class Moving(Request):
    """A checked call whose data moves in the background."""

    def __init__(self, results: list[Any], job: Job) -> None:
        super().__init__(results)
        self._job = job

    @never_compiled
    def wait(self, timeout: Any = None) -> bool:
        self._job.wait()
        return True

    def is_completed(self) -> bool:
        return self._job.is_done if self._has_thread() else self.wait()

    def get_future(self) -> Any:
        if not self._has_thread():
            return super().get_future()
        job, ended = self._job, threading.Event()
        job.lane.start(job.call, _setting(ended), None)

        def results() -> list[Any]:
            while not (job.is_done or ended.wait(_FAILURE_POLL_SECONDS)):
                if failure := job.lane.transport.failure:
                    raise CollectiveError(failure)
            return self._results

        return _Later(results)

    def _has_thread(self) -> bool:
        """A simulated rank's lanes advance only while it lets other ranks run."""
        return isinstance(self._job.lane.transport, WatchedTransport)


def _setting(event: threading.Event) -> Work:
    event.set()
    yield from ()


class _Later(torch.futures.Future):
    """The result of a function that the completer runs in its turn.

    Callbacks run there too, even if they come after the result. They may make collective calls, which must come from
    the same thread, and in the same order, on every rank.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        _COMPLETER.submit(self._complete, function)

    def _complete(self, function: Callable[[], Any]) -> None:
        try:
            result = function()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(result)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        return _Later(lambda: callback(self))
