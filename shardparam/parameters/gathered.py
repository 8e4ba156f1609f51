"""`gathered`: fully sharded training, in which parameters are whole along an axis only while they are used."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.dtypes import read_only
from shardparam.comm.views import end_to_end, move, piece_edges
from shardparam.gradients.all_reduce import reduce_into_buffers, reducer_over_replicas
from shardparam.gradients.buckets import DenseSum, Route
from shardparam.gradients.gradient import Averaged, Gradient, scaled
from shardparam.gradients.reduction import Reducer, check_weight
from shardparam.gradients.sparse import SelectedRows
from shardparam.layout.boxes import Shape, piece_of
from shardparam.layout.layout import Layout, ranks_along
from shardparam.parameters.members import Members
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import GATHERED

_SWAPPED = ("_layout", "_box", "_data", "_local", "_reduced", "_averaged", "_owned", "_interim")


class _Split(NamedTuple):
    """How the axis cuts a variable: its layout with that cut and without."""

    dim: int
    axis: int
    sharded: Layout
    whole: Layout


def _split(v: Variable, name: str) -> _Split | None:
    layout = v._layout
    if layout is None or name not in (layout.axis_names or ()):
        return None
    (axis,) = layout.axes_named([name])
    for dim, axes in enumerate(layout.axes_by_dim):
        if axis in axes[:-1]:
            raise ValueError(f"cannot gather {v.name!r} along {name!r}: list that axis last in its nested entry")
        if axis in axes:
            rest = [[other for other in axes if other != axis] for axes in layout.axes_by_dim]
            return _Split(dim, axis, layout, layout.with_axes(rest))
    return None


class _Gathering:
    """What a tuple does along one axis. It is planned once."""

    def __init__(self, members: Members, axis: str) -> None:
        self.variables = [v for v in members.variables if not v._layerwise]
        for v in self.variables:
            v._array("gather")
        meshes = {(v._placement.dev_mat, v._placement.axis_names or ()) for v in self.variables}
        places = [(dev_mat, names.index(axis)) for dev_mat, names in meshes if axis in names]
        if len({(dev_mat[at], math.prod(dev_mat[at + 1 :])) for dev_mat, at in places}) != 1:
            found = sorted(str(dict(zip(names, dev_mat))) for dev_mat, names in meshes if names)
            raise ValueError(
                f"gathered({axis!r}) needs layouts from one mesh that has this axis; "
                f"these parameters have {' and '.join(found) or 'no mesh'}"
            )
        world, (dev_mat, at) = members.world, places[0]
        self.group = world.among(ranks_along(dev_mat, (at,), world.rank))
        self.splits = {v: split for v in self.variables if (split := _split(v, axis))}
        self.parameters = [v for v in self.variables if isinstance(v, Parameter)]
        sharded = [p for p in self.parameters if p in self.splits]
        self._sharded = Reducer(world, sharded, list(map(self._route, sharded)), members.details)
        self._others = reducer_over_replicas(members, [p for p in self.parameters if p not in self.splits])

    def _route(self, p: Parameter) -> Route:
        split = self.splits[p]
        shape = split.whole.slice_shape(p.shape, p._world.rank)
        return Route(self.group.ranks, piece_edges(shape, split.dim, self.group.size))

    def gather(self) -> dict[Variable, np.ndarray]:
        sends, receives, copies, size = [], [], {}, self.group.size
        for v, (dim, _, _, layout) in self.splits.items():
            copies[v] = copy = np.empty(layout.slice_shape(v.shape, v._world.rank), v.dtype)
            sends += [(j, v.data) for j in range(size)]
            receives += [(j, piece_of(copy, dim, size, j)) for j in range(size)]
        move(self.group, sends, receives)
        return copies

    def scatter_means(
        self, call: str, weight: float | None, shapes: dict[Variable, Shape]
    ) -> dict[Parameter, Gradient]:
        """Collective over the world: the split parameters' mean gradients along the axis, cut to `shapes`."""
        parameters, means = self._sharded.parameters, dict[Parameter, Gradient]()
        _, dense, sparse, weights = self._sharded.begin(call, True, weight)
        for total in dense:
            members = [parameters[i] for i in total.bucket.indices]
            means.update(zip(members, self._dense_means(total, members, shapes)))
        for i, rows in sparse:
            p, values = parameters[i], rows.values
            if dim := self.splits[p].dim:
                values = piece_of(values, dim, self.group.size, self.group.rank)
            means[p] = SelectedRows(rows.rows, values)
        for p, mean in means.items():
            if weights is not None and (factor := self._part_of_samples(p, weights)) != 1:
                means[p] = scaled(mean, factor)
        return means

    def _part_of_samples(self, p: Parameter, weights: np.ndarray) -> float:
        """This group's samples over the mean of its replicas'. With it, their plain mean is the weighted one."""
        _, axis, layout, _ = self.splits[p]
        counts = [weights[list(ranks_along(layout.dev_mat, (axis,), r))].sum() for r in layout.replicas(p._world.rank)]
        return weights[list(self.group.ranks)].sum() * len(counts) / (sum(counts) or 1)

    def _dense_means(
        self, total: DenseSum, members: list[Parameter], shapes: dict[Variable, Shape]
    ) -> list[np.ndarray]:
        from shardparam.kernels.table import Table

        plan = total.bucket.plan
        for k, p in enumerate(members):
            total.replace(k, end_to_end(total.arrays[k], self.splits[p].dim, self.group.size))
        means = [np.empty(shapes[p], p.dtype) for p in members]
        skipped = np.array([self._sharded.routes[i].edges[self.group.rank] for i in total.bucket.indices])
        terms = total.terms(plan.mine(Table.of(means).at - skipped * plan.dtype.itemsize))
        for round in plan.rounds:
            plan.reduce(round, total.at, terms)
        return means

    def reduce_others(self, call: str, weight: float | None, inner: dict[Parameter, Any]) -> None:
        """Collective over the world: reduce the block's gradients of the parameters that the axis leaves whole."""
        outer = {p: p._local for p in self._others.parameters}
        if not outer:
            return
        try:
            for p in outer:
                p._local = inner[p]
            reduce_into_buffers(self._others, call, True, weight)
        finally:
            for p, local in outer.items():
                p._local = local
        for p in outer:
            p._averaged = None if p._reduced is None else Averaged(False, weight is not None)


