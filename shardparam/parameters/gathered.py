"""`gathered`: fully sharded training, in which parameters are whole along an axis only while they are used."""

import contextlib
from collections.abc import Iterator

from shardparam.base.dtypes import read_only
from shardparam.gradients.array_gradient import ArrayGradient
from shardparam.gradients.fetching import Fetcher
from shardparam.gradients.gathering import Gathering
from shardparam.gradients.gradient import Mark
from shardparam.gradients.samples import check_weight
from shardparam.parameters.members import Members
from shardparam.parameters.parameter import Parameter
from shardparam.slices.interim import GATHERED, Use


@contextlib.contextmanager
def gathered(members: Members, axis: str, weight: float | None) -> Iterator[None]:
    """Collective over the world, on entry and on exit."""
    weight, world = check_weight(weight), members.world
    for slice in members.slices:
        if slice.interim is GATHERED:
            raise RuntimeError(f"{slice.name!r} is already inside a `gathered` block; blocks may not share a parameter")
    members.begin_on_values("gather", Use.READ)
    before = {v: (v.slice, v.slice.interim) for v in members.variables if not v.slice.placement.layerwise}
    outer = {v: v.gradient for v in before if isinstance(v, Parameter)}
    slices = [slice for slice, _ in before.values()]
    plan = members.kept(("gathered", axis), lambda: Gathering(world, slices, [*outer.values()], axis, members.details))
    fetcher = members.kept(("fetcher", axis), lambda: Fetcher(plan.group, plan.split, plan.details))
    if loop := plan.running_loop():
        if weight not in (None, loop.pass_weight):
            loop.spoil(ValueError("inside accumulate, gathered takes the micro-batch's weight; leave out weight="))
        weight = loop.pass_weight
    try:
        with world.operation:
            wholes = fetcher.fetch(world, f"gathered({axis!r}){' with a weight' * (weight is not None)}", plan.details)
            for inside, whole in zip(plan.split.values(), wholes):
                inside.array = read_only(whole)
            for v, (slice, _) in before.items():
                v.slice = plan.stand_ins[slice]
                slice.set_interim(GATHERED)
            for p, gradient in outer.items():
                p.gradient = ArrayGradient(p.slice)
                p.gradient.frozen = gradient.frozen
        yield
        with world.operation:
            mark = None if loop else Mark(None, frozenset([weight]))
            plan.average([p.gradient for p in outer], f"the end of gathered({axis!r})", weight, mark)
    finally:
        for p, gradient in outer.items():
            if p.gradient.frozen != gradient.frozen:
                gradient.frozen = p.gradient.frozen
            p.gradient = gradient
        for v, (slice, interim) in before.items():
            v.slice = slice
            slice.set_interim(interim)
        for inside in plan.split.values():
            inside.array = None
        fetcher.drop()
