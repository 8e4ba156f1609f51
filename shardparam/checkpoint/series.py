"""`Checkpoints`: a run's checkpoints by step, of which the last few are kept."""

import contextlib
import errno
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardparam.base import ambient
from shardparam.base.errors import CheckpointError, check_integer
from shardparam.checkpoint.contents import finish_background_save, together
from shardparam.checkpoint.disk import swap
from shardparam.checkpoint.disk.lock import locked
from shardparam.checkpoint.disk.system import as_path, file_errors
from shardparam.checkpoint.format import names
from shardparam.checkpoint.format.manifest import TooNew
from shardparam.checkpoint.reading.catalog import open_catalog
from shardparam.checkpoint.reading.load import load
from shardparam.checkpoint.writing.background import BackgroundSave
from shardparam.checkpoint.writing.save import save_inside
from shardparam.parameters.parameter_tuple import as_tuple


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
        self._damaged: dict[int, swap.Location] = {}  # by step, the save that was found to be

    def __repr__(self) -> str:
        return f"Checkpoints({str(self.root)!r}, keep={self.keep})"

    def latest(self) -> Path | None:
        """The newest checkpoint's path, or `None`. It passes over those that `resume` has found damaged.

        It first waits for this rank's background save here to end.
        """
        for background_save in list(ambient.current().saves.values()):
            while Path(background_save.path).parent == self.root and not background_save.done():
                time.sleep(0.005)
        return next((Path(self._path(step)) for step in self._steps() if not self._is_known_damaged(step)), None)

    def save(
        self, step: int, params: Any, optimizer: Any = None, extra: Any = None, wait: bool = True
    ) -> BackgroundSave | None:
        """Collective over the world: `sp.save` for a step, and then remove the oldest checkpoints.

        It replaces a checkpoint of the same step, and refuses a step below a sound one.
        """
        step = check_integer(step, "the step", 0)
        return save_inside(self._around_save(step), self._path(step), params, optimizer, extra, wait)

    def resume(self, params: Any, optimizer: Any = None) -> int | None:
        """Collective over the world: load the newest checkpoint and return its step, or `None` if there is none.

        If that one is damaged, it warns and takes the one before. It raises if all are, or if the names or shapes are
        not those of `params`.
        """
        params = as_tuple(params)
        world, problems = params.members.world, []

        def on_rank_0(work: Callable[..., Any], *args: Any) -> Any:
            mine = together(world, "resume", f"resume {self.root}", lambda: None if world.rank else work(*args))
            return world.agree(f"resume({str(self.root)!r})", mine)

        with world.operation:
            finish_background_save(world)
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

    def _path(self, step: int) -> str:
        return str(self.root / names.step_folder(step))

    def _steps(self) -> list[int]:
        """Those that have a checkpoint, newest first. A folder in which only the user's own files are left is none."""
        with file_errors(f"read {self.root}"), contextlib.suppress(FileNotFoundError):
            found = os.listdir(self.root)
            steps = {names.step_of(name) for name in found} | {_step_of_hidden(name, "previous") for name in found}
            if names.MANIFEST in found and steps == {None}:
                raise CheckpointError(
                    f"{self.root} is one checkpoint, and no folder of them; give Checkpoints the run's folder, or "
                    "read this one with sp.load"
                )
            return sorted((step for step in steps if step is not None and self._has_files(step)), reverse=True)
        return []

    def _has_files(self, step: int) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return any(map(names.is_checkpoint_file, os.listdir(swap.locate(self._path(step)).folder)))
        return False

    def _damage(self, step: int) -> str | None:
        """Read all of a checkpoint, and say what is wrong with its bytes. Other failures are raised."""
        try:
            return "; ".join(open_catalog(self._path(step)).damage()) or None
        except CheckpointError as error:
            cause = error.__cause__
            is_lost = not isinstance(cause, OSError) or cause.errno in (errno.ENOENT, errno.EIO)
            if isinstance(error, TooNew) or not is_lost:
                raise
            return str(error)

    def _note_damage(self, step: int) -> None:
        self._damaged[step] = swap.locate(self._path(step))

    def _is_known_damaged(self, step: int) -> bool:
        return step in self._damaged and self._damaged[step] == swap.locate(self._path(step))

    def _is_sound(self, step: int) -> bool:
        """Find out by reading it, unless it is known to be damaged."""
        if not self._is_known_damaged(step) and self._damage(step):
            self._note_damage(step)
        return not self._is_known_damaged(step)

    @contextlib.contextmanager
    def _around_save(self, step: int) -> Iterator[None]:
        """Rank 0's work before a save, and after its commit."""
        with locked(str(self.root / "steps")):
            for later in self._steps():
                if later > step and self._is_sound(later):
                    raise CheckpointError(
                        f"cannot save step {step}: {self.root} already holds step {later}; call resume() first, use "
                        "another folder, or remove the later checkpoints"
                    )
            with _failure_as_warning(f"cannot remove what earlier saves have left in {self.root}"):
                self._make_room(step)
            yield
            with _failure_as_warning(f"step {step} is saved, but older ones cannot be removed"):
                self._keep_newest(step, lambda other: not self._is_known_damaged(other))

    def _make_room(self, step: int) -> None:
        """Remove what a killed save would have: its hidden folder, and the checkpoint that it has outdated."""
        for leftover, path in swap.leftovers(str(self.root)):
            if names.step_of(os.path.basename(path)) is not None:
                swap.discard(leftover, path)
        for name in os.listdir(self.root):
            if _step_of_hidden(name, "lock") is not None:
                os.unlink(self.root / name)
        earlier = [other for other in self._steps() if other <= step]
        if self.keep and not all(os.path.islink(self._path(other)) for other in earlier[self.keep :]):
            self._keep_newest(step, self._is_sound)  # this job has not written those that stay, so it reads them

    def _keep_newest(self, last: int, is_sound: Callable[[int], bool]) -> None:
        """Of the checkpoints up to step `last`, keep the newest sound ones, and remove all others below the first."""
        if self.keep is None:
            return
        kept = 0
        for step in self._steps():
            if step > last:
                continue
            if kept < self.keep and is_sound(step):
                kept += 1
            elif kept and not os.path.islink(self._path(step)):
                swap.remove(self._path(step))


def _step_of_hidden(name: str, suffix: str) -> int | None:
    """The step of a name such as `.step-00000100.<suffix>`."""
    if name.startswith(".") and name.endswith(f".{suffix}"):
        return names.step_of(name[1:].removesuffix(f".{suffix}"))
    return None


@contextlib.contextmanager
def _failure_as_warning(message: str) -> Iterator[None]:
    try:
        yield
    except (OSError, CheckpointError) as error:
        warnings.warn(f"{message}: {error}", stacklevel=2)
