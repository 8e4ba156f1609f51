"""Making replicas agree, and checking that they do."""

from abc import abstractmethod
from collections import defaultdict

import numpy as np

from shardparam.base import allocation
from shardparam.base.errors import CollectiveError
from shardparam.comm.group import Details
from shardparam.comm.plan import Plan, broadcast_edges
from shardparam.comm.views import move
from shardparam.init.initializer import FromArray, Initializer
from shardparam.layout.boxes import part
from shardparam.parameters.members import Members
from shardparam.parameters.variable import Variable
from shardparam.slices import comparison
from shardparam.slices.interim import Use

# What a rank has of a variable: a recipe, the uncut array, its slice, or a slice that is known to agree.
_RECIPE, _WHOLE, _SLICE, _SYNCED = 1, 2, 4, 8


class Derived(Initializer):
    """Values that follow from other parameters, and may need other ranks."""

    light = False

    @abstractmethod
    def derive(self) -> np.ndarray:
        """Collective over the world: this rank's slice."""


def _state(variable: Variable) -> int:
    variable._refuse_empty()
    variable.slices  # noqa: B018 (refuses a layout that does not fill the world)
    if variable._synced or variable._layerwise:
        return _SYNCED
    return _SLICE if variable.is_init else _WHOLE if isinstance(variable.init_mode, FromArray) else _RECIPE


def initialize(members: Members) -> None:
    """Collective over the world: materialize everything, from rank 0's streams and arrays."""
    members.begin("call init_data")
    world, variables = members.world, members.variables
    states = bytes(map(_state, variables))
    origins = [v._origin for v in variables] if world.size > 1 else []
    first_states, first_origins, anywhere = world.agree(
        "init_data()",
        (states, origins if world.rank == 0 else None, int.from_bytes(states)),
        lambda a, b: (a[0], a[1], a[2] | b[2]),
        members.details,
    )
    seen_states = anywhere.to_bytes(len(variables))
    for name, first, seen in zip(members.by_key, first_states, seen_states):
        if first == _RECIPE and seen & _WHOLE:
            raise CollectiveError(
                f"ranks disagree in init_data(): {name!r} is lazy on rank 0 but an array on another rank; "
                "rank 0's array is the one that counts, so give it there"
            )
    if world.size > 1:
        table = zip(members.by_key, variables, seen_states)
        recipes = [f"{name!r} from {v._meta.init.signature}" for name, v, seen in table if seen == _RECIPE and v._meta]
        world.agree("init_data()'s initializers", details=Details(recipes))
    if first_origins != origins:
        for variable, origin, state in zip(variables, first_origins, states):
            if state != _SYNCED:
                variable._take_origin(*origin)
    _scatter(members, [v for v, first in zip(variables, first_states) if first == _WHOLE])
    derived = []
    for variable in variables:
        if isinstance(recipe := variable.init_mode, Derived):
            derived.append((variable, recipe))
        else:
            variable._materialize()
    _broadcast(_broadcast_plans([v for v, seen in zip(variables, seen_states) if seen & (_WHOLE | _SLICE)]))
    for variable, recipe in derived:
        variable._write(recipe.derive())
    for variable in variables:
        variable._synced = True


def _scatter(members: Members, variables: list[Variable]) -> None:
    """Rank 0 sends each slice of its arrays to the slice's lowest replica."""
    rank, sends, receives = members.world.rank, [], []
    for variable in variables:
        layout, recipe = variable._placement, variable.init_mode
        if rank == 0 and isinstance(recipe, FromArray):
            array = recipe.array.astype(variable.dtype, copy=False)
            sends += [(peer, part(array, layout.slices(variable.shape, peer))) for peer in layout.partners(0)]
        if not variable.is_init:
            variable._adopt(allocation.zeros(variable.slice_shape, variable.dtype))
        if layout.replicas(rank)[0] == rank:
            receives.append((0, variable.data))
    move(members.world, sends, receives)


def _broadcast_plans(variables: list[Variable]) -> list[tuple[Plan, np.ndarray]]:
    by_group = defaultdict(list)
    for variable in variables:
        if len(variable._replicas) > 1:
            by_group[variable._world.among(variable._replicas)].append(variable.data)
    plans = []
    for group, arrays in by_group.items():
        from shardparam.kernels.table import Table

        edges = broadcast_edges([array.nbytes for array in arrays], group.size, 0)
        plans.append((Plan(group, np.dtype(np.uint8), edges, in_cache=False), Table.of(arrays).at))
    return plans


def _broadcast(plans: list[tuple[Plan, np.ndarray]]) -> None:
    for plan, at in plans:
        plan.broadcast(at, 0)


def broadcast(members: Members) -> None:
    """Collective over the world: copy each slice from its lowest replica to the others."""
    members.require_values("broadcast", Use.UPDATE)
    members.world.agree("broadcast()", details=members.details)
    _broadcast(members.cached("broadcast", lambda: _broadcast_plans(members.variables)))


def check(members: Members) -> None:
    """Collective over the world: raise on every rank if replicas differ in any bit."""
    members.require_values("check the replicas of")
    comparison.compare(members.world, members.by_key, "check_replicas()", members.details)
