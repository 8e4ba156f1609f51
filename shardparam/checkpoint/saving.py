"""`save`: each rank writes one file, and rank 0 commits them."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.errors import CheckpointError, WrongTypeError
from shardparam.checkpoint import folder, manifest
from shardparam.checkpoint.contents import Contents, layout_record, without_collections
from shardparam.checkpoint.locking import locked
from shardparam.checkpoint.pinned_file import pin_file
from shardparam.checkpoint.safetensors_file import (
    BLOCK_BYTES,
    SHARDING_KEY,
    Checksums,
    Entry,
    hashed,
    in_file_order,
    write_file,
)
from shardparam.checkpoint.stored_file import RecentBlocks, StoredFile
from shardparam.layout.boxes import Box, overlaps, part, shape_of, whole
from shardparam.parameters.parameter_tuple import ParameterTuple, as_tuple
from shardparam.parameters.variable import Variable
from shardparam.slices import comparison
from shardparam.slices.interim import Use

_LEAST_CUT_BYTES = 4096  # smaller slices go whole, to each replica in turn
_COMMON_FOLDER = "a checkpoint's path must be on a file system that all ranks share"


class _Part(NamedTuple):
    variable: Variable
    stored: Box  # in the stored tensor
    local: Box  # in the slice

    def values(self) -> np.ndarray:
        v = self.variable
        return part(v.data if v.is_init else v.preview(v.slice.world.rank), self.local)  # unused state stays lazy


def _parts(contents: Contents, from_lowest: set[str]) -> Iterator[tuple[str, _Part]]:
    """What this rank writes. Between them, the ranks write each element once; some `from_lowest` replicas."""
    rank = contents.world.rank
    for turn, (key, v) in enumerate(contents.variables.items()):
        everything = whole(v.slice_shape)
        if v.slice.placement.layerwise:
            yield manifest.copy_name(key, rank), _Part(v, everything, everything)
        elif not all(v.shape):
            if rank == 0:
                yield key, _Part(v, whole(v.shape), everything)
        elif all(v.slice_shape):
            replicas, alike = v.slice.replicas, key not in from_lowest
            if len(replicas) > 1 and alike and v.data.nbytes >= _LEAST_CUT_BYTES:
                share = v.slice.placement.shares().box(rank)
                yield from ((key, _Part(v, share, local)) for _, local, _ in overlaps(v.slices, [(None, share)]))
            elif rank == replicas[turn % len(replicas) if alike else 0]:
                yield key, _Part(v, v.slices, everything)


def _copies(arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """The same bytes, a block at a time, in memory that no other thread writes to between checksum and write."""
    room = np.empty(BLOCK_BYTES, np.uint8)
    for array in arrays:
        raw = array.reshape(-1).view(np.uint8)
        for start in range(0, len(raw), BLOCK_BYTES):
            block = raw[start : start + BLOCK_BYTES]
            room[: len(block)] = block
            yield room[: len(block)]


@contextlib.contextmanager
def _proof() -> Iterator[None]:
    """Around reading back what was written."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"the new checkpoint could not be loaded, so nothing was replaced: {error}") from None


def _write_shard(contents: Contents, staging: str, from_lowest: set[str]) -> Checksums:
    if not os.path.isdir(staging):
        raise CheckpointError(f"cannot see {staging}, which rank 0 has made; {_COMMON_FOLDER}")
    parts = dict(_parts(contents, from_lowest))
    entries = in_file_order(Entry.of(name, p.variable.dtype, shape_of(p.stored)) for name, p in parts.items())
    offsets = {name: {"saved_offsets": [side.start for side in p.stored]} for name, p in parts.items()}
    metadata = {"format": "pt", "shardparam": str(manifest.VERSION), SHARDING_KEY: json.dumps(offsets)}
    path = os.path.join(staging, manifest.shard_name(contents.world.rank))

    def arrays() -> Iterator[np.ndarray]:
        return (parts[entry.name].values() for entry in entries)

    if len(contents.world.operation.threads()) == 1:
        sums = write_file(path, entries, metadata, arrays())
    else:  # another thread may write to `data` by itself
        sums, again = write_file(path, entries, metadata, _copies(arrays())), list[str]()
        for _ in hashed(arrays(), again):
            pass
        if again != sums.blocks or contents.world.operation.has_interrupted_assignments():
            raise CheckpointError(
                "another thread changed the parameters while they were saved, so nothing was replaced; "
                "save between updates, or update with an optimizer of sp.optim, which waits for a save"
            )
    with _proof():
        StoredFile(path, pin_file(path), sums, RecentBlocks())
    return sums


