"""`Means`: for one part of many gradients, the weighted means over micro-batches."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from shardparam.base import threads
from shardparam.base.dtypes import widened
from shardparam.gradients import values
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.mean_kernels import blend
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.values import Value
from shardparam.kernels.table import Expected, Table
from shardparam.slices.slice import Slice


class _Batch(NamedTuple):
    """Those of a pass's dense terms that have one dtype."""

    dtype: np.dtype
    places: list[int]  # among the terms
    indices: np.ndarray  # among the slices
    expected: Expected
    means: Table


class Means:
    """Dense terms go into running means, in wide floats and in memory that lasts, so no weight can overflow them.

    It is for slices that stay where they are.
    """

    def __init__(self, slices: list[Slice]) -> None:
        self._slices = slices
        self._buffers: dict[int, Buffer] = {}
        self._last: tuple[list[int], list[_Batch]] = ([], [])  # passes are mostly alike
        self._dense_samples = np.zeros(len(slices))
        self._sparse: dict[int, list[tuple[SelectedRows, float]]] = defaultdict(list)

    def clear(self) -> None:
        self._dense_samples.fill(0)
        self._sparse.clear()

    def add(self, indices: list[int], terms: list[Value], samples: np.ndarray) -> None:
        """Add to these slices' means a term each, which is the mean of so many samples. It keeps no term."""
        if set(map(type, terms)) != {np.ndarray} or not samples.all():
            for i, term, count in zip(indices, terms, samples.tolist()):
                if isinstance(term, SelectedRows) and count:
                    self._sparse[i].append((SelectedRows(term.rows, term.values.copy()), count))
            dense = [k for k, term in enumerate(terms) if isinstance(term, np.ndarray) and samples[k]]
            indices, terms, samples = [indices[k] for k in dense], [terms[k] for k in dense], samples[dense]
        if indices != self._last[0]:
            self._last = indices, self._batches(indices)
        for batch in self._last[1]:
            self._blend(batch, Table([terms[k] for k in batch.places], batch.expected), samples[batch.places])  # type: ignore[misc]

    def _batches(self, indices: list[int]) -> list[_Batch]:
        by_dtype, batches = defaultdict(list), []
        for k, i in enumerate(indices):
            slice = self._slices[i]
            self._buffers[i] = Buffer.fitting(self._buffers.get(i), slice.shape, widened(slice.dtype))
            by_dtype[slice.dtype].append(k)
        for dtype, places in by_dtype.items():
            chosen = [indices[k] for k in places]
            expected = Expected([dtype] * len(chosen), [math.prod(self._slices[i].shape) for i in chosen])
            means = Table.of([self._buffers[i].array for i in chosen], written=True)
            batches.append(_Batch(dtype, places, np.array(chosen), expected, means))
        return batches

    def _blend(self, batch: _Batch, terms: Table, samples: np.ndarray) -> None:
        sizes, before = batch.expected.sizes, self._dense_samples[batch.indices]
        tables = (batch.means.at, terms.at, sizes, before, samples)
        threads.spread(lambda first, last: blend(batch.dtype, first, last, *tables), 0, len(sizes), int(sizes.sum()))
        self._dense_samples[batch.indices] = before + samples

    def preview(self, i: int, term: np.ndarray, samples: float) -> np.ndarray:
        """What a slice's mean would be after one more term, in new memory."""
        before = self._dense_samples[i : i + 1]
        if not before[0]:
            return term.copy()
        mean, terms = Table.of([self._buffers[i].array.copy()]), Table.of([term])
        blend(term.dtype, 0, 1, mean.at, terms.at, np.array([term.size]), before, np.array([samples]))
        return mean.arrays[0].astype(term.dtype, copy=False)

    def results(self, samples: float | None = None) -> dict[int, tuple[Value | Buffer, float]]:
        """By slice, its mean and over how many samples: its own, or so many, counting zeros where it had no term."""
        found: dict[int, tuple[Value | Buffer, float]] = {}
        dense_samples = self._dense_samples.tolist()
        for i, pairs in self._sparse.items():
            terms, counts = zip(*pairs)
            total = samples or dense_samples[i] + sum(counts)
            joined = SelectedRows.joined(*terms)
            found[i] = joined.merged(np.repeat(np.divide(counts, total), [len(t.rows) for t in terms])), total
        for i in np.flatnonzero(self._dense_samples).tolist():
            rows, total = found.get(i) or (None, samples or dense_samples[i])
            slice, buffer = self._slices[i], self._buffers[i]
            if dense_samples[i] != total:
                buffer.array *= dense_samples[i] / total
            if isinstance(rows, SelectedRows):
                buffer.array += values.as_dense(slice, rows)
            found[i] = buffer if slice.dtype.itemsize > 2 else buffer.array.astype(slice.dtype), total
        return found
