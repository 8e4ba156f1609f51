"""Dense gradients on their way: among whom each is summed, with which weights, and where it lies."""

import math
from typing import NamedTuple

import numpy as np

from shardparam.comm.exchange import Sum
from shardparam.comm.plan import Plan
from shardparam.kernels.table import Expected, Table, Written
from shardparam.slices.slice import Slice


class Weighing(NamedTuple):
    """What decides the weights and the divisor of a sum."""

    ranks: tuple[int, ...]
    dev_mat: tuple[int, ...] = ()
    partial: tuple[int, ...] = ()  # the axes along which terms are parts of a sum
    scattered: int | None = None  # the axis along which each term speaks for all ranks

    @classmethod
    def of(cls, slice: Slice, scattered: int | None = None) -> "Weighing":
        placement = slice.placement
        if scattered is None and (placement.layerwise or not placement.partial):
            return cls(slice.replicas)
        return cls(slice.replicas, placement.grid.dev_mat, placement.partial_axes, scattered)

    @property
    def parts(self) -> int:
        """How many ranks' terms make one sum."""
        return math.prod(self.dev_mat[axis] for axis in self.partial)

    def samples(self, weights: np.ndarray) -> np.ndarray:
        """By rank of the world, how many samples its term is the mean of."""
        if self.scattered is None:
            return weights
        grid = weights.reshape(self.dev_mat)
        return np.broadcast_to(grid.sum(self.scattered, keepdims=True), self.dev_mat).ravel()

    def factors(self, mean: bool, weights: np.ndarray | None) -> tuple[np.ndarray, float]:
        parts = self.parts
        if weights is None or len(self.ranks) == 1:
            return np.ones(len(self.ranks)), len(self.ranks) / parts if mean else 1.0
        mine = self.samples(weights)[list(self.ranks)]
        # A power of two brings the largest weight to at most 1, exactly, so that no product overflows.
        mine = np.ldexp(mine, -math.frexp(mine.max())[1])
        return mine, float(mine.sum()) / parts or 1.0


class Bucket:
    """Dense gradients that have one group, dtype and weighing. Those of a `pending` one are still to be summed."""

    def __init__(self, indices: list[int], plan: Plan, weighing: Weighing, pending: bool, is_early: bool) -> None:
        self.is_early = is_early  # its sums have been made during the backward pass
        self.indices, self.plan, self.weighing, self.pending = indices, plan, weighing, pending
        self.expected = Expected([plan.dtype] * len(indices), plan.edges[:, -1].tolist())
        self.nbytes = self.expected.sizes * plan.dtype.itemsize
        self.unweighted = {mean: weighing.factors(mean, None) for mean in (False, True)}


class DenseTerms:
    """This rank's terms for a bucket, in one call."""

    def __init__(
        self, bucket: Bucket, arrays: list[np.ndarray], earlier: list[np.ndarray | None] | None,
        factors: tuple[np.ndarray, float],
    ) -> None:  # fmt: skip
        """`earlier` holds the parts that are reduced already, if there are any."""
        self.bucket, self.table, self._factors = bucket, Table(arrays, bucket.expected), factors
        self._earlier_at = bucket.plan.nowhere
        if earlier:
            present = np.array([array is not None for array in earlier])
            self._earlier = Table([b if a is None else a for a, b in zip(earlier, arrays)], bucket.expected)
            self._earlier_at = bucket.plan.mine(self._earlier.at) * present[bucket.plan.tensors]
        self.is_the_sum = not bucket.pending or (bucket.plan.group.size == 1 and not earlier)

    def stay_clear_of(self, written: Written) -> None:
        """Copy the terms that lie in memory which is about to change, as after `a.grad = b.data`."""
        k = 0
        while (k := written.first_overlap(self.table.at, self.bucket.nbytes, k)) >= 0:
            self.table.replace(k, self.table.arrays[k].copy())
            k += 1

    def sum_into(self, out: np.ndarray) -> Sum:
        """The sum for an `Exchange`, to be written at `out`: an address for each of this rank's segments."""
        return Sum(self.table.at, out, self._earlier_at, *self._factors)
