"""Recipes: what a lazy tensor will hold. One is recorded from the constructor's calls, or waits in a spool."""

import ctypes
import functools
import math
import os
import tempfile
import weakref
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from shardparam.base import allocation
from shardparam.base.dtypes import as_array
from shardparam.init.distributions import Law, Random
from shardparam.init.initializer import FromArray, Seeded, Site
from shardparam.layout.boxes import Box, Shape, shape_of
from shardparam.torch.arrays import numpy_dtype, to_torch


class Edit(NamedTuple):
    """A call of a tensor's method with one argument. With `rows`, a fill of only those along the first dim."""

    method: str
    argument: Any
    rows: range | None = None

    def apply(self, tensor: Any, box: Box) -> Any:
        """To the tensor that holds one box of the global one. Returns the result, which may be a new tensor."""
        if self.rows is None:
            return getattr(tensor, self.method)(self.argument)
        first_row = box[0].start
        tensor[max(0, self.rows.start - first_row) : max(0, self.rows.stop - first_row)].fill_(self.argument)
        return tensor


_STANDARD = Law(True, 1.0)


@dataclass(frozen=True)
class _Draw(Random):
    """Draws from one law, whatever the shape."""

    of: Law = _STANDARD

    def law(self, shape: Shape) -> Law:
        return self.of


@dataclass(frozen=True)
class Recorded(Seeded):
    """A recipe that can be made by the slice: a draw or a constant, and the edits that followed it.

    Its values follow from its own `seed` alone, so a copy under another name has the same.
    """

    start: Law | float = 0.0
    dtype: Any = torch.float32  # of the start
    edits: tuple[Edit, ...] = ()

    def then(self, edit: Edit) -> Recorded:
        return replace(self, edits=(*self.edits, edit))

    def make(self, site: Site, box: Box) -> np.ndarray:
        tensor = self._make_start(site.shape, box)
        for edit in self.edits:
            tensor = edit.apply(tensor, box)
        return as_array(tensor, "a lazy tensor")

    def _make_start(self, shape: Shape, box: Box) -> Any:
        dtype = numpy_dtype(self.dtype, "a lazy tensor")
        if isinstance(self.start, Law):
            return to_torch(_Draw(self.start).make(Site(shape, dtype, self.seed or 0), box))
        tensor = to_torch(allocation.zeros(shape_of(box), dtype))
        is_positive_zero = self.start == 0 and math.copysign(1, self.start) > 0
        return tensor if is_positive_zero else tensor.fill_(self.start)  # zeros cost no pages until they are written


class Spool:
    """A temporary file for values that had to be materialized. It goes when the last of them is no longer needed."""

    def __init__(self) -> None:
        self._size = 0

    @functools.cached_property
    def _descriptor(self) -> int:
        descriptor, path = tempfile.mkstemp(prefix="shardparam-")
        os.unlink(path)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def store(self, tensor: Any) -> int:
        """Append a contiguous tensor, and return where it starts."""
        start = self._size
        rest = _bytes_of(tensor)
        while len(rest):
            written = os.pwrite(self._descriptor, rest, self._size)
            rest = rest[written:]
            self._size += written
        return start

    def read(self, start: int, out: np.ndarray) -> np.ndarray:
        """Fill `out` with the bytes from `start` on, and return it."""
        rest = out.reshape(-1).view(np.uint8).data
        while len(rest):
            chunk = os.pread(self._descriptor, min(len(rest), 1 << 20), start)  # not every Python has `preadv`
            rest[: len(chunk)] = chunk
            rest = rest[len(chunk) :]
            start += len(chunk)
        return out


def _bytes_of(tensor: Any) -> memoryview:
    """Without `numpy()`, after which PyTorch would never resize the storage again."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def digest_of(tensor: Any) -> int:
    """A hash of a contiguous tensor's bytes."""
    return xxhash.xxh3_64_intdigest(_bytes_of(tensor))


class Spooled(FromArray):
    """A recipe that reads a global array from a spool, each time that it is asked for."""

    def __init__(self, spool: Spool, tensor: Any) -> None:
        self._spool = spool
        self._start = spool.store(tensor)
        self._shape = tuple(tensor.shape)
        self._dtype = numpy_dtype(tensor.dtype, "a lazy tensor")

    @property
    def array(self) -> np.ndarray:  # type: ignore[override]
        return self._spool.read(self._start, allocation.zeros(self._shape, self._dtype))

    def __repr__(self) -> str:
        return f"Spooled({self._dtype} {self._shape})"
