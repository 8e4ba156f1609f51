"""`shardparam run --restarts`: starts a job again when it has failed, but not when it was told to stop."""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
# If only the ranks got the signal, the launcher exits with its number, or with 128 more.
_STOPPED = {code for number in _STOPS if number != signal.SIGHUP for code in (number, -number, 128 + number)}


def _is_in_foreground() -> bool:
    """Then a terminal sends Ctrl-C to the job too, whose launcher would take a second one for an order to kill."""
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def supervise(command: list[str], restarts: int) -> int:
    """Runs a command until it succeeds, is stopped, or has failed once more than `restarts`. Returns its status."""
    job: subprocess.Popen[bytes] | None = None
    received = []

    def pass_on(number: int, _: Any) -> None:
        received.append(number)
        if job and not (number == signal.SIGINT and _is_in_foreground()):
            job.send_signal(number)

    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, pass_on)
    for attempt in range(restarts + 1):
        job = subprocess.Popen(command)
        if received:
            job.send_signal(received[0])
        if not (status := job.wait()) or received or status in _STOPPED or attempt == restarts:
            break
        print(f"shardparam: the job failed with status {status}; restart {attempt + 1} of {restarts}", file=sys.stderr)
    return 128 - status if status < 0 else status
