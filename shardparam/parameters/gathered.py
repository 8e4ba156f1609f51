"""`gathered`: fully sharded training, in which parameters are whole along an axis only while they are used."""

import contextlib
from collections.abc import Iterator

from shardparam.base.dtypes import read_only
from shardparam.gradients.gradient import Gradient
from shardparam.gradients.reduction.weighing import check_weight
from shardparam.gradients.sharding.prefetch import Fetcher
from shardparam.gradients.sharding.reduce_scatter import Gathering
from shardparam.gradients.terms import Given
from shardparam.parameters.members import Members
from shardparam.parameters.parameter import Parameter
from shardparam.slices.interim import GATHERED, Use


@contextlib.contextmanager
def gathered(members: Members, axis: str, weight: float | None) -> Iterator[None]:
    """Collective over the world, on entry and on exit: swaps the members' slices and gradients for stand-ins."""
    weight, world = check_weight(weight), members.world
    for slice in members.slices:
        if slice.interim is GATHERED:
            raise RuntimeError(f"{slice.name!r} is already inside a `gathered` block; blocks may not share a parameter")
    members.begin_on_values("gather", Use.READ)
    before = {v: (v.slice, v.slice.interim) for v in members.variables if v.slice.placement.is_averaged}
    outer = {v: v.gradient for v in before if isinstance(v, Parameter)}
    slices, details = [slice for slice, _ in before.values()], members.details
    plan = members.kept(("gathered", axis), lambda: Gathering(world, slices, [*outer.values()], axis, details, True))
    fetcher = members.kept(("fetcher", axis), lambda: Fetcher(plan.group, plan.split, details))
    if loop := plan.running_loop():
        if weight not in (None, loop.pass_weight):
            loop.spoil(ValueError("inside accumulate, gathered takes the micro-batch's weight; leave out weight="))
        weight = loop.pass_weight
    try:
        with world.operation:
            call = f"gathered({axis!r})" if weight is None else f"gathered({axis!r}) with a weight"
            for inside, whole in zip(plan.split.values(), fetcher.fetch(world, call, details)):
                inside.show(read_only(whole))
            for v, (slice, _) in before.items():
                v.show(plan.stand_ins[slice])
                slice.set_interim(GATHERED)
            for p, gradient in outer.items():
                p.use_gradient(Gradient(p.slice, gradient.is_frozen))
        yield
        with world.operation:
            made = [None if p.gradient.is_ignored else p.gradient.total() for p in outer]
            assumed = frozenset([] if loop else [Given(weight)])
            plan.reduce_scatter(made, f"the end of gathered({axis!r})", weight, assumed)
    finally:
        for p, gradient in outer.items():
            if p.gradient.is_frozen != gradient.is_frozen:
                gradient.freeze(p.gradient.is_frozen)
            p.use_gradient(gradient)
        for v, (slice, interim) in before.items():
            v.show(slice)
            slice.set_interim(interim)
        for inside in plan.split.values():
            inside.show(None)
        fetcher.drop()
