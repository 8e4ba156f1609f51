"""Where the pieces of each tensor lie, in a form that adds up, so that ranks can each read a few of the headers.

A *piece* is the box of a tensor that one file holds.
"""

import array
import functools
import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.format.names import MANIFEST
from shardparam.checkpoint.format.safetensors_file import SHARDING_KEY, is_absurd
from shardparam.checkpoint.reading.checked_file import CheckedFile
from shardparam.checkpoint.reading.reads import Piece
from shardparam.checkpoint.reading.source import Source
from shardparam.layout.boxes import Box, Shape

_FEW_PIECES = 8  # which Python sorts out faster than NumPy
_PLACE_COLUMNS = 3  # a row begins with the file's number, where that file's data starts, and where the piece does


class PieceTable(NamedTuple):
    """Some pieces of one tensor. They are packed, since a table travels between ranks and may have thousands."""

    code: str  # of their dtype, or empty if they differ in that or in their number of dims
    extent: Shape  # how far they reach
    measure: int  # the sum of their hashed measures
    rows: bytes  # of int64, for each: its place in a file, its corner and its shape

    def joined(self, other: PieceTable) -> PieceTable:
        if not self.code or self.code != other.code or len(self.extent) != len(other.extent):
            return self._replace(code="")
        extent = tuple(map(max, self.extent, other.extent, strict=False))
        return PieceTable(self.code, extent, self.measure + other.measure, self.rows + other.rows)

    def check_complete(self, name: str, source: Source) -> None:
        """Raise unless the pieces cover their extent exactly once."""
        if self.code and not is_absurd(self.extent) and self.measure == _whole_measure(self.extent):
            return
        paths = ", ".join(map(source.file_path, self._array()[:4, 0].tolist()))
        fault = "overlap or leave gaps" if self.code else "and another file differ in dtype or dims"
        raise CheckpointError(
            f"the pieces of {name!r} in {paths} {fault}; a file is missing, or the folder holds more than one model"
        )

    @property
    def piece_count(self) -> int:
        return len(self._array())

    def meeting(self, box: Box, source: Source) -> list[Piece]:
        """The pieces that meet a box, whose files are then opened."""
        dims, rows = len(self.extent), self._array()
        if len(rows) > _FEW_PIECES:
            for dim, side in enumerate(box):
                starts, sizes = rows[:, _PLACE_COLUMNS + dim], rows[:, _PLACE_COLUMNS + dims + dim]
                rows = rows[(starts < side.stop) & (starts + sizes > side.start)]
        pieces = []
        for number, data_start, start, *geometry in rows.tolist():
            its = tuple([slice(at, at + size) for at, size in zip(geometry, geometry[dims:])])
            if all(a.start < b.stop and b.start < a.stop for a, b in zip(its, box)):
                pieces.append(Piece(source.file(number, data_start), start, its))
        return pieces

    def as_vector(self) -> PieceTable:
        """A scalar's one piece, with one dim."""
        return self._replace(extent=(1,), rows=self.rows + array.array("q", (0, 1)).tobytes())

    def _array(self) -> np.ndarray:
        return np.frombuffer(self.rows, np.int64).reshape(-1, _PLACE_COLUMNS + 2 * len(self.extent))


Listing = dict[str, PieceTable]  # by the tensor's name


def combine(first: Listing, second: Listing) -> Listing:
    """Add the second listing to the first, and return that."""
    for name, table in second.items():
        first[name] = first[name].joined(table) if name in first else table
    return first


def list_pieces(source: Source, numbers: Iterable[int]) -> Listing:
    """Read and check the headers of some of the files."""
    listing = Listing()
    for number in numbers:
        combine(listing, _listing_of(source, number))
    return listing


def _listing_of(source: Source, number: int) -> Listing:
    file, file_name = source.file(number), source.names[number]
    if source.manifest is None and "shardparam" in file.metadata:
        raise CheckpointError(f"{file.path} is a part of a checkpoint; open its folder, which must hold {MANIFEST}")
    listing, start, corners = {}, file.data_start, _corners(file)
    for entry in file.entries:
        # Of whole tensors that several files hold, the one that the index names counts.
        if corners is not None or source.index.get(entry.name, file_name) == file_name:
            corner = (0,) * len(entry.shape) if corners is None else tuple(corners[entry.name])
            row = array.array("q", (number, file.data_start, start, *corner, *entry.shape)).tobytes()
            listing[entry.name] = PieceTable(entry.code, *_extent_and_measure(corner, entry.shape), row)
        start += entry.nbytes
    return listing


def _corners(file: CheckedFile) -> dict[str, list[int]] | None:
    """Where each of a file's pieces starts in its tensor, or `None` if the file holds whole tensors."""
    if SHARDING_KEY not in file.metadata:
        return None
    try:
        info = json.loads(file.metadata[SHARDING_KEY])
        corners = {entry.name: info[entry.name]["saved_offsets"] for entry in file.entries}
        for entry in file.entries:
            corner = corners[entry.name]
            if len(corner) != len(entry.shape) or not _is_corner(*corner):
                raise ValueError(f"the offsets of {entry.name!r}, of shape {entry.shape}, are {corner}")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{file.path} is damaged: its {SHARDING_KEY} is wrong ({error!r})") from None
    return corners


@functools.lru_cache(maxsize=1024, typed=True)
def _is_corner(*offsets: Any) -> bool:
    return all(type(n) is int and 0 <= n < 1 << 59 for n in offsets)


@functools.lru_cache(maxsize=1024)
def _extent_and_measure(corner: Shape, shape: Shape) -> tuple[Shape, int]:
    """Where a box ends, and its volume if every edge were moved to a random place.

    Boxes tile another exactly when these measures add up to its, barring a 2**-60 fluke.
    """
    stops = tuple([start + size for start, size in zip(corner, shape)])
    lengths = [_moved(dim, stop) - _moved(dim, start) for dim, (start, stop) in enumerate(zip(corner, stops))]
    return stops, math.prod(lengths)


def _whole_measure(shape: Shape) -> int:
    return _extent_and_measure((0,) * len(shape), shape)[1]


def _moved(dim: int, edge: int) -> int:
    return xxhash.xxh3_64_intdigest(edge.to_bytes(8), seed=dim)
