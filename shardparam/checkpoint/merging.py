"""Merging a checkpoint into one safetensors file or a Hugging Face folder, a chunk at a time."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import folder
from shardparam.checkpoint.catalog import Catalog, Tensor, file_errors
from shardparam.checkpoint.manifest import is_ours, write_json
from shardparam.checkpoint.safetensors_file import in_file_order, write_file
from shardparam.layout.boxes import chunks, shape_of

_CHUNK_BYTES = 4 << 20
_INDEX = "model.safetensors.index.json"
Advance = Callable[[int], object]


def chosen_tensors(catalog: Catalog, with_optimizer: bool) -> list[Tensor]:
    left_out = set(catalog.manifest.state) if catalog.manifest and not with_optimizer else set()
    return [tensor for name, tensor in catalog.tensors.items() if name not in left_out]


def _write(path: str, tensors: list[Tensor], advance: Advance) -> None:
    by_name, scratch = {tensor.name: tensor for tensor in tensors}, np.empty(_CHUNK_BYTES, np.uint8)
    entries = in_file_order(tensor.entry for tensor in tensors)

    def arrays() -> Iterator[np.ndarray]:
        for name, dtype, shape in entries:
            for box in chunks(shape, _CHUNK_BYTES // dtype.itemsize):
                out = np.ndarray(shape_of(box), dtype, scratch)
                by_name[name].read(box, out)
                yield out
                advance(out.nbytes)

    write_file(path, entries, {"format": "pt"}, arrays())


def _by_file(tensors: list[Tensor], most_bytes: int) -> dict[str, list[Tensor]]:
    groups: list[list[Tensor]] = [[]]
    size = 0
    for tensor in tensors:
        size += tensor.entry.nbytes
        if groups[-1] and size > most_bytes:
            groups.append([])
            size = tensor.entry.nbytes
        groups[-1].append(tensor)
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def merge(tensors: list[Tensor], out: str, most_bytes: int, advance: Advance) -> None:
    """Write one file if `out` ends in `.safetensors`, else an indexed folder. Nothing that exists is replaced."""
    single = out.endswith(".safetensors")
    target, name = os.path.split(out) if single else (out, "")
    files = {name: tensors} if single else _by_file(tensors, most_bytes)
    with file_errors(f"write {out}"):
        os.makedirs(target, exist_ok=True)
        for found in os.listdir(target):
            if is_ours(found):
                raise CheckpointError(f"{target} is a checkpoint's folder, which PyTorch reads whole; merge to another")
            if found == name if single else found.endswith((".safetensors", ".safetensors.index.json")):
                raise CheckpointError(f"{os.path.join(target, found)} exists; remove it, or merge to another place")
        staging = tempfile.mkdtemp(prefix=".merging-", dir=target)
        try:
            for file, group in files.items():
                _write(os.path.join(staging, file), group, advance)
            if not single:
                weight_map = {tensor.name: file for file, group in files.items() for tensor in group}
                metadata = {"total_size": sum(tensor.entry.nbytes for tensor in tensors)}
                write_json(os.path.join(staging, _INDEX), {"metadata": metadata, "weight_map": weight_map})
            for file in [*files] if single else [*files, _INDEX]:
                os.rename(os.path.join(staging, file), os.path.join(target, file))
            folder.sync(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
