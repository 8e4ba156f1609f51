"""`ModuleGradients`: reduces all of a module's gradients when the program first reads one, and serves its requests."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.comm.group import Details
from shardparam.gradients.accumulation.accumulator import samples_of
from shardparam.gradients.reduction.buckets import Bucket, HeldSum, hold_with_squares
from shardparam.gradients.reduction.early import EarlySums, Wish
from shardparam.gradients.reduction.reducer import Reducer
from shardparam.gradients.terms import REDUCED, Alike, EarlyShare
from shardparam.kernels.table import Table
from shardparam.slices import comparison
from shardparam.slices.slice import Slice
from shardparam.torch.arrays import to_torch
from shardparam.torch.gradients.mean import Mean, apply, norm_from, power_sum
from shardparam.torch.gradients.requests import NormRequest, Requests, Status, meet
from shardparam.torch.gradients.weight_gradient import TensorGradient, WeightGradient
from shardparam.torch.guards import Guard, gradient_of
from shardparam.torch.internals import ignoring_subclasses, version_of

_READ = Alike("reading weight.grad has averaged the gradients")
_NO_WISH = Wish([], True)


def _on_gradient(tensor: Any) -> None:
    """The hook refers to nothing, since the garbage collector cannot follow what a tensor's hooks hold."""
    if gradient := gradient_of(tensor):
        gradient.note_made()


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
        self._after_reduction = after_reduction
        self._versions: list[int] = []  # of the weights, when their replicas were last known to agree
        self._is_expecting = False  # all that are trained are due
        self._has_discarded = False  # some that were due have been cleared since the last reduction
        self._has_shares = False
        self._reads = 0
        self._weight: float | None = None  # of the step that is waiting for the other ranks
        self._has_reduced_shares = False
        self._reducer: Reducer | None = None
        # What the last read has left, for ranks that ask for more, whatever this one has done since.
        self._means: dict[int, Mean] | None = None
        self._buckets: list[Bucket] = []

    def add(self, slice: Slice, tensor: Any, is_sharded: bool, link: Any) -> WeightGradient:
        """Takes over a weight's `grad`."""
        gradient = (WeightGradient if is_sharded else TensorGradient)(slice, tensor, self, len(self.gradients))
        guard = Guard.of(tensor)
        with ignoring_subclasses():
            if guard.gradient is None and (tensor.is_floating_point() or tensor.is_complex()):
                is_trained = tensor.requires_grad  # only such a one takes a hook, and it may be unfrozen later
                tensor.requires_grad_(True).register_post_accumulate_grad_hook(_on_gradient)
                tensor.requires_grad_(is_trained)
            self._versions.append(version_of(tensor))
        guard.track(tensor, gradient.name, gradient, link)
        self.gradients.append(gradient)
        return gradient

    # What happens on this rank

    def note_backward(self) -> None:
        if not self._is_expecting:
            self._is_expecting, self._means = True, None
            self._has_shares = any(gradient.mean for gradient in self.gradients)
            for gradient in self.gradients:
                gradient.expect_reduction()

    def note_made(self, i: int) -> None:
        if not (early := self._early):
            return
        gradient: Any = self.gradients[i]
        if (loop := gradient.loop) is None:
            early.note_made(i, early.last_weight, gradient.dense_own, not self._has_shares)
        elif (weight := loop.final_weight) is not None:
            early.note_made(i, weight, lambda: _preview(gradient), True)

    def note_changed(self, i: int) -> None:
        if early := vars(self).get("_early"):  # it is made in the first backward pass, when the slices have values
            early.spoil(i)

    def note_cleared(self, was_due: bool) -> None:
        self._is_expecting = False
        self._has_discarded = self._has_discarded or was_due

    def note_traced(self) -> None:
        self.is_traced = True

    def note_written(self, gradient: WeightGradient) -> None:
        """We have changed a weight's values, alike on all its replicas."""
        self._versions[gradient.number] = version_of(gradient.tensor)

    def assume(self, alike: Alike) -> None:
        self.assumed |= {alike}

    def early_share(self, i: int) -> EarlyShare | None:
        return self._early.share(i) if self._early else None

    # What this rank asks the others for. Each is collective over the world

    def request_means(self) -> None:
        self._request(lambda: Requests(status=self._status(self._loop_weight()), reads=True))

    def request_wholes(self) -> None:
        if self._means is None:
            self.request_means()
        self._request(lambda: Requests(wholes=True))

    def request_norms(self, order: float) -> None:
        if self._means is None:
            self.request_means()
        self._request(lambda: Requests(norms=frozenset(self._unknown_norms(order))))

    def _request(self, make: Callable[[], Requests]) -> None:
        with self.world.operation:
            meet(self, make, [self])

    def _unknown_norms(self, order: float) -> Iterator[NormRequest]:
        for i, mean in (self._means or {}).items():
            needs_others = mean.is_share or self.gradients[i].slice.placement.is_split
            if needs_others and mean is self.gradients[i].mean and mean.known_norm(order) is None:
                yield NormRequest(i, order, mean.split_edits()[0])

    def finish(self, modules: list["ModuleGradients"], weight: float | None, is_whole: bool) -> None:
        """Before a step's reduction: serves the ranks that still read `modules`, until all have come here."""
        self._weight = weight
        meet(self, lambda: Requests(status=self._status(weight), finishes=True), modules)
        if is_whole and self._has_reduced_shares:
            self._read()
            self._gather(is_for_all=True)
        self._means, self.assumed = None, frozenset()

    def _loop_weight(self) -> float | None:
        return samples_of(self.gradients, None, None).weight  # type: ignore[arg-type]

    def _status(self, weight: float | None) -> Status:
        means = [(i, gradient.mean) for i, gradient in enumerate(self.gradients) if gradient.mean]
        with ignoring_subclasses():
            versions = [version_of(gradient.tensor) for gradient in self.gradients]
        changed = [] if versions == self._versions else np.flatnonzero(np.not_equal(versions, self._versions)).tolist()
        return Status(
            edits=frozenset([hash(tuple((i, mean.digest) for i, mean in means if mean.digest))]),
            touched=frozenset(i for i, mean in means if mean.is_touched),
            changed=frozenset(i for i in changed if not self.gradients[i].is_frozen),
            has_shares=any(mean.is_share for _, mean in means),
            discarded=frozenset([self._has_discarded]),
            wish=self._early.wish(weight) if self._early else _NO_WISH,
        )

    # What all ranks do once they have met

    def serve(self, requests: Requests) -> None:
        if requests.reads:
            self.settle(requests.status, self._loop_weight())
            self._read()
            self._after_reduction()
        if requests.norms:
            self._compute_norms(sorted(requests.norms, key=str))
        if requests.wholes:
            self._gather(is_for_all=False)

    def end_reads(self, status: Status) -> None:
        """All ranks are about to step."""
        self.settle(status, self._weight)
        self._has_reduced_shares = status.has_shares
        self._after_reduction()

    def settle(self, status: Status, weight: float | None) -> None:
        """Checks that the ranks have treated weights and gradients alike, and makes the edits."""
        if len(status.edits) > 1:
            raise self._different_edits()
        for gradient in self.gradients:
            if gradient.mean:
                gradient.mean.settle()
        self._compare_weights(sorted(status.changed))
        self._compare_means(sorted(status.touched))
        self._has_discarded = False
        if self._early and status.wish.order:
            gradients: Any = self.gradients
            self._early.settle(status.wish, weight, lambda i: gradients[i].note_leaving())

    def _different_edits(self) -> CollectiveError:
        mine = [", ".join(map(str, g.mean.edits)) if g.mean else "" for g in self.gradients]
        everyones = self.world.collect("the comparison of the edits of gradients", mine)
        i, rank = next(
            (i, r) for r, theirs in enumerate(everyones) for i, e in enumerate(theirs) if e != everyones[0][i]
        )
        return CollectiveError(
            f"ranks disagree: the gradient of {self.gradients[i].name} got {everyones[0][i] or 'no edit'} on rank 0, "
            f"but {everyones[rank][i] or 'none'} on rank {rank}. After backward it is the mean over the ranks, so a "
            "factor or bound must be the same on all; to weigh a rank's samples, scale its loss"
        )

    def _compare_weights(self, changed: list[int]) -> None:
        if not changed:
            return
        slices = [self.gradients[i].slice for i in changed if self.gradients[i].slice.array is not None]
        comparison.compare(self.world, slices, "the comparison of the weights that PyTorch has changed")
        with ignoring_subclasses():
            for i in changed:
                self.note_written(self.gradients[i])

    def _compare_means(self, touched: list[int]) -> None:
        if not touched:
            return
        chosen = [self.gradients[i] for i in touched]
        mine = [comparison.hash_of(g.mean.bits()) if g.mean and not g.mean.is_share else None for g in chosen]
        everyones = self.world.collect("the comparison of the gradients that the program has used", mine)
        for gradient, digests in zip(chosen, zip(*everyones)):
            for rank, digest in enumerate(digests) if len(set(digests)) > 1 else ():
                if digest != digests[first := gradient.slice.placement.replicas(rank)[0]]:
                    raise CollectiveError(
                        f"ranks disagree: the gradient of {gradient.name} differs between ranks {first} and {rank}. "
                        "After a read it is their mean, so change or assign it alike on all"
                    )

    @functools.cached_property
    def _early(self) -> EarlySums | None:
        return EarlySums(self._planned()) if self.world.overlaps else None

    def _planned(self) -> Reducer:
        if self._reducer is None:
            slices = [gradient.slice for gradient in self.gradients]
            self._reducer = Reducer(self.world, slices, [slice.placement.is_split for slice in slices])
            self._details = Details.of(f"{slice.name!r} {slice.declaration}" for slice in slices)
        return self._reducer

    def _read(self) -> None:
        """Reduces the gradients to shares, and finds their norms."""
        gradients: Any = self.gradients
        reducer, samples = self._planned(), samples_of(gradients, self.world.transport.section, None)
        offers = [gradient.offer(samples.section) for gradient in gradients]
        self._reads += 1
        reduction = reducer.survey(offers, "the reduction for weight.grad", self._details, samples, turn=self._reads)
        record = REDUCED._replace(assumed=frozenset([_READ] if samples.weight is None else []))
        rows, squares = dict(reduction.sparse_sums()), np.zeros(len(gradients))
        for bucket in reduction.schedule.buckets:
            held, squares[bucket.indices] = hold_with_squares(reduction.dense_sum(bucket))
            for i, share in zip(bucket.indices, held.shares) if bucket.key.is_pending else ():
                gradients[i].take_share(share, record)
        for i, total in rows.items():
            gradients[i].take_read(Mean(gradients[i].slice, total, record))
            squares[i] = power_sum(to_torch(gradients[i].mean.unedited_share().copy()), 2)
        for gradient in gradients:
            gradient.take_read(gradient.mean)
        self._means = {i: gradient.mean for i, gradient in enumerate(gradients) if gradient.mean}
        self._buckets = reduction.schedule.buckets
        norms = np.sqrt(self.world.all_reduce(squares)).tolist()
        for i, mean in self._means.items():
            mean.learn_norm(2.0, (), norms[i])

    def _last_means(self, needed: list[int]) -> dict[int, Mean]:
        means = self._means or {}
        if not self.world.agree("the use of weight.grad", all(i in means for i in needed), min):
            raise CollectiveError("ranks disagree: one uses weight.grad, but another has gone on to a backward pass")
        return means

    def _compute_norms(self, requests: list[NormRequest]) -> None:
        means = self._last_means([request.number for request in requests])
        mine = []
        for i, order, edits in requests:
            share = means[i].unedited_share()
            mine.append(
                power_sum(to_torch(apply(edits, share.copy()) if edits or not share.flags.writeable else share), order)
            )
        by_rank = np.array(self.world.collect("the norms of weight.grad", mine))
        for (i, order, edits), column in zip(requests, by_rank.T):
            total = column.max() if order == math.inf else column.min() if order == -math.inf else column.sum()
            means[i].learn_norm(order, edits, norm_from(float(total), order))

    def _gather(self, is_for_all: bool) -> None:
        """Joins the shares: those of all weights, or only of those that are not split."""
        buckets = [
            bucket for bucket in self._buckets if bucket.plan.group.size > 1 and (is_for_all or not bucket.key.kind)
        ]
        means = self._last_means([i for bucket in buckets for i in bucket.indices])
        for bucket in buckets:
            slices = [self.gradients[i].slice for i in bucket.indices]
            wholes = Table.of([allocation.zeros(slice.shape, slice.dtype) for slice in slices], written=True)
            HeldSum.of(bucket, [means[i].unedited_share() for i in bucket.indices], None).all_gather(wholes)
            for i, whole in zip(bucket.indices, wholes.arrays):
                means[i].complete(whole)
        self._buckets = [bucket for bucket in self._buckets if bucket not in buckets]


def _preview(gradient: TensorGradient) -> np.ndarray | None:
    own = gradient.dense_own()
    return None if own is None else gradient.loop.preview(gradient, own)
