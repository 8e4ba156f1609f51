"""`Gathering`: stand-ins that are whole along a mesh axis, and the reduce-scatter of their gradients.

`ParameterTuple.gathered` and the units of a sharded PyTorch module both stand on it.
"""

import math
from collections.abc import Iterator

import numpy as np

from shardparam.base.dtypes import read_only
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.comm.lanes import Job, Purpose
from shardparam.gradients.accumulation.accumulator import Accumulator, loop_of
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.reduction import rows
from shardparam.gradients.reduction.buckets import Bucket, PendingSum
from shardparam.gradients.reduction.reducer import Reducer
from shardparam.gradients.reduction.sums import Reduction
from shardparam.gradients.reduction.weighing import Samples
from shardparam.gradients.terms import EVERY_AXIS, NOTHING, OWN, Alike, Given, Offer, Record, Term, Terms
from shardparam.gradients.values import Value
from shardparam.kernels.table import Table
from shardparam.layout.layout import ranks_along
from shardparam.slices.slice import Slice


def _stand_in(slice: Slice, name: str) -> Slice:
    names = slice.placement.grid.axis_names or ()
    try:
        whole = slice.placement.gathered(names.index(name)) if name in names else None
    except ValueError as error:
        raise ValueError(f"cannot gather {slice.name!r} along {name!r}: {error}") from None
    inside = slice.twin(slice.name, None if whole else read_only(slice.values("gather")))
    inside.stand_in_for(slice, whole)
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


def _offer(made: Value | None) -> Offer:
    return NOTHING if made is None else made if isinstance(made, np.ndarray) else Terms(Term(made, OWN))


class Gathering:
    """Plans a stand-in for each of some slices, and reduce-scatters what is made for those that have `gradients`.

    The ranks along the axis do that by themselves, unless it is `world_wide`. It is good until a slice is moved.
    """

    def __init__(
        self,
        world: Communicator,
        slices: list[Slice],
        gradients: list[Gradient],
        axis: str,
        details: Details,
        world_wide: bool = False,
    ) -> None:
        self._gradients, self.details = gradients, details
        self.group: Communicator = world.among(_ranks_along(slices, axis, world.rank))
        self.stand_ins = {slice: _stand_in(slice, axis) for slice in slices}
        self.split = {outside: inside for outside, inside in self.stand_ins.items() if inside.placement.undone}
        inside = [self.stand_ins[gradient.slice] for gradient in gradients]
        kinds = [slice.placement.undone is None for slice in inside]
        self._reducer = Reducer(world if world_wide else self.group, inside, kinds)

    def running_loop(self) -> Accumulator | None:
        loop = loop_of(self._gradients)
        return loop if loop and loop.is_running else None

    def reduce_scatter(
        self,
        made: list[Value | None],
        call: str,
        weight: float | None,
        assumed: frozenset[Given | Alike],
        are_ours: bool = False,
    ) -> None:
        """Collective over the axis, or the world: adds the means of what was `made` to the slices' gradients.

        Inside `accumulate` the `weight` is the micro-batch's. Across hosts the means are made in the background, from
        copies unless the arrays `are_ours`.
        """
        transport, loop = self.group.transport, self.running_loop()
        if loop:
            made = list(self._postpone_unsplit(made))
        if loop and loop.exact:
            loop.exact.add_block(self._reducer, self.group, made, self._gradients, call, self.details, loop.pass_weight)
            return
        reduction = self._reducer.survey(list(map(_offer, made)), call, self.details, Samples(weight))
        samples = float(reduction.weights[list(self.group.ranks)].sum()) if loop else None  # type: ignore[index]
        record, backlog = Record(None, samples, transport.section, assumed), list(transport.lanes[Purpose.MEANS].jobs)
        for bucket in reduction.schedule.buckets:
            means, job = self._dense_means(reduction, bucket, call, are_ours)
            bucket_record = self._along_axis(record, bucket.indices[0])
            for i, mean in zip(bucket.indices, means):
                self._gradients[i].add_from_block(Term(mean, bucket_record), job)
        for i, total in reduction.sparse_sums():
            mine = rows.cut_back(total, self._reducer.slices[i], self._gradients[i].slice)
            self._gradients[i].add_from_block(Term(mine, self._along_axis(record, i)), None)
        for job in backlog:  # so that no more than two blocks' gradients are whole at a time
            job.wait()

    def _postpone_unsplit(self, made: list[Value | None]) -> Iterator[Value | None]:
        """A gradient that the axis leaves whole can wait for the step, and so travel once for all micro-batches."""
        for term, inside, outer in zip(made, self._reducer.slices, self._gradients):
            if inside.placement.undone is None and term is not None:
                outer.add(term)
            yield term if inside.placement.undone else None

    def _along_axis(self, record: Record, i: int) -> Record:
        cut = self._reducer.slices[i].placement.undone
        return record._replace(axis=cut.axis if cut else EVERY_AXIS)

    def _dense_means(
        self, reduction: Reduction, bucket: Bucket, call: str, are_ours: bool
    ) -> tuple[list[np.ndarray], Job | None]:
        """In new memory, with the job that is making them."""
        plan, terms = bucket.plan, reduction.terms(bucket)
        if plan.group.overlaps and not are_ours:
            terms = [term.copy() for term in terms]
        pending = PendingSum(bucket, terms, bucket.factors(reduction.weights))
        out = Table.of([np.empty(self._gradients[i].slice.shape, plan.dtype) for i in bucket.indices], written=True)
        if self._reducer.slices[bucket.indices[0]].placement.undone:
            exchange = pending.exchange(plan.mine_in_shares(out.at))
        else:
            exchange = pending.exchange(plan.mine(out.at), distribute=out.at)
        if plan.group.overlaps:
            return out.arrays, exchange.start(Purpose.MEANS, call, (pending, out))
        exchange.finish()
        return out.arrays, None
