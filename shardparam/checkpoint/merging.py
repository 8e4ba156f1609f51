"""Merging a checkpoint into one safetensors file or a Hugging Face folder, a chunk at a time."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import folder
from shardparam.checkpoint.catalog import Catalog, Tensor
from shardparam.checkpoint.locking import locked
from shardparam.checkpoint.manifest import is_ours, write_json
from shardparam.checkpoint.pinning import file_errors
from shardparam.checkpoint.reading import Read, run_reads
from shardparam.checkpoint.safetensors_file import in_file_order, write_file
from shardparam.layout.boxes import chunks, shape_of, size_of

_CHUNK_BYTES = 3 << 20
_INDEX = "model.safetensors.index.json"
Advance = Callable[[int], object]


def chosen_tensors(catalog: Catalog, with_optimizer: bool) -> list[Tensor]:
    left_out = set(catalog.manifest.state) if catalog.manifest and not with_optimizer else set()
    return [tensor for name, tensor in catalog.tensors.items() if name not in left_out]


def _batches(tensors: list[Tensor]) -> Iterator[tuple[list[Read], np.ndarray]]:
    """The tensors' bytes in order, as reads and the memory that they fill. Two buffers take turns."""
    buffers = itertools.cycle(np.empty((2, _CHUNK_BYTES), np.uint8))
    reads, buffer, used = list[Read](), next(buffers), 0
    for tensor in tensors:
        dtype = tensor.entry.dtype
        for box in chunks(tensor.shape, _CHUNK_BYTES // dtype.itemsize):
            if used + size_of(box) * dtype.itemsize > _CHUNK_BYTES:
                yield reads, buffer[:used]
                reads, buffer, used = [], next(buffers), 0
            out = np.ndarray(shape_of(box), dtype, buffer, used)
            reads += tensor.reads(box, out)
            used += out.nbytes
    yield reads, buffer[:used]


def _write(path: str, tensors: list[Tensor], advance: Advance) -> None:
    from concurrent.futures import ThreadPoolExecutor

    def read(reads: list[Read], filled: np.ndarray) -> np.ndarray:
        with file_errors("read the checkpoint"):
            run_reads(reads)
        advance(filled.nbytes)
        return filled

    by_name, entries = {tensor.name: tensor for tensor in tensors}, in_file_order(tensor.entry for tensor in tensors)
    with ThreadPoolExecutor(1) as reader:
        started = (reader.submit(read, *batch) for batch in _batches([by_name[entry.name] for entry in entries]))
        # Looking one ahead has the next batch read while this one is written.
        arrays = (now.result() for now, _ in itertools.pairwise(itertools.chain(started, [None])) if now)
        write_file(path, entries, {"format": "pt"}, arrays)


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
    with file_errors(f"write {out}"), locked(out if single else os.path.join(out, _INDEX)):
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
