"""Buckets of dense gradients, and their sums over ranks: pending at first, and then held in shares."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from shardparam.base import threads
from shardparam.comm.exchange import Exchange, Sum, Visit
from shardparam.comm.plan import Plan
from shardparam.gradients.kernels import square_sums
from shardparam.gradients.reduction.weighing import Factors, Weighing
from shardparam.kernels.table import Expected, Table, Written

# Given where the sum of each of this rank's segments lies, what to do with a stretch of segments.
Visitor = Callable[[np.ndarray], Visit]


class BucketKey(NamedTuple):
    """What the gradients of one bucket have in common."""

    weighing: Weighing
    dtype: np.dtype
    kind: Hashable  # the caller's, such as a parameter group
    is_pending: bool  # else they are reduced already
    is_early: bool = False  # their sums were made during the backward pass


class Bucket:
    """Dense gradients that are summed in one exchange. It lasts from step to step."""

    def __init__(self, key: BucketKey, indices: list[int], plan: Plan) -> None:
        self.key, self.indices, self.plan = key, indices, plan
        me = plan.group.rank
        self.share_bounds: list[list[int]] = plan.edges[:, me : me + 2].tolist()
        self.expected = Expected([plan.dtype] * len(indices), plan.edges[:, -1].tolist())
        self._equal_factors = {mean: key.weighing.factors(None, mean) for mean in (False, True)}

    def factors(self, weights: np.ndarray | None, mean: bool = True) -> Factors:
        return self._equal_factors[mean] if weights is None else self.key.weighing.factors(weights, mean)

    @functools.cached_property
    def expected_shares(self) -> Expected:
        return Expected(self.expected.dtypes, [stop - start for start, stop in self.share_bounds])

    @functools.cached_property
    def room(self) -> HeldSum:
        """Memory for this rank's shares of the sums, which the next that is held overwrites."""
        return HeldSum(self.plan, *self.plan.new_shares(self.plan.dtype))


def _copy_overlapping(table: Table, nbytes: np.ndarray, written: Written) -> bool:
    """Copies the arrays that lie in memory which is about to change, as after `a.grad = b.data`. Returns if any did."""
    k = 0
    while (found := written.first_overlap(table.at, nbytes, k)) >= 0:
        table.replace(found, table.arrays[found].copy())
        k = found + 1
    return k > 0


class HeldSum:
    """Sums that are complete, of which this rank holds its share of each."""

    def __init__(self, plan: Plan, shares: list[np.ndarray], at: np.ndarray) -> None:
        self.plan, self.shares = plan, shares
        self.at = at  # of each of this rank's segments

    @classmethod
    def of(cls, bucket: Bucket, shares: list[np.ndarray], written: Written | None) -> HeldSum:
        table = Table(shares, bucket.expected_shares)
        if written:
            _copy_overlapping(table, bucket.expected_shares.sizes * bucket.plan.dtype.itemsize, written)
        return cls(bucket.plan, table.arrays, bucket.plan.mine_in_shares(table.at))

    def hold(self, visitor: Visitor | None = None) -> HeldSum:
        """Has all segments visited, on this rank's threads."""
        if visitor:
            threads.spread(visitor(self.at), 0, len(self.at), self.plan.elements)
        return self

    def stream(self, visitor: Visitor, distribute: np.ndarray | None) -> None:
        """Collective over the plan's group: has each round visited, and then distributes those addresses."""
        Exchange(self.plan, None, visitor(self.at), distribute).finish()

    def all_gather(self, targets: Table) -> None:
        """Collective over the plan's group: fills these arrays with the whole sums."""
        me = self.plan.group.rank
        for target, share, start in zip(targets.arrays, self.shares, self.plan.edges[:, me].tolist()):
            target.reshape(-1)[start : start + share.size] = share.reshape(-1)
        Exchange(self.plan, distribute=targets.at).finish()


class PendingSum:
    """This rank's terms of a bucket's sums, which are still to be made. Its methods are collective over the bucket."""

    def __init__(
        self,
        bucket: Bucket,
        terms: list[np.ndarray],
        factors: Factors,
        earlier: list[np.ndarray | None] | None = None,
        written: Written | None = None,
    ) -> None:
        """`earlier` holds this rank's shares of what is reduced already, which are added to the sums."""
        self.bucket, self.plan, self._factors = bucket, bucket.plan, factors
        self._terms, self._earlier_at = Table(terms, bucket.expected), bucket.plan.nowhere
        if written:
            _copy_overlapping(self._terms, bucket.expected.sizes * bucket.plan.dtype.itemsize, written)
        if earlier:
            is_there = np.array([share is not None for share in earlier])
            sizes = bucket.expected_shares.sizes.tolist()
            filled = [
                np.empty(size, self.plan.dtype) if share is None else share for share, size in zip(earlier, sizes)
            ]
            self._earlier = HeldSum.of(bucket, filled, None)
            self._earlier_at = self._earlier.at * is_there[self.plan.tensors]

    def exchange(self, out: np.ndarray, visit: Visit | None = None, distribute: np.ndarray | None = None) -> Exchange:
        """The one that leaves the sum of each of this rank's segments at its address in `out`."""
        return Exchange(self.plan, Sum(self._terms.at, out, self._earlier_at, *self._factors), visit, distribute)

    def hold(self, visitor: Visitor | None = None) -> HeldSum:
        """A reduce-scatter into the bucket's room. Each round is visited while it is in the cache."""
        room = self.bucket.room
        self.exchange(room.at, visitor and visitor(room.at)).finish()
        return room

    def stream(self, visitor: Visitor, distribute: np.ndarray | None) -> None:
        """Sums, visits and distributes round by round, and keeps no sum."""
        out = Exchange.passing(self.plan)
        self.exchange(out, visitor(out), distribute).finish()

    def all_gather(self, targets: Table) -> None:
        """An all-reduce into these arrays."""
        self.exchange(self.plan.mine(targets.at), distribute=targets.at).finish()

    def partial_shares(self, weights: np.ndarray, senders: range, dtype: np.dtype) -> list[np.ndarray]:
        """This rank's shares of the weighted sums over only some ranks, undivided and in wide floats."""
        shares, out = self.plan.new_shares(dtype)
        if weights[senders].any():  # else its zeros will do
            Exchange(self.plan, Sum(self._terms.at, out, self.plan.nowhere, weights, 1.0, senders)).finish()
        return shares


DenseSum = PendingSum | HeldSum


def hold_with_squares(total: DenseSum) -> tuple[HeldSum, np.ndarray]:
    """Collective over the sum's group: holds it, and adds up the squares in this rank's share of each tensor."""
    plan = total.plan
    sums = np.empty(len(plan.counts))
    held = total.hold(lambda at: lambda first, last: square_sums(plan.dtype, first, last, plan.counts, at, sums))
    return held, np.bincount(plan.tensors, sums, len(plan.edges))
