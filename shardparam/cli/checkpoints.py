"""`inspect`, `verify` and `merge`, which need no MPI."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator

from shardparam.base.errors import CheckpointError
from shardparam.base.text import counted, size_text, table
from shardparam.checkpoint import manifest, merging
from shardparam.checkpoint.catalog import open_catalog
from shardparam.checkpoint.pinning import as_path, file_errors
from shardparam.checkpoint.reading import check_blocks
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES


@contextlib.contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)


def inspect(args: argparse.Namespace) -> int:
    catalog = open_catalog(args.path)
    record, tensors = catalog.manifest, [catalog.tensors[name] for name in sorted(catalog.tensors)]
    total = sum(tensor.entry.nbytes for tensor in tensors)
    if args.json:
        state = set(record.state if record else ())
        described = {
            t.name: {
                "dtype": t.entry.dtype_name,
                "shape": t.shape,
                "bytes": t.entry.nbytes,
                "pieces": len(t.pieces),
                "optimizer": t.name in state,
            }
            for t in tensors
        }
        ours = {"version": manifest.VERSION, "ranks": record.ranks, "extra": record.extra} if record else {}
        files = [file.path for file in catalog.files]
        print(
            json.dumps({"path": catalog.path, **ours, "files": files, "bytes": total, "tensors": described}, indent=2)
        )
        return 0
    rows = [[t.name, t.entry.dtype_name, str(t.shape), str(len(t.pieces)), size_text(t.entry.nbytes)] for t in tensors]
    print(table([["name", "dtype", "shape", "pieces", "size"], *rows], right=2))
    values, files_text = sum(math.prod(tensor.shape) for tensor in tensors), counted(len(catalog.files), "file")
    print(f"{counted(len(rows), 'tensor')}, {values:,} values, {size_text(total)} in {files_text}")
    if record:
        ranks = counted(record.ranks, "rank")
        print(f"checkpoint version {manifest.VERSION}, saved by {ranks}, extra: {json.dumps(record.extra)}")
    return 0


def verify(args: argparse.Namespace) -> int:
    catalog, problems = open_catalog(args.path), []
    total = sum(file.size - file.data_start for file in catalog.files)
    with _progress("verifying", total) as advance:
        for file in catalog.files:
            try:
                with file_errors(f"read {file.path}"):
                    blocks = [(file, block) for block in file.blocks]
                    for first in range(0, len(blocks), 64):
                        check_blocks(blocks[first : first + 64])
                        advance(len(blocks[first : first + 64]) * BLOCK_BYTES)
            except CheckpointError as error:
                problems.append(str(error))
    if problems:
        raise CheckpointError("\n".join(problems))
    checked = "checksums match" if catalog.manifest else "headers are sound; these files carry no checksums"
    print(f"ok: {counted(len(catalog.tensors), 'tensor')}, {size_text(total)}; {checked}")
    return 0


def merge(args: argparse.Namespace) -> int:
    catalog = open_catalog(args.path)
    tensors = merging.chosen_tensors(catalog, args.with_optimizer)
    total = sum(tensor.entry.nbytes for tensor in tensors)
    with _progress("merging", total) as advance:
        merging.merge(tensors, as_path(args.out), args.max_shard_size, advance)
    target = f"the folder {args.out}" if os.path.isdir(args.out) else args.out
    print(f"wrote {counted(len(tensors), 'tensor')}, {size_text(total)}, to {target}")
    if left_out := len(catalog.tensors) - len(tensors):
        print(f"left out {counted(left_out, 'tensor')} of optimizer state; --with-optimizer includes them")
    return 0
