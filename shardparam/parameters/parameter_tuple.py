"""`ParameterTuple`: a model's parameters, and the collectives that act on all of them."""

import copy
import fnmatch
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self
lazy import difflib

from shardparam.base.errors import WrongTypeError, check_flag, check_number
from shardparam.gradients.accumulation.accumulator import forget_loops, samples_of
from shardparam.parameters import replicas
from shardparam.parameters.members import Members, not_a_parameter
from shardparam.parameters.names import check_prefix
from shardparam.parameters.summary import Summary, summarize
from shardparam.parameters.variable import Variable
from shardparam.slices import comparison
from shardparam.slices.interim import Use
lazy from shardparam.gradients.reduction.all_reduce import AllReduce
lazy from shardparam.parameters.gathered import gathered


class ParameterTuple(tuple[Any, ...]):
    """A tuple of parameters or persistable variables that can also be indexed by name.

    The same object twice, as with tied weights, counts once everywhere.

    Args:
        iterable: the parameters. Their names must differ.
    """

    members: Members

    def __new__(cls, iterable: Iterable[Any] = ()) -> Self:
        if isinstance(iterable, str | Mapping) or not isinstance(iterable, Iterable):
            advice = "put a single one in a list, and pass an optimizer's params or a dict's values()"
            raise not_a_parameter(iterable, "expected a list of parameters", advice)
        self = super().__new__(cls, iterable)
        self.members = Members(self)
        return self

    @classmethod
    def of_several_models(cls, parameters: Iterable[Any]) -> Self:
        """One whose members may have equal names, of which the later ones are told apart by `#1`, `#2` and so on."""
        self = super().__new__(cls, parameters)
        self.members = Members(self, may_share_names=True)
        return self

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return type(self)(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)
        if (found := self.members.find(key)) is None:
            close = difflib.get_close_matches(key, self.members.by_key, 1)
            raise KeyError(f"no parameter is named {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        return found

    def __contains__(self, item: object) -> bool:
        return item in self.members.by_key if isinstance(item, str) else super().__contains__(item)

    def __add__(self, other: Iterable[Any]) -> Self:
        return type(self)([*self, *other])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(item, memo) for item in self)

    def select(self, which: str | Callable[[Any], Any]) -> Self:
        """The members whose names match a pattern such as `"*.bias"`, or for which a function of the member is true."""
        if isinstance(which, str):
            return type(self)(v for key, v in self.members.by_key.items() if fnmatch.fnmatchcase(key, which))
        if not callable(which):
            raise WrongTypeError(f"select takes a pattern of names or a function of a parameter, not {which!r}")
        return type(self)(filter(which, self.members.variables))

    def init_data(self) -> Self:
        """Collective over the world: check the declarations, materialize from rank 0's streams, return the tuple.

        Only values that were already in memory travel, and a second call moves nothing.
        """
        with self.members.world.operation:
            replicas.initialize(self.members)
        return self

    def broadcast(self) -> None:
        """Collective over the world: copy each slice from its lowest replica to the others, in place."""
        with self.members.world.operation:
            replicas.broadcast(self.members)

    def check_replicas(self) -> None:
        """Collective over the world: raise `CollectiveError` on every rank if replicas differ in any bit."""
        members = self.members
        with members.world.operation:
            members.begin_on_values("check the replicas of", Use.READ)
            comparison.compare(members.world, members.slices, "check_replicas()", members.details)

    def all_reduce_grads(self, mean: bool = True, weight: float | None = None) -> None:
        """Collective over the world: reduce each gradient over its parameter's replicas, and leave it in `grad`.

        `weight` is this rank's number of samples. The result is read-only, in memory that the next call reuses.
        """
        members, mean = self.members, check_flag(mean, "all_reduce_grads' mean")
        if not mean and weight is not None:
            raise ValueError("a weight gives a weighted mean; leave out either weight or mean=False")
        with members.world.operation:
            members.begin("reduce the gradient of", Use.READ)
            gradients = members.kept("gradients", lambda: [p.gradient for p in members.parameters])
            samples = samples_of(gradients, members.world.transport.section, weight, mean)
            members.before_reduction(samples.weight, is_whole=True)
            members.kept("all_reduce", lambda: AllReduce(members.world, gradients, members.details)).run(samples)

    def gathered(self, axis: str, weight: float | None = None) -> AbstractContextManager[None]:
        """Collective over the world: inside the block, `data` (read-only) and `grad` are whole along a mesh axis.

        On exit the gradients are averaged along the axis and added to the slices'.
        """
        return gathered(self.members, axis, weight)

    def clone(self, prefix: str, init: Any = "same") -> Self:
        """Clone each member. Tied members stay tied."""
        check_prefix(prefix, "the ParameterTuple")
        clones: dict[Variable, Variable] = {v: v.clone(prefix, init) for v in self.members.variables}
        return type(self)(clones[v] for v in self)

    def zero_grad(self) -> None:
        """Set each `grad` to `None`."""
        gradients = [p.gradient for p in self.members.parameters]
        for gradient in gradients:
            gradient.clear()
        forget_loops(gradients)

    def scale_grads(self, factor: float) -> None:
        """Multiply each gradient by `factor`."""
        factor = check_number(factor, "the factor")
        for p in self.members.parameters:
            p.gradient.scale(factor)

    def summary(self, optimizer: Any = None) -> Summary:
        """Layouts and bytes per rank, with the state of an optimizer or optimizer class. It allocates nothing."""
        return summarize(self.members, optimizer)


def as_tuple(params: Any) -> ParameterTuple:
    return params if isinstance(params, ParameterTuple) else ParameterTuple(params)
