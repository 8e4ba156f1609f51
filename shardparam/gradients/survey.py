"""What each rank has of each gradient, and the ranks' agreement on that."""

from typing import Any, NamedTuple

import numpy as np

from shardparam.base.errors import CollectiveError
from shardparam.comm.group import Group
from shardparam.gradients.gradient import Gradient, Parts
from shardparam.gradients.samples import Samples
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.stages import Presence, either
from shardparam.slices.slice import Slice

# A byte of these for each gradient. The world's flags are the OR of all ranks'.
PENDING, DENSE, REDUCED, UNREDUCED, FROZEN = 1, 2, 4, 8, 16
LATE = 32  # it has not left, as it now is, during the backward pass
SPARSE = 64  # it has rows that are still to be reduced
_USUAL = bytearray([PENDING | DENSE | UNREDUCED | LATE])


class Survey:
    """One rank's gradients. Most are one local array; the `unusual` ones are listed with their parts."""

    def __init__(self, gradients: list[Gradient], samples: Samples) -> None:
        self.offers: list[Any] = [gradient.offer() for gradient in gradients]
        self.flags, self.fault = _USUAL * len(gradients), samples.fault
        self.unusual: dict[int, Parts] = {}
        self.axes: dict[int, int] = {}  # of the scattered ones
        if samples.weight == 0 or set(map(type, self.offers)) != {np.ndarray}:
            for i, offer in enumerate(self.offers):
                if offer is None:
                    self.flags[i], self.unusual[i] = FROZEN, Parts()
                elif type(offer) is Parts or samples.weight == 0:
                    self._note(i, gradients[i].slice, offer if type(offer) is Parts else Parts(offer), samples.weight)
        for i, gradient in enumerate(gradients) if samples.have_left else ():
            if gradient in samples.have_left:
                self.flags[i] &= ~LATE

    def _note(self, i: int, slice: Slice, parts: Parts, count: float | None) -> None:
        if parts.mark and parts.mark.weights - {count}:
            given = " and ".join(sorted(map(str, parts.mark.weights)))
            self.fault = self.fault or ValueError(
                f"the gradient of {slice.name!r} was averaged by gathered with weight={given}, but is now reduced "
                f"with weight={count}; give the same weight to both gathered and step. For micro-batches, use "
                "opt.accumulate(batches, weight=...), and give neither one"
            )
        if parts.mark and parts.mark.axis is not None:
            self.axes[i] = parts.mark.axis
        elif count == 0 and not slice.placement.layerwise:
            parts = parts._replace(local=None)
        pending = parts.local is not None or parts.scattered is not None
        dense = any(isinstance(part, np.ndarray) for part in parts[:3])
        self.flags[i] = PENDING * pending | DENSE * dense | (UNREDUCED if parts.reduced is None else REDUCED) | LATE
        self.flags[i] |= SPARSE * isinstance(parts.local, SelectedRows)
        self.unusual[i] = parts


class Findings(NamedTuple):
    """What some ranks have, which travels on the call check. It travels as a plain tuple, which pickles faster."""

    flags: bytes
    axes: dict[int, int]
    samples: list[tuple[float | None, int]]  # by rank: its count, and the digest of its passes
    fault: Exception | None
    digest: int  # for `comparison.is_balanced`
    stages: Presence


def combine(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    flags, axes, samples, fault, digest, stages = first
    if flags != second[0]:
        flags = (np.frombuffer(flags, np.uint8) | np.frombuffer(second[0], np.uint8)).tobytes()
    return (
        flags,
        axes | second[1],
        samples + second[2],
        fault or second[3],
        digest + second[4],
        either(stages, second[5]),
    )


def may_be_mixed(world_flags: bytes) -> bool:
    return any((flag & REDUCED and flag & UNREDUCED) or (flag & FROZEN and flag != FROZEN) for flag in set(world_flags))


def check_mixed(world: Group, slices: list[Slice], flags: bytes) -> None:
    """Collective over the world: refuse a parameter that is frozen on some ranks, or reduced on some replicas, only."""
    table = np.array([list(row) for row in world.collect("the comparison of gradients", flags)])
    for i in np.flatnonzero(((table ^ table[0]) & (REDUCED | FROZEN)).any(axis=0)):
        slice, column = slices[i], table[:, i]
        for rank in range(world.size):
            for other, flag, what, fix in (
                (0, FROZEN, "is frozen", "set requires_grad"),
                (slice.placement.replicas(rank)[0], REDUCED, "has a reduced gradient", "assign grad or call zero_grad"),
            ):
                if (column[rank] ^ column[other]) & flag:
                    has, lacks = (rank, other) if column[rank] & flag else (other, rank)
                    raise CollectiveError(
                        f"ranks disagree: {slice.name!r} {what} on rank {has} but not on rank {lacks}; "
                        f"{fix} alike on every rank"
                    )
