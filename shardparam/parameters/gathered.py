"""`gathered`: fully sharded training, in which parameters are whole along an axis only while they are used."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardparam.base.dtypes import read_only
from shardparam.comm.views import move
from shardparam.gradients.accumulation import Accumulator, busy_with
from shardparam.gradients.block_means import block_means
from shardparam.gradients.gradient import ArrayGradient, Gradient, Mark
from shardparam.gradients.reduction import Reducer
from shardparam.gradients.samples import Samples, check_weight
from shardparam.layout.boxes import piece_of
from shardparam.layout.layout import ranks_along
from shardparam.parameters.members import Members
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import GATHERED, Interim, Use
from shardparam.slices.slice import Slice


class _Swap(NamedTuple):
    """A variable's own slice, and the one that stands in for it inside a block."""

    variable: Variable
    outside: Slice
    inside: Slice


def _axis_in(slice: Slice, name: str) -> int | None:
    names = slice.placement.grid.axis_names or ()
    return names.index(name) if name in names else None


def _stand_in(slice: Slice, name: str) -> Slice:
    axis = _axis_in(slice, name)
    try:
        whole = None if axis is None else slice.placement.gathered(axis)
    except ValueError as error:
        raise ValueError(f"cannot gather {slice.name!r} along {name!r}: {error}") from None
    inside = slice.twin(slice.name, read_only(slice.values("gather")))
    inside.interim, inside.compared, inside.stands_in_for = GATHERED, slice.compared, slice
    if whole:
        inside.place(whole, None)
        inside.compared = True  # its copies are made from the same pieces
    return inside


class _Gathering:
    """What a tuple does along one axis. It is planned once."""

    def __init__(self, members: Members, name: str) -> None:
        self._world, self._details, self._name = members.world, members.details, name
        variables = [v for v in members.variables if not v.slice.placement.layerwise]
        self._group = members.world.among(self._ranks_along([v.slice for v in variables]))
        self._swaps = [_Swap(v, v.slice, _stand_in(v.slice, name)) for v in variables]
        self._interims: list[Interim | None] = []  # those that the slices had on entry
        self._parameters = [v for v in variables if isinstance(v, Parameter)]
        self._gradients = [p.gradient for p in self._parameters]
        inside = [swap.inside for swap in self._swaps if isinstance(swap.variable, Parameter)]
        self._reducer = Reducer(members.world, inside, [slice.placement.undone is None for slice in inside])

    def _ranks_along(self, slices: list[Slice]) -> tuple[int, ...]:
        meshes = {(slice.placement.grid.dev_mat, slice.placement.grid.axis_names or ()) for slice in slices}
        places = [(dev_mat, names.index(self._name)) for dev_mat, names in meshes if self._name in names]
        if len({(dev_mat[at], math.prod(dev_mat[at + 1 :])) for dev_mat, at in places}) != 1:
            found = sorted(str(dict(zip(names, dev_mat))) for dev_mat, names in meshes if names)
            raise ValueError(
                f"gathered({self._name!r}) needs layouts from one mesh that has this axis; "
                f"these parameters have {' and '.join(found) or 'no mesh'}"
            )
        dev_mat, at = places[0]
        return ranks_along(dev_mat, (at,), self._world.rank)

    def running_loop(self) -> Accumulator | None:
        return next((loop for loop in busy_with(self._world.transport.home, self._gradients) if loop.is_running), None)

    def enter(self, call: str) -> list[Gradient]:
        """Collective over the world: put the stand-ins in place, and return their gradients."""
        self._interims = [swap.outside.interim for swap in self._swaps]
        self._world.agree(call, details=self._details)
        sends, receives, size = [], [], self._group.size
        for _, outside, inside in self._swaps:
            if cut := inside.placement.undone:
                whole, mine = np.empty(inside.shape, inside.dtype), outside.values("gather")
                sends += [(j, mine) for j in range(size)]
                receives += [(j, piece_of(whole, cut.dim, size, j)) for j in range(size)]
                inside.array = read_only(whole)
        move(self._group, sends, receives)
        for variable, outside, inside in self._swaps:
            variable.slice = inside
            outside.set_interim(GATHERED)
        for p, outer in zip(self._parameters, self._gradients):
            p.gradient = ArrayGradient(p.slice)
            p.gradient.frozen = outer.frozen
        return [p.gradient for p in self._parameters]

    def leave(self) -> None:
        for p, outer in zip(self._parameters, self._gradients):
            if p.gradient.frozen != outer.frozen:
                outer.frozen = p.gradient.frozen
            p.gradient = outer
        for (variable, outside, inside), interim in zip(self._swaps, self._interims):
            variable.slice = outside
            outside.set_interim(interim)
            if inside.placement.undone:
                inside.array = None

    def average(self, made: list[Gradient], weight: float | None, in_loop: bool) -> None:
        """Collective over the world: add the means of the gradients that were `made` inside to the parameters' own."""
        for inner, outer in zip(made, self._gradients) if in_loop else ():
            # One that the axis leaves whole can wait for the step, and so travel once for all micro-batches.
            if inner.slice.placement.undone is None and (local := inner.parts().local) is not None:
                outer.add(local)
                inner.clear()
        sums = self._reducer.begin(made, f"the end of gathered({self._name!r})", self._details, Samples(weight))
        mark = Mark(None, frozenset([weight]))
        if in_loop and sums.weights is not None:
            mark = Mark(None, frozenset(), float(sums.weights[list(self._group.ranks)].sum()))
        for i, mean in block_means(sums, self._reducer.slices, [outer.slice for outer in self._gradients]).items():
            cut = self._reducer.slices[i].placement.undone
            self._gradients[i].add_from_block(mean, mark._replace(axis=cut.axis) if cut else mark)


@contextlib.contextmanager
def gathered(members: Members, axis: str, weight: float | None) -> Iterator[None]:
    """Collective over the world, on entry and on exit."""
    weight, operation = check_weight(weight), members.world.operation
    for slice in members.slices:
        if slice.interim is GATHERED:
            raise RuntimeError(f"{slice.name!r} is already inside a `gathered` block; blocks may not share a parameter")
    members.begin_on_values("gather", Use.READ)
    plan = members.kept(("gathered", axis), lambda: _Gathering(members, axis))
    if loop := plan.running_loop():
        if weight not in (None, loop.pass_weight):
            loop.spoil(ValueError("inside accumulate, gathered takes the micro-batch's weight; leave out weight="))
        weight = loop.pass_weight
    try:
        with operation:
            made = plan.enter(f"gathered({axis!r}){' with a weight' * (weight is not None)}")
        yield
        with operation:
            plan.average(made, weight, loop is not None)
    finally:
        plan.leave()
