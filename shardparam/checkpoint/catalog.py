"""What a path holds: our checkpoint, one file, a Hugging Face folder or PyTorch's shards, as whole tensors."""

import functools
import json
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import manifest
from shardparam.checkpoint.conversion import Conversion, Scale
from shardparam.checkpoint.manifest import Manifest
from shardparam.checkpoint.pinning import Pinned, file_errors, pin
from shardparam.checkpoint.reading import Piece, Read, plan_reads, run_reads
from shardparam.checkpoint.safetensors_file import SHARDING_KEY, Entry, is_absurd
from shardparam.checkpoint.stored_file import RecentBlocks, StoredFile
from shardparam.layout.boxes import Box, Shape, whole

STATE_KEY = "shardparam_state"  # in the metadata of a merged file: names in `optimizer/` are an optimizer's state


class Tensor(NamedTuple):
    name: str
    shape: Shape
    entry: Entry  # of the whole
    pieces: list[Piece]

    def reads(self, box: Box, out: np.ndarray, scale: Scale | None = None) -> Iterator[Read]:
        """Those that fill `out` with a box."""
        return plan_reads(self.pieces, box, out, Conversion(self.name, self.entry.dtype, out.dtype, scale))

    def read(self, box: Box, out: np.ndarray, scale: Scale | None = None) -> None:
        with file_errors(f"read {self.name!r}"):
            run_reads(list(self.reads(box, out, scale)))

    def whole(self) -> np.ndarray:
        out = np.empty(self.shape, self.entry.dtype)
        self.read(whole(self.shape), out)
        return out


class Catalog(NamedTuple):
    path: str
    folder: str
    files: list[StoredFile]
    tensors: dict[str, Tensor]
    manifest: Manifest | None

    @property
    def state(self) -> set[str]:
        """The names that belong to optimizers."""
        if self.manifest:
            return set(self.manifest.state)
        is_marked = any(STATE_KEY in file.metadata for file in self.files)
        return {name for name in self.tensors if is_marked and name.startswith("optimizer/")}

    def fingerprint(self) -> str:
        """Tells one save's values from another's: for certain with checksums, and else by a sample."""
        with file_errors(f"read {self.path}"):
            return xxhash.xxh3_64_hexdigest(repr([file.sums or file.sample for file in self.files]).encode())


def open_catalog(path: Any) -> Catalog:
    return read_catalog(pin(path))


def read_catalog(pinned: Pinned) -> Catalog:
    """Read and check the headers."""
    path, folder, record, recent = pinned.path, pinned.folder, pinned.manifest, RecentBlocks()
    with file_errors(f"read {path}"):
        files = [
            StoredFile(os.path.join(folder, name), file, record.files[name] if record else None, recent)
            for name, file in pinned.files.items()
        ]
    for file in files:
        if record is None and "shardparam" in file.metadata:
            raise CheckpointError(
                f"{file.path} is a part of a checkpoint; open its folder, which must hold {manifest.NAME}"
            )
    index = pinned.tensor_files
    tensors = _assemble(files, {name: os.path.join(folder, file) for name, file in index.items()})
    for name in index.keys() - tensors.keys():
        raise CheckpointError(f"the index of {path} lists {name!r} in {index[name]}, which does not hold it")
    return Catalog(path, folder, files, tensors, record)


@functools.lru_cache(maxsize=1024, typed=True)
def _is_corner(*offsets: Any) -> bool:
    return all(type(n) is int and 0 <= n < 1 << 59 for n in offsets)


def _offsets(file: StoredFile) -> dict[str, list[int]] | None:
    if SHARDING_KEY not in file.metadata:
        return None
    try:
        info = json.loads(file.metadata[SHARDING_KEY])
        offsets = {entry.name: info[entry.name]["saved_offsets"] for entry in file.entries}
        for entry in file.entries:
            found = offsets[entry.name]
            if len(found) != len(entry.shape) or not _is_corner(*found):
                raise ValueError(f"the offsets of {entry.name!r}, of shape {entry.shape}, are {found}")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{file.path} is damaged: its {SHARDING_KEY} is wrong ({error!r})") from None
    return offsets


_Found = tuple[StoredFile, int, Entry, Shape]  # a piece: its file, its start, its entry, and its first element's place


def _assemble(files: list[StoredFile], index: dict[str, str]) -> dict[str, Tensor]:
    found: dict[str, list[_Found]] = {}
    for file in files:
        start, offsets = file.data_start, _offsets(file)
        for entry in file.entries:
            if offsets is not None or index.get(entry.name, file.path) == file.path:
                corner = (0,) * len(entry.shape) if offsets is None else tuple(offsets[entry.name])
                found.setdefault(entry.name, []).append((file, start, entry, corner))
            start += entry.nbytes
    return {name: _tensor(name, pieces) for name, pieces in found.items()}


def _tensor(name: str, found: list[_Found]) -> Tensor:
    files, starts, entries, corners = zip(*found)
    alike = len({(entry.code, len(entry.shape)) for entry in entries}) == 1
    if not (tiling := alike and _tiling(corners, tuple([entry.shape for entry in entries]))):
        where = ", ".join(file.path for file in files[:4])
        raise CheckpointError(
            f"the pieces of {name!r} in {where} {'overlap or leave gaps' if alike else 'differ in dtype or dims'}; "
            "a file is missing, or the folder holds more than one model"
        )
    return Tensor(name, tiling[0], Entry(name, entries[0].code, tiling[0]), list(map(Piece, files, starts, tiling[1])))


@functools.lru_cache(maxsize=64)
def _tiling(corners: tuple[Shape, ...], shapes: tuple[Shape, ...]) -> tuple[Shape, list[Box]] | None:
    """The shape that these pieces cover exactly once, if they do, and their boxes."""
    boxes = [tuple([slice(a, a + n) for a, n in zip(*piece)]) for piece in zip(corners, shapes)]
    shape = tuple(max(side.stop for side in sides) for sides in zip(*boxes))
    return None if is_absurd(shape) or sum(map(_signature, boxes)) != _signature(whole(shape)) else (shape, boxes)


@functools.lru_cache(maxsize=1 << 16)
def _mark(dim: int, edge: int) -> int:
    return xxhash.xxh3_64_intdigest(edge.to_bytes(8), seed=dim)


def _signature(box: Box) -> int:
    """A hashed measure: boxes tile another exactly when their measures add up to its, barring a 2**-60 fluke."""
    return math.prod([_mark(dim, side.stop) - _mark(dim, side.start) for dim, side in enumerate(box)])
