"""Dense gradients on their way: among whom each is summed, with which weights, and where it lies."""

import math
from typing import NamedTuple

import numpy as np

from shardparam.comm.exchange import Sum
from shardparam.comm.plan import Plan
from shardparam.kernels.table import Expected, Table, Written
from shardparam.layout.layout import Layout
from shardparam.slices.slice import Slice


class Weighing(NamedTuple):
    """What decides the weights and the divisor of a sum."""

    ranks: tuple[int, ...]
    mesh: Layout | None = None  # for the axes below
    partial: tuple[int, ...] = ()  # along which terms are parts of a sum
    scattered: int | None = None  # along which each term speaks for all ranks
    routed: tuple[int, ...] = ()  # along which each term is the sum of all ranks' means

    @classmethod
    def of(cls, slice: Slice, scattered: int | None = None, is_sparse: bool = False) -> "Weighing":
        """Sparse rows travel along the routed axes, so there their ranks are weighed as replicas are."""
        placement, grid = slice.placement, slice.placement.grid
        if scattered is None and (placement.layerwise or not (placement.partial or placement.routed)):
            return cls(slice.replicas)
        if is_sparse and placement.routed:
            ranks = grid.along(tuple(sorted(grid.replica_axes + placement.routed_axes)), slice.world.rank)
            return cls(ranks, grid.with_axes(()), placement.partial_axes, scattered)
        return cls(slice.replicas, grid.with_axes(()), placement.partial_axes, scattered, placement.routed_axes)

    @property
    def parts(self) -> float:
        """How many ranks' terms make one rank's mean."""
        return self.mesh.count(self.partial) / self.mesh.count(self.routed) if self.mesh else 1

    def differ_along(self, axes: tuple[int, ...], by_rank: np.ndarray) -> bool:
        """Whether the ranks that hold the gradient have different numbers along these axes."""
        if not (axes and self.mesh):
            return False
        grid = by_rank.reshape(self.mesh.dev_mat)
        for axis, chosen in enumerate(self.mesh.part or ()):
            grid = grid.take(chosen, axis) if chosen else grid
        return bool((grid.max(axes) != grid.min(axes)).any())

    def samples(self, weights: np.ndarray) -> np.ndarray:
        """By rank of the world, how many samples its term is the mean of."""
        if self.scattered is None or self.mesh is None:
            return weights
        grid = weights.reshape(self.mesh.dev_mat)
        return np.broadcast_to(grid.sum(self.scattered, keepdims=True), grid.shape).ravel()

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
        self.is_the_sum = not bucket.pending or (bucket.plan.group.size == 1 and not earlier and factors[1] == 1)

    def stay_clear_of(self, written: Written) -> None:
        """Copy the terms that lie in memory which is about to change, as after `a.grad = b.data`."""
        k = 0
        while (k := written.first_overlap(self.table.at, self.bucket.nbytes, k)) >= 0:
            self.table.replace(k, self.table.arrays[k].copy())
            k += 1

    def sum_into(self, out: np.ndarray) -> Sum:
        """The sum for an `Exchange`, to be written at `out`: an address for each of this rank's segments."""
        return Sum(self.table.at, out, self._earlier_at, *self._factors)
