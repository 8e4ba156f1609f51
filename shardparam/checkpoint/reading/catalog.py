"""`Catalog`: what a path holds, as whole tensors, whichever files their pieces lie in."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.errors import CheckpointError
from shardparam.base.progress import Advance, ignore
from shardparam.checkpoint.disk.system import file_errors
from shardparam.checkpoint.format.names import STATE_PREFIX
from shardparam.checkpoint.format.safetensors_file import STATE_KEY, Entry
from shardparam.checkpoint.reading.pieces import Listing, PieceTable, list_pieces
from shardparam.checkpoint.reading.reads import Conversion, Read, check_blocks, plan_reads, run_reads
from shardparam.checkpoint.reading.source import Source, open_source
from shardparam.hf.quantization import Quantization, Scale
from shardparam.layout.boxes import Box, Shape, shape_of, whole


class Tensor(NamedTuple):
    """A stored tensor, of which any box can be read."""

    name: str
    shape: Shape
    entry: Entry  # as if one file held it whole
    table: PieceTable
    source: Source

    @property
    def dtype(self) -> np.dtype:
        return self.entry.dtype

    @property
    def dtype_name(self) -> str:
        return self.entry.dtype_name

    @property
    def piece_count(self) -> int:
        return self.table.piece_count

    def as_vector(self) -> Tensor:
        """A scalar, with one dim."""
        return self._replace(shape=(1,), table=self.table.as_vector())

    def reads(self, out: np.ndarray, box: Box, scale: Scale | None = None) -> Iterator[Read]:
        """The reads that fill `out` with a box, times its scale."""
        pieces = self.table.meeting(box, self.source) if out.size else []
        return plan_reads(pieces, box, out, Conversion(self.name, self.entry.dtype, out.dtype, scale))

    def read_into(self, out: np.ndarray, box: Box, scale: Scale | None = None) -> None:
        """Run those reads now."""
        with file_errors(f"read {self.name!r}"):
            run_reads(list(self.reads(out, box, scale)))

    def read(self, box: Box, dtype: np.dtype, scale: Scale | None = None) -> np.ndarray:
        """A box, as a new array."""
        out = np.empty(shape_of(box), dtype)
        self.read_into(out, box, scale)
        return out

    def read_all(self) -> np.ndarray:
        """The whole tensor, as it is stored."""
        return self.read(whole(self.shape), self.dtype)


class Catalog:
    """The tensors of a source by name. It is made from the listing of all the files, and checks that each is whole."""

    def __init__(self, source: Source, listing: Listing) -> None:
        self.source, self.path, self.manifest = source, source.path, source.manifest
        if absent := source.index.keys() - listing.keys():
            name = min(absent)
            raise CheckpointError(
                f"the index of {source.path} lists {name!r} in {source.index[name]}, which does not hold it"
            )
        self.tensors: dict[str, Tensor] = {}
        for name, table in listing.items():
            table.check_complete(name, source)
            self.tensors[name] = Tensor(name, table.extent, Entry(name, table.code, table.extent), table, source)
        self.quantization = Quantization(self.tensors, source.path, source.folder)

    @functools.cached_property
    def state(self) -> frozenset[str]:
        """The names that belong to optimizers."""
        if self.manifest:
            return frozenset(self.manifest.state)
        is_marked = any(STATE_KEY in file.metadata for file in self.source.files())
        return frozenset(name for name in self.tensors if is_marked and name.startswith(STATE_PREFIX))

    @property
    def nbytes(self) -> int:
        return sum(tensor.entry.nbytes for tensor in self.tensors.values())

    def damage(self, advance: Advance = ignore) -> list[str]:
        """Check every block, and say what is wrong with each file that is damaged."""
        problems = []
        for file in self.source.files():
            try:
                with file_errors(f"read {file.path}"):
                    check_blocks([(file, block) for block in file.blocks], advance)
            except CheckpointError as error:
                problems.append(str(error))
        return problems


def open_catalog(path: Any) -> Catalog:
    """The catalog of a path, for this process alone. It holds all the files, and has checked their headers."""
    return catalog_of(open_source(path))


def catalog_of(source: Source) -> Catalog:
    with file_errors(f"read {source.path}"):
        return Catalog(source, list_pieces(source, range(len(source.names))))
