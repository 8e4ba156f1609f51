"""`Staging`: rank 0's side of a save, from taking the lock to committing the ranks' files."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import folder, manifest
from shardparam.checkpoint.contents import Contents, layout_record
from shardparam.checkpoint.locking import locked
from shardparam.checkpoint.safetensors_file import Checksums

COMMON_FOLDER = "a checkpoint's path must be on a file system that all ranks share"
Around = Callable[[], contextlib.AbstractContextManager[Any]]  # entered before a save, and left after its commit


@contextlib.contextmanager
def proof() -> Iterator[None]:
    """Around reading back what was written."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"the new checkpoint could not be loaded, so nothing was replaced: {error}") from None


def _outline(contents: Contents, extra: Any) -> manifest.Manifest:
    """The manifest, but for its files."""
    ranks = contents.world.size
    layerwise = {key: layout_record(v) for key, v in contents.variables.items() if v.slice.placement.layerwise}
    copies = {key: [manifest.copy_name(key, rank) for rank in range(ranks)] for key in layerwise}
    for name in contents.variables.keys() & {name for names in copies.values() for name in names}:
        raise CheckpointError(f"the parameter name {name!r} is that of a layerwise copy; rename it")
    state = [name for key in contents.state for name in copies.get(key, [key])]
    return manifest.Manifest(ranks, {}, state, layerwise, extra)


class Staging:
    """Whoever makes one must `commit` or `abandon` it."""

    def __init__(self, contents: Contents, extra: Any, around: Around) -> None:
        self._target, self._outline = os.path.realpath(contents.path), _outline(contents, extra)
        with contextlib.ExitStack() as stack:
            stack.enter_context(around())
            stack.enter_context(locked(self._target))
            self.folder = folder.prepare(self._target)
            stack.callback(folder.discard, self.folder, self._target)  # after a commit there is nothing of that name
            self._stack = stack.pop_all()

    def commit(self, sums: list[Checksums]) -> None:
        with self._stack:
            files = {manifest.shard_name(rank): found for rank, found in enumerate(sums)}
            for name, found in files.items():
                file = os.path.join(self.folder, name)
                if not os.path.isfile(file) or os.path.getsize(file) != found.size:
                    raise CheckpointError(f"cannot see all of {file}, which another rank has written; {COMMON_FOLDER}")
            manifest.write(self.folder, self._outline._replace(files=files))
            with proof():
                manifest.read(os.path.join(self.folder, manifest.NAME))
            folder.commit(self.folder, self._target)

    def abandon(self, error: BaseException) -> None:
        """After a commit it does nothing."""
        self._stack.__exit__(type(error), error, error.__traceback__)
