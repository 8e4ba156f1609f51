"""`ModuleGradients`: reduces a module's gradients when the program first reads one, or readies them for a step."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.activity import Activity, doing
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.gradients.accumulation.accumulator import samples_of
from shardparam.gradients.reduction.early import EarlySums, Wish
from shardparam.gradients.reduction.reducer import Reducer
from shardparam.gradients.reduction.weighing import Samples
from shardparam.gradients.terms import OVER_REPLICAS, Alike, EarlyShare
from shardparam.slices.slice import Changes, Slice
from shardparam.torch.gradients import divergence
from shardparam.torch.gradients.last_read import LastRead
from shardparam.torch.gradients.requests import NormRequest, Requests, Status, meet
from shardparam.torch.gradients.tensor_gradient import TensorGradient
from shardparam.torch.gradients.weight_gradient import WeightGradient
from shardparam.torch.guards import Guard, gradient_of, hook_gradient
from shardparam.torch.internals import ignoring_subclasses

_READ = Alike("reading weight.grad has averaged the gradients")


def _on_gradient(tensor: Any) -> None:
    """The hook refers to nothing, since the garbage collector cannot follow what a tensor's hooks hold."""
    if gradient := gradient_of(tensor):
        gradient.note_made()


class _Plans(NamedTuple):
    """What is kept until a slice is moved."""

    places: int  # the count of such changes when they were made
    reducer: Reducer
    details: Details
    early: EarlySums | None  # across hosts


