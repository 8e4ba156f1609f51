"""Comparing stored tensors, a chunk at a time."""

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import numpy as np

from shardparam.base import pages
from shardparam.base.addresses import address
from shardparam.base.casts import is_float
from shardparam.base.dtypes import float32
from shardparam.checkpoint.catalog import Catalog, Tensor
from shardparam.checkpoint.conversion import Scale
from shardparam.checkpoint.quantized import Quantization
from shardparam.layout.boxes import Box, chunks, shape_of

_CHUNK_ELEMENTS = 1 << 19
Advance = Callable[[int], object]


class Values(NamedTuple):
    """A tensor as `load` sees it."""

    tensor: Tensor
    scale: Scale | None = None

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(shape_of(box), float32 if self.scale else self.tensor.entry.dtype)
        self.tensor.read(box, out, self.scale)
        return out


class Gap(NamedTuple):
    elements: int  # that differ by more than is allowed
    largest: float


class Difference(NamedTuple):
    name: str
    how: str  # empty if there is none
    largest: float = 0.0


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Equal infinities and two NaNs are 0 apart. The widest float keeps 64-bit integers apart."""
    has_long_integers = any(x.itemsize == 8 and not is_float(x.dtype) for x in (a, b))
    wide = complex if "c" in a.dtype.kind + b.dtype.kind else np.longdouble if has_long_integers else float
    a, b = a.astype(wide).ravel(), b.astype(wide).ravel()
    with np.errstate(all="ignore"):
        distances = np.abs(a - b)
    if (odd := np.flatnonzero(np.isnan(distances))).size:
        distances[odd] = np.where((a[odd] == b[odd]) | (np.isnan(a[odd]) & np.isnan(b[odd])), 0, np.inf)
    return distances


def gap(first: Values, second: Values, atol: float = 0.0, advance: Advance = int) -> Gap:
    """Between tensors of one shape."""
    elements, largest = 0, 0.0
    for box in chunks(first.tensor.shape, _CHUNK_ELEMENTS):
        a, b = first.read(box), second.read(box)
        if a.dtype != b.dtype or not pages.are_equal(address(a), address(b), a.nbytes):
            distances = _distances(a, b)
            elements, largest = elements + int((distances > atol).sum()), max(largest, float(distances.max()))
        advance(a.size * first.tensor.entry.bits // 8)
    return Gap(elements, largest)


def _scaled(catalog: Catalog, other: Container[str], with_optimizer: bool) -> dict[str, Quantization | None]:
    """The names to compare. A quantized weight is multiplied by its scale, unless the other side has that too."""
    quantization, left_out = Quantization(catalog), set() if with_optimizer else catalog.state
    found: dict[str, Quantization | None] = {}
    for name, tensor in catalog.tensors.items():
        companions = quantization.companions(tensor) if tensor.entry.bits == 8 else []
        is_scaled = bool(companions) and quantization.scale(tensor, float32, other) is not None
        found[name] = quantization if is_scaled else None
        left_out.update(companions * is_scaled)
    return {name: how for name, how in found.items() if name not in left_out}


def _values(tensor: Tensor, quantization: Quantization | None) -> Values:
    return Values(tensor, quantization.scale(tensor, float32) if quantization else None)


def differences(a: Catalog, b: Catalog, atol: float, with_optimizer: bool, advance: Advance) -> Iterator[Difference]:
    """One for each name in either."""
    first, second = _scaled(a, b.tensors, with_optimizer), _scaled(b, a.tensors, with_optimizer)
    for name in sorted(first.keys() | second.keys()):
        if name not in first or name not in second:
            yield Difference(name, f"only in the {'first' if name in first else 'second'}")
        elif (x := a.tensors[name]).shape != (y := b.tensors[name]).shape:
            yield Difference(name, f"shape {x.shape} against {y.shape}")
        else:
            elements, largest = gap(_values(x, first[name]), _values(y, second[name]), atol, advance)
            dtypes = f" ({x.entry.dtype_name} against {y.entry.dtype_name})" * (x.entry.code != y.entry.code)
            text = f"{elements:,} of {np.prod(x.shape, dtype=int):,} values differ, by up to {largest:.3g}{dtypes}"
            yield Difference(name, text if elements else "", largest)
