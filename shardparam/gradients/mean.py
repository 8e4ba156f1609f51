"""`Mean`: the weighted mean of one part of a gradient over micro-batches."""

import numpy as np

from shardparam.base.addresses import address, dense
from shardparam.base.dtypes import widened
from shardparam.gradients import values
from shardparam.gradients.buffers import Buffer
from shardparam.gradients.mean_kernels import blend
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.values import Value
from shardparam.slices.slice import Slice


class Mean:
    """Dense terms go into a running mean, in wide floats and in memory that lasts, so no weight can overflow it."""

    def __init__(self, slice: Slice) -> None:
        self._slice = slice
        self._buffer: Buffer | None = None
        self.clear()

    def clear(self) -> None:
        self.samples = self._dense_samples = 0.0
        self._sparse: list[tuple[SelectedRows, float]] = []

    def add(self, term: Value | None, samples: float) -> None:
        """Add a term that is the mean of so many samples. It keeps no reference to it."""
        if term is None or not samples:
            return
        self.samples += samples
        if isinstance(term, SelectedRows):
            self._sparse.append((SelectedRows(term.rows, term.values.copy()), samples))
            return
        slice, before = self._slice, self._dense_samples
        self._buffer = Buffer.fitting(self._buffer, slice.shape, widened(slice.dtype))
        self._dense_samples = after = before + samples
        mean, term = self._buffer.array, dense(term.reshape(slice.shape), slice.dtype)
        blend(slice.dtype, address(mean), address(term), mean.size, before / after, samples / after)

    def result(self, samples: float) -> Value | Buffer | None:
        """The mean over so many samples, of which those that gave no term count as zeros."""
        rows = None
        if self._sparse:
            terms, counts = zip(*self._sparse)
            joined = SelectedRows(*(np.concatenate([getattr(t, field) for t in terms]) for field in ("rows", "values")))
            rows = joined.merged(np.repeat(np.divide(counts, samples), [len(term.rows) for term in terms]))
        if not (self._dense_samples and self._buffer):
            return rows
        mean = self._buffer.array
        if self._dense_samples != samples:
            mean *= self._dense_samples / samples
        if rows is not None:
            mean += values.as_dense(self._slice, rows)
        return self._buffer if mean.dtype == self._slice.dtype else mean.astype(self._slice.dtype)
