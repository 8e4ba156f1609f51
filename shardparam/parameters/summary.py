"""`Summary`: layouts and bytes per rank, from arithmetic alone."""

import math
from collections import defaultdict
from typing import Any, Self

import numpy as np

from shardparam.base.dtypes import FLOATS
from shardparam.base.errors import WrongTypeError
from shardparam.base.text import counted, size_text, table
from shardparam.layout.layout import Layout
from shardparam.layout.placement import Placement
from shardparam.parameters.members import Members
from shardparam.parameters.step_costs import step_costs
from shardparam.parameters.variable import Variable
from shardparam.slices.link import by_link


class Summary(str):
    """A table, with its totals as attributes. Bytes are those of the rank that needs the most."""

    parameter_bytes: int
    gradient_bytes: int
    state_bytes: int
    total_bytes: int
    peak_bytes: int  # with the units in flight, and without activations
    sent_bytes: int  # for the parameters and gradients, in a step of one micro-batch

    def __new__(cls, text: str, totals: tuple[int, ...] = (0, 0, 0), step: tuple[int, int] = (0, 0)) -> Self:
        summary = super().__new__(cls, text)
        summary.parameter_bytes, summary.gradient_bytes, summary.state_bytes = totals
        summary.total_bytes = sum(totals)
        summary.peak_bytes, summary.sent_bytes = step
        return summary

    def __repr__(self) -> str:
        return str(self)


def _layout_text(layout: Layout | None) -> str:
    if layout is None:
        return "whole"
    if layout.axis_names is None:
        return f"{layout.dev_mat} {layout.tensor_map}"
    dims = ", ".join("*".join(layout.axis_names[a] for a in axes) or "-" for axes in layout.axes_by_dim)
    return f"({dims})" + f" at {layout.where}" * bool(layout.part)


def _fullest(by_part: dict[Layout | None, np.ndarray], ranks: int) -> list[int]:
    """The sums of the rank that has the most, from those of the parameters on each part of a mesh."""
    by_rank = np.zeros((ranks if any(by_part) else 1, 3), object)
    for part, sizes in by_part.items():
        by_rank[[part is None or part.holds(rank) for rank in range(len(by_rank))]] += sizes
    return max(by_rank.tolist(), key=sum)


def _state_bytes(optimizer: Any, trained: dict[Variable, Placement]) -> dict[Variable, int]:
    """An optimizer knows its own settings, such as SGD's momentum; its class gives the most that it may need."""
    if optimizer is None:
        return {}
    method = getattr(optimizer, "most_state_bytes" if isinstance(optimizer, type) else "state_bytes", None)
    if method is None:
        raise WrongTypeError(f"summary takes an optimizer or its class, such as sp.optim.AdamW, not {optimizer!r}")
    return method(trained)


def summarize(members: Members, optimizer: Any) -> Summary:
    ranks = max((v.layout.size for v in members.variables if v.layout), default=members.world.size)
    placements = {v: v.slice.placement._replace(ranks=ranks) for v in members.variables}
    trained = {v: placement for v, placement in placements.items() if v.requires_grad and v.dtype in FLOATS}
    state = _state_bytes(optimizer, trained)
    rows = [["name", "dtype", "shape", "layout", "slice", "data", "gradient", "state"]]
    by_part: dict[Layout | None, np.ndarray] = defaultdict(lambda: np.zeros(3, object))
    for key, v in members.by_key.items():
        slice_shape = placements[v].largest_slice
        data = math.prod(slice_shape) * v.dtype.itemsize
        sizes = [data, data * (v in trained), state.get(v, 0)]
        by_part[v.layout.with_axes(()) if v.layout and v.layout.part else None] += np.array(sizes, object)
        placement = _layout_text(v.layout) + (" layerwise" if placements[v].layerwise else "")
        rows.append([key, v.dtype.name, str(v.shape), placement, str(slice_shape), *map(size_text, sizes)])
    totals = _fullest(by_part, ranks)
    rows.append(["per rank", "", "", "", "", *map(size_text, totals)])
    values = sum(math.prod(v.shape) for v in members.variables)
    lines, step = [table(rows, right=3)], step_costs(placements, state, ranks)
    if any(parameter.residence for parameter in members.parameters):
        lines.append(f"a step takes {size_text(step[0])} besides its activations, and sends {size_text(step[1])}")
    lines.append(f"{values:,} values on {counted(ranks, 'rank')}: at most {size_text(sum(totals))} per rank")
    models = filter(None, (link.describe() for link in by_link(members.slices)))
    return Summary("\n\n".join(["\n".join(lines), *models]), tuple(totals), step)
