"""The survey with which a reduction begins: what each rank has of each gradient, and whether that goes together."""

from typing import Any, NamedTuple

import numpy as np

from shardparam.base.errors import CollectiveError
from shardparam.comm.group import Group
from shardparam.gradients.reduction.stages import Presence, either
from shardparam.gradients.reduction.weighing import Samples
from shardparam.gradients.sparse import SelectedRows
from shardparam.gradients.terms import OWN, Alike, Given, Offer, Record, Term, Terms
from shardparam.slices.slice import Slice

# A byte of these for each gradient. The group's flags are the OR of all its ranks'.
PENDING = 1  # it has an own or a scattered term, which is still to be reduced
DENSE, SPARSE = 2, 4  # it has an array; it has rows that are still to be reduced
REDUCED, UNREDUCED = 8, 16  # it has a reduced term; it has none
FROZEN, THAWED = 32, 64
LATE = 128  # it has not left, as it now is, during the backward pass
_USUAL = bytearray([PENDING | DENSE | UNREDUCED | THAWED | LATE])


def made_in_another_loop(slice: Slice) -> RuntimeError:
    return RuntimeError(
        f"{slice.name!r} got a gradient inside another optimizer's accumulate, which does not weigh it; loop and step "
        "with the same optimizer, step both as sp.optim.Combined([a, b]), or freeze the parameter"
    )


class Survey:
    """One rank's answer. Most offers are one array; the `unusual` ones are listed with their terms."""

    def __init__(self, slices: list[Slice], offers: list[Offer], samples: Samples) -> None:
        self.offers, self.samples = offers, samples
        self.flags, self.fault = _USUAL * len(offers), samples.fault
        self.unusual: dict[int, Terms] = {}
        self.axes: dict[int, int] = {}  # of the scattered terms
        self.alike: set[Alike] = set()
        self._sound = Record(made_in=samples.section)  # the last record that was checked
        if samples.weight == 0 or set(map(type, offers)) != {np.ndarray}:
            for i, offer in enumerate(offers):
                if type(offer) is Terms:
                    self._note(i, slices[i], offer)
                elif samples.weight == 0:
                    self._note(i, slices[i], Terms(Term(offer, OWN._replace(made_in=samples.section))))  # type: ignore[arg-type]

    def _note(self, i: int, slice: Slice, terms: Terms) -> None:
        own, scattered, reduced, is_frozen, early = terms
        weight = self.samples.weight
        flags = (FROZEN if is_frozen else THAWED) | (REDUCED if reduced else UNREDUCED)
        for term in own, scattered, reduced:
            if term and term.record is not self._sound:
                self._check(slice, term.record, is_pending=term is not reduced)
        if scattered:
            self.axes[i] = scattered.record.axis  # type: ignore[assignment]
        elif weight == 0 and slice.placement.is_averaged:
            own, terms = None, terms._replace(own=None)
        for term in own, scattered:
            if term:
                flags |= PENDING | (SPARSE if isinstance(term.values, SelectedRows) else DENSE)
        if reduced and not isinstance(reduced.values, SelectedRows):
            flags |= DENSE
        if scattered and isinstance(scattered.values, SelectedRows) and not own:
            flags &= ~SPARSE  # its rows have been routed
        self.flags[i] = flags if early and early.weight == weight and self.samples.is_mean else flags | LATE
        self.unusual[i] = terms

    def _check(self, slice: Slice, record: Record, is_pending: bool) -> None:
        samples = self.samples
        if is_pending and samples.is_strict and record.made_in is not samples.section:
            self.fault = self.fault or self._made_elsewhere(slice)
        self.alike.update(assumption for assumption in record.assumed if isinstance(assumption, Alike))
        given = {assumption.weight for assumption in record.assumed if isinstance(assumption, Given)}
        if given - {samples.weight}:
            self.fault = self.fault or ValueError(
                f"the gradient of {slice.name!r} was averaged by gathered with weight="
                f"{' and '.join(sorted(map(str, given)))}, but is now reduced with weight={samples.weight}; give the "
                "same weight to both gathered and step. For micro-batches, use opt.accumulate(batches, weight=...), "
                "and give neither one"
            )
        if is_pending:
            self._sound = record

    def _made_elsewhere(self, slice: Slice) -> RuntimeError:
        if not self.samples.passes:
            return made_in_another_loop(slice)
        return RuntimeError(
            f"{slice.name!r} got a gradient after the loop over accumulate, or inside another optimizer's, so its "
            "weight is unknown; make it inside the loop. To scale the mean, use params.scale_grads"
        )


class Findings(NamedTuple):
    """The answers of some ranks. They ride on the call check as a plain tuple, which pickles faster."""

    flags: bytes
    axes: dict[int, int]
    samples: list[tuple[float | None, int]]  # by rank: its weight, and the digest of its passes
    fault: Exception | None
    digest: int  # for `comparison.is_balanced`
    stages: Presence
    alike: tuple[Alike, ...]
    signals: int  # bits of the caller's own


def combine(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    """The `Findings` of two stretches of ranks as one."""
    flags, axes, samples, fault, digest, stages, alike, signals = first
    if flags != second[0]:
        flags = (np.frombuffer(flags, np.uint8) | np.frombuffer(second[0], np.uint8)).tobytes()
    if second[6]:
        alike = tuple(dict.fromkeys(alike + second[6]))
    return (
        flags,
        axes | second[1],
        samples + second[2],
        fault or second[3],
        digest + second[4],
        either(stages, second[5]),
        alike,
        signals | second[7],
    )


def may_be_mixed(flags: bytes) -> bool:
    """Whether the group's flags call for `check_mixed`."""
    return any((flag & REDUCED and flag & UNREDUCED) or (flag & FROZEN and flag & THAWED) for flag in set(flags))


def check_mixed(group: Group, slices: list[Slice], flags: bytes) -> None:
    """Collective over the group: refuses a parameter that only some ranks have frozen, or some replicas reduced."""
    rows = (np.frombuffer(row, np.uint8) for row in group.collect("the comparison of gradients", flags))
    table = dict(zip(group.ranks, rows))
    first = group.ranks[0]
    differing = np.bitwise_or.reduce([row ^ table[first] for row in table.values()]) & (REDUCED | FROZEN)
    for i in np.flatnonzero(differing):
        slice = slices[i]
        for rank in group.ranks:
            for other, flag, what, fix in (
                (first, FROZEN, "is frozen", "set requires_grad"),
                (slice.placement.replicas(rank)[0], REDUCED, "has a reduced gradient", "assign grad or call zero_grad"),
            ):
                if (table[rank][i] ^ table[other][i]) & flag:
                    has, lacks = (rank, other) if table[rank][i] & flag else (other, rank)
                    raise CollectiveError(
                        f"ranks disagree: {slice.name!r} {what} on rank {has} but not on rank {lacks}; "
                        f"{fix} alike on every rank"
                    )
