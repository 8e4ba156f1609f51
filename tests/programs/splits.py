"""The ways in which a program's module is split over the ranks."""

import math
from dataclasses import dataclass

from torch import nn

import shardparam as sp

REPLICATED, SHARDED, HYBRID, TENSOR_PARALLEL, BOTH = "replicated", "sharded", "hybrid", "tensor_parallel", "both"
KINDS = frozenset({REPLICATED, SHARDED, HYBRID, TENSOR_PARALLEL, BOTH})
WITH_SHARDING = frozenset({SHARDED, HYBRID, BOTH})
WITH_TENSOR_PARALLELISM = frozenset({TENSOR_PARALLEL, BOTH})

# The axes of each kind's mesh. `copies` is data-parallel too, but nothing is sharded along it.
_AXES = {
    REPLICATED: ("dp",),
    SHARDED: ("dp",),
    HYBRID: ("copies", "dp"),
    TENSOR_PARALLEL: ("dp", "tp"),
    BOTH: ("dp", "tp"),
}


@dataclass(frozen=True)
class Split:
    """A mesh, and the options of `sp.from_torch`. A replica is the ranks that have the same samples."""

    kind: str
    sizes: dict[str, int]
    regather: bool
    has_small_units: bool

    @classmethod
    def draw(cls, kind, ranks, rng):
        """Each axis has several ranks, if there are enough for that."""
        *outer_axes, inner_axis = _AXES[kind]
        divisors = [size for size in range(2, ranks) if ranks % size == 0] or [1]
        sizes = {axis: int(rng.choice(divisors)) for axis in outer_axes}
        sizes[inner_axis] = ranks // math.prod(sizes.values())
        if rng.random() < 0.3:
            sizes = dict(reversed(sizes.items()))
        return cls(kind, sizes, regather=bool(rng.random() < 0.6), has_small_units=bool(rng.random() < 0.25))

    @property
    def replica_count(self):
        return self.sizes.get("copies", 1) * self.sizes["dp"]

    def copy_of(self, replica):
        """A replica's place along `copies`."""
        return replica // self.sizes["dp"]

    @property
    def data_axes(self):
        return ("copies", "dp") if self.kind == HYBRID else ("dp",)

    def options(self, plan):
        """For `sp.from_torch`, but for the mesh."""
        options = {}
        if self.kind in WITH_SHARDING:
            options |= {"shard": "dp", "regather": self.regather}
            if self.has_small_units:
                options["units"] = [nn.Linear]
        if self.kind in WITH_TENSOR_PARALLELISM:
            options |= {"tensor_parallel": "tp", "plan": plan}
        return options

    def mesh(self):
        return sp.Mesh(**self.sizes)

    def __str__(self):
        options = {name: value for name, value in self.options(None).items() if name != "plan"}
        return f"{self.kind} on the mesh {self.sizes} with {options}"
