"""One safetensors file: its header, and a streaming writer with checksums.

The library writes only whole arrays from memory, maps the files that it reads, and refuses a header above 100 MB,
which 100,000 parameters with their optimizer's state reach. So the format is read and written here.
"""

import functools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardparam.base.dtypes import NAMES, named
from shardparam.base.errors import CheckpointError
from shardparam.base.progress import Advance, ignore
from shardparam.checkpoint.disk.system import sync_file
from shardparam.layout.boxes import Shape

BLOCK_BYTES = 1 << 20
LARGEST_HEADER = 1 << 30
SHARDING_KEY = "DCP_SHARDING_INFO"  # PyTorch's record of where each piece lies in its tensor
STATE_KEY = "shardparam_state"  # in a merged file's metadata: the names in `optimizer/` are an optimizer's state

# By the format's code: the dtype's name and its bits. NumPy holds none that is narrower than a byte.
_TYPES = {f"{kind[0].upper()}{bits}": (f"{kind}{bits}", bits) for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_TYPES |= {f"F{bits}": (f"float{bits}", bits) for bits in (4, 16, 32, 64)}
_TYPES |= {"BF16": ("bfloat16", 16), "BOOL": ("bool", 8), "C64": ("complex64", 64)}
_TYPES |= {f"F8_{kind.upper()}": (f"float8_{kind}", 8) for kind in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
_TYPES |= {"F8_E4M3": ("float8_e4m3fn", 8), "F8_E8M0": ("float8_e8m0fnu", 8)}
_TYPES |= {f"F6_{kind.upper()}": (f"float6_{kind}", 6) for kind in ("e2m3", "e3m2")}
_CODES = {name: code for code, (name, _) in _TYPES.items()}


class Entry(NamedTuple):
    """A tensor in a header. It keeps the code, so that listing a file needs no ml_dtypes, which is slow to import."""

    name: str
    code: str
    shape: Shape

    @classmethod
    def of(cls, name: str, dtype: np.dtype, shape: Shape) -> Entry:
        """The entry for an array."""
        return cls(name, _CODES[NAMES[dtype]], shape)

    @property
    def dtype_name(self) -> str:
        return _TYPES[self.code][0]

    @property
    def bits(self) -> int:
        return _TYPES[self.code][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _TYPES[self.code][1] // 8

    @property
    def dtype(self) -> np.dtype:
        if self.bits < 8:
            raise CheckpointError(f"{self.name!r} has the packed dtype {self.code}, which NumPy cannot hold")
        return _dtype(self.code)


@functools.cache
def _dtype(code: str) -> np.dtype:
    return named(_TYPES[code][0])


class Checksums(NamedTuple):
    """Of one file: XXH3-64 of its header, and of each block of the data that follows."""

    size: int
    header: str
    blocks: list[str]


def is_absurd(shape: Shape) -> bool:
    """Whether NumPy would refuse the shape, as it does even for an empty array."""
    return len(shape) > 32 or math.prod(filter(None, shape)) >= 1 << 58


def header_length(first_bytes: bytes, file_size: int) -> int:
    """From a file's first nine bytes, where its data starts. Raises `ValueError` with what is wrong."""
    length = int.from_bytes(first_bytes[:8], "little")
    if first_bytes[8:] != b"{" or 8 + length > file_size:
        raise ValueError("it does not begin with a header")
    if length > LARGEST_HEADER:
        raise ValueError(f"its header is above the limit of {LARGEST_HEADER >> 20} MiB")
    return 8 + length


@functools.lru_cache(maxsize=1024, typed=True)
def _shape_and_bits(code: str, *sizes: int) -> tuple[Shape, int] | None:
    """The shape and its bits, if a tensor can have them. Many tensors are alike."""
    sound = all(type(size) is int and size >= 0 for size in sizes) and not is_absurd(sizes)
    return (sizes, math.prod(sizes) * _TYPES[code][1]) if sound else None


def _parse_entry(name: str, record: Any) -> tuple[int, int, Entry]:
    """Where a tensor's bytes start and stop, and its entry."""
    try:
        (start, stop), code, sizes = record["data_offsets"], record["dtype"], record["shape"]
        form = type(sizes) is list and type(start) is type(stop) is int and _shape_and_bits(code, *sizes)
        if form and 8 * (stop - start) == form[1]:
            return start, stop, Entry(name, code, form[0])
    except LookupError, TypeError, ValueError:
        pass
    raise ValueError(f"the dtype, shape or offsets of {name!r} are wrong: {str(record)[:200]}")


def parse_header(head: bytes, file_size: int) -> tuple[list[Entry], dict[str, str]]:
    """The tensors in the order of their bytes, and the metadata. Raises `ValueError` unless they tile the file."""
    records = json.loads(head[8:].decode())
    metadata = records.pop("__metadata__", None) or {}
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise ValueError("its metadata is not text")
    entries, reached = [], 0
    for start, stop, entry in sorted(map(_parse_entry, records, records.values(), strict=False)):
        if start != reached:
            raise ValueError(f"{entry.name!r} overlaps the tensor before it, or leaves a gap")
        entries.append(entry)
        reached = stop
    if len(head) + reached != file_size:
        raise ValueError(f"it has {file_size} bytes, but its header describes {len(head) + reached}")
    return entries, metadata


def in_file_order(entries: Iterable[Entry]) -> list[Entry]:
    """Widest dtype first, which aligns every tensor without padding."""
    return sorted(entries, key=lambda entry: -_TYPES[entry.code][1])


def _encode_header(entries: list[Entry], metadata: dict[str, str]) -> bytes:
    header: dict[str, Any] = {"__metadata__": metadata}
    total = 0
    for entry in entries:
        if entry.name in header:
            raise CheckpointError(f"cannot store a tensor under the name {entry.name!r}, which is taken; rename it")
        start, total = total, total + entry.nbytes
        header[entry.name] = {"dtype": entry.code, "shape": entry.shape, "data_offsets": (start, total)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text


def _hashed(arrays: Iterable[np.ndarray], checksums: list[str]) -> Iterator[memoryview]:
    """The bytes of contiguous arrays, at most a block at a time. Each block's checksum is appended to `checksums`."""
    hasher, left = xxhash.xxh3_64(), BLOCK_BYTES
    for array in arrays:
        rest = array.reshape(-1).view(np.uint8).data
        while len(rest):
            now, rest = rest[:left], rest[left:]
            hasher.update(now)  # which also brings the bytes into the cache for whoever takes them
            yield now
            left -= len(now)
            if not left:
                checksums.append(hasher.hexdigest())
                hasher, left = xxhash.xxh3_64(), BLOCK_BYTES
    if left < BLOCK_BYTES:
        checksums.append(hasher.hexdigest())


def block_checksums(arrays: Iterable[np.ndarray]) -> list[str]:
    """The checksums that a file of these contiguous arrays would have for its blocks."""
    checksums: list[str] = []
    for _ in _hashed(arrays, checksums):
        pass
    return checksums


def write_file(
    path: str, entries: list[Entry], metadata: dict[str, str], arrays: Iterable[np.ndarray], advance: Advance = ignore
) -> Checksums:
    """Durably write a new file. `arrays` are contiguous, and together hold the entries' bytes in order."""
    head, blocks = _encode_header(entries, metadata), list[str]()
    with open(path, "xb", buffering=1 << 16) as file:
        file.write(head)
        for stretch in _hashed(arrays, blocks):
            advance(file.write(stretch))
        file.flush()
        sync_file(file.fileno())
    return Checksums(len(head) + sum(entry.nbytes for entry in entries), xxhash.xxh3_64_hexdigest(head), blocks)
