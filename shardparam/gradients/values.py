"""A gradient's value, dense or sparse: fitting it to a slice, and arithmetic that leaves its operands alone."""

from typing import Any

import numpy as np

from shardparam.base.addresses import dense
from shardparam.base.dtypes import FLOATS, as_array, read_only, widened
from shardparam.base.errors import WrongTypeError
from shardparam.gradients.sparse import SelectedRows
from shardparam.slices.slice import Slice
from shardparam.slices.tables import check_rows

Value = np.ndarray | SelectedRows


def fitted(slice: Slice, value: Any) -> Value:
    """`value` with the slice's shape and dtype, contiguous; itself if it is all that."""
    slice.check_home()
    if slice.dtype not in FLOATS:
        raise WrongTypeError(f"{slice.name!r} is {slice.dtype} and can have no gradient; declare it with a float dtype")
    if not slice.is_local and (isinstance(value, SelectedRows) or np.size(value)):
        raise ValueError(f"rank {slice.world.rank} holds none of {slice.name!r}; give it a gradient only if is_local")
    if isinstance(value, SelectedRows):
        return _fitted_rows(slice, value)
    array = as_array(value, f"the gradient of {slice.name!r}")
    if array.shape != slice.shape:
        hint = "pass the gradient of this rank's slice"
        if array.shape == slice.placement.shape:
            hint += ", or work inside params.gathered(axis): cutting this one would drop the other ranks' samples"
        raise ValueError(
            f"the gradient of {slice.name!r} has shape {array.shape}, but its slice has {slice.shape}; {hint}"
        )
    return dense(array, slice.dtype)


def _fitted_rows(slice: Slice, sparse: SelectedRows) -> SelectedRows:
    rows, values, shape, row_shape = sparse.rows, sparse.values, slice.placement.shape, slice.shape[1:]
    if not shape or (len(rows) and values.shape[1:] != row_shape):
        raise ValueError(
            f"the SelectedRows of {slice.name!r} has rows of shape {values.shape[1:]}, but its slice has shape "
            f"{slice.shape}; give values of the slice's width"
        )
    check_rows(slice, rows)
    if slice.placement.undone and slice.stands_in_for and slice.stands_in_for.placement.routed:
        raise ValueError(f"{slice.name!r} is routed, so its rows travel by themselves; use lookup in place of gathered")
    if not set(slice.placement.routed_axes) <= set(slice.placement.grid.axes_by_dim[0]):
        raise ValueError(f"{slice.name!r} is routed along another dim than its rows, so its gradient must be dense")
    if values.dtype == slice.dtype and values.shape[1:] == row_shape:
        return sparse
    return SelectedRows(rows, values.astype(slice.dtype).reshape(len(rows), *row_shape))


def no_rows(slice: Slice) -> SelectedRows:
    return SelectedRows([], np.empty((0, *slice.shape[1:]), slice.dtype))


def mixed_routing(slice: Slice) -> ValueError:
    return ValueError(
        f"{slice.name!r} is routed, and has both SelectedRows, which travel, and a dense gradient, which does not; "
        "give it one kind in a step, on all ranks"
    )


def as_dense(slice: Slice, value: Value | None) -> np.ndarray:
    if value is None:
        return np.zeros(slice.shape, slice.dtype)
    if isinstance(value, SelectedRows) and slice.placement.routed:
        raise mixed_routing(slice)
    return value.to_dense(slice.box[0]) if isinstance(value, SelectedRows) else value


def added(slice: Slice, a: Value | None, b: Value | None) -> Value | None:
    """The sum in new memory, or the only one that there is."""
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, SelectedRows) and isinstance(b, SelectedRows):
        return a.joined(b)
    return np.add(as_dense(slice, a), as_dense(slice, b), out=np.empty(slice.shape, slice.dtype))


def scaled(value: Value, factor: float, out: np.ndarray | None = None) -> Value:
    if isinstance(value, SelectedRows):
        return SelectedRows(value.rows, scaled(value.values, factor))
    out = np.empty_like(value) if out is None else out
    return np.multiply(value, widened(value.dtype).type(factor), out=out, casting="unsafe")


def copied(value: Value) -> Value:
    return SelectedRows(value.rows, value.values.copy()) if isinstance(value, SelectedRows) else value.copy()


def locked(value: Value) -> Value:
    """A read-only view."""
    return SelectedRows(value.rows, read_only(value.values)) if isinstance(value, SelectedRows) else read_only(value)