def _commit(contents: Contents, staging: str, path: str, sums: list[Checksums], extra: Any) -> None:
    files = {manifest.shard_name(rank): found for rank, found in enumerate(sums)}
    for name, found in files.items():
        file = os.path.join(staging, name)
        if not os.path.isfile(file) or os.path.getsize(file) != found.size:
            raise CheckpointError(f"cannot see all of {file}, which another rank has written; {_COMMON_FOLDER}")
    layerwise = {key: layout_record(v) for key, v in contents.variables.items() if v.slice.placement.layerwise}
    copies = {key: [manifest.copy_name(key, rank) for rank in range(len(sums))] for key in layerwise}
    for name in contents.variables.keys() & {name for names in copies.values() for name in names}:
        raise CheckpointError(f"the parameter name {name!r} is that of a layerwise copy; rename it")
    state = [name for key in contents.state for name in copies.get(key, [key])]
    manifest.write(staging, manifest.Manifest(len(sums), files, state, layerwise, extra))
    with _proof():
        manifest.read(os.path.join(staging, manifest.NAME))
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
    members = as_tuple(params).members
    with members.world.operation, without_collections():
        contents = Contents("save", Use.UPDATE if optimizer else Use.READ, path, members, optimizer)
        extra = _as_json(extra)
        _write(contents, _settle(contents), extra)


def _settle(contents: Contents) -> set[str]:
    """Collective over the world: agree on what is stored. Returns the names whose replicas may differ."""
    lazy = {key for key, v in contents.variables.items() if not v.is_init and key not in contents.state}
    # Replicas need agree only if they are trained together, which a tuple's `init_data` or a reduction begins.
    together = {key for key, v in contents.variables.items() if v.slice.synced or v.slice.compared} | lazy
    untrained = {key for key, v in contents.variables.items() if not (v.requires_grad and key in together)}
    needed = {key for key, v in contents.state.items() if v.is_init or key not in contents.optional}
    steps = {(key, v.data.item() if v.is_init else 0) for key, v in contents.state.items() if v.name == "steps"}
    lazy, untrained, needed, all_steps = contents.world.agree(
        f"save({contents.path!r})", (lazy, untrained, needed, steps), lambda a, b: [*map(set.union, a, b)],
        contents.details,
    )  # fmt: skip
    if len(all_steps) > len(steps):  # an average's step sends nothing, so it may overtake a save on some ranks
        raise CheckpointError(
            f"the ranks have made different numbers of steps, {sorted(all_steps)}, so nothing was replaced; "
            "step on every rank, and save between steps"
        )
    for key in contents.state.keys() - needed:
        del contents.state[key], contents.variables[key]
    if lazy:
        ParameterTuple(v for key, v in contents.variables.items() if key in lazy).init_data()
    trained = [v.slice for key, v in contents.variables.items() if key not in untrained and key not in contents.state]
    comparison.compare(contents.world, trained, "save: the replicas")
    return untrained | contents.state.keys()


def _write(contents: Contents, from_lowest: set[str], extra: Any) -> None:
    world, target = contents.world, os.path.realpath(contents.path)
    with contextlib.ExitStack() as stack:

        def prepare() -> str:
            stack.enter_context(locked(target))
            staging = folder.prepare(target)
            stack.callback(folder.discard, staging, target)  # after a commit there is nothing of that name
            return staging

        leads = world.rank == 0
        staging = world.agree("save: the folder", contents.together("preparing", lambda: prepare() if leads else ""))
        mine = contents.together("writing", lambda: _write_shard(contents, staging, from_lowest))
        sums = world.collect("save: the checksums", mine)

        def commit() -> None:
            with stack:  # the lock is free before any rank returns
                _commit(contents, staging, target, sums, extra)

        contents.together("committing", lambda: commit() if leads else None)
