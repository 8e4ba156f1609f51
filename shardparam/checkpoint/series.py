"""`Checkpoints`: a run's checkpoints by step, of which the last few are kept."""

import contextlib
import errno
import functools
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardparam.base import ambient
from shardparam.base.errors import CheckpointError, check_integer
from shardparam.checkpoint import folder, manifest
from shardparam.checkpoint.background import Saving
from shardparam.checkpoint.catalog import open_catalog
from shardparam.checkpoint.contents import finish_saving, together
from shardparam.checkpoint.loading import load
from shardparam.checkpoint.locking import locked
from shardparam.checkpoint.manifest import STEP_NAME
from shardparam.checkpoint.pinning import as_path, file_errors
from shardparam.checkpoint.saving import save_inside
from shardparam.checkpoint.verifying import damage_in
from shardparam.parameters.parameter_tuple import as_tuple

_STEP = re.compile(rf"{STEP_NAME}|\.{STEP_NAME}\.previous", re.ASCII)
_LEFTOVER = re.compile(rf"\.{STEP_NAME}\.(saving-\w+|lock)", re.ASCII)


class Checkpoints:
    """A folder with a checkpoint for each of some steps, such as `step-00000100`.

    Args:
        root: the folder, on a file system that all ranks share. The first save makes it.
        keep: how many checkpoints stay, or `None` for all. An old one goes only once a newer one is durable.

    Attributes:
        extra: after `resume`, what that checkpoint's save was given as `extra`.
    """

    def __init__(self, root: Any, keep: int | None = 3) -> None:
        self.root = Path(as_path(root))
        self.keep = None if keep is None else check_integer(keep, "keep, the number of checkpoints,", 1)
        self.extra: Any = None
        self._damaged: dict[int, folder.Location] = {}  # each as it was when it was found to be

    def __repr__(self) -> str:
        return f"Checkpoints({str(self.root)!r}, keep={self.keep})"

    def _path(self, step: int) -> str:
        return str(self.root / f"step-{step:08}")

    def _steps(self) -> list[int]:
        """Newest first. A folder in which only the user's own files are left is none."""
        with file_errors(f"read {self.root}"), contextlib.suppress(FileNotFoundError):
            names = os.listdir(self.root)
            named = {int(match[1] or match[2]) for match in map(_STEP.fullmatch, names) if match}
            if manifest.NAME in names and not named:
                raise CheckpointError(
                    f"{self.root} is one checkpoint, and no folder of them; give Checkpoints the run's folder, or "
                    "read this one with sp.load"
                )
            return sorted(filter(self._has_files, named), reverse=True)
        return []

    def _has_files(self, step: int) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return any(map(manifest.is_ours, os.listdir(folder.locate(self._path(step)).place)))
        return False

    def _is_known_damaged(self, step: int) -> bool:
        return step in self._damaged and self._damaged[step] == folder.locate(self._path(step))

    def _damage(self, step: int) -> str | None:
        """Read all of a checkpoint. What says nothing about its bytes, such as a lack of permission, is raised."""
        try:
            return "; ".join(damage_in(open_catalog(self._path(step)))) or None
        except CheckpointError as error:
            cause = error.__cause__
            is_lost = not isinstance(cause, OSError) or cause.errno in (errno.ENOENT, errno.EIO)
            if isinstance(error, manifest.TooNew) or not is_lost:
                raise
            return str(error)

    def _note_damage(self, step: int) -> None:
        self._damaged[step] = folder.locate(self._path(step))

    def latest(self) -> Path | None:
        """The newest checkpoint's path, or `None`. It passes over those that `resume` has found damaged.

        It first waits for this rank's background save here to end.
        """
        for saving in list(ambient.current().saves.values()):
            while Path(saving.path).parent == self.root and not saving.done():
                time.sleep(0.005)
        return next((Path(self._path(step)) for step in self._steps() if not self._is_known_damaged(step)), None)

    def save(
        self, step: int, params: Any, optimizer: Any = None, extra: Any = None, wait: bool = True
    ) -> Saving | None:
        """Collective over the world: `sp.save` for a step, and then remove the oldest checkpoints.

        It replaces a checkpoint of the same step, and refuses a step below a sound one.
        """
        step = check_integer(step, "the step", 0)
        return save_inside(functools.partial(self._saving, step), self._path(step), params, optimizer, extra, wait)

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        """On rank 0."""
        with locked(str(self.root / "steps")):
            for later in (other for other in self._steps() if other > step and not self._is_known_damaged(other)):
                if self._damage(later) is None:
                    raise CheckpointError(
                        f"cannot save step {step}: {self.root} already holds step {later}; call resume() first, use "
                        "another folder, or remove the later checkpoints"
                    )
                self._note_damage(later)
            yield
            try:
                self._prune(step)
            except (OSError, CheckpointError) as error:
                warnings.warn(f"step {step} is saved, but older ones cannot be removed: {error}", stacklevel=2)

    def _prune(self, newest: int) -> None:
        for match in filter(None, map(_LEFTOVER.fullmatch, os.listdir(self.root))):  # of saves that were killed
            if match[2] == "lock":
                os.unlink(self.root / match[0])
            else:
                folder.clear_leftover(str(self.root / match[0]), self._path(int(match[1])))
        sound = 0
        for step in (step for step in self._steps() if step <= newest):
            if self.keep is None or sound < self.keep:
                sound += not self._is_known_damaged(step)
            elif not os.path.islink(path := self._path(step)):
                folder.remove(path)

    def resume(self, params: Any, optimizer: Any = None) -> int | None:
        """Collective over the world: load the newest checkpoint and return its step, or `None` if there is none.

        If that one is damaged, it warns and takes the one before. It raises if all are, or if the names or shapes are
        not those of `params`.
        """
        params = as_tuple(params)
        world, problems = params.members.world, []

        def on_rank_0(work: Any, *args: Any) -> Any:
            mine = together(world, "resume", str(self.root), lambda: None if world.rank else work(*args))
            return world.agree(f"resume({str(self.root)!r})", mine)

        with world.operation:
            finish_saving(world)
            for step in on_rank_0(self._steps):
                try:
                    self.extra = load(self._path(step), params, optimizer)
                except CheckpointError:
                    if (damage := on_rank_0(self._damage, step)) is None:
                        raise
                    self._note_damage(step)
                    problems.append(damage)
                else:
                    if problems:
                        warnings.warn(f"resuming from step {step}, since {'; '.join(problems)}", stacklevel=2)
                    return step
        if problems:
            raise CheckpointError(f"every checkpoint in {self.root} is damaged: {'; '.join(problems)}")
        return None
