"""`Differentiable`: a variable with a gradient, kept as a local part and a part that is already reduced."""

from typing import Any, NamedTuple

import numpy as np

from shardparam.base import ambient
from shardparam.base.dtypes import FLOATS, as_array, read_only, widened
from shardparam.base.errors import WrongTypeError
from shardparam.gradients.sparse import SelectedRows
from shardparam.layout.layout import Layout
from shardparam.parameters.variable import Variable

Gradient = np.ndarray | SelectedRows


class Averaged(NamedTuple):
    """Marks a gradient that `gathered` has averaged. It stays until the gradient is reduced or cleared."""

    scattered: bool  # each slice holds other ranks' samples, already weighted, so a step's weights do not apply
    weighted: bool


def frozen(gradient: Gradient) -> Gradient:
    if isinstance(gradient, SelectedRows):
        return SelectedRows(gradient.rows, read_only(gradient.values))
    return read_only(gradient)


def scaled(gradient: Gradient, factor: float, out: np.ndarray | None = None) -> Gradient:
    if isinstance(gradient, SelectedRows):
        return SelectedRows(gradient.rows, scaled(gradient.values, factor))
    out = np.empty_like(gradient) if out is None else out
    return np.multiply(gradient, widened(gradient.dtype).type(factor), out=out, casting="unsafe")


class Differentiable(Variable):
    _local: Gradient | None = None
    _reduced: Gradient | None = None  # read-only
    _averaged: Averaged | None = None
    _owned: np.ndarray | None = None  # the local part, if its memory is ours to write
    _buffer: np.ndarray | None = None  # where reductions leave their result

    @property
    def grad(self) -> Any:
        """`None`, or the gradient of this rank's slice: an array or `SelectedRows`. A reduced one is read-only."""
        local, reduced = self._local, self._reduced
        self._owned = None  # the caller may keep it
        if local is None or reduced is None:
            return reduced if local is None else local
        return frozen(self._sum(reduced, local))

    @grad.setter
    def grad(self, value: Any) -> None:
        data = self._data
        if not (  # the usual case, thousands of times a step, needs no call
            type(value) is np.ndarray
            and data is not None
            and value.shape == data.shape
            and value.dtype is self._dtype
            and value.dtype in FLOATS
            and value.flags.c_contiguous
            and self._home is ambient.current()
        ):
            if value is None:
                self.zero_grad()
                return
            value = self._fitted(value)
        self._reduced = self._owned = None
        self._local = value

    def zero_grad(self) -> None:
        """Set `grad` to `None`."""
        self._local = self._reduced = self._averaged = self._owned = None

    def accumulate_grad(self, gradient: Any) -> None:
        """Add to `grad`, keeping no reference to `gradient`."""
        addend, local = self._fitted(gradient), self._local
        if local is None and isinstance(addend, SelectedRows):
            self._local = SelectedRows(addend.rows, addend.values.copy())
        elif local is None:
            self._keep(np.array(addend))
        elif local is self._owned and isinstance(addend, np.ndarray):
            local += addend
        else:
            self._keep(self._sum(local, addend))

    def _check_summable(self) -> None:
        """Raise if the local part cannot be told from what is already reduced."""

    def _add_fresh(self, gradient: Gradient) -> None:
        """Accumulate a gradient that nobody else refers to."""
        if self._local is None:
            self._keep(gradient)
        else:
            self.accumulate_grad(gradient)

    def _keep(self, local: Gradient) -> None:
        """Take memory of our own as the local part."""
        self._local, self._owned = local, local if isinstance(local, np.ndarray) else None

    def _dense(self, gradient: Gradient | None) -> np.ndarray:
        if gradient is None:
            return np.zeros(self.slice_shape, self._dtype)
        return gradient.to_dense(self.slices[0]) if isinstance(gradient, SelectedRows) else gradient

    def _sum(self, a: Gradient, b: Gradient) -> Gradient:
        if isinstance(a, SelectedRows) and isinstance(b, SelectedRows):
            return a.joined(b)
        return np.add(self._dense(a), self._dense(b), out=np.empty(self.slice_shape, self._dtype))

    def _scale_grad(self, factor: float) -> None:
        local, reduced = self._local, self._reduced
        if local is not None:
            self._keep(scaled(local, factor, self._owned if local is self._owned else None))
        if reduced is not None:
            self._reduced = frozen(scaled(reduced, factor, self._buffer if isinstance(reduced, np.ndarray) else None))

    def _fitted(self, value: Any) -> Gradient:
        """`value` with the slice's shape and dtype, contiguous; itself if it is all that."""
        self._check_home()
        if self._dtype not in FLOATS:
            raise WrongTypeError(
                f"{self._name!r} is {self._dtype} and can have no gradient; declare it with a float dtype"
            )
        if isinstance(value, SelectedRows):
            return self._fitted_rows(value)
        value = as_array(value, f"the gradient of {self._name!r}")
        if value.shape != self.slice_shape:
            hint = "pass the gradient of this rank's slice"
            if value.shape == self._shape:
                hint += ", or work inside params.gathered(axis): cutting this one would drop the other ranks' samples"
            raise ValueError(
                f"the gradient of {self._name!r} has shape {value.shape}, but its slice has {self.slice_shape}; {hint}"
            )
        return value.astype(self._dtype, order="C", copy=False)

    def _fitted_rows(self, sparse: SelectedRows) -> SelectedRows:
        rows, values, row_shape = sparse.rows, sparse.values, self.slice_shape[1:]
        if not self._shape or (len(rows) and values.shape[1:] != row_shape):
            raise ValueError(
                f"the SelectedRows of {self._name!r} has rows of shape {values.shape[1:]}, but its slice has shape "
                f"{self.slice_shape}; give values of the slice's width"
            )
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._shape[0]:
            bad = rows.min() if rows.min() < 0 else rows.max()
            raise ValueError(f"{self._name!r} has no row {bad}; use global row numbers from 0 to {self._shape[0] - 1}")
        if values.dtype == self._dtype and values.shape[1:] == row_shape:
            return sparse
        return SelectedRows(rows, values.astype(self._dtype).reshape(len(rows), *row_shape))

    def _check_movable(self, layout: Layout | None) -> None:
        if self.grad is not None and layout != self._layout:
            raise ValueError(f"cannot move {self._name!r} to {layout} while it has a gradient; step or zero_grad first")

    def _place(self, layout: Layout | None, data: np.ndarray | None) -> None:
        super()._place(layout, data)
        self._buffer = None

    def _blank(self) -> Any:
        twin = super()._blank()
        for name in ("_local", "_reduced", "_averaged", "_owned", "_buffer"):
            twin.__dict__.pop(name, None)
        return twin
