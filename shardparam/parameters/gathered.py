"""`gathered`: fully sharded training, in which parameters are whole along an axis only while they are used."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.base import ambient
from shardparam.base.dtypes import read_only
from shardparam.base.errors import check_number
from shardparam.comm.plan import even_edges
from shardparam.comm.views import end_to_end, move, piece_edges
from shardparam.layout.boxes import along, cut
from shardparam.layout.layout import Layout, ranks_along
from shardparam.parameters.gradient import Averaged, Gradient
from shardparam.parameters.members import Members
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.reduction import DenseSum, Reducer, Route
from shardparam.parameters.sparse import SelectedRows
from shardparam.parameters.variable import Variable

_SWAPPED = ("_layout", "_box", "_data", "_local", "_reduced", "_averaged", "_owned", "_buffer", "_gathered")


class _Split(NamedTuple):
    """How the axis cuts a variable, and the variable's layout without that cut."""

    dim: int
    axis: int
    layout: Layout


class _Gathering:
    """What a tuple does along one axis. It is planned once."""

    def __init__(self, members: Members, axis: str) -> None:
        self.variables = [v for v in members.variables if not v._layerwise]
        for v in self.variables:
            v._array("gather")
        layouts = {
            v._layout: v._layout.axes_named([axis])
            for v in self.variables
            if v._layout and axis in (v._layout.axis_names or ())
        }
        partitions = {(layout.dev_mat[a], math.prod(layout.dev_mat[a + 1 :])) for layout, (a,) in layouts.items()}
        if len(partitions) != 1:
            raise ValueError(
                f"gathered({axis!r}) needs layouts from one mesh that has this axis; these parameters have "
                f"{' and '.join({str(v._placement.axis_names or 'no axis names') for v in self.variables}) or 'none'}"
            )
        layout, axes = next(iter(layouts.items()))
        self.group = members.world.among(ranks_along(layout.dev_mat, axes, members.world.rank))
        self.splits = {v: split for v in self.variables if (split := self._split(v, axis))}
        self.parameters = [v for v in self.variables if isinstance(v, Parameter)]
        # Parts of a sum along the axis are left to the step, which adds them.
        averaged = [p for p in self.parameters if axis not in p._partial_grad]
        self.reducer = Reducer(members.world, averaged, list(map(self._route, averaged)), members.details)

    @staticmethod
    def _split(v: Variable, name: str) -> _Split | None:
        layout = v._layout
        if layout is None or name not in (layout.axis_names or ()):
            return None
        (axis,) = layout.axes_named([name])
        for dim, axes in enumerate(layout.axes_by_dim):
            if axis in axes[:-1]:
                raise ValueError(f"cannot gather {v.name!r} along {name!r}: list that axis last in its nested entry")
            if axis in axes:
                return _Split(
                    dim, axis, layout.with_axes([a for a in axes if a != axis] for axes in layout.axes_by_dim)
                )
        return None

    def _route(self, p: Parameter) -> Route:
        if p not in self.splits:
            return Route(self.group.ranks, tuple(even_edges(math.prod(p.slice_shape), self.group.size)))
        dim, _, layout = self.splits[p]
        return Route(self.group.ranks, piece_edges(layout.slice_shape(p.shape, p._world.rank), dim, self.group.size))

    def gather(self) -> dict[Variable, np.ndarray]:
        sends, receives, copies, size = [], [], {}, self.group.size
        for v, (dim, _, layout) in self.splits.items():
            copies[v] = copy = np.empty(layout.slice_shape(v.shape, v._world.rank), v.dtype)
            sends += [(j, v.data) for j in range(size)]
            receives += [(j, copy[along(copy.shape, dim, cut(copy.shape[dim], size, j))]) for j in range(size)]
        move(self.group, sends, receives)
        return copies

    def average(self, call: str, weight: float | None, shapes: dict[Variable, Any]) -> dict[Parameter, Gradient]:
        """Collective over the world: the mean gradients along the axis, cut to the slices, which have `shapes`."""
        parameters = self.reducer.parameters
        _, dense, sparse, _ = self.reducer.begin(call, True, weight)
        means: dict[Parameter, Gradient] = {}
        for total in dense:
            members = [parameters[i] for i in total.bucket.indices]
            means.update(zip(members, self._dense_means(total, members, shapes)))
        for i, rows in sparse:
            p, values = parameters[i], rows.values
            if p in self.splits and (dim := self.splits[p].dim):
                values = values[along(values.shape, dim, cut(values.shape[dim], self.group.size, self.group.rank))]
            means[p] = SelectedRows(rows.rows, values)
        return means

    def _dense_means(self, total: DenseSum, members: list[Parameter], shapes: dict[Variable, Any]) -> list[np.ndarray]:
        from shardparam.kernels.memory import addresses

        plan, split = total.bucket.plan, np.array([p in self.splits for p in members])
        for k in np.flatnonzero(split).tolist():
            total.replace(k, end_to_end(total.arrays[k], self.splits[members[k]].dim, self.group.size))
        means = [np.empty(shapes[p], p.dtype) for p in members]
        skipped = np.array([self.reducer.routes[i].edges[self.group.rank] for i in total.bucket.indices]) * split
        terms = total.terms(plan.mine(addresses(means) - skipped * plan.dtype.itemsize))
        for round in plan.rounds:
            plan.reduce(round, total.at, terms)
        sends, receives = [], []
        for k in np.flatnonzero(~split).tolist():
            flat, edges = means[k].reshape(-1), self.reducer.routes[total.bucket.indices[k]].edges
            for j in set(range(self.group.size)) - {self.group.rank}:
                sends.append((j, flat[edges[self.group.rank] : edges[self.group.rank + 1]]))
                receives.append((j, flat[edges[j] : edges[j + 1]]))
        move(self.group, sends, receives)
        return means


