"""`inspect`, `verify`, `merge` and `diff`, which need no MPI."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator

from shardparam.base.dtypes import named
from shardparam.base.errors import CheckpointError
from shardparam.base.text import counted, size_text, table
from shardparam.checkpoint import manifest, merging, selection
from shardparam.checkpoint.catalog import open_catalog
from shardparam.checkpoint.comparing import differences
from shardparam.checkpoint.pinning import as_path, file_errors
from shardparam.checkpoint.verifying import damage_in
from shardparam.slices.stored_names import WRAPPERS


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
        state = catalog.state
        described = {
            t.name: {
                "dtype": t.entry.dtype_name,
                "shape": t.shape,
                "bytes": t.entry.nbytes,
                "pieces": t.pieces,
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
    rows = [[t.name, t.entry.dtype_name, str(t.shape), str(t.pieces), size_text(t.entry.nbytes)] for t in tensors]
    print(table([["name", "dtype", "shape", "pieces", "size"], *rows], right=2))
    values, files_text = sum(math.prod(tensor.shape) for tensor in tensors), counted(len(catalog.files), "file")
    print(f"{counted(len(rows), 'tensor')}, {values:,} values, {size_text(total)} in {files_text}")
    if record:
        ranks = counted(record.ranks, "rank")
        print(f"checkpoint version {manifest.VERSION}, saved by {ranks}, extra: {json.dumps(record.extra)}")
    return 0


def verify(args: argparse.Namespace) -> int:
    catalog = open_catalog(args.path)
    total = sum(file.size - file.data_start for file in catalog.files)
    with _progress("verifying", total) as advance:
        problems = damage_in(catalog, advance)
    if problems:
        raise CheckpointError("\n".join(problems))
    checked = "checksums match" if catalog.manifest else "headers are sound; these files carry no checksums"
    print(f"ok: {counted(len(catalog.tensors), 'tensor')}, {size_text(total)}; {checked}")
    return 0


def merge(args: argparse.Namespace) -> int:
    catalog = open_catalog(args.path)
    with file_errors(f"read {catalog.path}"):
        outputs = selection.select(catalog, args.with_optimizer, args.dtype and named(args.dtype))
    for old, new in args.rename:
        outputs = selection.renamed(outputs, old, new)
    for wrapper in WRAPPERS if args.config_from else ():  # `from_pretrained` knows the model without them
        while any(wrapper in output.entry.name.split(".")[:-1] for output in outputs):
            outputs = selection.renamed(outputs, f"{wrapper}.", "")
    total = sum(output.entry.nbytes for output in outputs)
    with _progress("merging", total) as advance:
        config_from = args.config_from and as_path(args.config_from)
        merging.merge(outputs, as_path(args.out), args.max_shard_size, advance, config_from)
    target = f"the folder {args.out}" if os.path.isdir(args.out) else args.out
    print(f"wrote {counted(len(outputs), 'tensor')}, {size_text(total)}, to {target}")
    if os.path.isdir(args.out) and not args.config_from:
        print("it has no config.json; for from_pretrained, copy the model's there, or merge with --config-from")
    if catalog.state and not args.with_optimizer:
        print(f"left out {counted(len(catalog.state), 'tensor')} of optimizer state; --with-optimizer includes them")
    return 0


def diff(args: argparse.Namespace) -> int:
    first, second = open_catalog(args.first), open_catalog(args.second)
    total = sum(tensor.entry.nbytes for name, tensor in first.tensors.items() if name in second.tensors)
    with _progress("comparing", total) as advance, file_errors("compare them"):
        found = list(differences(first, second, args.atol, not args.without_optimizer, advance))
    if not (differing := [difference for difference in found if difference.how]):
        print(f"no difference{f' above {args.atol:g}' * bool(args.atol)} in {counted(len(found), 'tensor')}")
        return 0
    largest = max(difference.largest for difference in differing)
    print(table([[difference.name, difference.how] for difference in differing], right=0))
    print(f"{len(differing):,} of {counted(len(found), 'tensor')} differ{f', by up to {largest:.3g}' * bool(largest)}")
    if bool(first.state) != bool(second.state) and not args.without_optimizer:
        print("only one has optimizer state; --without-optimizer leaves that out")
    return 1
