"""What a path holds: our checkpoint, one file, a Hugging Face folder or PyTorch's shards, as whole tensors."""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardparam.base.errors import CheckpointError, WrongTypeError
from shardparam.checkpoint import folder, manifest
from shardparam.checkpoint.manifest import Manifest
from shardparam.checkpoint.reading import Piece, plan_reads, run_reads
from shardparam.checkpoint.safetensors_file import SHARDING_KEY, Entry, is_absurd
from shardparam.checkpoint.stored_file import StoredFile
from shardparam.layout.boxes import Box, Shape, whole

_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype
    shape: Shape
    pieces: list[tuple[Piece, Box]]

    @property
    def entry(self) -> Entry:
        return Entry(self.name, self.dtype, self.shape)

    def read(self, box: Box, out: np.ndarray) -> None:
        """Check and copy a box."""
        with file_errors(f"read {self.name!r}"):
            run_reads(list(plan_reads(self.pieces, box, out, cached=True)), check=True)


class Catalog(NamedTuple):
    path: str
    files: list[StoredFile]
    tensors: dict[str, Tensor]
    manifest: Manifest | None

    @property
    def fingerprint(self) -> str:
        """Tells one save from another."""
        files = self.manifest.files if self.manifest else [file.size for file in self.files]
        return xxhash.xxh3_64_hexdigest(repr(files).encode())


def as_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise WrongTypeError(f"expected the path of a checkpoint, not {path!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))


def checkpoint_exists(path: Any) -> bool:
    """Whether there is something to `load` at `path`. Unlike `os.path.exists`, it sees through an interrupted save.

    A folder of other files raises now, since the first save to it would, after the work that it was to keep.
    """
    path = folder.readable(as_path(path))
    if not os.path.isdir(path):
        return os.path.exists(path)
    names = os.listdir(path)
    if names and not any(name == manifest.NAME or ".safetensors" in name for name in names):
        raise CheckpointError(f"{path} holds other files and no checkpoint; use a new folder, such as one inside it")
    return bool(names)


@contextlib.contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Report the operating system's errors as `CheckpointError`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action}: {error}") from error


def open_catalog(path: Any, pinned: bool = False, listing: bool = False) -> Catalog:
    path = folder.readable(as_path(path).removesuffix(os.sep + manifest.NAME))
    with file_errors(f"read {path}"):
        names = sorted(os.listdir(path)) if os.path.isdir(path) else None
        record, index = None, dict[str, str]()
        if names is None:
            files = [StoredFile(path, None, pinned, listing)]
        elif manifest.NAME in names:
            record = manifest.read(os.path.join(path, manifest.NAME))
            files = [StoredFile(os.path.join(path, name), sums, pinned, listing) for name, sums in record.files.items()]
        else:
            listed, index = _foreign_files(path, [name for name in names if not name.startswith(".")])
            files = [StoredFile(os.path.join(path, name), None, pinned, listing) for name in listed]
    for file in files:
        if record is None and "shardparam" in file.metadata:
            raise CheckpointError(
                f"{file.path} is a part of a checkpoint; open its folder, which must hold {manifest.NAME}"
            )
    tensors = _assemble(files, {name: os.path.join(path, file) for name, file in index.items()})
    for name in index.keys() - tensors.keys():
        raise CheckpointError(f"the index of {path} lists {name!r} in {index[name]}, which does not hold it")
    return Catalog(path, files, tensors, record)


def _foreign_files(path: str, names: list[str]) -> tuple[list[str], dict[str, str]]:
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    files = [name for name in names if name.endswith(".safetensors")]
    if indexes:
        index = manifest.read_index(os.path.join(path, indexes[0]))
        rivals = indexes[1:] + sorted(
            {indexes[0].removesuffix(".index.json")}.intersection(files) - set(index.values())
        )
        if rivals:
            raise CheckpointError(f"{path} holds two models, {indexes[0]} and {rivals[0]}; move one away")
        return sorted(set(index.values())), index
    if not files:
        raise CheckpointError(f"{path} holds no .safetensors file (pickled .bin, .pt and .ckpt files are never read)")
    for prefix, suffix, count in {m.group(1, 3, 4) for m in map(_NUMBERED.fullmatch, files) if m}:
        # In PyTorch's shards a rank writes only the numbers that it has tensors for.
        for number in range(1, 1 + int(count) * (not prefix.startswith("shard-"))):
            if f"{prefix}{number:05}{suffix}" not in files:
                raise CheckpointError(f"{path} lacks {prefix}{number:05}{suffix}; fetch it")
    return files, {}


def _offsets(file: StoredFile) -> dict[str, list[int]] | None:
    if SHARDING_KEY not in file.metadata:
        return None
    try:
        info = json.loads(file.metadata[SHARDING_KEY])
        offsets = {entry.name: info[entry.name]["saved_offsets"] for entry in file.entries}
        for entry in file.entries:
            found = offsets[entry.name]
            if len(found) != len(entry.shape) or not all(type(n) is int and 0 <= n < 1 << 59 for n in found):
                raise ValueError(f"the offsets of {entry.name!r}, of shape {entry.shape}, are {found}")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{file.path} is damaged: its {SHARDING_KEY} is wrong ({error!r})") from None
    return offsets


def _assemble(files: list[StoredFile], index: dict[str, str]) -> dict[str, Tensor]:
    found: dict[str, list[tuple[Piece, Shape]]] = {}  # each piece with its first element's place
    for file in files:
        start, offsets = file.data_start, _offsets(file)
        for entry in file.entries:
            name, dtype, shape = entry
            if offsets is not None or index.get(name, file.path) == file.path:
                corner = (0,) * len(shape) if offsets is None else tuple(offsets[name])
                found.setdefault(name, []).append((Piece(file, start, shape, dtype), corner))
            start += entry.nbytes
    return {name: _tensor(name, pieces) for name, pieces in found.items()}


def _tensor(name: str, placed: list[tuple[Piece, Shape]]) -> Tensor:
    pieces, corners = zip(*placed)
    alike = len({(piece.dtype, len(piece.shape)) for piece in pieces}) == 1
    if not (tiling := alike and _tiling(corners, tuple([piece.shape for piece in pieces]))):
        where = ", ".join(piece.file.path for piece in pieces[:4])
        raise CheckpointError(
            f"the pieces of {name!r} in {where} {'overlap or leave gaps' if alike else 'differ in dtype or dims'}; "
            "a file is missing, or the folder holds more than one model"
        )
    return Tensor(name, pieces[0].dtype, tiling[0], list(zip(pieces, tiling[1])))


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
