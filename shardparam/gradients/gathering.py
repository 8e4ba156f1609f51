"""`Gathering`: stand-ins that are whole along a mesh axis, and the averaging of their gradients.

`ParameterTuple.gathered` and a sharded PyTorch module both stand on it.
"""

import math

from shardparam.base.dtypes import read_only
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.comm.lanes import Purpose
from shardparam.gradients.accumulation import Accumulator, busy_with
from shardparam.gradients.block_means import block_means
from shardparam.gradients.gradient import Gradient, Mark
from shardparam.gradients.reduction import Reducer
from shardparam.gradients.samples import Samples
from shardparam.layout.layout import ranks_along
from shardparam.slices.interim import GATHERED
from shardparam.slices.slice import Slice


def _stand_in(slice: Slice, name: str) -> Slice:
    names = slice.placement.grid.axis_names or ()
    try:
        whole = slice.placement.gathered(names.index(name)) if name in names else None
    except ValueError as error:
        raise ValueError(f"cannot gather {slice.name!r} along {name!r}: {error}") from None
    inside = slice.twin(slice.name, None if whole else read_only(slice.values("gather")))
    inside.interim, inside.compared, inside.stands_in_for = GATHERED, slice.compared, slice
    if whole:
        inside.place(whole, None)
        inside.compared = True  # its copies are made from the same pieces
    return inside


def _ranks_along(slices: list[Slice], name: str, rank: int) -> tuple[int, ...]:
    meshes = {(slice.placement.grid.dev_mat, slice.placement.grid.axis_names or ()) for slice in slices}
    places = [(dev_mat, names.index(name)) for dev_mat, names in meshes if name in names]
    if len({(dev_mat[at], math.prod(dev_mat[at + 1 :])) for dev_mat, at in places}) != 1:
        found = sorted(str(dict(zip(names, dev_mat))) for dev_mat, names in meshes if names)
        raise ValueError(
            f"gathered({name!r}) needs layouts from one mesh that has this axis; "
            f"these parameters have {' and '.join(found) or 'no mesh'}"
        )
    dev_mat, at = places[0]
    return ranks_along(dev_mat, (at,), rank)


class Gathering:
    """It is planned once, for slices that stay where they are. `gradients` are those of some of them."""

    def __init__(
        self, world: Communicator, slices: list[Slice], gradients: list[Gradient], axis: str, details: Details
    ) -> None:
        self._world, self._gradients, self.details = world, gradients, details
        self.group = world.among(_ranks_along(slices, axis, world.rank))
        self.stand_ins = {slice: _stand_in(slice, axis) for slice in slices}
        self.split = {outside: inside for outside, inside in self.stand_ins.items() if inside.placement.undone}
        inside = [self.stand_ins[gradient.slice] for gradient in gradients]
        self._reducer = Reducer(world, inside, [slice.placement.undone is None for slice in inside])

    def running_loop(self) -> Accumulator | None:
        return next((loop for loop in busy_with(self._world.transport.home, self._gradients) if loop.is_running), None)

    def average(
        self, made: list[Gradient], call: str, weight: float | None, mark: Mark | None, are_ours: bool = False
    ) -> None:
        """Collective over the world: add the means of the gradients that were `made` inside to those outside.

        Without a `mark` it is inside `accumulate`, and `weight` is the micro-batch's. Across hosts they travel in the
        background, as copies unless the arrays `are_ours`.
        """
        for inner, outer in () if mark else zip(made, self._gradients):
            # One that the axis leaves whole can wait for the step, and so travel once for all micro-batches.
            if inner.slice.placement.undone is None and (local := inner.parts().local) is not None:
                outer.add(local)
                inner.clear()
        if not mark and (loop := self.running_loop()) and loop.exact:
            loop.exact.add_block(call, self.details, self.group, made, self._gradients, loop.pass_weight)
            return
        sums = self._reducer.begin(made, call, self.details, Samples(weight))
        if mark is None:
            assert sums.weights is not None
            mark = Mark(None, frozenset(), float(sums.weights[list(self.group.ranks)].sum()))
        backlog = list(self._world.transport.lanes[Purpose.MEANS].jobs)
        inside, outside = self._reducer.slices, [outer.slice for outer in self._gradients]
        for i, mean, job in block_means(call, sums, inside, outside, are_ours):
            cut = inside[i].placement.undone
            self._gradients[i].add_from_block(mean, mark._replace(axis=cut.axis) if cut else mark, job)
        for job in backlog:  # so that no more than two blocks' gradients are whole at a time
            job.wait()
