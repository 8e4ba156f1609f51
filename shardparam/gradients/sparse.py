"""`SelectedRows`: a gradient that is zero outside some rows."""

import math
from typing import Any

import numpy as np

from shardparam.base.addresses import address, dense
from shardparam.base.dtypes import FLOATS, as_array, read_only
from shardparam.base.errors import WrongTypeError
lazy from shardparam.gradients.kernels import add_rows


class SelectedRows:
    """`values[i]` is the gradient of global row `rows[i]`. Repeated rows add up.

    `rows` may have several dims, such as a batch of token sequences, if `values` begins with the same dims.
    """

    def __init__(self, rows: Any, values: Any) -> None:
        numbers, array = as_array(rows, "SelectedRows' rows"), as_array(values, "SelectedRows' values")
        if numbers.size and numbers.dtype.kind not in "iu":
            raise WrongTypeError(f"SelectedRows' rows must be integers, not {numbers.dtype}")
        if array.shape[: numbers.ndim] != numbers.shape:
            raise ValueError(
                f"SelectedRows has rows of shape {numbers.shape} but values of shape {array.shape}; "
                "give one row of values per row number"
            )
        self._rows = read_only(numbers.astype(np.int64).reshape(-1))
        self._values = array.reshape(numbers.size, *array.shape[numbers.ndim :])

    @property
    def rows(self) -> np.ndarray:
        return self._rows

    @property
    def values(self) -> np.ndarray:
        return self._values.view()  # whose shape or dtype may be changed without harm

    @property
    def dtype(self) -> np.dtype:
        return self._values.dtype

    def __repr__(self) -> str:
        return f"SelectedRows(rows={self.rows!r}, values={self.values!r})"

    def merged(self, weights: np.ndarray | None = None, divisor: float = 1.0) -> SelectedRows:
        """The same gradient with each row once, ascending, in new memory. Repeats add in their given order."""
        order = np.argsort(self.rows, kind="stable")
        ordered = self.rows[order]
        edges = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]])[: len(order) + 1])
        values = dense(self.values)
        if self.dtype not in FLOATS:  # as given by the user; a parameter's gradient has its float dtype
            sums = np.add.reduceat(values[order], edges[:-1], dtype=np.uint64 if self.dtype == np.uint64 else np.int64)
            return SelectedRows(ordered[edges[:-1]], sums)
        out = np.empty((len(edges) - 1, *values.shape[1:]), self.dtype)
        weights = np.ones(len(order)) if weights is None else weights
        add_rows(self.dtype, address(values), math.prod(out.shape[1:]), order, edges, weights, divisor, address(out))
        return SelectedRows(ordered[edges[:-1]], out)

    def within(self, rows: slice) -> SelectedRows:
        inside = (self.rows >= rows.start) & (self.rows < rows.stop)
        return self if inside.all() else SelectedRows(self.rows[inside], self.values[inside])

    def to_dense(self, rows: int | slice) -> np.ndarray:
        """The dense gradient of a table with so many rows, or of a slice of its rows."""
        rows = rows if isinstance(rows, slice) else slice(0, rows)
        mine = self.within(rows).merged()
        table = np.zeros((rows.stop - rows.start, *self.values.shape[1:]), mine.dtype)
        table[mine.rows - rows.start] = mine.values
        return table

    def joined(self, *others: SelectedRows) -> SelectedRows:
        """The sum of several gradients, in new memory."""
        terms = (self, *others)
        return SelectedRows(np.concatenate([t.rows for t in terms]), np.concatenate([t.values for t in terms]))
