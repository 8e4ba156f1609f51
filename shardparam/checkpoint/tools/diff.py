"""Comparing the tensors of two catalogs, a chunk at a time."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shardparam.base import pages
from shardparam.base.addresses import address
from shardparam.base.dtypes import float32
from shardparam.base.progress import Advance
from shardparam.checkpoint.reading.catalog import Catalog
from shardparam.layout.boxes import chunks

_CHUNK_ELEMENTS = 1 << 19
_LARGEST_EXACT_INTEGER = 2.0**53  # in a float64


class Difference(NamedTuple):
    """How two catalogs differ under one name."""

    name: str
    how: str  # empty if they do not
    largest: float = 0.0


class _Side:
    """One of the two catalogs. A quantized weight is multiplied by its scale, unless the other side has that too."""

    def __init__(self, catalog: Catalog, other: Catalog, with_optimizer: bool) -> None:
        self._quantization, self._other_names = catalog.quantization, other.tensors
        left_out = set() if with_optimizer else set(catalog.state)
        self._scaled = set()
        for name, tensor in catalog.tensors.items():
            companions = self._quantization.companions(name) if tensor.entry.bits == 8 else []
            if companions and self._quantization.scale(name, float32, self._other_names):
                self._scaled.add(name)
                left_out.update(companions)
        self.tensors = {name: tensor for name, tensor in catalog.tensors.items() if name not in left_out}

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        """A tensor's values."""
        tensor = self.tensors[name]
        scale = self._quantization.scale(name, float32, self._other_names) if name in self._scaled else None
        for box in chunks(tensor.shape, _CHUNK_ELEMENTS):
            yield tensor.read(box, float32 if scale else tensor.dtype, scale)


def differences(a: Catalog, b: Catalog, atol: float, with_optimizer: bool, advance: Advance) -> Iterator[Difference]:
    """One for each name in either."""
    first, second = _Side(a, b, with_optimizer), _Side(b, a, with_optimizer)
    for name in sorted(first.tensors.keys() | second.tensors.keys()):
        x, y = first.tensors.get(name), second.tensors.get(name)
        if x is None or y is None:
            yield Difference(name, f"only in the {'first' if y is None else 'second'}")
        elif x.shape != y.shape:
            yield Difference(name, f"shape {x.shape} against {y.shape}")
        else:
            count, largest = 0, 0.0
            for one, other in zip(first.chunks(name), second.chunks(name)):
                if one.dtype != other.dtype or not pages.are_equal(address(one), address(other), one.nbytes):
                    distances = _distances(one.ravel(), other.ravel())
                    count, largest = count + int((distances > atol).sum()), max(largest, float(distances.max()))
                advance(one.size * x.entry.bits // 8)
            how = f"{count:,} of {math.prod(x.shape):,} values differ, by up to {largest:.3g}"
            if x.dtype_name != y.dtype_name:
                how += f" ({x.dtype_name} against {y.dtype_name})"
            yield Difference(name, how if count else "", largest)


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How far apart the elements of two vectors are. Equal infinities and two NaNs are 0 apart."""
    kinds = a.dtype.kind + b.dtype.kind
    wide_a, wide_b = (x.astype(complex if "c" in kinds else float) for x in (a, b))
    with np.errstate(all="ignore"):
        distances = np.abs(wide_a - wide_b)
    if (odd := np.flatnonzero(np.isnan(distances))).size:
        are_same = (wide_a[odd] == wide_b[odd]) | (np.isnan(wide_a[odd]) & np.isnan(wide_b[odd]))
        distances[odd] = np.where(are_same, 0, np.inf)
    if "c" not in kinds and ("i" in kinds or "u" in kinds):
        is_rounded = np.maximum(np.abs(wide_a), np.abs(wide_b)) >= _LARGEST_EXACT_INTEGER
        for at in np.flatnonzero(is_rounded & np.isfinite(distances)):
            distances[at] = abs(Fraction(a[at].item()) - Fraction(b[at].item()))
    return distances
