"""`CheckedFile`: a safetensors file whose bytes are checked after they are copied, so none can change between."""

import functools
from collections import OrderedDict
from typing import NoReturn

import numpy as np
import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.disk.held_file import HeldFile
from shardparam.checkpoint.format.safetensors_file import BLOCK_BYTES, Checksums, Entry, header_length, parse_header

_RECENT_BLOCKS = 4
_SAMPLES, _SAMPLE_BYTES = 16, 256
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pdparams")

# The checked blocks of which only a part was needed last, by file and number: small neighbours share them.
RecentBlocks = OrderedDict[tuple[str, int], memoryview]


class CheckedFile:
    """Reads a file's header and bytes, and raises if they are damaged or have changed since the file was opened.

    One of our own has `checksums`, one for each *block* of its data. Of any other, only a change can be found.

    Attributes:
        entries, metadata: the header's. A file that is given its `data_start` has none: another rank has checked them.
        blocks: the numbers of the blocks that have checksums.
    """

    def __init__(
        self,
        path: str,
        held: HeldFile,
        checksums: Checksums | None,
        recent: RecentBlocks,
        data_start: int | None = None,
    ) -> None:
        self.path, self.held, self.size = path, held, held.size
        self._checksums, self._recent = checksums, recent
        self._is_trusted = False
        if checksums and checksums.size != self.size:
            raise CheckpointError(f"{path} is damaged: it has {self.size} bytes, but {checksums.size} were written")
        if data_start is not None:
            self.data_start, self.blocks = data_start, range(len(checksums.blocks) if checksums else 0)
            return
        try:
            self.entries, self.metadata = self._read_header()
        except (ValueError, RecursionError) as error:
            raise self._unreadable(error) from None

    def _read_header(self) -> tuple[list[Entry], dict[str, str]]:
        self.data_start = header_length(self._read_unchecked(0, min(9, self.size)), self.size)
        head = self._read_unchecked(0, self.data_start)
        self._header_checksum = xxhash.xxh3_64_hexdigest(head)
        self.blocks = self.blocks_of(range(self.data_start, self.size))
        expected = self._checksums
        if expected and (self._header_checksum, len(self.blocks)) != (expected.header, len(expected.blocks)):
            raise ValueError("its header does not match its checksum")
        return parse_header(head, self.size)

    def _unreadable(self, cause: Exception) -> CheckpointError:
        if self._checksums:
            return CheckpointError(f"{self.path} is damaged: {cause}")
        if self.path.endswith(_PICKLES):
            return CheckpointError(f"{self.path} is no safetensors file, and pickles are never read; convert it first")
        return CheckpointError(
            f"{self.path} is not a whole safetensors file ({cause}); if it is a cut download or a Git LFS pointer, "
            "fetch it again"
        )

    def __deepcopy__(self, memo: object) -> CheckedFile:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a tensor stored in {self.path} cannot be pickled; read() it, or open the checkpoint there")

    @functools.cached_property
    def sample(self) -> str:
        """Tells a file without checksums from most others, and not from its copy on another host."""
        step = max(_SAMPLE_BYTES, (self.size - self.data_start) // _SAMPLES)
        starts = range(self.data_start, self.size, step)
        spots = (self._read_unchecked(at, min(_SAMPLE_BYTES, self.size - at)) for at in starts)
        return self._header_checksum + xxhash.xxh3_64_hexdigest(b"".join(spots))

    def trust(self) -> None:
        """All that will be read has been checked under a lease. Check nothing again while that lease holds."""
        self._is_trusted = True

    def span_of(self, block: int) -> range:
        """The bytes of a block."""
        start = self.data_start + block * BLOCK_BYTES
        return range(start, min(start + BLOCK_BYTES, self.size))

    def blocks_of(self, span: range) -> range:
        """The blocks in which some bytes lie."""
        if self._checksums is None:
            return range(0)
        return range((span.start - self.data_start) // BLOCK_BYTES, -(-(span.stop - self.data_start) // BLOCK_BYTES))

    def read_into(self, out: memoryview, start: int) -> None:
        """Fill `out` with the bytes from `start` on, which are those that the file had when it was opened."""
        if self._checksums is None:
            if not self.held.read_into(out, start) or self.held.was_overwritten():
                raise self._changed()
            return
        if self._is_trusted and self.held.read_into(out, start) and self.held.is_leased():
            return
        self._is_trusted = False
        for block in self.blocks_of(range(start, start + len(out))):
            its = self.span_of(block)
            first, last = max(start, its.start), min(start + len(out), its.stop)
            if last - first == len(its):
                self.read_block(block, out[first - start : last - start])
            else:
                out[first - start : last - start] = self._recent_block(block)[first - its.start : last - its.start]

    def read_block(self, block: int, buffer: memoryview) -> memoryview:
        """Read a block to the start of `buffer`, and compare it with its checksum."""
        assert self._checksums
        span = self.span_of(block)
        out = buffer[: len(span)]
        if self.held.read_into(out, span.start) and xxhash.xxh3_64_hexdigest(out) == self._checksums.blocks[block]:
            return out
        if self.held.was_overwritten():
            raise self._changed()
        raise CheckpointError(f"{self.path} is damaged: bytes {span.start} to {span.stop} do not match their checksum")

    def _recent_block(self, block: int) -> memoryview:
        key = (self.path, block)
        found = self._recent.pop(key, None)
        if found is None:
            found = self.read_block(block, np.empty(len(self.span_of(block)), np.uint8).data)
        self._recent[key] = found
        if len(self._recent) > _RECENT_BLOCKS:
            self._recent.popitem(last=False)
        return found

    def _read_unchecked(self, start: int, count: int) -> bytes:
        out = bytearray(count)
        if not self.held.read_into(memoryview(out), start):
            raise self._changed()
        return bytes(out)

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} has changed since it was opened: something writes to it in place")