class ModuleGradients:
    """The gradients of one module's weights, by number.

    A read leaves each rank its share of every mean, and their norms. The shares are joined only if the program needs
    more than norms and edits.
    """

    def __init__(self, world: Communicator, title: str, after_reduction: Callable[[], object]) -> None:
        """Collective over the world, though it sends nothing: modules are known by the order in which they are made."""
        self.world, self.key = world, (next(world.kept(ModuleGradients, itertools.count)), title)
        self.gradients: list[WeightGradient] = []
        self.assumed: frozenset[Alike] = frozenset()  # of the gradients that are made until the next step
        self.is_traced = False  # by `torch.compile`
        self._after_reduction, self._last_read, self._changes = after_reduction, LastRead(world), Changes()
        self._are_all_due = False
        self._has_discarded = False  # some that were due have been cleared since the last reduction
        self._may_have_readers = False  # since the last read, the ranks have not all come to an edit or a step
        self._edited: set[int] | None = None  # the means, since the ranks last met; None outside a read's lifetime
        self._has_read = False  # this rank itself, since its last backward pass or step
        self._reads = 0
        self._plans: _Plans | None = None
        self._stages: weakref.WeakSet[ModuleGradients] = weakref.WeakSet()

    def add(self, slice: Slice, tensor: Any, is_sharded: bool, link: Any) -> WeightGradient:
        """Takes over a weight's `grad`."""
        guard = Guard.of(tensor)
        with ignoring_subclasses():
            gradient = (WeightGradient if is_sharded else TensorGradient)(slice, tensor, self, len(self.gradients))
            if guard.gradient is None and tensor.is_floating_point():
                hook_gradient(tensor, _on_gradient)
        guard.track(tensor, gradient.name, gradient, link)
        slice.report_to(self._changes)
        self.gradients.append(gradient)
        return gradient

    def join_stages_cut_by_hand(self) -> None:
        """The module lies on a part of the mesh. A backward pass of any such makes the gradients of all due."""
        self._stages = self.world.kept("stages cut by hand", weakref.WeakSet)
        self._stages.add(self)

    def _planned(self) -> _Plans:
        if self._plans is None or self._plans.places != self._changes.places:
            slices = [gradient.slice for gradient in self.gradients]
            reducer = Reducer(self.world, slices, kinds=[slice.placement.is_split for slice in slices])
            details = Details.of(f"{slice.name!r} {slice.declaration}" for slice in slices)
            self._plans = _Plans(
                self._changes.places, reducer, details, EarlySums(reducer) if self.world.overlaps else None
            )
        return self._plans

    # What happens on this rank

    def note_backward(self) -> None:
        """A backward pass has reached the module, so every trained weight is due, used here or not."""
        if not self._are_all_due:
            self._are_all_due, self._has_read = True, False
            self._last_read.forget()
            self._edited = None
            for gradient in self.gradients:
                gradient.expect_reduction()
            for stage in self._stages:
                stage.note_backward()

    def note_made(self, i: int) -> None:
        """Across hosts, lets a gradient leave if it is probably the step's."""
        if not (self.world.overlaps and (early := self._planned().early)):
            return
        gradient: Any = self.gradients[i]
        if (loop := gradient.loop) is None:
            early.note_made(i, early.last_weight, gradient.dense_own, self._has_no_means)
        elif (weight := loop.final_weight) is not None:
            early.note_made(i, weight, lambda: _preview(gradient), self._has_no_means)

    def _has_no_means(self) -> bool:
        return not any(gradient.mean for gradient in self.gradients)

    def note_changed(self, i: int) -> None:
        if self._plans and self._plans.early:
            self._plans.early.spoil(i)

    def note_cleared(self, was_due: bool) -> None:
        self._are_all_due = False
        self._has_discarded = self._has_discarded or was_due

    def note_traced(self) -> None:
        self.is_traced = True

    def assume(self, alike: Alike) -> None:
        """Until the next step, the gradients that are made are right only if these ranks' weights are equal."""
        self.assumed |= {alike}

    @contextlib.contextmanager
    def assuming(self, alike: Alike) -> Iterator[None]:
        """`assume`, for only the gradients that are made inside it."""
        self.assume(alike)
        try:
            yield
        finally:
            self.assumed -= {alike}

    def early_share(self, i: int) -> EarlyShare | None:
        return self._plans.early.share(i) if self._plans and self._plans.early else None

    # What this rank asks of the others. Each is collective over the world

    def request_means(self) -> None:
        self._request(lambda: Requests(self._status(self._samples().weight), reads=True))
        self._has_read = True

    def request_wholes(self, i: int) -> None:
        """For a weight whose mean is a share."""
        self._have_read(i)
        self._request(lambda: Requests(wholes=True))

    def request_norms(self, i: int, order: float) -> None:
        """For one weight, and with it for all others whose norm is unknown."""
        self._have_read(i)
        self._request(lambda: Requests(norms=frozenset(self._unknown_norms(order))))

    def before_edit(self, i: int) -> None:
        """The first edit of each round over the means, as of each clip, waits for the ranks that are still reading."""
        if self._may_have_readers or i in (self._edited or ()):
            self._may_have_readers, self._edited = False, set()
            self._request(lambda: Requests(edits=True))
        if self._edited is not None:
            self._edited.add(i)

    def _have_read(self, i: int) -> None:
        if self._last_read.means.get(i) is not self.gradients[i].mean:
            self.request_means()

    def _request(self, make: Callable[[], Requests]) -> None:
        with self.world.operation:
            meet(self, make, [self])

    def _unknown_norms(self, order: float) -> Iterator[NormRequest]:
        for i, mean in self._last_read.means.items():
            if mean.needs_other_ranks and mean is self.gradients[i].mean and mean.known_norm(order) is None:
                yield NormRequest(i, order, mean.split_edits()[0])

    def finish(self, modules: list[ModuleGradients], weight: float | None, is_whole: bool) -> None:
        """Before a step's reduction: serves the ranks that still read `modules`, until all have come here.

        With `is_whole`, no mean is left in shares.
        """
        status = meet(self, lambda: Requests(self._status(weight), finishes=True, has_read=self._has_read), modules)
        self._check_and_flush(status, weight)
        if is_whole and status.has_shares:
            self._read()
            self._last_read.all_gather(with_split_weights=True)
        self._after_reduction()
        self._last_read.forget()
        self.assumed, self._may_have_readers, self._has_read = frozenset(), False, False
        self._edited = None

    def _samples(self) -> Samples:
        return samples_of(self.gradients, self.world.transport.section, None)  # type: ignore[arg-type]

    def _status(self, weight: float | None) -> Status:
        means = [(i, gradient.mean) for i, gradient in enumerate(self.gradients) if gradient.mean]
        with ignoring_subclasses():
            changed = [i for i, gradient in enumerate(self.gradients) if gradient.has_weight_changed()]
        early = self._planned().early if self.world.overlaps else None
        return Status(
            edit_digests=frozenset([hash(tuple((i, mean.digest) for i, mean in means if mean.digest))]),
            touched=frozenset(i for i, mean in means if mean.is_touched),
            changed=frozenset(changed),
            discarded=frozenset([self._has_discarded]),
            has_shares=any(mean.is_share for _, mean in means),
            wish=early.wish(weight) if early else Wish([], False),
        )

    # What all ranks do once they have met

    def serve(self, requests: Requests) -> None:
        if requests.reads:
            self._check_and_flush(requests.status, self._samples().weight)
            self._read()
            self._may_have_readers = True
            self._after_reduction()
        if requests.norms:
            self._last_read.compute_norms(sorted(requests.norms, key=str))
        if requests.wholes:
            self._last_read.all_gather(with_split_weights=False)

    def _check_and_flush(self, status: Status, weight: float | None) -> None:
        """Checks that the ranks have not diverged, makes the edits, and sends what is left of the early sums."""
        gradients: list[Any] = self.gradients
        if len(status.edit_digests) > 1:
            divergence.explain_edits(self.world, gradients)
        for gradient in gradients:
            if gradient.mean:
                gradient.mean.make_edits()
        if changed := [gradients[i] for i in sorted(status.changed)]:
            divergence.compare_weights(self.world, changed)
            for gradient in changed:
                gradient.note_weight_agrees()
        if status.touched:
            divergence.compare_means(self.world, [gradients[i] for i in sorted(status.touched)])
        self._has_discarded = False
        if status.wish.order and (early := self._planned().early):
            early.close_bet(status.wish, weight, lambda i: gradients[i].note_leaving())

    def _read(self) -> None:
        _, reducer, details, _ = self._planned()
        samples, self._reads = self._samples(), self._reads + 1
        if aliased := next((gradient for gradient in self.gradients if gradient.has_outside_alias()), None):
            samples = samples._replace(fault=samples.fault or _kept_view(aliased))
        offers = [gradient.offer(samples.section) for gradient in self.gradients]
        reduction = reducer.survey(offers, "the reduction for weight.grad", details, samples, turn=self._reads)
        record = OVER_REPLICAS._replace(assumed=frozenset([_READ] if samples.weight is None else []))
        with doing(Activity.MOVING, "reduce"):
            self._last_read.make(self.gradients, reduction, record)


def _kept_view(gradient: WeightGradient) -> RuntimeError:
    return RuntimeError(
        f"the program keeps a view of the gradient of {gradient.name} from before this backward pass, as with a flat "
        "buffer, but the mean over the ranks is made in other memory; delete the view, and read weight.grad anew"
    )


def _preview(gradient: TensorGradient) -> np.ndarray | None:
    own = gradient.dense_own()
    return None if own is None else gradient.loop.preview(gradient, own)
