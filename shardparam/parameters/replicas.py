"""Making replicas agree."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardparam.base import allocation
from shardparam.base.errors import CollectiveError
from shardparam.base.progress import progress
from shardparam.comm.exchange import Exchange, FromRoot
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan, broadcast_edges
from shardparam.comm.views import move
from shardparam.init.initializer import FromArray, Initializer
from shardparam.init.streams import Stream
from shardparam.layout.boxes import view_of
from shardparam.parameters.members import Members
from shardparam.slices.interim import Use
from shardparam.slices.link import note_written
from shardparam.slices.slice import Slice
lazy from shardparam.kernels.table import Table

# What a rank has of a variable: a recipe, the uncut array, its slice, or a slice that is known to agree.
_RECIPE, _WHOLE, _SLICE, _SYNCED = 1, 2, 4, 8
_BATCH_ELEMENTS = 1 << 20


class Derived(Initializer):
    """Values that follow from other parameters, and may need other ranks."""

    light = False

    @abstractmethod
    def derive(self) -> np.ndarray:
        """Collective over the world: this rank's slice."""


class _Holdings(NamedTuple):
    """What some ranks have of each variable."""

    first: np.ndarray  # on the lowest of them
    anywhere: np.ndarray
    origins: list[tuple[Stream, int | None]] | None  # the lowest rank's
    sources: dict[int, set[str]]  # for values from checkpoints, which saves they are from

    def __or__(self, other: _Holdings) -> _Holdings:
        sources = {i: self.sources.get(i, set()) | saves for i, saves in other.sources.items()}
        return self._replace(anywhere=self.anywhere | other.anywhere, sources=self.sources | sources)


def _state(slice: Slice) -> int:
    slice.refuse_empty()
    slice.box  # noqa: B018 (refuses a layout that does not fill the world)
    if slice.synced or slice.placement.layerwise:
        return _SYNCED
    if slice.array is not None:
        return _SLICE
    return _WHOLE if slice.recipe and isinstance(slice.recipe.init, FromArray) else _RECIPE


def _agree_on_starts(members: Members, slices: list[Slice], states: list[int]) -> _Holdings:
    """Collective over the world: check that the ranks mean the same values, and take rank 0's streams."""
    world, mine = members.world, np.array(states, np.uint8)
    if world.size == 1:
        world.agree("init_data()")
        return _Holdings(mine, mine, None, {})
    origins = [slice.origin for slice in slices]
    saves = (slice.source or (slice.recipe.init.source if slice.recipe else "") for slice in slices)
    sources = {i: {save} for i, save in enumerate(saves) if save and states[i] != _SYNCED}
    holdings = _Holdings(mine, mine, None if world.rank else origins, sources)
    found: _Holdings = world.agree("init_data()", holdings, _Holdings.__or__, members.details)
    keys = list(members.by_key)
    for i in np.flatnonzero((found.first == _RECIPE) & (found.anywhere & _WHOLE > 0)).tolist():
        raise CollectiveError(
            f"ranks disagree in init_data(): {keys[i]!r} is lazy on rank 0 but an array on another rank; "
            "rank 0's array is the one that counts, so give it there"
        )
    for i in (i for i, saves in found.sources.items() if len(saves) > 1):
        raise CollectiveError(
            f"ranks disagree in init_data(): they take {keys[i]!r} from different saves; open the same checkpoint "
            "on every rank. While a job is saving to it use sp.load, whose ranks agree on one save"
        )
    table = zip(keys, slices, found.anywhere.tolist())
    recipes = [f"{key!r} from {s.recipe.init.signature}" for key, s, seen in table if seen == _RECIPE and s.recipe]
    world.agree("init_data()'s initializers", details=Details.of(recipes))
    if found.origins and found.origins != origins:
        for slice, origin, state in zip(slices, found.origins, states):
            if state != _SYNCED:
                slice.take_origin(*origin)
    return found


def initialize(members: Members) -> None:
    """Collective over the world: materialize everything, from rank 0's streams and arrays."""
    members.begin("initialize", Use.READ)
    slices = members.slices
    found = _agree_on_starts(members, slices, list(map(_state, slices)))
    for batch in _in_batches([slices[i] for i in np.flatnonzero(found.first == _WHOLE)]):
        _scatter(members, batch)
    derived = []
    stored = [slice for slice in slices if slice.array is None and slice.recipe and slice.recipe.init.source]
    with progress("loading", sum(math.prod(s.shape) * s.dtype.itemsize for s in stored), members.world.rank) as advance:
        for slice in stored:
            advance(slice.materialize().nbytes)
    for slice in slices:
        if slice.array is None and slice.recipe and isinstance(recipe := slice.recipe.init, Derived):
            derived.append((slice, recipe))
        else:
            slice.materialize()
    in_memory = [slices[i] for i in np.flatnonzero(found.anywhere & (_WHOLE | _SLICE))]
    _broadcast(_broadcast_plans(in_memory))
    note_written(in_memory if members.world.size > 1 else ())
    for slice, recipe in derived:
        slice.write(recipe.derive())
    for slice in slices:
        slice.mark_synced()


def _in_batches(slices: list[Slice]) -> Iterator[list[Slice]]:
    """So that only a few global arrays, which may have to be read from a file, are in memory at once."""
    batch, elements = [], 0
    for slice in slices:
        batch.append(slice)
        elements += math.prod(slice.placement.shape)
        if elements >= _BATCH_ELEMENTS or slice is slices[-1]:
            yield batch
            batch, elements = [], 0


def _scatter(members: Members, slices: list[Slice]) -> None:
    """Rank 0 sends each slice of its arrays to the slice's lowest replica."""
    rank, sends, receives = members.world.rank, [], []
    for slice in slices:
        placement = slice.placement
        if rank == 0 and slice.recipe and isinstance(slice.recipe.init, FromArray):
            array = slice.recipe.init.array.astype(slice.dtype, copy=False)
            sends += [(peer, view_of(array, placement.box(peer))) for peer in placement.sources(0)]
        if slice.array is None:
            slice.adopt(allocation.zeros(slice.shape, slice.dtype))
        if rank in placement.sources(0):
            receives.append((0, slice.values("initialize")))
    move(members.world, sends, receives)


def _broadcast_plans(slices: list[Slice]) -> list[tuple[Plan, Table]]:
    by_group = defaultdict(list)
    for slice in slices:
        if len(slice.replicas) > 1:
            by_group[slice.world.among(slice.replicas)].append(slice.values("broadcast"))
    plans = []
    for group, arrays in by_group.items():
        edges = broadcast_edges([array.nbytes for array in arrays], group.size, 0)
        plans.append((Plan(group, np.dtype(np.uint8), edges, in_cache=False), Table.of(arrays, written=True)))
    return plans


def _broadcast(plans: list[tuple[Plan, Table]]) -> None:
    for plan, table in plans:
        Exchange(plan, FromRoot(0), distribute=table.at).finish()


def broadcast(members: Members) -> None:
    """Collective over the world: copy each slice from its lowest replica to the others."""
    members.begin_on_values("broadcast", Use.UPDATE)
    members.world.agree("broadcast()", details=members.details)
    _broadcast(members.kept("broadcast", lambda: _broadcast_plans(members.slices)))
    if members.links:
        note_written(members.slices)
