"""`Staging`: rank 0's side of a save, from taking the lock to committing the ranks' files."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from shardparam.base.errors import CheckpointError, WrongTypeError
from shardparam.checkpoint.contents import Contents
from shardparam.checkpoint.disk import swap
from shardparam.checkpoint.disk.lock import locked
from shardparam.checkpoint.format import manifest, names, tagged_json
from shardparam.checkpoint.format.safetensors_file import Checksums

SHARED_FOLDER_ADVICE = "a checkpoint's path must be on a file system that all ranks share"
Around = contextlib.AbstractContextManager[Any]  # rank 0 enters it before a save, and leaves it after the commit


@contextlib.contextmanager
def reading_back() -> Iterator[None]:
    """Report a failure to read what has just been written as a failure of the save."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"the new checkpoint could not be loaded, so nothing was replaced: {error}") from None


class Staging:
    """The hidden folder that the ranks write into, and the lock on its path. It must be committed or abandoned."""

    def __init__(self, contents: Contents, encoded_extra: Any, around: Around) -> None:
        self._path, self._manifest = os.path.realpath(contents.path), _manifest_without_files(contents, encoded_extra)
        with contextlib.ExitStack() as stack:
            stack.enter_context(around)
            stack.enter_context(locked(self._path))
            self.folder = swap.prepare(self._path)
            stack.callback(swap.discard, self.folder, self._path)  # after a commit there is nothing of that name
            self._stack = stack.pop_all()

    def commit(self, checksums: list[Checksums]) -> None:
        """Given those of each rank's file, write the manifest and make the folder the checkpoint."""
        with self._stack:
            files = {names.rank_file(rank): its for rank, its in enumerate(checksums)}
            for name, its in files.items():
                file = os.path.join(self.folder, name)
                if not os.path.isfile(file) or os.path.getsize(file) != its.size:
                    raise CheckpointError(
                        f"cannot see all of {file}, which another rank has written; {SHARED_FOLDER_ADVICE}"
                    )
            manifest.write(self.folder, self._manifest._replace(files=files))
            with reading_back():
                manifest.read(self.folder)
            swap.commit(self.folder, self._path)

    def abandon(self, error: BaseException) -> None:
        """Delete the folder and free the lock. After a commit it does nothing."""
        self._stack.__exit__(type(error), error, error.__traceback__)


def _manifest_without_files(contents: Contents, encoded_extra: Any) -> manifest.Manifest:
    ranks = contents.world.size
    layerwise = {
        key: manifest.layout_record(v.layout) for key, v in contents.variables.items() if v.slice.placement.layerwise
    }
    copies = {key: [names.layerwise_copy(key, rank) for rank in range(ranks)] for key in layerwise}
    if taken := contents.variables.keys() & {name for its in copies.values() for name in its}:
        raise CheckpointError(f"the parameter name {min(taken)!r} is that of a layerwise copy; rename it")
    state = [name for key in contents.state for name in copies.get(key, [key])]
    adapters = [record for link in contents.members.links for record in link.names.adapters()]
    try:
        settings = [tagged_json.encode(groups, "the optimizer's param_groups") for groups in contents.settings]
    except WrongTypeError as error:
        raise CheckpointError(str(error)) from None
    is_tagged = tagged_json.has_tags(encoded_extra)
    return manifest.Manifest(ranks, {}, state, layerwise, encoded_extra, is_tagged, adapters, settings)
