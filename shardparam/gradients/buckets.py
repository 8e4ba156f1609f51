"""Dense gradients on their way: among whom each is reduced, with which weights, and where it lies."""

import math
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.addresses import address
from shardparam.comm.plan import Plan, Terms
from shardparam.layout.shares import share_edges
from shardparam.parameters.parameter import Parameter


class Route(NamedTuple):
    """Among whom a gradient is reduced, and who adds up which part of it."""

    ranks: tuple[int, ...]
    edges: tuple[int, ...]
    partial: tuple[int, ...] = ()  # axes along which terms are parts of a sum


def route_alone(p: Parameter) -> Route:
    return Route((p._world.rank,), (0, math.prod(p.slice_shape)))


def route_over_replicas(p: Parameter) -> Route:
    if p._layerwise:
        return route_alone(p)
    edges = share_edges(p._placement, p.shape, p._world.rank)
    return Route(p._replicas, edges, p._partial_axes(p._partial_grad, p._layout))


class Weighing(NamedTuple):
    """What decides the weights and the divisor of a sum."""

    ranks: tuple[int, ...]
    dev_mat: tuple[int, ...]
    partial: tuple[int, ...]
    even: bool  # the terms are already weighted

    def factors(self, mean: bool, weights: np.ndarray | None) -> tuple[np.ndarray, float]:
        parts = math.prod(self.dev_mat[axis] for axis in self.partial)
        if weights is None or self.even or len(self.ranks) == 1:
            return np.ones(len(self.ranks)), len(self.ranks) / parts if mean else 1.0
        mine = weights[list(self.ranks)]
        # A power of two brings the largest weight to at most 1, exactly, so that no product overflows.
        mine = np.ldexp(mine, -math.frexp(mine.max())[1])
        return mine, float(mine.sum()) / parts or 1.0


class Bucket:
    """Dense gradients that share a group, a dtype and a weighing. `pending` ones have local parts to be summed."""

    def __init__(self, indices: list[int], plan: Plan, weighing: Weighing, pending: bool, sizes: list[int]) -> None:
        self.indices, self.plan, self.weighing, self.pending = indices, plan, weighing, pending
        self.nbytes = np.array(sizes, np.int64) * plan.dtype.itemsize
        self.prepared: Any = None  # whatever the caller wants to keep with it


class Written:
    """The memory that an operation writes while it still reads gradients."""

    def __init__(self, at: np.ndarray, nbytes: np.ndarray) -> None:
        order = np.argsort(at)
        self._starts = np.append(at[order], np.iinfo(np.int64).max)
        self._stops = np.maximum.accumulate((at + nbytes)[order])

    def meets(self, at: np.ndarray, nbytes: np.ndarray) -> list[int]:
        return (self._starts[self._stops.searchsorted(at, "right")] < at + nbytes).nonzero()[0].tolist()


class DenseSum:
    """A bucket's gradients in one call. It keeps the arrays alive whose addresses it hands out."""

    def __init__(
        self, bucket: Bucket, arrays: list[np.ndarray], earlier: list[np.ndarray | None] | None,
        factors: tuple[np.ndarray, float],
    ) -> None:  # fmt: skip
        from shardparam.kernels.table import Table

        self.bucket, self.arrays, self._earlier, self._factors = bucket, arrays, earlier, factors
        self.at = Table.of(arrays).at
        self._earlier_at = bucket.plan.nowhere
        if earlier:
            present = np.array([array is not None for array in earlier])
            at = Table.of([a if a is not None else b for a, b in zip(earlier, arrays)]).at
            self._earlier_at = bucket.plan.mine(at) * present[bucket.plan.tensors]
        # Whether `at` already holds the result.
        self.complete = not bucket.pending or (bucket.plan.group.size == 1 and not earlier)

    def stay_clear_of(self, written: Written) -> None:
        """Copy the gradients that lie in memory which is about to change, as after `a.grad = b.data`."""
        for k in written.meets(self.at, self.bucket.nbytes):
            self.replace(k, self.arrays[k].copy())

    def replace(self, k: int, array: np.ndarray) -> None:
        self.arrays[k], self.at[k] = array, address(array)

    def terms(self, out: np.ndarray) -> Terms:
        """The sum, to be written at `out`: an address for each of this rank's segments."""
        return Terms(self.bucket.plan.mine(self.at), out, self._earlier_at, *self._factors)
