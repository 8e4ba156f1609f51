"""How much each rank's gradient counts in a mean."""

import math
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.errors import check_number
from shardparam.comm.transport import Section
from shardparam.layout.layout import Layout
from shardparam.slices.slice import Slice


class Samples(NamedTuple):
    """What this rank's gradients are the mean of, as the caller of a reduction knows it."""

    weight: float | None = None  # without one, all ranks count alike
    passes: int = 0  # after a loop, a digest of its weights, which must be equal wherever the weights must
    section: Section | None = None  # in which the gradients are expected to be made
    is_strict: bool = False  # whether one that was made elsewhere is a mistake
    is_mean: bool = True  # else the ranks' gradients are added up, and not divided
    fault: Exception | None = None  # why these gradients must not be used. Every rank raises it


def check_weight(weight: Any) -> float | None:
    return None if weight is None else check_number(weight, "weight, this rank's number of samples,", least=0)


class Factors(NamedTuple):
    """A sum is `sum(weights[j] * rank j's term) / divisor`."""

    weights: np.ndarray  # by rank of the sum's group
    divisor: float


class Weighing(NamedTuple):
    """Among which ranks a gradient is summed, and what decides the `Factors` of that sum."""

    ranks: tuple[int, ...]
    mesh: Layout | None = None  # for the axes below
    partial: tuple[int, ...] = ()  # along which terms are added, and not averaged
    scattered: int | None = None  # along which each term speaks for all ranks
    routed: tuple[int, ...] = ()  # along which each term is the sum of all ranks' means

    @classmethod
    def of(cls, slice: Slice, scattered: int | None = None, is_sparse: bool = False) -> Weighing:
        """Sparse rows travel along the routed axes, so there their ranks are weighed as replicas are."""
        placement, grid = slice.placement, slice.placement.grid
        if scattered is None and not placement.has_special_axes:
            return cls(slice.replicas)
        if is_sparse and placement.routed:
            ranks = grid.along(tuple(sorted(grid.replica_axes + placement.routed_axes)), slice.world.rank)
            return cls(ranks, grid.with_axes(()), placement.partial_axes, scattered)
        return cls(slice.replicas, grid.with_axes(()), placement.partial_axes, scattered, placement.routed_axes)

    @property
    def terms_per_mean(self) -> float:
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

    def factors(self, weights: np.ndarray | None, mean: bool = True) -> Factors:
        """For these `weights` by rank of the world, or for equal ones."""
        count = len(self.ranks)
        if weights is None or count == 1:
            return Factors(np.ones(count), count / self.terms_per_mean if mean else 1.0)
        mine = self.samples(weights)[list(self.ranks)]
        # A power of two brings the largest weight to at most 1, exactly, so that no product overflows.
        mine = np.ldexp(mine, -math.frexp(mine.max())[1])
        return Factors(mine, float(mine.sum()) / self.terms_per_mean or 1.0)
