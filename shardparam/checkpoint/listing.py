"""What some files' headers say of each tensor, in a form that adds up. So ranks can each read a few of the headers."""

import array
import functools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.safetensors_file import SHARDING_KEY
from shardparam.checkpoint.stored_file import StoredFile
from shardparam.layout.boxes import Shape


class Found(NamedTuple):
    """Some pieces of a tensor."""

    code: str  # of its dtype, or empty if they differ in that or in their number of dims
    extent: Shape  # how far they reach
    measure: int  # the sum of their measures
    rows: bytes  # of int64, for each: its file's number and data start, its own start, its corner and its shape


Listing = dict[str, Found]


def _joined(a: Found, b: Found) -> Found:
    code = a.code if a.code == b.code and len(a.extent) == len(b.extent) else ""
    if not code:
        return a._replace(code="")
    return Found(code, tuple(map(max, a.extent, b.extent)), a.measure + b.measure, a.rows + b.rows)


def combine(first: Listing, second: Listing) -> Listing:
    """It changes the first."""
    for name, found in second.items():
        first[name] = _joined(first[name], found) if name in first else found
    return first


def listing_of(number: int, file: StoredFile, belongs: Callable[[str], bool]) -> Listing:
    """`belongs(name)` says whether a tensor that is no piece counts in this file."""
    listing, start, offsets = {}, file.data_start, _offsets(file)
    for entry in file.entries:
        if offsets is not None or belongs(entry.name):
            corner = (0,) * len(entry.shape) if offsets is None else tuple(offsets[entry.name])
            row = array.array("q", (number, file.data_start, start, *corner, *entry.shape)).tobytes()
            listing[entry.name] = Found(entry.code, *_geometry(corner, entry.shape), row)
        start += entry.nbytes
    return listing


@functools.lru_cache(maxsize=1024)
def _geometry(corner: Shape, shape: Shape) -> tuple[Shape, int]:
    """Where a box ends, and a hashed measure: boxes tile another exactly when their measures add up to its, barring a
    2**-60 fluke."""
    stops = tuple([start + size for start, size in zip(corner, shape)])
    return stops, math.prod([_mark(dim, b) - _mark(dim, a) for dim, (a, b) in enumerate(zip(corner, stops))])


def is_tiled(found: Found) -> bool:
    """Whether the pieces cover their extent exactly once."""
    return found.measure == _geometry((0,) * len(found.extent), found.extent)[1]


def _mark(dim: int, edge: int) -> int:
    return xxhash.xxh3_64_intdigest(edge.to_bytes(8), seed=dim)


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
