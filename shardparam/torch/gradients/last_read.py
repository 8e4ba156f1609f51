"""`LastRead`: the means that a read of `weight.grad` has made, from which all ranks serve further requests."""

import math

import numpy as np

from shardparam.base import allocation
from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.gradients.reduction.buckets import Bucket, HeldSum, PendingSum, hold_with_squares
from shardparam.gradients.reduction.sums import Reduction
from shardparam.gradients.terms import Record
from shardparam.kernels.table import Table
from shardparam.torch.gradients.mean import Mean, norm_from
from shardparam.torch.gradients.requests import NormRequest
from shardparam.torch.gradients.weight_gradient import WeightGradient


class LastRead:
    """Keeps each weight's `Mean` by number, whatever this rank has done with its gradient since.

    Its methods are collective over the world.
    """

    def __init__(self, world: Communicator) -> None:
        self._world = world
        self.means: dict[int, Mean] = {}
        self._in_shares: list[Bucket] = []

    def make(self, gradients: list[WeightGradient], reduction: Reduction, record: Record) -> None:
        """Reduce-scatters the gradients, so that each has a `Mean` with this record, and finds their 2-norms."""
        rows, squares = dict(reduction.sparse_sums()), np.zeros(len(gradients))
        for bucket in reduction.schedule.buckets:
            total = reduction.dense_sum(bucket)
            held, squares[bucket.indices] = hold_with_squares(total)
            if bucket.key.is_pending:
                for i, share in zip(bucket.indices, held.shares):
                    gradients[i].take_share(share, record, is_borrowed=isinstance(total, PendingSum))
        for i, total_rows in rows.items():
            gradients[i].take_read(mean := Mean(gradients[i].slice, total_rows, record))
            squares[i] = mean.power_sum_of_share(2.0, ())
        for gradient in gradients:
            gradient.take_read(gradient.mean)
        self.means = {i: gradient.mean for i, gradient in enumerate(gradients) if gradient.mean}
        self._in_shares = [bucket for bucket in reduction.schedule.buckets if bucket.plan.group.size > 1]
        norms = np.sqrt(self._world.all_reduce(squares)).tolist()
        for i, mean in self.means.items():
            mean.learn_norm(2.0, (), norms[i])

    def forget(self) -> None:
        """It sends nothing."""
        self.means, self._in_shares = {}, []

    def _check_still_there(self) -> None:
        if not self._world.agree("the use of weight.grad", bool(self.means), min):
            raise CollectiveError("ranks disagree: one uses weight.grad, but another has gone on to a backward pass")

    def compute_norms(self, requests: list[NormRequest]) -> None:
        self._check_still_there()
        mine = [self.means[i].power_sum_of_share(order, edits) for i, order, edits in requests]
        by_rank = np.array(self._world.collect("the norms of weight.grad", mine))
        for (i, order, edits), column in zip(requests, by_rank.T):
            total = {math.inf: np.max, -math.inf: np.min}.get(order, np.sum)(column)
            self.means[i].learn_norm(order, edits, norm_from(float(total), order))

    def all_gather(self, with_split_weights: bool) -> None:
        """Joins the replicas' shares, so that each mean is that of a whole slice."""
        buckets = [bucket for bucket in self._in_shares if with_split_weights or not bucket.key.kind]
        self._check_still_there()
        for bucket in buckets:
            means = [self.means[i] for i in bucket.indices]
            wholes = Table.of([allocation.zeros(mean.slice.shape, mean.slice.dtype) for mean in means], written=True)
            HeldSum.of(bucket, [mean.unedited_share() for mean in means], None).all_gather(wholes)
            for mean, whole in zip(means, wholes.arrays):
                mean.complete(whole)
        self._in_shares = [bucket for bucket in self._in_shares if bucket not in buckets]
