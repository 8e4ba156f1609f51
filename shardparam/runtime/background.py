"""The thread that advances a real rank's lanes while the program computes. It lives only while they have work."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from shardparam.base.errors import CollectiveError
from shardparam.base.threads import OWN_PREFIX
from shardparam.comm.lanes import Job
from shardparam.comm.transport import Transport

_NAP_SECONDS = 0.001
# One poll of MPI moves very little over TCP, so polls go on until several in a row are too short to have moved any.
_EMPTY_POLL_SECONDS, _EMPTY_POLLS = 10e-6, 4


class Background:
    """Advances a transport's lanes: on a thread of its own if MPI allows that, and else whenever the rank waits."""

    def __init__(self, transport: Transport, is_complete: Callable[[Any], bool]) -> None:
        self._transport, self._is_complete = transport, is_complete
        self.lock = threading.Lock()  # MPI lets only one thread at a time test a request
        self._is_running = self._is_stopped = False
        self._error: BaseException | None = None

    def wake(self) -> None:
        with self.lock:
            if self._advance() and self._transport.has_background and not self._is_running:
                with contextlib.suppress(RuntimeError):  # without a thread, whoever waits does the work
                    threading.Thread(target=self._run, name=f"{OWN_PREFIX}background", daemon=True).start()
                    self._is_running = True

    def _advance(self) -> bool:
        """With the lock. Returns whether any work is left."""
        if self._is_stopped:
            return False
        try:
            for lane in self._transport.lanes:
                while lane.jobs and (lane.posted is None or self._is_complete(lane.posted)):
                    lane.advance()
        except BaseException as error:  # the job cannot go on, and its peers would wait for it
            self._is_stopped, self._error = True, error  # its traceback keeps the memory that MPI may still touch
            with contextlib.suppress(CollectiveError):
                self._transport.fail(f"{lane.jobs[0].call} failed on rank {self._transport.rank}: {error!r}")
            if not isinstance(error, Exception):
                raise
        return any(lane.jobs for lane in self._transport.lanes)

    def _run(self) -> None:
        empty = 0
        while True:
            with self.lock:
                start = time.thread_time()
                self._is_running = self._advance()
                if not self._is_running:
                    return
            empty = empty + 1 if time.thread_time() - start < _EMPTY_POLL_SECONDS else 0
            if empty >= _EMPTY_POLLS:
                time.sleep(_NAP_SECONDS)
                empty = 0

    def is_idle(self) -> bool:
        """For a thread that has nothing better to do than to advance the lanes."""
        with self.lock:
            return not self._advance()

    def has_done(self, job: Job) -> bool:
        if self.is_idle() and not job.is_done:
            raise CollectiveError(self._transport.failure or f"{job.call} was stopped") from self._error
        return job.is_done

    def stop(self) -> None:
        """After this, no thread calls MPI."""
        with self.lock:
            self._is_stopped = True