@contextlib.contextmanager
def gathered(members: Members, axis: str, weight: float | None) -> Iterator[None]:
    """Collective over the world, on entry and on exit."""
    for v in members.variables:
        if v._interim is GATHERED:
            raise RuntimeError(f"{v.name!r} is already inside a `gathered` block; blocks may not share a parameter")
    plan = members.cached(("gathered", axis), lambda: _Gathering(members, axis))
    weighted = check_weight(weight) is not None
    for p in plan.parameters:
        if p._averaged and p._averaged.weighted != weighted:
            raise ValueError(f"{p.name!r} has a gradient from another `gathered`; give a weight to all or to none")
    members.world.agree(f"gathered({axis!r}){' with a weight' * weighted}", details=members.details)
    copies = plan.gather()
    saved = {v: {name: getattr(v, name) for name in _SWAPPED if hasattr(v, name)} for v in plan.variables}
    for v in plan.variables:
        v._data, v._interim = read_only(copies.pop(v, v.data)), GATHERED
        if v in plan.splits:
            v._layout, v._box = plan.splits[v].whole, None
    for p in plan.parameters:
        p.zero_grad()
    call = f"the end of gathered({axis!r})"
    try:
        yield
        means = plan.scatter_means(call, weight, {v: state["_data"].shape for v, state in saved.items()})
        inner = {p: p._local for p in plan.parameters}
    finally:
        for v, state in saved.items():
            for name, value in state.items():
                setattr(v, name, value)
    plan.reduce_others(call, weight, inner)
    for p, gradient in means.items():
        p._add_fresh(gradient)
        p._averaged = Averaged(True, weighted)
