"""`Reduction`: the sums that one survey has agreed on."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardparam.comm.communicator import Communicator
from shardparam.comm.views import end_to_end
from shardparam.gradients import values
from shardparam.gradients.reduction import rows, survey
from shardparam.gradients.reduction.buckets import Bucket, DenseSum, HeldSum, PendingSum
from shardparam.gradients.reduction.survey import PENDING, REDUCED, Survey
from shardparam.gradients.reduction.weighing import Weighing
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.terms import NOTHING, Share
from shardparam.gradients.values import Value
from shardparam.kernels.table import Written
from shardparam.slices.slice import Slice


class Schedule:
    """The buckets and sparse gradients for one pattern of present and missing gradients."""

    def __init__(self, flags: bytes, buckets: list[Bucket], sparse: dict[int, Weighing]) -> None:
        self.flags, self.buckets, self.sparse = flags, buckets, sparse
        self.active = [i for i, flag in enumerate(flags) if flag & (PENDING | REDUCED)]  # on any rank
        self.has_reduced = any(flag & REDUCED for flag in set(flags))
        self.may_be_mixed = survey.may_be_mixed(flags)


class Reduction:
    """What a survey has agreed on. It turns this rank's offers into sums, which every rank takes in the same order."""

    def __init__(
        self,
        group: Communicator,
        slices: list[Slice],
        schedule: Schedule,
        mine: Survey,
        weights: np.ndarray | None,
        signals: int,
    ) -> None:
        self._group, self._slices, self._mine = group, slices, mine
        self.schedule, self.signals = schedule, signals
        self.weights = weights  # by rank of the world, unless all count alike

    @property
    def has_samples(self) -> bool:
        return self.weights is None or bool(self.weights.any())

    def dense_sum(self, bucket: Bucket, written: Written | None = None) -> DenseSum:
        """A bucket's sums, of which none lies in memory that will be `written`. It sends nothing yet."""
        if bucket.key.is_pending and not bucket.key.is_early:
            arrays, earlier = self.terms(bucket), self._reduced_shares(bucket)
            factors = bucket.factors(self.weights, self._mine.samples.is_mean)
            if bucket.plan.group.size == 1 and not earlier and factors.divisor == 1:
                return HeldSum.of(bucket, arrays, written)
            return PendingSum(bucket, arrays, factors, earlier, written)
        if bucket.key.is_early:
            unusual: Any = self._mine.unusual
            return HeldSum.of(bucket, [unusual[i].early.wait() for i in bucket.indices], None)
        shares: Any = self._reduced_shares(bucket)
        return HeldSum.of(bucket, shares, written)

    def terms(self, bucket: Bucket) -> list[np.ndarray]:
        """What this rank adds to a bucket's sums. Each replica's share of an array is one stretch of its memory."""
        offers: list[Any] = self._mine.offers
        arrays = offers.copy() if len(bucket.indices) == len(offers) else [offers[i] for i in bucket.indices]
        if unusual := self._mine.unusual:
            for k, i in enumerate(bucket.indices):
                if i in unusual:
                    arrays[k] = values.as_dense(self._slices[i], self._pending(i, bucket.key.weighing))
        if self._slices[bucket.indices[0]].placement.undone:
            for k, i in enumerate(bucket.indices):
                arrays[k] = end_to_end(arrays[k], self._slices[i].placement.undone.dim, bucket.plan.group.size)  # type: ignore[union-attr]
        return arrays

    def _pending(self, i: int, weighing: Weighing) -> Value | None:
        """The sum of the own and the scattered term, as the mean of the samples that this rank speaks for."""
        own, scattered, *_ = self._mine.unusual[i]
        own_values: Any = own and own.values
        scattered_values: Any = scattered and scattered.values
        if self.weights is not None and weighing.scattered is not None:
            if not (samples := weighing.samples(self.weights)[self._group.transport.rank]):
                return None
            if scattered and scattered.record.weight not in (None, samples):  # it is missing from some micro-batches
                scattered_values = values.scaled(scattered_values, (scattered.record.weight or 0) / samples)
        return values.added(self._slices[i], own_values, scattered_values)

    def _reduced_shares(self, bucket: Bucket) -> list[np.ndarray | None] | None:
        """This rank's share of each reduced term. A pending bucket gets `None` where there is none, or none at all."""
        if bucket.key.is_pending and not self.schedule.has_reduced:
            return None
        shares: list[np.ndarray | None] = []
        for i, (start, stop) in zip(bucket.indices, bucket.share_bounds):
            term = self._mine.unusual.get(i, NOTHING).reduced
            reduced = term.values if term else None
            if isinstance(reduced, Share):
                shares.append(reduced.array)
            elif term or not bucket.key.is_pending:
                shares.append(values.as_dense(self._slices[i], reduced).reshape(-1)[start:stop])
            else:
                shares.append(None)
        return shares if any(share is not None for share in shares) else None

    def sparse_sums(self) -> Iterator[tuple[int, SelectedRows]]:
        """Collective over the group: each sparse gradient's sum, merged and cut to its slice's rows."""
        for i, weighing in self.schedule.sparse.items():
            slice, term = self._slices[i], self._mine.unusual[i].reduced
            reduced: Any = term.values if term else None
            if not self.schedule.flags[i] & PENDING:
                yield i, reduced or values.no_rows(slice)
                continue
            group, factors = (
                self._group.among(weighing.ranks),
                weighing.factors(self.weights, self._mine.samples.is_mean),
            )
            total = rows.reduce(slice, group, self._rows(i, weighing), *factors)
            yield i, reduced.joined(total).merged() if reduced else total

    def sparse_terms(self, weights: np.ndarray) -> Iterator[tuple[int, SelectedRows, np.ndarray]]:
        """Collective over the group: each sparse gradient's rows from all ranks, not yet added, with their weights."""
        for i, weighing in self.schedule.sparse.items():
            mine = self._rows(i, weighing).within(self._slices[i].box[0])
            yield i, *rows.everyones_rows(self._group.among(weighing.ranks), mine, weights)

    def _rows(self, i: int, weighing: Weighing) -> SelectedRows:
        mine = self._pending(i, weighing) or values.no_rows(self._slices[i])
        assert isinstance(mine, SelectedRows)
        rows.refuse_strays(self._slices[i], mine, self._group)
        return mine
