"""Optimizer state: lazy clones of the parameters, cut further over their replicas."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from shardparam.base.addresses import address
from shardparam.base.dtypes import FLOATS
from shardparam.comm.plan import Plan
from shardparam.gradients.buckets import Route, route_alone, route_over_replicas
from shardparam.init.initializer import Zero
from shardparam.init.meta import MetaTensor
from shardparam.layout.shares import share_layout
from shardparam.optim import columns as c
from shardparam.parameters.members import Members
from shardparam.parameters.parameter import Parameter
from shardparam.slices.slice import edits

Slots = Callable[[np.dtype], dict[str, np.dtype]]  # for a parameter's dtype, the names and dtypes of its state
COUNTER = MetaTensor(Zero(), (), np.dtype(np.int64))
_COLUMNS = {"velocity": c.FIRST, "moment1": c.FIRST, "window": c.FIRST, "moment2": c.SECOND, "master": c.MASTER}


class State:
    """The state of a tuple's float parameters, made when first asked for. That of the `uncut` is not shared out."""

    def __init__(self, members: Members, slots: Slots, counted: bool, uncut: Container[Parameter] = ()) -> None:
        if not members.parameters:
            raise ValueError("the optimizer was given no parameters")
        keys = {id(v): key for key, v in members.by_key.items()}
        self.parameters = [p for p in members.parameters if p.dtype in FLOATS]
        self.keys = [keys[id(p)] for p in self.parameters]
        self.routes: list[Route] = []
        self._slots, self._counted, self._uncut = slots, counted, uncut
        self._made: dict[int, dict[str, Parameter]] = {}
        self._placements = {p: (p._layout, p._layerwise) for p in self.parameters}
        self._addresses = np.zeros((0, 6), np.int64)
        self._itemsizes = np.zeros((len(self.parameters), 6), np.int64)
        self._located: set[int] = set()
        self._refreshed_at: int | None = None

    def refresh_if_edited(self) -> None:
        """After an edit to any variable: forget addresses, and refuse what has been resharded."""
        if self._refreshed_at == edits.count:
            return
        for p, placement in self._placements.items():
            if (p._layout, p._layerwise) != placement:
                raise RuntimeError(
                    f"{p.name!r} was resharded after its optimizer was made, so the state no longer fits; make a new "
                    "optimizer, and carry the state over with save before resharding and load after"
                )
        self.routes = [route_alone(p) if p in self._uncut else route_over_replicas(p) for p in self.parameters]
        self._addresses, self._located = np.zeros((len(self.parameters), 6), np.int64), set()
        self._refreshed_at = edits.count

    def of(self, i: int) -> dict[str, Parameter]:
        if i not in self._made:
            p = self.parameters[i]
            alone = len(self.routes[i].ranks) == 1
            layout, shape = (p._layout, p.shape) if alone else share_layout(p._placement, p.shape)
            if not shape:  # as where it has replicas, so that a checkpoint fits any rank count
                layout, shape = None, (1,)
            wanted = {slot: (MetaTensor(COUNTER.init, shape, d), layout) for slot, d in self._slots(p.dtype).items()}
            if self._counted:
                wanted["step"] = (COUNTER, None)
            self._made[i] = {}
            for slot, (meta, placed) in wanted.items():
                clone = self._made[i][slot] = p._link(p._twin(f"{slot}.{self.keys[i]}", meta, placed))
                _untrained(clone, p._layerwise)
                self._placements[clone] = (placed, p._layerwise)
        return self._made[i]

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer cannot be copied or pickled; carry its state over with sp.save and sp.load")

    def clones(self, indices: Iterable[int]) -> list[Parameter]:
        self.refresh_if_edited()
        return [clone for i in indices for clone in self.of(i).values()]

    def is_used(self, i: int) -> bool:
        """Whether a parameter is trained now, or has state from earlier."""
        return self.parameters[i].requires_grad or any(clone.is_init for clone in self._made.get(i, {}).values())

    def segments(self, plan: Plan, owners: np.ndarray, origins: Any = 0) -> tuple[np.ndarray, np.ndarray]:
        """The kernels' table for a plan whose tensor `t` starts at element `origins[t]` of parameter `owners[t]`.

        Also returns the address of each tensor's data. The state is materialized.
        """
        for i in set(np.unique(owners).tolist()) - self._located:
            self._locate(i, plan.group.rank)
        origins = np.broadcast_to(origins, owners.shape)
        by_segment = owners[plan.tensors]
        table = (
            self._addresses[by_segment] + self._itemsizes[by_segment] * (origins[plan.tensors] + plan.starts)[:, None]
        )
        table[:, c.COUNT], table[:, c.PARAMETER] = plan.counts, by_segment
        return table, self._addresses[owners, c.DATA] + origins * plan.dtype.itemsize

    def _locate(self, i: int, place: int) -> None:
        """Note where element 0 of the slice lies in each array, as if a share's array covered the whole slice."""
        arrays = {c.DATA: (self.parameters[i].data, 0)}
        for slot, clone in self.of(i).items():
            data = clone._materialize()
            if slot in _COLUMNS:
                arrays[_COLUMNS[slot]] = (data, self.routes[i].edges[place])
        for column, (data, start) in arrays.items():
            self._addresses[i, column], self._itemsizes[i, column] = (
                address(data) - start * data.itemsize,
                data.itemsize,
            )
        self._located.add(i)


def counter(members: Members, name: str) -> Parameter:
    """A lazy count that every rank keeps, in the members' world."""
    return _untrained(members.parameters[0]._twin(name, COUNTER), layerwise=False)


def _untrained(clone: Parameter, layerwise: bool) -> Parameter:
    clone._stop_gradient, clone._named, clone._partial_grad, clone._layerwise = True, True, (), layerwise
    return clone


def count_in(counter: Parameter) -> int:
    return int(counter.data) if counter.is_init else 0
