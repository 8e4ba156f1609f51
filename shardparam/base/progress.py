"""A progress bar for work that turns out to take a while."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

lazy from rich.console import Console
lazy from rich.progress import DownloadColumn, Progress

HAS_TERMINAL = "SHARDPARAM_TERMINAL"  # `shardparam run` sets it, since a rank writes to the launcher's pipe
_PATIENCE_SECONDS, _FRAME_SECONDS = 2.0, 0.1
Advance = Callable[[int], object]  # is told of each number of bytes that is done, by any thread


def ignore(_: int) -> None:
    """The `Advance` of work that nobody watches."""


class _Bar:
    """Appears once the work has taken too long. It has no thread, which a save would take for the program's."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._next_frame, self._lock = time.monotonic() + _PATIENCE_SECONDS, threading.Lock()
        self._shown: Any = None

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            if time.monotonic() >= self._next_frame:
                self._shown = self._shown or self._show()
                self._shown.update(self._shown.task_ids[0], completed=self._done, refresh=True)
                self._next_frame = time.monotonic() + _FRAME_SECONDS

    def _show(self) -> Any:
        columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
        console = Console(file=sys.stderr, force_terminal=True)
        shown = Progress(
            *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        shown.add_task(self._label, total=self._total)
        shown.start()
        return shown

    def close(self) -> None:
        if self._shown:
            self._shown.stop()


@contextlib.contextmanager
def progress(label: str, total: int, rank: int = 0) -> Iterator[Advance]:
    """On rank 0, and on a terminal, shows a bar for `total` bytes once the work has taken two seconds."""
    if rank or not (os.environ.get(HAS_TERMINAL) or (sys.stderr and sys.stderr.isatty())):
        yield ignore
        return
    with contextlib.closing(_Bar(label, total)) as bar:
        yield bar.advance
