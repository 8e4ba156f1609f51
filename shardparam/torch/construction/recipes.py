"""What a lazy tensor will hold: a draw, a constant or stored values, and what was done to them since."""

import ctypes
import functools
import os
import tempfile
import weakref
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from shardparam.base import allocation
from shardparam.base.dtypes import as_array
from shardparam.init.distributions import Law, Random
from shardparam.init.initializer import FromArray, Seeded, Site
from shardparam.layout.boxes import Box, Shape, shape_of
from shardparam.torch.arrays import numpy_dtype, to_torch


class Step(NamedTuple):
    """A tensor's method with one argument. With `rows`, a fill of only those along the first dim."""

    method: str
    argument: Any
    rows: range | None = None


_STANDARD = Law(True, 1.0)


@dataclass(frozen=True)
class _Draw(Random):
    of: Law = _STANDARD

    def law(self, shape: Shape) -> Law:
        return self.of


@dataclass(frozen=True)
class Recorded(Seeded):
    """Its values follow from its own `seed` alone, so a copy under another name has the same."""

    start: Law | float = 0.0
    dtype: Any = torch.float32  # of the start
    steps: tuple[Step, ...] = ()

    def then(self, *step: Any) -> "Recorded":
        return replace(self, steps=(*self.steps, Step(*step)))

    def make(self, site: Site, box: Box) -> np.ndarray:
        dtype = numpy_dtype(self.dtype, "a lazy tensor")
        if isinstance(self.start, Law):
            array = _Draw(self.start).make(Site(site.shape, dtype, self.seed or 0), box)
        else:
            array = allocation.zeros(shape_of(box), dtype)
        tensor = to_torch(array)
        if not isinstance(self.start, Law) and repr(self.start) != "0.0":
            tensor.fill_(self.start)
        for method, argument, rows in self.steps:
            if rows is None:
                tensor = getattr(tensor, method)(argument)
            else:
                tensor[max(0, rows.start - box[0].start) : max(0, rows.stop - box[0].start)].fill_(argument)
        return as_array(tensor, "a lazy tensor")


class Spool:
    """A temporary file for values that had to be made whole. It goes when the last of them is no longer needed."""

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
        start, rest = self._size, _bytes_of(tensor)
        while len(rest):
            written = os.pwrite(self._descriptor, rest, self._size)
            rest, self._size = rest[written:], self._size + written
        return start

    def read(self, start: int, out: np.ndarray) -> np.ndarray:
        rest = out.reshape(-1).view(np.uint8).data
        while len(rest):
            chunk = os.pread(self._descriptor, min(len(rest), 1 << 20), start)  # not every Python has `preadv`
            count = len(chunk)
            rest[:count] = chunk
            rest, start = rest[count:], start + count
        return out


def _bytes_of(tensor: Any) -> memoryview:
    """Without `numpy()`, after which PyTorch would never resize the storage again."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class Spooled(FromArray):
    """A global array that waits in a spool, and is read each time that it is asked for."""

    def __init__(self, spool: Spool, tensor: Any) -> None:
        self._spool, self._start = spool, spool.store(tensor)
        self._shape, self._dtype = tuple(tensor.shape), numpy_dtype(tensor.dtype, "a lazy tensor")

    @property
    def array(self) -> np.ndarray:  # type: ignore[override]
        return self._spool.read(self._start, allocation.zeros(self._shape, self._dtype))

    def __repr__(self) -> str:
        return f"Spooled({self._dtype} {self._shape})"
