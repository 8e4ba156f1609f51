"""`Source`: the files of one save, and none of the save that may be replacing it."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.disk import swap
from shardparam.checkpoint.disk.held_file import HeldFile, Replaced, hold_file
from shardparam.checkpoint.disk.system import as_path, file_errors
from shardparam.checkpoint.format import manifest
from shardparam.checkpoint.format.names import MANIFEST, step_folder, step_of
from shardparam.checkpoint.reading.checked_file import CheckedFile, RecentBlocks
from shardparam.hf import folder as hf_folder

ATTEMPTS = 200  # each takes a few system calls for each file, and is repeated only if a save ended meanwhile


class Source:
    """The files at a path, by number: our checkpoint, a safetensors file, an index of such files, or a folder of them.

    They are held from the start, so that a later save cannot change them. If it `is_lazy`, a checkpoint's files are
    held only when they are first needed, which then raises `Replaced` if a save has come between.

    Attributes:
        manifest: a checkpoint's, and else `None`.
        index: the file of each tensor, if a Hugging Face index says so.
    """

    def __init__(self, path: str, is_lazy: bool, chosen: tuple[list[str], hf_folder.Index] | None = None) -> None:
        """`chosen` are the names of the folder's files that count, and their index."""
        self.path, self.folder = path, path
        self.manifest: manifest.Manifest | None = None
        self.index: hf_folder.Index = {}
        if chosen:
            self.names, self.index = chosen
        elif not os.path.isdir(path):
            self.folder, name = os.path.split(path)
            self.names, self.index = hf_folder.indexed_files(path) if name.endswith(".json") else ([name], {})
        elif MANIFEST in (found := os.listdir(path)):
            self.manifest = manifest.read(path)
            self.names = list(self.manifest.files)
        else:
            self.names, self.index = hf_folder.weight_files(path)
            if not self.names:
                _refuse_run_folder(path, found)
                raise CheckpointError(
                    f"{path} holds no .safetensors file (pickled .bin, .pt and .ckpt files are never read)"
                )
        self._held: dict[int, HeldFile] = {}
        if not (is_lazy and self.manifest):
            self._held = {number: hold_file(self.file_path(number)) for number in range(len(self.names))}
        self._location = swap.locate(self.folder)
        self._open: dict[int, CheckedFile] = {}
        self._recent = RecentBlocks()

    def file_path(self, number: int) -> str:
        return os.path.join(self.folder, self.names[number])

    def file(self, number: int, data_start: int | None = None) -> CheckedFile:
        """One of the files, opened. Given where its data starts, its header is not read."""
        if number not in self._open:
            checksums = self.manifest.files[self.names[number]] if self.manifest else None
            held = self._held.get(number) or self._hold_late(number)
            self._open[number] = CheckedFile(self.file_path(number), held, checksums, self._recent, data_start)
        return self._open[number]

    def files(self) -> list[CheckedFile]:
        """All of them, opened."""
        return [self.file(number) for number in range(len(self.names))]

    def manifest_digest(self) -> str:
        """Tells one of our saves from another, with no file opened."""
        marks = self.manifest and (self.manifest.files, self.manifest.extra)
        return xxhash.xxh3_64_hexdigest(repr(marks).encode())

    def values_digest(self) -> str:
        """Tells one save's values from another's: for certain with checksums, and else by a sample."""
        with file_errors(f"read {self.path}"):
            marks = list(self.manifest.files.values()) if self.manifest else [file.sample for file in self.files()]
        return xxhash.xxh3_64_hexdigest(repr(marks).encode())

    def _hold_late(self, number: int) -> HeldFile:
        try:
            return hold_file(self.file_path(number))
        finally:
            if swap.locate(self.folder) != self._location:
                raise Replaced(f"another job has replaced {self.path} while it was opened, time and again")


def open_source(path: Any, is_lazy: bool = False) -> Source:
    """The files of the save that is at `path` now."""
    return _between_saves(as_path(path).removesuffix(os.sep + MANIFEST), lambda place: Source(place, is_lazy))


def checkpoint_exists(path: Any) -> bool:
    """Whether there is something to `load` at `path`. Unlike `os.path.exists`, it sees through an interrupted save.

    It raises if it cannot tell, as without permission. A folder of other files raises too, since the first save to it
    would, after the work that it was to keep.
    """
    return _between_saves(as_path(path), _holds_something)


def _between_saves[Result](path: str, look: Callable[[str], Result]) -> Result:
    """Call `look` with where the checkpoint of `path` is, and again if a save has replaced it in the meantime."""
    with file_errors(f"read {path}"):
        for _ in range(ATTEMPTS - 1):
            before = swap.locate(path)
            try:
                result = look(before.folder)
            except OSError, CheckpointError:
                if swap.locate(path) == before:
                    raise
            else:
                if swap.locate(path) == before:
                    return result
        return look(swap.locate(path).folder)


def _holds_something(path: str) -> bool:
    try:
        names = swap.names_in(path)
    except NotADirectoryError:
        return os.path.exists(path)
    except FileNotFoundError:
        return False
    if names and not any(name == MANIFEST or ".safetensors" in name for name in names):
        _refuse_run_folder(path, names)
        raise CheckpointError(f"{path} holds other files and no checkpoint; use a new folder, such as one inside it")
    return bool(names)


def _refuse_run_folder(path: str, names: Iterable[str]) -> None:
    """Raise if a folder with these names, which is no checkpoint, is one that `Checkpoints` keeps."""
    if steps := [step for step in map(step_of, names) if step is not None]:
        newest = os.path.join(path, step_folder(max(steps)))
        raise CheckpointError(f"{path} holds a run's checkpoints; give one, such as {newest}, or use sp.Checkpoints")
