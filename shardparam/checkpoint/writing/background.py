"""`BackgroundSave`: a save that goes on in a thread of each rank, while the program does.

The threads make no collective call. Each leaves a *report* beside its file, and rank 0's commits when it has them all.
A report's file is made before the save starts, and renamed when the rank has ended. So a disk that has run out of
bytes or of inodes can still take the news of that failure.
"""

import contextlib
import json
import os
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from shardparam.base.errors import CheckpointError
from shardparam.base.threads import OWN_PREFIX
from shardparam.checkpoint.contents import with_rank
from shardparam.checkpoint.disk.system import file_errors
from shardparam.checkpoint.format.names import rank_file
from shardparam.checkpoint.format.safetensors_file import Checksums
from shardparam.checkpoint.writing.shard import Shard
from shardparam.checkpoint.writing.staging import Staging
from shardparam.comm.communicator import Communicator
from shardparam.comm.transport import report_seconds

Report = Checksums | str  # of the rank's file, or why it has failed
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.2


class BackgroundSave:
    """The handle of `save(..., wait=False)`. Only rank 0 has a `staging`."""

    def __init__(self, world: Communicator, path: str, folder: str, shard: Shard, staging: Staging | None) -> None:
        self._world, self.path, self._folder, self._staging = world, path, folder, staging
        self._reports: dict[int, Report] = {}  # this rank's, and on rank 0 everyone's
        self._failure: str | None = None
        self._is_settled = False  # by `wait`
        self._is_written, self._has_news = threading.Event(), threading.Event()
        self._progress = _Progress(folder)
        self._thread = threading.Thread(target=self._run, args=[shard], name=f"{OWN_PREFIX}saving", daemon=True)

    def __repr__(self) -> str:
        return f"<the save of {self.path}, {'done' if self.done() else 'under way'}>"

    def start(self) -> None:
        """Start this rank's thread."""
        if not self._staging:
            self._file(self._world.rank, "pending").touch()
        try:
            self._thread.start()
        except RuntimeError as error:
            raise CheckpointError(f"cannot save in the background ({error}); save with wait=True") from None

    def done(self) -> bool:
        """Whether the save has ended, well or not; `wait` tells which. It is not collective, so ranks may differ.

        A rank that has lost the file system cannot say so. If this one waits for others, and no file has changed for
        `SHARDPARAM_REPORT_SECONDS`, it therefore warns and takes the save to have ended.
        """
        if self._is_settled:
            return True
        if not self._thread.is_alive():
            if self._staging or self._failure or not os.path.exists(self._folder):
                return True
        elif not self._is_written.is_set() or len(self._reports) == self._world.size:  # it waits for no other rank
            return False
        if not self._progress.has_stalled():
            return False
        message = f"the save of {self.path} has stalled on another rank; its wait() tells how it ends"
        warnings.warn(message, stacklevel=2)
        return True

    def wait(self) -> None:
        """Collective over the world: return once the checkpoint is durable, or raise on every rank why it is not."""
        world, call = self._world, f"the wait for the save of {self.path}"
        if not self._is_settled:
            with world.operation:
                world.agree(call)
                self._is_written.wait()
                reports = world.collect(call, self._reports[world.rank])
                self._reports.update(enumerate(reports))
                self._has_news.set()
                self._thread.join()
                failure = world.agree(call, self._failure)  # rank 0's, which may know less than the reports
                self._failure = failure and (_first_failure(dict(enumerate(reports))) or failure)
                self._is_settled = True
                del world.transport.home.saves[world]
        if self._failure:
            raise CheckpointError(self._failure)

    def finish_alone(self, cause: str | None = None) -> str | None:
        """Wait at this rank's exit, and return why the save has failed. Given a cause, rank 0 waits for no other."""
        if cause:
            for rank in range(1, self._world.size):
                self._reports.setdefault(rank, cause)
        if self._thread.ident:
            self._thread.join()
        return self._failure

    def _file(self, rank: int, ending: str) -> Path:
        return Path(self._folder, rank_file(rank, ending))

    def _attempt[Result](self, work: Callable[[], Result]) -> Result | str:
        """The result, or the cause of a failure."""
        try:
            with file_errors(f"save {self.path}"):
                return work()
        except CheckpointError as error:
            return with_rank(self._world, str(error))
        except Exception as error:
            return with_rank(self._world, f"cannot save {self.path}: {error!r}")

    def _run(self, shard: Shard) -> None:
        report = self._attempt(lambda: shard.write(self._folder))
        if not self._staging:
            failure = self._attempt(lambda: self._leave_report(report))
            if failure and not isinstance(report, str):
                report = failure
        self._reports.setdefault(self._world.rank, report)
        self._failure = report if isinstance(report, str) else None
        self._is_written.set()
        if staging := self._staging:
            failure = self._attempt(lambda: self._commit(staging))
            self._failure = failure and (_first_failure(self._reports) or failure)

    def _leave_report(self, report: Report) -> None:
        pending = self._file(self._world.rank, "pending")
        try:
            pending.write_text(json.dumps(report))
        finally:
            pending.rename(self._file(self._world.rank, "report"))

    def _commit(self, staging: Staging) -> None:
        try:
            pause, ranks = _FIRST_PAUSE_SECONDS, range(self._world.size)
            while not self._collect_reports():
                self._has_news.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            checksums = [report for rank in ranks if not isinstance(report := self._reports[rank], str)]
            if len(checksums) < len(ranks):
                raise CheckpointError("a rank has failed")
            for rank in ranks[1:]:
                self._file(rank, "report").unlink(missing_ok=True)
            staging.commit(checksums)
        except BaseException as error:
            staging.abandon(error)
            raise

    def _collect_reports(self) -> bool:
        """Read the reports that have come, and return whether all have."""
        present = set(os.listdir(self._folder))
        for rank in range(self._world.size):
            if rank not in self._reports and rank_file(rank, "report") in present:
                self._reports.setdefault(rank, self._read_report(rank))
        return len(self._reports) == self._world.size

    def _read_report(self, rank: int) -> Report:
        try:
            report = json.loads(self._file(rank, "report").read_bytes())
        except ValueError:
            return f"cannot save {self.path}: rank {rank} cannot write there"
        return report if isinstance(report, str) else Checksums(*report)


def _first_failure(reports: dict[int, Report]) -> str | None:
    return next((report for _, report in sorted(reports.items()) if isinstance(report, str)), None)


class _Progress:
    """Tells a folder whose files still grow from one in which nothing happens any more."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._sizes: dict[str, int] | None = None
        self._next_look = time.monotonic() + report_seconds()  # most saves end before, and cost no look
        self._has_stalled = False

    def has_stalled(self) -> bool:
        """Whether the last two looks, which are `SHARDPARAM_REPORT_SECONDS` apart, have found the same."""
        if time.monotonic() >= self._next_look:
            sizes = {}
            with contextlib.suppress(OSError):
                sizes = {path.name: path.stat().st_size for path in Path(self._folder).iterdir()}
            self._has_stalled, self._sizes = sizes == self._sizes, sizes
            self._next_look = time.monotonic() + report_seconds()
        return self._has_stalled
