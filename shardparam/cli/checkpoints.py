"""`inspect`, `verify`, `merge` and `diff`, which need no MPI."""

import argparse
import json
import math
import os

from shardparam.base.dtypes import named
from shardparam.base.errors import CheckpointError
from shardparam.base.progress import progress
from shardparam.base.text import counted, size_text, table
from shardparam.checkpoint.disk.system import as_path, file_errors
from shardparam.checkpoint.format import manifest
from shardparam.checkpoint.reading.catalog import Catalog, open_catalog
from shardparam.checkpoint.tools.diff import differences
from shardparam.checkpoint.tools.merge import write_merged
from shardparam.checkpoint.tools.model_folder import OriginalModel, with_wide_weights
from shardparam.checkpoint.tools.outputs import renamed, select

_MOST_SHOWN_OF_EXTRA = 2000  # characters; a generator's state has several times as many


def _described(catalog: Catalog) -> dict[str, object]:
    """What `inspect --json` prints."""
    tensors = {
        name: {
            "dtype": tensor.dtype_name,
            "shape": tensor.shape,
            "bytes": tensor.entry.nbytes,
            "pieces": tensor.piece_count,
            "optimizer": name in catalog.state,
        }
        for name, tensor in sorted(catalog.tensors.items())
    }
    described: dict[str, object] = {"path": catalog.path}
    if record := catalog.manifest:
        described |= {"version": manifest.VERSION, "ranks": record.ranks, "extra": record.extra}
        if record.extra_is_tagged:
            described["extra_is_tagged"] = True
    files = [file.path for file in catalog.source.files()]
    return described | {"files": files, "bytes": catalog.nbytes, "tensors": tensors}


def inspect(args: argparse.Namespace) -> int:
    """List the tensors."""
    catalog = open_catalog(args.path)
    if args.json:
        print(json.dumps(_described(catalog), indent=2))
        return 0
    tensors = [catalog.tensors[name] for name in sorted(catalog.tensors)]
    rows = [[t.name, t.dtype_name, str(t.shape), str(t.piece_count), size_text(t.entry.nbytes)] for t in tensors]
    print(table([["name", "dtype", "shape", "pieces", "size"], *rows], right=2))
    values, files = sum(math.prod(tensor.shape) for tensor in tensors), counted(len(catalog.source.names), "file")
    print(f"{counted(len(rows), 'tensor')}, {values:,} values, {size_text(catalog.nbytes)} in {files}")
    if record := catalog.manifest:
        extra = json.dumps(record.extra)
        if len(extra) > _MOST_SHOWN_OF_EXTRA:
            extra = f"{extra[:_MOST_SHOWN_OF_EXTRA]}... (--json shows it all)"
        print(f"checkpoint version {manifest.VERSION}, saved by {counted(record.ranks, 'rank')}, extra: {extra}")
    return 0


def verify(args: argparse.Namespace) -> int:
    """Check every byte."""
    catalog = open_catalog(args.path)
    with progress("verifying", catalog.nbytes) as advance:
        problems = catalog.damage(advance)
    if problems:
        raise CheckpointError("\n".join(problems))
    checked = "checksums match" if catalog.manifest else "headers are sound; these files carry no checksums"
    print(f"ok: {counted(len(catalog.tensors), 'tensor')}, {size_text(catalog.nbytes)}; {checked}")
    return 0


def merge(args: argparse.Namespace) -> int:
    """Write whole tensors, as one file or a model's folder."""
    catalog, original, configuration = open_catalog(args.path), None, None
    if args.config_from:
        with file_errors(f"read {args.config_from}"):
            original = OriginalModel(as_path(args.config_from))
    with file_errors(f"read {catalog.path}"):
        outputs = select(catalog, args.with_optimizer, args.dtype and named(args.dtype))
        if original:
            outputs = original.folded(catalog, outputs)
        for old, new in args.rename:
            outputs = renamed(outputs, old, new)
        if original:
            outputs = original.unwrapped(outputs)
        if args.dtype in ("float16", "bfloat16"):
            outputs = with_wide_weights(outputs, args.dtype, as_path(args.config_from or catalog.source.folder or "."))
        if original:
            configuration = original.configuration(catalog, outputs)
    total = sum(output.entry.nbytes for output in outputs)
    with progress("merging", total) as advance:
        write_merged(outputs, as_path(args.out), args.max_shard_size, advance, configuration)
    is_folder = os.path.isdir(as_path(args.out))
    target = f"the folder {args.out}" if is_folder else args.out
    print(f"wrote {counted(len(outputs), 'tensor')}, {size_text(total)}, to {target}")
    if folded := sum(bool(output.terms) for output in outputs):
        print(f"folded LoRA into {counted(folded, 'weight')}")
    if is_folder and not configuration:
        print("it has no config.json; for a folder that from_pretrained opens, merge with --config-from")
    if configuration and not configuration.is_checked:
        print("its names are not checked: transformers 5.27 is not installed, or cannot try this model or quantization")
    if catalog.state and not args.with_optimizer:
        print(f"left out {counted(len(catalog.state), 'tensor')} of optimizer state; --with-optimizer includes them")
    return 0


def diff(args: argparse.Namespace) -> int:
    """Compare two paths, and return 1 if they differ."""
    first, second = open_catalog(args.first), open_catalog(args.second)
    total = sum(tensor.entry.nbytes for name, tensor in first.tensors.items() if name in second.tensors)
    with progress("comparing", total) as advance, file_errors("compare them"):
        found = list(differences(first, second, args.atol, not args.without_optimizer, advance))
    compared, differing = counted(len(found), "tensor"), [difference for difference in found if difference.how]
    if not differing:
        print(f"no difference above {args.atol:g} in {compared}" if args.atol else f"no difference in {compared}")
        return 0
    print(table([[difference.name, difference.how] for difference in differing], right=0))
    summary, largest = f"{len(differing):,} of {compared} differ", max(difference.largest for difference in differing)
    print(f"{summary}, by up to {largest:.3g}" if largest else summary)
    if bool(first.state) != bool(second.state) and not args.without_optimizer:
        print("only one has optimizer state; --without-optimizer leaves that out")
    return 1
