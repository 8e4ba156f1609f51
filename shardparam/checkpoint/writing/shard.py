"""`Shard`: the file that one rank writes for a save."""

import json
import os
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardparam.base import allocation, pages
from shardparam.base.addresses import address
from shardparam.base.errors import CheckpointError
from shardparam.base.ownership import Owner
from shardparam.base.progress import Advance, ignore
from shardparam.checkpoint.contents import Contents
from shardparam.checkpoint.disk.held_file import hold_file
from shardparam.checkpoint.format import manifest, names
from shardparam.checkpoint.format.safetensors_file import (
    BLOCK_BYTES,
    SHARDING_KEY,
    Checksums,
    Entry,
    block_checksums,
    in_file_order,
    write_file,
)
from shardparam.checkpoint.reading.checked_file import CheckedFile, RecentBlocks
from shardparam.checkpoint.writing.staging import reading_back
from shardparam.layout.boxes import Box, overlaps, shape_of, view_of, whole
from shardparam.parameters.variable import Variable

_LEAST_CUT_BYTES = 4096  # smaller slices go whole, to each replica in turn
_SPARE_SNAPSHOTS = weakref.WeakKeyDictionary[Owner, np.ndarray]()  # fresh pages would take half of the next pause


class _Piece(NamedTuple):
    """The box of a variable that this rank writes."""

    variable: Variable
    stored: Box  # in the stored tensor
    local: Box  # in the slice

    def values(self) -> np.ndarray:
        v = self.variable
        values = v.slice.values("save") if v.is_init else v.preview(v.slice.world.rank)  # unused state stays lazy
        return view_of(values, self.local)


def _pieces(contents: Contents, from_lowest: set[str]) -> Iterator[tuple[str, _Piece]]:
    """This rank's pieces by stored name. Between them, the ranks write each element once.

    Replicas divide a slice, but for the keys `from_lowest`, whose replicas may differ.
    """
    rank = contents.world.rank
    for position, (key, v) in enumerate(contents.variables.items()):
        everything = whole(v.slice_shape)
        if v.slice.placement.layerwise:
            yield names.layerwise_copy(key, rank), _Piece(v, everything, everything)
        elif not all(v.shape):
            if rank == 0:
                yield key, _Piece(v, whole(v.shape), everything)
        elif all(v.slice_shape):
            replicas, alike = v.slice.replicas, key not in from_lowest
            if len(replicas) > 1 and alike and v.slice.values("save").nbytes >= _LEAST_CUT_BYTES:
                share = v.slice.placement.shares().box(rank)
                for _, local, _ in overlaps(v.slices, [(None, share)]):  # none, if the share is empty
                    yield key, _Piece(v, share, local)
            elif rank == replicas[position % len(replicas) if alike else 0]:
                yield key, _Piece(v, v.slices, everything)


def _copied_blocks(arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """The same bytes, a block at a time, in memory that no other thread writes to between checksum and write."""
    buffer = np.empty(BLOCK_BYTES, np.uint8)
    for array in arrays:
        raw = array.reshape(-1).view(np.uint8)
        for start in range(0, len(raw), BLOCK_BYTES):
            block = raw[start : start + BLOCK_BYTES]
            buffer[: len(block)] = block
            yield buffer[: len(block)]


class Shard:
    """One rank's pieces, which it writes from the variables' own memory or from a snapshot."""

    def __init__(self, contents: Contents, from_lowest: set[str]) -> None:
        self._owner, self._name = contents.world.operation, names.rank_file(contents.world.rank)
        self._pieces = pieces = dict(_pieces(contents, from_lowest))
        entries = (Entry.of(name, piece.variable.dtype, shape_of(piece.stored)) for name, piece in pieces.items())
        self._entries = in_file_order(entries)
        self._snapshot: np.ndarray | None = None

    def _arrays(self) -> Iterator[np.ndarray]:
        return (self._pieces[entry.name].values() for entry in self._entries)

    @property
    def _is_exposed(self) -> bool:
        """Whether another thread may write to `data` by itself."""
        return len(self._owner.threads()) > 1

    def _refuse_changes(self, is_unchanged: bool) -> None:
        if not is_unchanged or self._owner.has_interrupted_assignments():
            raise CheckpointError(
                "another thread changed the parameters while they were saved, so nothing was replaced; "
                "save between updates, or update with an optimizer of sp.optim, which waits for a save"
            )

    def _snapshot_memory(self, nbytes: int) -> np.ndarray:
        """The last snapshot's, if that has the size."""
        spare = _SPARE_SNAPSHOTS.pop(self._owner, None)
        return spare if spare is not None and len(spare) == nbytes else allocation.zeros((nbytes,), np.dtype(np.uint8))

    def take_snapshot(self) -> None:
        """Copy the values, so that the parameters may change from now on."""
        edges = np.cumsum([0, *(entry.nbytes for entry in self._entries)]).tolist()
        try:
            snapshot = self._snapshot_memory(edges[-1])
        except MemoryError as error:
            raise CheckpointError(f"cannot take a snapshot ({error}); save with wait=True, which needs none") from None
        for array, start, stop in zip(self._arrays(), edges, edges[1:]):
            snapshot[start:stop] = array.reshape(-1).view(np.uint8)
        if self._is_exposed:
            at, pairs = address(snapshot), zip(self._arrays(), edges)
            self._refuse_changes(all(pages.are_equal(address(a), at + start, a.nbytes) for a, start in pairs))
        self._snapshot = snapshot

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def write(self, folder: str, advance: Advance = ignore) -> Checksums:
        """Durably write the file into a folder, and read its header back."""
        offsets = {name: {"saved_offsets": [side.start for side in p.stored]} for name, p in self._pieces.items()}
        metadata = {"format": "pt", "shardparam": str(manifest.VERSION), SHARDING_KEY: json.dumps(offsets)}
        path, snapshot, self._snapshot = os.path.join(folder, self._name), self._snapshot, None
        if snapshot is not None:
            checksums = write_file(path, self._entries, metadata, [snapshot])
            allocation.lend_back(snapshot)
            _SPARE_SNAPSHOTS[self._owner] = snapshot
        elif not self._is_exposed:
            checksums = write_file(path, self._entries, metadata, self._arrays(), advance)
        else:
            checksums = write_file(path, self._entries, metadata, _copied_blocks(self._arrays()), advance)
            self._refuse_changes(block_checksums(self._arrays()) == checksums.blocks)
        with reading_back():
            CheckedFile(path, hold_file(path), checksums, RecentBlocks())
        return checksums
