"""Optimizer state: lazy clones of the parameters, cut over their replicas or each given whole to one rank."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple, NoReturn

import numpy as np

from shardparam.base.dtypes import FLOATS
from shardparam.init.initializer import FromArray, Zero
from shardparam.init.meta import MetaTensor
from shardparam.init.streams import next_stream
from shardparam.layout.placement import Placement
from shardparam.parameters.members import Members
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Interim
from shardparam.slices.slice import Slice

COUNTER = MetaTensor(Zero(), (), np.dtype(np.int64))
Recipes = dict[str, MetaTensor]


def as_vector(recipe: MetaTensor) -> MetaTensor:
    """A scalar's state has one element in one dim, so that it can be cut, and a rank can hold none of it."""
    if recipe.shape:
        return recipe
    init = FromArray(recipe.init.array.reshape(1)) if isinstance(recipe.init, FromArray) else recipe.init
    return MetaTensor(init, (1,), recipe.dtype)


class Need(NamedTuple):
    """The state that one parameter needs."""

    placement: Placement  # the parameter's
    recipes: Recipes
    scalars: Recipes = {}  # noqa: RUF012 (never changed) Every rank keeps these, as it does the count of steps
    is_trained: bool = True

    @property
    def slots(self) -> tuple[tuple[str, np.dtype], ...]:
        """Parameters with equal slots can be updated in one call."""
        return tuple((slot, recipe.dtype) for slot, recipe in self.recipes.items())

    def describe(self) -> str:
        return str({slot: (r.shape, r.dtype.name, r.init.signature) for slot, r in self.recipes.items()})

    @property
    def nbytes(self) -> int:
        return sum(recipe.size * recipe.dtype.itemsize for recipe in self.recipes.values())


def deal_out(needs: list[Need]) -> list[int]:
    """For each need, the rank that holds it whole. The largest go first, each to the rank that has least so far.

    That is one of the ranks that have the parameter, so that a stage's state stays in the stage.
    """
    sizes = [(need.is_trained, need.nbytes, math.prod(need.placement.shape)) for need in needs]
    loads, holders = [(0, 0)] * (needs[0].placement.ranks if needs else 0), [0] * len(needs)
    for i in sorted((i for i, need in enumerate(needs) if need.placement.is_averaged), key=sizes.__getitem__)[::-1]:
        grid = needs[i].placement.grid
        holder = holders[i] = min(grid.along(tuple(range(len(grid.dev_mat))), grid.nearest(0)), key=loads.__getitem__)
        loads[holder] = loads[holder][0] + sizes[i][1], loads[holder][1] + sizes[i][2]
    return holders


def place(need: Need, recipe: MetaTensor, holder: int | None, is_cut: bool = True) -> Placement:
    """Where one array of a parameter's state lies: whole on its `holder`, or else cut like the parameter's shares."""
    of, shape = need.placement, as_vector(recipe).shape
    if holder is not None:
        return of.held_whole(shape, holder)
    shares = of.shares() if is_cut else of.without_gradient_axes()
    return shares if shares.shape else of.for_a_vector(shape)


def bytes_on_fullest_rank(needs: list[Need], whole: bool) -> list[int]:
    if not whole:
        shares = (math.prod(need.placement.shares().largest_slice) for need in needs)
        return [n * sum(recipe.dtype.itemsize for recipe in need.recipes.values()) for n, need in zip(shares, needs)]
    holders, fullest = deal_out(needs), {}
    for part in {need.placement.grid.part for need in needs}:  # each stage has a fullest rank
        loads = [n.nbytes if n.placement.is_averaged and n.placement.grid.part == part else 0 for n in needs]
        fullest[part] = int(np.bincount(holders, loads, 1).argmax())
    return [
        0 if need.placement.is_averaged and holder != fullest[need.placement.grid.part] else need.nbytes
        for need, holder in zip(needs, holders)
    ]


def refuse_copy() -> NoReturn:
    raise TypeError("an optimizer cannot be copied or pickled; carry its state over with sp.save and sp.load")


def float_parameters(members: Members) -> list[Parameter]:
    if not members.parameters:
        raise ValueError("the optimizer was given no parameters")
    return [p for p in members.parameters if p.dtype in FLOATS]


