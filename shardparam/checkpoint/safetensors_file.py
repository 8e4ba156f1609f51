"""One safetensors file: its header, read through the library, and a streaming writer with checksums.

The library writes only whole arrays from memory, and its sliced reads are slow, so the bytes are ours to move.
"""

import json
import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardparam.base.dtypes import NAMES, named
from shardparam.base.errors import CheckpointError
from shardparam.layout.boxes import Shape

BLOCK_BYTES = 1 << 20
SHARDING_KEY = "DCP_SHARDING_INFO"  # PyTorch's record of where each piece lies in its tensor

_CODES = {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_CODES |= {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "bool": "BOOL"}
_CODES |= {"complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_DTYPES = {code: name for name, code in _CODES.items()}


class Entry(NamedTuple):
    name: str
    dtype: np.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Checksums(NamedTuple):
    """Of one file: XXH3-64 of its header, and of each block of the data that follows."""

    size: int
    header: str
    blocks: list[str]


def is_absurd(shape: Shape) -> bool:
    """Whether NumPy would refuse the shape, as it does even for an empty array."""
    return len(shape) > 32 or math.prod(filter(None, shape)) >= 1 << 58


def _dtype(code: str, listing: bool) -> np.dtype:
    """For a `listing`, whose values nobody reads, a bfloat16 is only two named bytes: ml_dtypes is slow to import."""
    return np.dtype([("bfloat16", "V2")]) if listing and code == "BF16" else named(_DTYPES[code])


def dtype_name(dtype: np.dtype) -> str:
    return dtype.names[0] if dtype.names else NAMES.get(dtype) or dtype.name


def read_header(path: str, listing: bool) -> tuple[list[Entry], dict[str, str]]:
    """The tensors in the order of their bytes, and the metadata. The library has checked that they tile the file."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            found = [(name, file.get_slice(name)) for name in file.offset_keys()]
            described = [(name, tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in found]
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is not a whole safetensors file ({error}); if it is a cut download "
            "or a Git LFS pointer, fetch it again"
        ) from None
    for name, code, shape in described:
        if code not in _DTYPES:
            raise CheckpointError(f"{path}: {name!r} has the dtype {code}, which NumPy cannot hold")
        if is_absurd(shape):
            raise CheckpointError(f"{path}: {name!r} has the absurd shape {shape}")
    dtypes = {code: _dtype(code, listing) for code in {code for _, code, _ in described}}
    return [Entry(name, dtypes[code], shape) for name, code, shape in described], metadata


def in_file_order(entries: Iterable[Entry]) -> list[Entry]:
    """Widest dtype first, which aligns every tensor without padding."""
    return sorted(entries, key=lambda entry: -entry.dtype.itemsize)


def write_file(path: str, entries: list[Entry], metadata: dict[str, str], arrays: Iterable[np.ndarray]) -> Checksums:
    """Durably write a new file. `arrays` are contiguous, and together hold the entries' bytes in order."""
    header: dict[str, Any] = {"__metadata__": metadata}
    total = 0
    for entry in entries:
        if entry.name in header:
            raise CheckpointError(f"cannot store a tensor under the name {entry.name!r}, which is taken; rename it")
        header[entry.name] = {
            "dtype": _CODES[dtype_name(entry.dtype)],
            "shape": entry.shape,
            "data_offsets": (total, total := total + entry.nbytes),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    head = len(text).to_bytes(8, "little") + text
    blocks, hasher, room = [], xxhash.xxh3_64(), BLOCK_BYTES
    with open(path, "xb", buffering=1 << 16) as file:
        file.write(head)
        for array in arrays:
            rest = array.reshape(-1).view(np.uint8).data
            while len(rest):
                now, rest = rest[:room], rest[room:]
                hasher.update(now)  # which also brings the block into the cache for the write
                file.write(now)
                room -= len(now)
                if not room:
                    blocks.append(hasher.hexdigest())
                    hasher, room = xxhash.xxh3_64(), BLOCK_BYTES
        if room < BLOCK_BYTES:
            blocks.append(hasher.hexdigest())
        file.flush()
        os.fsync(file.fileno())
    return Checksums(len(head) + total, xxhash.xxh3_64_hexdigest(head), blocks)
