"""What a path holds: our checkpoint, one file, a Hugging Face folder or PyTorch's shards, as whole tensors."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import manifest
from shardparam.checkpoint.conversion import Conversion, Scale
from shardparam.checkpoint.listing import Found, Listing, combine, is_tiled, listing_of
from shardparam.checkpoint.manifest import Manifest
from shardparam.checkpoint.pinning import Pinned, file_errors, pin
from shardparam.checkpoint.reading import Piece, Read, plan_reads, run_reads
from shardparam.checkpoint.safetensors_file import Entry, is_absurd
from shardparam.checkpoint.stored_file import RecentBlocks, StoredFile
from shardparam.layout.boxes import Box, Shape, whole

_FEW_PIECES = 8  # which Python sorts out faster than NumPy
STATE_KEY = "shardparam_state"  # in the metadata of a merged file: names in `optimizer/` are an optimizer's state


class Files:
    """The files of one save by number. Each is opened when it is first needed."""

    def __init__(self, pinned: Pinned) -> None:
        self._pinned, self._recent, self.names = pinned, RecentBlocks(), pinned.names
        self._open: dict[int, StoredFile] = {}

    def path(self, number: int) -> str:
        return os.path.join(self._pinned.folder, self.names[number])

    def get(self, number: int, data_start: int | None = None) -> StoredFile:
        """Given where its data starts, its header is not read."""
        if number not in self._open:
            name, record = self.names[number], self._pinned.manifest
            sums = record.files[name] if record else None
            self._open[number] = StoredFile(self.path(number), self._pinned.file(name), sums, self._recent, data_start)
        return self._open[number]

    def listing(self, numbers: Iterable[int]) -> Listing:
        """Read and check some headers."""
        index, found = self._pinned.tensor_files, Listing()
        for number in numbers:
            file, own = self.get(number), self.names[number]
            if self._pinned.manifest is None and "shardparam" in file.metadata:
                raise CheckpointError(
                    f"{file.path} is a part of a checkpoint; open its folder, which must hold {manifest.NAME}"
                )
            combine(found, listing_of(number, file, lambda name, own=own: index.get(name, own) == own))  # type: ignore[misc]
        return found


class Tensor(NamedTuple):
    name: str
    shape: Shape
    entry: Entry  # of the whole
    rows: bytes  # as in a listing
    files: Files

    @property
    def pieces(self) -> int:
        return len(self.rows) // (8 * (3 + 2 * len(self.shape)))

    def _pieces(self, box: Box) -> Iterator[Piece]:
        """Those that meet a box."""
        dims = len(self.shape)
        table = np.frombuffer(self.rows, np.int64).reshape(-1, 3 + 2 * dims)
        for dim, side in enumerate(box) if len(table) > _FEW_PIECES else ():
            table = table[(table[:, 3 + dim] < side.stop) & (table[:, 3 + dim] + table[:, 3 + dims + dim] > side.start)]
        for number, data_start, start, *sizes in table.tolist():
            its = tuple([slice(a, a + n) for a, n in zip(sizes, sizes[dims:])])
            if all(a.start < b.stop and b.start < a.stop for a, b in zip(its, box)):
                yield Piece(self.files.get(number, data_start), start, its)

    def reads(self, box: Box, out: np.ndarray, scale: Scale | None = None) -> Iterator[Read]:
        """Those that fill `out` with a box."""
        pieces = list(self._pieces(box)) if out.size else []
        return plan_reads(pieces, box, out, Conversion(self.name, self.entry.dtype, out.dtype, scale))

    def as_vector(self) -> "Tensor":
        """A scalar, with one dim."""
        return self._replace(shape=(1,), rows=self.rows + np.array([0, 1], np.int64).tobytes())

    def read(self, box: Box, out: np.ndarray, scale: Scale | None = None) -> None:
        with file_errors(f"read {self.name!r}"):
            run_reads(list(self.reads(box, out, scale)))

    def whole(self) -> np.ndarray:
        out = np.empty(self.shape, self.entry.dtype)
        self.read(whole(self.shape), out)
        return out


class Catalog(NamedTuple):
    path: str
    folder: str
    numbered: Files
    tensors: dict[str, Tensor]
    manifest: Manifest | None

    @property
    def files(self) -> list[StoredFile]:
        return [self.numbered.get(number) for number in range(len(self.numbered.names))]

    @property
    def state(self) -> set[str]:
        """The names that belong to optimizers."""
        if self.manifest:
            return set(self.manifest.state)
        is_marked = any(STATE_KEY in file.metadata for file in self.files)
        return {name for name in self.tensors if is_marked and name.startswith("optimizer/")}

    def fingerprint(self) -> str:
        """Tells one save's values from another's: for certain with checksums, and else by a sample."""
        with file_errors(f"read {self.path}"):
            marks = list(self.manifest.files.values()) if self.manifest else [file.sample for file in self.files]
            return xxhash.xxh3_64_hexdigest(repr(marks).encode())


def open_catalog(path: Any) -> Catalog:
    """It holds all the files, and has checked their headers."""
    files = Files(pinned := pin(path))
    with file_errors(f"read {pinned.path}"):
        return catalog_of(pinned, files, files.listing(range(len(files.names))))


def catalog_of(pinned: Pinned, files: Files, listing: Listing) -> Catalog:
    """From the listing of all the files."""
    for name in pinned.tensor_files.keys() - listing.keys():
        file = pinned.tensor_files[name]
        raise CheckpointError(f"the index of {pinned.path} lists {name!r} in {file}, which does not hold it")
    tensors = {name: _tensor(name, found, files) for name, found in listing.items()}
    return Catalog(pinned.path, pinned.folder, files, tensors, pinned.manifest)


def _tensor(name: str, found: Found, files: Files) -> Tensor:
    code, shape, _, rows = found
    if not code or is_absurd(shape) or not is_tiled(found):
        numbers = np.frombuffer(rows, np.int64)[:: 3 + 2 * len(shape)][:4].tolist()
        raise CheckpointError(
            f"the pieces of {name!r} in {', '.join(map(files.path, numbers))} "
            f"{'overlap or leave gaps' if code else 'and another file differ in dtype or dims'}; "
            "a file is missing, or the folder holds more than one model"
        )
    return Tensor(name, shape, Entry(name, code, shape), rows, files)
