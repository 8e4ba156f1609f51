"""`save`: each rank writes one file, and rank 0 commits them."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.errors import CheckpointError, WrongTypeError
from shardparam.checkpoint import folder, manifest
from shardparam.checkpoint.contents import Contents, layout_record
from shardparam.checkpoint.safetensors_file import SHARDING_KEY, Checksums, Entry, in_file_order, write_file
from shardparam.layout.boxes import Box, overlaps, part, shape_of, whole
from shardparam.layout.shares import share_layout
from shardparam.parameters.parameter_tuple import ParameterTuple
from shardparam.parameters.variable import Variable

_LEAST_SHARED_BYTES = 4096  # smaller slices go whole, to each replica in turn
_SHARED_FOLDER = "a checkpoint's path must be on a file system that all ranks share"


class _Part(NamedTuple):
    variable: Variable
    stored: Box  # in the stored tensor
    local: Box  # in the slice

    def values(self) -> np.ndarray:
        v = self.variable
        return part(v.data if v.is_init else v.preview(v._world.rank), self.local)  # unused state stays lazy


def _parts(contents: Contents, unshared: set[str]) -> Iterator[tuple[str, _Part]]:
    """What this rank writes. Between them, the ranks write each element once; the `unshared` from lowest replicas."""
    rank = contents.world.rank
    for turn, (key, v) in enumerate(contents.variables.items()):
        everything = whole(v.slice_shape)
        if v._layerwise:
            yield manifest.copy_name(key, rank), _Part(v, everything, everything)
        elif not all(v.shape):
            if rank == 0:
                yield key, _Part(v, whole(v.shape), everything)
        elif all(v.slice_shape):
            replicas, alike = v._replicas, key not in unshared
            if len(replicas) > 1 and alike and v.data.nbytes >= _LEAST_SHARED_BYTES:
                share = share_layout(v._placement, v.shape)[0].slices(v.shape, rank)
                yield from ((key, _Part(v, share, local)) for _, local, _ in overlaps(v.slices, [(None, share)]))
            elif rank == replicas[turn % len(replicas) if alike else 0]:
                yield key, _Part(v, v.slices, everything)


def _write_shard(contents: Contents, staging: str, unshared: set[str]) -> Checksums:
    if not os.path.isdir(staging):
        raise CheckpointError(f"cannot see {staging}, which rank 0 has made; {_SHARED_FOLDER}")
    parts = dict(_parts(contents, unshared))
    entries = in_file_order(Entry(name, p.variable.dtype, shape_of(p.stored)) for name, p in parts.items())
    offsets = {name: {"saved_offsets": [side.start for side in p.stored]} for name, p in parts.items()}
    metadata = {"format": "pt", "shardparam": str(manifest.VERSION), SHARDING_KEY: json.dumps(offsets)}
    path = os.path.join(staging, manifest.shard_name(contents.world.rank))
    return write_file(path, entries, metadata, (parts[entry.name].values() for entry in entries))


def _commit(contents: Contents, staging: str, path: str, sums: list[Checksums], extra: Any) -> None:
    files = {manifest.shard_name(rank): found for rank, found in enumerate(sums)}
    for name, found in files.items():
        file = os.path.join(staging, name)
        if not os.path.isfile(file) or os.path.getsize(file) != found.size:
            raise CheckpointError(f"cannot see all of {file}, which another rank has written; {_SHARED_FOLDER}")
    layerwise = {key: layout_record(v) for key, v in contents.variables.items() if v._layerwise}
    copies = {key: [manifest.copy_name(key, rank) for rank in range(len(sums))] for key in layerwise}
    for name in contents.variables.keys() & {name for names in copies.values() for name in names}:
        raise CheckpointError(f"the parameter name {name!r} is that of a layerwise copy; rename it")
    state = [name for key in contents.state for name in copies.get(key, [key])]
    manifest.write(staging, manifest.Manifest(len(sums), files, state, layerwise, extra))
    folder.commit(staging, path)


def _as_json(extra: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise WrongTypeError(f"a checkpoint's extra must be JSON data, which {type(value).__name__} is not")

    return json.loads(json.dumps(extra, default=plain))


def save(path: Any, params: Any, optimizer: Any = None, extra: Any = None) -> None:
    """Collective over the world: durably and atomically write a checkpoint folder.

    `optimizer` is one optimizer or a list, and `extra` is JSON data, of which rank 0's is kept.
    """
    contents = Contents("save", path, params, optimizer)
    world, extra = contents.world, _as_json(extra)
    lazy = {key for key, v in contents.variables.items() if not v.is_init and key not in contents.state}
    # Only replicas that are trained together are known to agree.
    unshared = {key for key, v in contents.variables.items() if not (v.requires_grad and (v._synced or key in lazy))}
    needed = {key for key, v in contents.state.items() if v.is_init or key not in contents.optional}
    lazy, unshared, needed = world.agree(
        f"save({contents.path!r})", (lazy, unshared, needed), lambda a, b: [*map(set.union, a, b)], contents.details
    )
    for key in contents.state.keys() - needed:
        del contents.state[key], contents.variables[key]
    if lazy:
        ParameterTuple(v for key, v in contents.variables.items() if key in lazy).init_data()
    leads, target = world.rank == 0, os.path.realpath(contents.path)
    staging = world.agree(
        "save: the folder", contents.together("preparing", lambda: folder.prepare(target) if leads else "")
    )
    try:
        mine = contents.together("writing", lambda: _write_shard(contents, staging, unshared))
        sums = world.collect("save: the checksums", mine)
        contents.together("committing", lambda: _commit(contents, staging, target, sums, extra) if leads else None)
    except CheckpointError:
        if leads:
            folder.discard(staging, target)
        raise
