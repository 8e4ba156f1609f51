"""The check that a weight which several stages hold gets a gradient on all of them, or on none.

An axis has stages if any parameter of the same reduction lies on a part of it. A mean that counted a stage's missing
gradient as zero would shrink the others' in silence.
"""

from collections.abc import Iterable, Sequence

from shardparam.layout.layout import Layout, coordinate, ranks_along
from shardparam.slices.slice import Slice

# By a device matrix, an axis and a coordinate along it: a bit for each slice that has a gradient there.
Presence = dict[tuple[tuple[int, ...], int, int], int]


def either(first: Presence, second: Presence) -> Presence:
    return first | {stage: bits | first.get(stage, 0) for stage, bits in second.items()} if second else first


def _bits(indices: Iterable[int], flags: Sequence[int], mask: int) -> int:
    return sum(1 << i for i in indices if flags[i] & mask)


class Stages:
    """Knows which of some slices are averaged over stages, and checks that each stage has their gradients."""

    def __init__(self, slices: list[Slice]) -> None:
        self._slices = slices
        layouts = {(slice.stands_in_for or slice).placement.layout for slice in slices}
        parts = (layout for layout in layouts if layout and layout.part)
        axes = {(part.dev_mat, axis): part for part in parts for axis, chosen in enumerate(part.part or ()) if chosen}
        self._axes = [(mesh, axis, self._averaged_along(mesh, axis)) for (_, axis), mesh in sorted(axes.items())]

    def _averaged_along(self, mesh: Layout, axis: int) -> dict[int, Sequence[int]]:
        """The slices whose gradients are averaged over several stages, with those stages."""
        found: dict[int, Sequence[int]] = {}
        for i, placement in enumerate((slice.stands_in_for or slice).placement for slice in self._slices):
            grid, stages = placement.grid, range(mesh.dev_mat[axis])
            if grid.dev_mat == mesh.dev_mat:
                is_shared = axis in grid.replica_axes and axis not in placement.partial_axes
                stages = (grid.part and grid.part[axis]) or stages  # type: ignore[assignment]
            else:
                is_shared = set(ranks_along(mesh.dev_mat, (axis,), 0)) <= set(grid.replicas(0))
            if is_shared and len(stages) > 1 and placement.is_averaged:
                found[i] = stages
        return found

    def presence(self, flags: Sequence[int], mask: int) -> Presence:
        """This rank's, where a slice has a gradient if its flag has a bit of the mask."""
        return {
            (mesh.dev_mat, axis, coordinate(mesh.dev_mat, self._slices[0].world.rank)[axis]): _bits(its, flags, mask)
            for mesh, axis, its in self._axes
        }

    def check(self, everyones: Presence) -> None:
        """A stage that had no samples is not in it."""
        for mesh, axis, averaged in self._axes:
            bits = {stage: its for (*which, stage), its in everyones.items() if which == [mesh.dev_mat, axis]}
            for i, stages in averaged.items():
                has = {bool(bits[stage] >> i & 1): stage for stage in stages if stage in bits}
                if len(has) > 1:
                    name = mesh.axis_names[axis] if mesh.axis_names else f"axis{axis}"
                    raise ValueError(
                        f"{self._slices[i].name!r} has a gradient at {name}={has[True]} but none at "
                        f"{name}={has[False]}, so their mean would shrink it; declare partial_grad=({name!r},), which "
                        "adds the stages' gradients, or place it with mesh.at on the stages that use it"
                    )
