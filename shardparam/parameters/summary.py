"""`Summary`: layouts and bytes per rank, from arithmetic alone."""

import math
from typing import Any

from shardparam.base.dtypes import FLOATS
from shardparam.base.errors import WrongTypeError
from shardparam.base.text import counted, size_text, table
from shardparam.layout.layout import Layout
from shardparam.layout.shares import share_layout
from shardparam.parameters.members import Members


class Summary(str):
    """A table, with its totals as attributes. Bytes are those of rank 0, whose slices are the largest."""

    parameter_bytes: int
    gradient_bytes: int
    state_bytes: int
    total_bytes: int

    def __repr__(self) -> str:
        return str(self)


def _layout_text(layout: Layout | None) -> str:
    if layout is None:
        return "whole"
    if layout.axis_names is None:
        return f"{layout.dev_mat} {layout.tensor_map}"
    return "(" + ", ".join("*".join(layout.axis_names[a] for a in axes) or "-" for axes in layout.axes_by_dim) + ")"


def summarize(members: Members, optimizer: Any) -> Summary:
    if optimizer is not None and not hasattr(optimizer, "slots"):
        raise WrongTypeError(f"summary takes an optimizer or its class, such as sp.optim.AdamW, not {optimizer!r}")
    # An optimizer knows its own settings, such as SGD's momentum; its class gives the most that it may need.
    slots_of = getattr(optimizer, "slots" if isinstance(optimizer, type) else "own_slots", None)
    ranks = max((v._layout.size for v in members.variables if v._layout), default=members.world.size)
    rows, totals = [["name", "dtype", "shape", "layout", "slice", "data", "gradient", "state"]], [0, 0, 0]
    for key, v in members.by_key.items():
        layout = v._layout or Layout((ranks,), [-1] * len(v.shape))
        slice_shape = layout.slice_shape(v.shape, 0)
        shares, shape = (layout, v.shape) if v._layerwise else share_layout(layout, v.shape)
        trained, data = v.requires_grad and v.dtype in FLOATS, math.prod(slice_shape) * v.dtype.itemsize
        slots = slots_of(v.dtype).values() if slots_of and trained else ()
        sizes = [data, data * trained, math.prod(shares.slice_shape(shape, 0)) * sum(d.itemsize for d in slots)]
        totals = [a + b for a, b in zip(totals, sizes)]
        placement = _layout_text(v._layout) + " layerwise" * v._layerwise
        rows.append([key, v.dtype.name, str(v.shape), placement, str(slice_shape), *map(size_text, sizes)])
    rows.append(["per rank", "", "", "", "", *map(size_text, totals)])
    values = sum(math.prod(v.shape) for v in members.variables)
    summary = Summary(
        f"{table(rows, right=3)}\n{values:,} values on {counted(ranks, 'rank')}: "
        f"at most {size_text(sum(totals))} per rank"
    )
    summary.parameter_bytes, summary.gradient_bytes, summary.state_bytes = totals
    summary.total_bytes = sum(totals)
    return summary
