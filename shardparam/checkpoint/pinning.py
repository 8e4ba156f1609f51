"""Taking hold of one save: all its files, and none of the save that may be replacing it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import xxhash

from shardparam.base.errors import CheckpointError, WrongTypeError
from shardparam.checkpoint import folder, manifest
from shardparam.checkpoint.manifest import Manifest
from shardparam.checkpoint.model_files import indexed_files, model_files
from shardparam.checkpoint.pinned_file import PinnedFile, Replaced, pin_file

ATTEMPTS = 200  # each takes a few system calls for each file, and is repeated only if a save ended meanwhile
Result = TypeVar("Result")


class Pinned(NamedTuple):
    path: str
    folder: str
    names: list[str]
    files: dict[str, PinnedFile]  # by name, those that are held so far
    location: folder.Location
    manifest: Manifest | None
    tensor_files: dict[str, str]  # Hugging Face's index

    def file(self, name: str) -> PinnedFile:
        """Raises `Replaced` if it is not held yet, and a save has come between."""
        if name not in self.files:
            try:
                self.files[name] = pin_file(os.path.join(self.folder, name))
            finally:
                if folder.locate(self.folder) != self.location:
                    raise Replaced(f"another job has replaced {self.path} while it was opened, time and again")
        return self.files[name]

    @property
    def fingerprint(self) -> str:
        """Tells one of our saves from another."""
        return xxhash.xxh3_64_hexdigest(repr(self.manifest and (self.manifest.files, self.manifest.extra)).encode())


def as_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise WrongTypeError(f"expected the path of a checkpoint, not {path!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))


@contextlib.contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Report the operating system's errors as `CheckpointError`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action}: {error}") from error


def _between_saves(path: str, look: Callable[[str], Result]) -> Result:
    """`look(place)` at where the checkpoint of `path` is, again if a save replaced it in the meantime."""
    with file_errors(f"read {path}"):
        for _ in range(ATTEMPTS - 1):
            before = folder.locate(path)
            try:
                result = look(before.place)
            except (OSError, CheckpointError):
                if folder.locate(path) == before:
                    raise
            else:
                if folder.locate(path) == before:
                    return result
        return look(folder.locate(path).place)


def _holds_something(place: str) -> bool:
    try:
        names = [name for name in os.listdir(place) if not folder.is_deleted(name)]
    except NotADirectoryError:
        return os.path.exists(place)
    except FileNotFoundError:
        return False
    if names and not any(name == manifest.NAME or ".safetensors" in name for name in names):
        manifest.refuse_series(place, names)
        raise CheckpointError(f"{place} holds other files and no checkpoint; use a new folder, such as one inside it")
    return bool(names)


def checkpoint_exists(path: Any) -> bool:
    """Whether there is something to `load` at `path`. Unlike `os.path.exists`, it sees through an interrupted save.

    It raises if it cannot tell, as without permission. A folder of other files raises too, since the first save to it
    would, after the work that it was to keep.
    """
    return _between_saves(as_path(path), _holds_something)


def _pin(place: str, is_lazy: bool) -> Pinned:
    record, (parent, name) = None, os.path.split(place)
    if not os.path.isdir(place):
        names, index = indexed_files(place) if name.endswith(".json") else ([name], {})
    elif manifest.NAME in (found := os.listdir(parent := place)):
        record = manifest.read(os.path.join(place, manifest.NAME))
        names, index = list(record.files), {}
    else:
        names, index = model_files(place, sorted(found))
    files = {} if is_lazy and record else {name: pin_file(os.path.join(parent, name)) for name in names}
    return Pinned(place, parent, names, files, folder.locate(parent), record, index)


def pin(path: Any, is_lazy: bool = False) -> Pinned:
    """The files at `path`: our checkpoint, a safetensors file, an index of such files, or a folder of them.

    If it `is_lazy`, a checkpoint's files are held only when they are asked for.
    """
    return _between_saves(as_path(path).removesuffix(os.sep + manifest.NAME), lambda place: _pin(place, is_lazy))
