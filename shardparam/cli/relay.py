"""Passing SIGTERM on to the ranks under Open MPI, whose launcher would kill them at once, before they can save.

`shardparam run` becomes that launcher with SIGTERM blocked. A small process beside it sees the signal wait there.
"""

import contextlib
import os
import signal
import sys
import time

from shardparam.base import processes

_POLL_SECONDS = 0.1


def start(ranks: int) -> None:
    """Call it just before this process becomes the launcher of so many ranks. It needs Linux."""
    if sys.platform != "linux":
        return
    launcher = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if os.fork():
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Ctrl-C and the like are the launcher's
        os.closerange(0, 3)
        while os.getppid() == launcher and not _has_passed_on(launcher, ranks):
            time.sleep(_POLL_SECONDS)
    finally:
        os._exit(0)


def _has_passed_on(launcher: int, ranks: int) -> bool:
    if not processes.has_pending(launcher, signal.SIGTERM):
        return False
    started = [child for child in processes.children(launcher) if child != os.getpid()]
    if not started:
        return False
    local_ranks = [child for child in started if processes.was_started_with(child, "OMPI_COMM_WORLD_RANK")]
    if len(local_ranks) < ranks:
        os.kill(launcher, signal.SIGUSR1)  # the stop signal that it does forward, to every host
        return True
    for rank in local_ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank, signal.SIGTERM)  # each leads a process group, with its workers
    return True
