"""Writing outputs as one safetensors file or a Hugging Face folder, a chunk at a time."""

import contextlib
import functools
import itertools
import json
import os
import shutil
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from shardparam.base.errors import CheckpointError
from shardparam.base.progress import Advance
from shardparam.checkpoint.disk import system
from shardparam.checkpoint.disk.lock import locked
from shardparam.checkpoint.format.names import is_checkpoint_file
from shardparam.checkpoint.format.safetensors_file import STATE_KEY, in_file_order, write_file
from shardparam.checkpoint.reading.reads import Read, run_reads
from shardparam.checkpoint.tools.model_folder import Configuration
from shardparam.checkpoint.tools.outputs import Output
from shardparam.hf import folder as hf_folder
from shardparam.hf.quantization import Scale
from shardparam.layout.boxes import Box, chunks, shape_of, size_of

_CHUNK_BYTES = 3 << 20


def write_merged(
    outputs: list[Output], out: str, most_bytes: int, advance: Advance, configuration: Configuration | None = None
) -> None:
    """Write one file if `out` ends in `.safetensors`, else an indexed folder. Nothing that exists is replaced."""
    if out.endswith(".safetensors"):
        folder, name = os.path.split(out)
        with _publishing(folder, [name], is_whole_model=False) as staging:
            _write_weights(os.path.join(staging, name), outputs, advance)
        return
    files = _by_file(outputs, most_bytes)
    index = {output.name: name for name, its in files.items() for output in its}
    records = {hf_folder.CONFIG: configuration.config} if configuration else {}
    records[hf_folder.INDEX] = hf_folder.index_record(index, sum(output.entry.nbytes for output in outputs))
    copies = {os.path.basename(path): path for path in configuration.other_files} if configuration else {}
    with _publishing(out, [*copies, *files, *records], is_whole_model=True) as staging:
        for name, path in copies.items():
            shutil.copyfile(path, os.path.join(staging, name))
        for name, its in files.items():
            _write_weights(os.path.join(staging, name), its, advance)
        for name, record in records.items():
            system.write_text(os.path.join(staging, name), json.dumps(record, indent=2))


@contextlib.contextmanager
def _publishing(folder: str, names: list[str], is_whole_model: bool) -> Iterator[str]:
    """Give a hidden folder in which to write files of these names, and then move them into `folder`, in order."""
    last = os.path.join(folder, names[-1])
    with system.file_errors(f"write {folder if is_whole_model else last}"), locked(last):
        for found in os.listdir(folder):
            if is_checkpoint_file(found):
                raise CheckpointError(f"{folder} is a checkpoint's folder, which PyTorch reads whole; merge to another")
            if found in names or (is_whole_model and hf_folder.is_weight_file(found)):
                raise CheckpointError(f"{os.path.join(folder, found)} exists; remove it, or merge to another place")
        staging = system.beside(last, "merging")
        shutil.rmtree(staging, ignore_errors=True)  # a killed merge's
        os.mkdir(staging)
        try:
            yield staging
            for name in names:
                os.rename(os.path.join(staging, name), os.path.join(folder, name))
            system.sync_folder(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _by_file(outputs: list[Output], most_bytes: int) -> dict[str, list[Output]]:
    groups: list[list[Output]] = [[]]
    size = 0
    for output in outputs:
        size += output.entry.nbytes
        if groups[-1] and size > most_bytes:
            groups.append([])
            size = output.entry.nbytes
        groups[-1].append(output)
    return {hf_folder.numbered_file(number, len(groups)): group for number, group in enumerate(groups, 1)}


class _Chunk:
    """A stretch of a merged file: a buffer, and the work that fills it."""

    def __init__(self, buffer: np.ndarray) -> None:
        self._buffer, self._used = buffer, 0
        self._reads: list[Read] = []
        self._sums: list[Callable[[], None]] = []

    def has_room(self, nbytes: int) -> bool:
        return self._used + nbytes <= len(self._buffer)

    def append(self, output: Output, box: Box, scale: Scale | None) -> None:
        out = np.ndarray(shape_of(box), output.entry.dtype, self._buffer, self._used)
        self._used += out.nbytes
        if output.terms:
            self._sums.append(functools.partial(output.add_up, box, scale, out))
        else:
            self._reads += output.source.reads(out, box, scale)

    def fill(self) -> np.ndarray:
        """Do the work, and return the bytes."""
        with system.file_errors("read the checkpoint"):
            run_reads(self._reads)
        for add_up in self._sums:
            add_up()
        return self._buffer[: self._used]


def _chunks(outputs: list[Output]) -> Iterator[_Chunk]:
    """The outputs' bytes in order. Two buffers alternate."""
    buffers = itertools.cycle(np.empty((2, _CHUNK_BYTES), np.uint8))
    chunk = _Chunk(next(buffers))
    for output in outputs:
        itemsize = output.entry.dtype.itemsize
        scale = output.read_scale() if output.read_scale else None
        for box in chunks(output.entry.shape, _CHUNK_BYTES // itemsize):
            if not chunk.has_room(size_of(box) * itemsize):
                yield chunk
                chunk = _Chunk(next(buffers))
            chunk.append(output, box, scale)
    yield chunk


def _filled(outputs: list[Output]) -> Generator[np.ndarray]:
    """The bytes of each chunk. The next one is filled while the caller writes this one."""
    with ThreadPoolExecutor(1) as reader:
        started = (reader.submit(chunk.fill) for chunk in _chunks(outputs))
        current: Future[np.ndarray] | None = next(started)
        while current:
            following = next(started, None)
            yield current.result()
            current = following


def _write_weights(path: str, outputs: list[Output], advance: Advance) -> None:
    by_name, entries = {output.name: output for output in outputs}, in_file_order(output.entry for output in outputs)
    metadata = {"format": "pt"}
    if any(output.is_state for output in outputs):
        metadata[STATE_KEY] = "1"
    with contextlib.closing(_filled([by_name[entry.name] for entry in entries])) as arrays:
        write_file(path, entries, metadata, arrays, advance)