class State:
    """The state of a tuple's float parameters, made when first asked for.

    That of the `uncut` parameters lies on every replica. If `whole`, each parameter's lies on one rank, its holder.
    """

    def __init__(
        self, members: Members, needs: list[Need], counted: bool, whole: bool = False, uncut: Container[int] = ()
    ) -> None:
        keys = {v: key for key, v in members.by_key.items()}
        self.parameters, self.needs = float_parameters(members), needs
        self.keys = [keys[p] for p in self.parameters]
        self.world, self.slices, self.uncut = members.world, [p.slice for p in self.parameters], uncut
        self.holders = deal_out(needs) if whole else None
        self.has_scalars = any(need.scalars for need in needs)
        self._counted, self._model = counted, members.parameters[0]
        self._made: dict[int, dict[str, Parameter]] = {}
        self._recipes: dict[Variable, MetaTensor] = {}  # of all that was made, counters too

    def check_placements(self) -> None:
        for slice, need in zip(self.slices, self.needs):
            now, then = slice.placement, need.placement
            if now is not then and (now.layout, now.layerwise) != (then.layout, then.layerwise):
                raise RuntimeError(
                    f"{slice.name!r} was resharded after its optimizer was made, so the state no longer fits; make a "
                    "new optimizer, and carry the state over with save before resharding and load after"
                )

    def of(self, i: int) -> dict[str, Parameter]:
        """A parameter's state by slot: what its need declares, then its count of steps."""
        if i not in self._made:
            need, holder = self.needs[i], self.holders[i] if self.holders else None
            wanted = {}
            for slot, recipe in need.recipes.items():
                placement = place(need, recipe, holder, i not in self.uncut)
                wanted[slot] = (as_vector(recipe), placement)
            for slot, recipe in (need.scalars | ({"step": COUNTER} if self._counted else {})).items():
                wanted[slot] = (recipe, need.placement.for_a_scalar())
            self._made[i] = {
                slot: self._new(self.parameters[i], f"{slot}.{self.keys[i]}", *how, linked=True)
                for slot, how in wanted.items()
            }
        return self._made[i]

    def begin_using(self, i: int) -> np.ndarray:
        """Brings a parameter's state into memory even on a rank that has none of it. Returns its step count."""
        for clone in self.of(i).values():
            clone.slice.materialize()
        return self.of(i)["step"].slice.materialize()

    def scalars(self, i: int) -> dict[str, np.ndarray]:
        return {slot: self.of(i)[slot].slice.materialize() for slot in self.needs[i].scalars}

    def counter(self, name: str) -> Parameter:
        """A lazy count that every rank keeps."""
        return self._new(self._model, name, COUNTER, Placement((), self.world.size), linked=False)

    def number(self, name: str, value: float | None) -> Parameter:
        """A float for a checkpoint, which is lazy if there is none to store."""
        slice = Slice(name, self.world, (0, name, 0), np.dtype(np.float64), Placement((), self.world.size))
        slice.declare(MetaTensor(Zero(), (), slice.dtype) if value is None else np.array(value), None)
        return _untrained(self._model.with_slice(slice))

    def _new(self, source: Parameter, name: str, recipe: MetaTensor, placement: Placement, linked: bool) -> Parameter:
        slice = Slice(name, source.slice.world, next_stream(name), recipe.dtype, placement, recipe)
        slice.fix("it is optimizer state, which lies where its parameter needs it")
        if linked and self.holders is not None and placement.layout:  # it has no replicas
            slice.mark_synced()
        clone = _untrained(source.with_slice(slice, linked))
        self._recipes[clone] = recipe
        return clone

    def clones(self, indices: Iterable[int]) -> list[Parameter]:
        self.check_placements()
        return [clone for i in indices for clone in self.of(i).values()]

    def has_been_used(self, i: int) -> bool:
        return any(clone.is_init for clone in self._made.get(i, {}).values())

    def restart(self, clones: Container[Variable]) -> None:
        """Give those of them that are in memory their first values again."""
        for clone, recipe in self._recipes.items():
            if clone in clones and clone.is_init:
                clone.set_parameter_data(recipe)

    def tear(self, interim: Interim) -> None:
        for clone in self._recipes:
            clone.slice.set_interim(interim if clone.is_init else None)


def _untrained(clone: Parameter) -> Parameter:
    clone.requires_grad = False
    return clone


def count_in(counter: Parameter) -> int:
    array = counter.slice.array
    return 0 if array is None else array.item()
