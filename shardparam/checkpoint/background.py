"""`Saving`: a save that goes on in a thread of each rank, while the program does.

The threads make no collective call. Each leaves a report beside its file, and rank 0's commits when it has them all.
"""

import contextlib
import json
import os
import threading
from pathlib import Path
from typing import Any

from shardparam.base.errors import CheckpointError
from shardparam.base.threads import OWN_PREFIX
from shardparam.checkpoint import manifest
from shardparam.checkpoint.pinning import file_errors
from shardparam.checkpoint.safetensors_file import Checksums
from shardparam.checkpoint.shard import Shard
from shardparam.checkpoint.staging import Staging
from shardparam.comm.communicator import Communicator

Report = Checksums | str  # the cause, if the rank has failed
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.2


class Saving:
    """The handle of `save(..., wait=False)`."""

    def __init__(self, world: Communicator, path: str, folder: str, shard: Shard, staging: Staging | None) -> None:
        self._world, self.path, self._folder, self._staging = world, path, folder, staging
        self._reports: dict[int, Report] = {}  # on rank 0, everyone's
        self._failure: str | None = None
        self._is_settled = False
        self._is_written, self._has_news = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=[shard], name=f"{OWN_PREFIX}saving", daemon=True)

    def __repr__(self) -> str:
        return f"<the save of {self.path}, {'done' if self.done() else 'under way'}>"

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            raise CheckpointError(f"cannot save in the background ({error}); save with wait=True") from None

    def _attempt(self, work: Any, *args: Any) -> Any:
        """The result, or the cause of a failure."""
        try:
            with file_errors(f"save {self.path}"):
                return work(*args)
        except Exception as error:
            cause = str(error) if isinstance(error, CheckpointError) else f"cannot save {self.path}: {error!r}"
            return cause + f" (on rank {self._world.rank})" * (self._world.size > 1)

    def _run(self, shard: Shard) -> None:
        rank = self._world.rank
        report = self._attempt(shard.write, self._folder)
        if rank and (failure := self._attempt(manifest.write_json, self._report_path(rank), {"report": report})):
            report = report if isinstance(report, str) else failure
            with contextlib.suppress(OSError):  # an empty file needs no room. Else `wait` or the exit brings the news
                Path(self._folder, manifest.report_name(rank, has_failed=True)).touch()
        self._reports.setdefault(rank, report)
        self._failure = report if isinstance(report, str) else None
        self._is_written.set()
        if self._staging:
            self._failure = self._attempt(self._commit, self._staging)
            self._failure = next((r for _, r in sorted(self._reports.items()) if isinstance(r, str)), self._failure)

    def _report_path(self, rank: int) -> str:
        return os.path.join(self._folder, manifest.report_name(rank))

    def _commit(self, staging: Staging) -> None:
        try:
            pause, ranks = _FIRST_PAUSE_SECONDS, range(self._world.size)
            while not all(map(self._has_reported, ranks)):
                self._has_news.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            sums = [report for rank in ranks if not isinstance(report := self._reports[rank], str)]
            if len(sums) < len(ranks):
                raise CheckpointError("a rank has failed")
            for rank in ranks[1:]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._report_path(rank))
            staging.commit(sums)
        except BaseException as error:
            staging.abandon(error)
            raise

    def _has_reported(self, rank: int) -> bool:
        names = () if rank in self._reports else os.listdir(self._folder)
        if manifest.report_name(rank, has_failed=True) in names:
            self._reports.setdefault(rank, f"cannot save {self.path}: rank {rank} cannot write there")
        elif manifest.report_name(rank) in names:
            with contextlib.suppress(ValueError), open(self._report_path(rank), "rb") as file:  # it may be half written
                report = json.load(file)["report"]
                self._reports.setdefault(rank, report if isinstance(report, str) else Checksums(*report))
        return rank in self._reports

    def done(self) -> bool:
        """Whether the save has ended, well or not; `wait` tells which. It is not collective, so ranks may differ."""
        if self._is_settled or self._thread.is_alive():
            return self._is_settled
        return self._staging is not None or self._failure is not None or not os.path.exists(self._folder)

    def wait(self) -> None:
        """Collective over the world: return once the checkpoint is durable, or raise on every rank why it is not."""
        world = self._world
        if not self._is_settled:
            with world.operation:
                call = f"the wait for the save of {self.path}"
                world.agree(call)
                self._is_written.wait()
                reports = world.collect(call, self._reports[world.rank])
                self._reports.update(enumerate(reports))
                self._has_news.set()
                self._thread.join()
                self._failure, self._is_settled = world.agree(call, self._failure), True
                self._failure = self._failure and next((r for r in reports if isinstance(r, str)), self._failure)
                del world.transport.home.saves[world]
        if self._failure:
            raise CheckpointError(self._failure)

    def finish_alone(self, cause: str | None = None) -> str | None:
        """At this rank's exit: the cause of a failure. Given one, rank 0 waits for no other rank."""
        if cause:
            self._reports.update({rank: cause for rank in range(1, self._world.size) if rank not in self._reports})
        if self._thread.ident:
            self._thread.join()
        return self._failure