@contextlib.contextmanager
def gathered(members: Members, axis: str, weight: float | None) -> Iterator[None]:
    """Collective over the world, on entry and on exit."""
    for v in members.variables:
        if v._gathered:
            raise RuntimeError(f"{v.name!r} is already inside a `gathered` block; blocks may not share a parameter")
    plan = members.cached(("gathered", axis), lambda: _Gathering(members, axis))
    weighted = weight is not None
    if weighted:
        check_number(weight, "weight, this rank's number of samples,", least=0)
    for p in plan.parameters:
        if p._averaged and p._averaged.weighted != weighted:
            raise ValueError(
                f"{p.name!r} has a gradient from another `gathered`; give a weight to all of them or to none"
            )
    members.world.agree(f"gathered({axis!r}){' with a weight' * weighted}", details=members.details)
    copies = plan.gather()
    saved = {v: {name: getattr(v, name) for name in _SWAPPED if hasattr(v, name)} for v in plan.variables}
    for v in plan.variables:
        v._data, v._gathered = read_only(copies.pop(v, v.data)), True
        if v in plan.splits:
            v._layout, v._box = plan.splits[v].layout, None
    for p in plan.parameters:
        p.zero_grad()
    here = ambient.current()
    here.gathered += 1
    try:
        yield
        shapes = {v: state["_data"].shape for v, state in saved.items()}
        means = plan.average(f"the end of gathered({axis!r})", weight, shapes)
        parts = {p: p._local for p in plan.parameters if axis in p._partial_grad and p._local is not None}
    finally:
        here.gathered -= 1
        for v, state in saved.items():
            for name, value in state.items():
                setattr(v, name, value)
    for p, gradient in parts.items():
        p.accumulate_grad(gradient)
    for p, gradient in means.items():
        p._add_fresh(gradient)
        axes = {*(p._averaged.axes if p._averaged else ()), *([plan.splits[p].axis] if p in plan.splits else ())}
        p._averaged = Averaged(tuple(sorted(axes)), weighted)
