"""The memory that a training step takes and the bytes that it sends, on the rank that needs the most, by arithmetic."""

import math
from collections import Counter, defaultdict

from shardparam.base.dtypes import FLOATS
from shardparam.layout.layout import Layout
from shardparam.layout.placement import Placement
from shardparam.parameters.variable import Variable


class _Costs:
    """Adds up those of the parameters that one rank holds."""

    def __init__(self) -> None:
        self.sent = 0.0
        self._held = 0.0
        self._weights, self._gradients = Counter[int](), Counter[int]()  # by unit, while it is whole
        self._kept: set[int] = set()

    def add(self, v: Variable, placement: Placement, state_bytes: int) -> None:
        data, copies = math.prod(placement.largest_slice) * v.dtype.itemsize, placement.grid.copies
        gradient = data if v.requires_grad and v.dtype in FLOATS else 0
        self._held += data + gradient + state_bytes
        if placement.is_averaged:
            self.sent += 2 * gradient * (copies - 1) / copies  # the gradient's shares go out, and the new values
        if (residence := getattr(v, "residence", None)) is None:
            return
        self._held += gradient / copies if copies > 1 else 0  # the share of the mean, for a clip
        if residence.axis:
            ranks = placement.grid.count(placement.grid.axes_named([residence.axis]))
            self.sent += (residence.fetches * data + gradient) * (ranks - 1)
            self._weights[residence.unit] += data * ranks
            self._gradients[residence.unit] += gradient * ranks
            self._kept |= {residence.unit} if residence.is_kept else set()

    @property
    def peak(self) -> float:
        """Beside the units that are kept, one runs its backward while the next is fetched."""
        passing = sorted(size for unit, size in self._weights.items() if unit not in self._kept)[-2:]
        kept = sum(self._weights[unit] for unit in self._kept)
        return self._held + kept + sum(passing) + sum(sorted(self._gradients.values())[-2:])


def step_costs(placements: dict[Variable, Placement], state: dict[Variable, int], ranks: int) -> tuple[int, int]:
    """The peak, and what is sent. Ranks that lie in the same parts of the mesh have the same."""
    by_part: dict[Layout | None, list[Variable]] = defaultdict(list)
    for v, (_, _, layout, *_) in placements.items():
        by_part[layout.with_axes(()) if layout and layout.part else None].append(v)
    considered = range(ranks if any(by_part) else 1)
    found = []
    for parts in {tuple(part for part in by_part if part is None or part.holds(rank)) for rank in considered}:
        found.append(costs := _Costs())
        for v in (v for part in parts for v in by_part[part]):
            costs.add(v, placements[v], state.get(v, 0))
    return round(max(costs.peak for costs in found)), round(max(costs.sent for costs in found))
