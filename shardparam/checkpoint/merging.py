"""Merging a checkpoint into one safetensors file or a Hugging Face folder, a chunk at a time."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import folder
from shardparam.checkpoint.catalog import STATE_KEY
from shardparam.checkpoint.locking import locked
from shardparam.checkpoint.manifest import is_ours, write_json
from shardparam.checkpoint.model_config import config_files, copy_config
from shardparam.checkpoint.pinning import file_errors
from shardparam.checkpoint.reading import Read, run_reads
from shardparam.checkpoint.safetensors_file import in_file_order, write_file
from shardparam.checkpoint.selection import Output
from shardparam.layout.boxes import chunks, shape_of, size_of

_CHUNK_BYTES = 3 << 20
_INDEX = "model.safetensors.index.json"
Advance = Callable[[int], object]


def _batches(outputs: list[Output]) -> Iterator[tuple[list[Read], np.ndarray]]:
    """The tensors' bytes in order, as reads and the memory that they fill. Two buffers take turns."""
    buffers = itertools.cycle(np.empty((2, _CHUNK_BYTES), np.uint8))
    reads, buffer, used = list[Read](), next(buffers), 0
    for entry, tensor, _, quantization in outputs:
        dtype = entry.dtype
        scale = quantization.scale(tensor, dtype) if quantization else None
        for box in chunks(tensor.shape, _CHUNK_BYTES // dtype.itemsize):
            if used + size_of(box) * dtype.itemsize > _CHUNK_BYTES:
                yield reads, buffer[:used]
                reads, buffer, used = [], next(buffers), 0
            out = np.ndarray(shape_of(box), dtype, buffer, used)
            reads += tensor.reads(box, out, scale)
            used += out.nbytes
    yield reads, buffer[:used]


def _write(path: str, outputs: list[Output], advance: Advance) -> None:
    from concurrent.futures import ThreadPoolExecutor

    def read(reads: list[Read], filled: np.ndarray) -> np.ndarray:
        with file_errors("read the checkpoint"):
            run_reads(reads)
        advance(filled.nbytes)
        return filled

    by_name, entries = {o.entry.name: o for o in outputs}, in_file_order(output.entry for output in outputs)
    metadata = {"format": "pt"} | ({STATE_KEY: "1"} if any(output.is_state for output in outputs) else {})
    with ThreadPoolExecutor(1) as reader:
        started = (reader.submit(read, *batch) for batch in _batches([by_name[entry.name] for entry in entries]))
        # Looking one ahead has the next batch read while this one is written.
        arrays = (now.result() for now, _ in itertools.pairwise(itertools.chain(started, [None])) if now)
        write_file(path, entries, metadata, arrays)


def _by_file(outputs: list[Output], most_bytes: int) -> dict[str, list[Output]]:
    groups: list[list[Output]] = [[]]
    size = 0
    for output in outputs:
        size += output.entry.nbytes
        if groups[-1] and size > most_bytes:
            groups.append([])
            size = output.entry.nbytes
        groups[-1].append(output)
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def merge(outputs: list[Output], out: str, most_bytes: int, advance: Advance, config_from: str | None = None) -> None:
    """Write one file if `out` ends in `.safetensors`, else an indexed folder. Nothing that exists is replaced."""
    single = out.endswith(".safetensors")
    target, name = os.path.split(out) if single else (out, "")
    files = {name: outputs} if single else _by_file(outputs, most_bytes)
    with file_errors(f"read {config_from}"):
        beside = config_files(config_from) if config_from else []
    with file_errors(f"write {out}"), locked(out if single else os.path.join(out, _INDEX)):
        for found in os.listdir(target):
            if is_ours(found):
                raise CheckpointError(f"{target} is a checkpoint's folder, which PyTorch reads whole; merge to another")
            is_model = found == name if single else found.endswith((".safetensors", ".safetensors.index.json"))
            if is_model or found in beside:
                raise CheckpointError(f"{os.path.join(target, found)} exists; remove it, or merge to another place")
        staging = tempfile.mkdtemp(prefix=".merging-", dir=target)
        try:
            if config_from:
                copy_config(config_from, staging, outputs)
            for file, group in files.items():
                _write(os.path.join(staging, file), group, advance)
            if not single:
                weight_map = {output.entry.name: file for file, group in files.items() for output in group}
                metadata = {"total_size": sum(output.entry.nbytes for output in outputs)}
                write_json(os.path.join(staging, _INDEX), {"metadata": metadata, "weight_map": weight_map})
            for file in [*beside, *files, *[_INDEX] * (not single)]:
                os.rename(os.path.join(staging, file), os.path.join(target, file))
            folder.sync(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
