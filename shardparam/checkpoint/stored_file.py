"""A safetensors file that is being read. Bytes are checked after they are copied, so none can change between."""

import functools
from collections import OrderedDict
from typing import NoReturn

import numpy as np
import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.pinned_file import PinnedFile
from shardparam.checkpoint.safetensors_file import BLOCK_BYTES, Checksums, Entry, header_length, parse_header

_KEPT_BLOCKS = 4
_SAMPLES, _SAMPLE_BYTES = 16, 256
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pdparams")

# The checked blocks of which only a part was needed last, by file and number: small neighbours share them.
RecentBlocks = OrderedDict[tuple[str, int], memoryview]


class StoredFile:
    def __init__(
        self, path: str, pinned: PinnedFile, sums: Checksums | None, recent: RecentBlocks, data_start: int | None = None
    ) -> None:
        """Given its `data_start`, another rank has checked the header, and this one has no `entries`."""
        self.path, self.pinned, self.size, self.sums, self._recent = path, pinned, pinned.size, sums, recent
        self.was_checked = False  # all that will be read, under a guard. While that holds, once is enough
        if sums and sums.size != self.size:
            raise CheckpointError(f"{path} is damaged: it has {self.size} bytes, but {sums.size} were written")
        if data_start is not None:
            self.data_start, self.blocks = data_start, range(len(sums.blocks) if sums else 0)
            return
        try:
            self.entries, self.metadata = self._read_header()
        except (ValueError, RecursionError) as error:
            raise self._unreadable(error) from None

    def _read_header(self) -> tuple[list[Entry], dict[str, str]]:
        self.data_start = header_length(self._raw(0, min(9, self.size)), self.size)
        head = self._raw(0, self.data_start)
        self._header_sum = xxhash.xxh3_64_hexdigest(head)
        # Only a file with checksums has blocks.
        self.blocks = self.blocks_of(range(self.data_start, self.size))
        if self.sums and (self._header_sum, len(self.blocks)) != (self.sums.header, len(self.sums.blocks)):
            raise ValueError("its header does not match its checksum")
        return parse_header(head, self.size)

    def _unreadable(self, cause: Exception) -> CheckpointError:
        if self.sums:
            return CheckpointError(f"{self.path} is damaged: {cause}")
        if self.path.endswith(_PICKLES):
            return CheckpointError(f"{self.path} is no safetensors file, and pickles are never read; convert it first")
        return CheckpointError(
            f"{self.path} is not a whole safetensors file ({cause}); if it is a cut download or a Git LFS pointer, "
            "fetch it again"
        )

    def __deepcopy__(self, memo: object) -> "StoredFile":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a tensor stored in {self.path} cannot be pickled; read() it, or open the checkpoint there")

    @functools.cached_property
    def sample(self) -> str:
        """Tells a file without checksums from most others, and not from its copy on another host."""
        step = max(_SAMPLE_BYTES, (self.size - self.data_start) // _SAMPLES)
        spots = (self._raw(at, min(_SAMPLE_BYTES, self.size - at)) for at in range(self.data_start, self.size, step))
        return self._header_sum + xxhash.xxh3_64_hexdigest(b"".join(spots))

    def span_of(self, block: int) -> range:
        start = self.data_start + block * BLOCK_BYTES
        return range(start, min(start + BLOCK_BYTES, self.size))

    def blocks_of(self, span: range) -> range:
        if self.sums is None:
            return range(0)
        return range((span.start - self.data_start) // BLOCK_BYTES, -(-(span.stop - self.data_start) // BLOCK_BYTES))

    def read_into(self, out: memoryview, start: int) -> None:
        """Fill `out` with the bytes from `start` on, which are those that the file had when it was opened."""
        if self.sums is None:
            if not self.pinned.read_into(out, start) or self.pinned.was_overwritten():
                raise self._changed()
            return
        if self.was_checked and self.pinned.read_into(out, start) and self.pinned.is_guarded():
            return
        self.was_checked = False
        for block in self.blocks_of(range(start, start + len(out))):
            its = self.span_of(block)
            first, last = max(start, its.start), min(start + len(out), its.stop)
            if last - first == len(its):
                self.read_block(block, out[first - start : last - start])
            else:
                out[first - start : last - start] = self._kept_block(block)[first - its.start : last - its.start]

    def read_block(self, block: int, room: memoryview) -> memoryview:
        """Read a block to the start of `room`, and compare it with its checksum."""
        assert self.sums
        span = self.span_of(block)
        out = room[: len(span)]
        if self.pinned.read_into(out, span.start) and xxhash.xxh3_64_hexdigest(out) == self.sums.blocks[block]:
            return out
        if self.pinned.was_overwritten():
            raise self._changed()
        raise CheckpointError(f"{self.path} is damaged: bytes {span.start} to {span.stop} do not match their checksum")

    def _kept_block(self, block: int) -> memoryview:
        key = (self.path, block)
        found = self._recent.pop(key, None) or self.read_block(block, np.empty(len(self.span_of(block)), np.uint8).data)
        self._recent[key] = found
        if len(self._recent) > _KEPT_BLOCKS:
            self._recent.popitem(last=False)
        return found

    def _raw(self, start: int, count: int) -> bytes:
        out = bytearray(count)
        if not self.pinned.read_into(memoryview(out), start):
            raise self._changed()
        return bytes(out)

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} has changed since it was opened: something writes to it in place")
