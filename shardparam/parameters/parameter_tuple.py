"""`ParameterTuple`: a model's parameters, and the collectives that act on all of them."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from shardparam.base.errors import WrongTypeError, check_number
from shardparam.gradients.all_reduce import all_reduce_grads
from shardparam.parameters import replicas
from shardparam.parameters.gathered import gathered
from shardparam.parameters.members import Members
from shardparam.parameters.names import check_prefix
from shardparam.parameters.summary import Summary, summarize
from shardparam.parameters.variable import Variable


class ParameterTuple(tuple[Any, ...]):
    """A tuple of parameters or persistable variables that can also be indexed by name.

    The same object twice, as with tied weights, counts once everywhere.
    """

    _members: Members

    def __new__(cls, iterable: Iterable[Any] = ()) -> Self:
        if isinstance(iterable, str | Mapping) or not isinstance(iterable, Iterable):
            raise WrongTypeError(
                f"expected a list of parameters, not {type(iterable).__name__}; "
                "put a single one in a list, and pass an optimizer's params or a dict's values()"
            )
        self = super().__new__(cls, iterable)
        self._members = Members(self)
        return self

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return type(self)(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)
        if key not in self._members.by_key:
            import difflib

            close = difflib.get_close_matches(key, self._members.by_key, 1)
            raise KeyError(f"no parameter is named {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        return self._members.by_key[key]

    def __contains__(self, item: object) -> bool:
        return item in self._members.by_key if isinstance(item, str) else super().__contains__(item)

    def __add__(self, other: Iterable[Any]) -> Self:
        return type(self)([*self, *other])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(item, memo) for item in self)

    def init_data(self) -> Self:
        """Collective over the world: check the declarations, materialize from rank 0's streams, return the tuple.

        Only values that were already in memory travel, and a second call moves nothing.
        """
        replicas.initialize(self._members)
        return self

    def broadcast(self) -> None:
        """Collective over the world: copy each slice from its lowest replica to the others, in place."""
        replicas.broadcast(self._members)

    def check_replicas(self) -> None:
        """Collective over the world: raise `CollectiveError` on every rank if replicas differ in any bit."""
        replicas.check(self._members)

    def all_reduce_grads(self, mean: bool = True, weight: float | None = None) -> None:
        """Collective over the world: reduce each gradient over its parameter's replicas, and leave it in `grad`.

        `weight` is this rank's number of samples. The result is read-only, in memory that the next call reuses.
        """
        all_reduce_grads(self._members, mean, weight)

    def gathered(self, axis: str, weight: float | None = None) -> AbstractContextManager[None]:
        """Collective over the world: inside the block, `data` (read-only) and `grad` are whole along a mesh axis.

        On exit the gradients are averaged along the axis and added to the slices'.
        """
        return gathered(self._members, axis, weight)

    def clone(self, prefix: str, init: Any = "same") -> Self:
        """Clone each member. Tied members stay tied."""
        check_prefix(prefix, "the ParameterTuple")
        clones: dict[Variable, Variable] = {v: v.clone(prefix, init) for v in self._members.variables}
        return type(self)(clones[v] for v in self)

    def zero_grad(self) -> None:
        """Set each `grad` to `None`."""
        for p in self._members.parameters:
            p.zero_grad()

    def scale_grads(self, factor: float) -> None:
        """Multiply each gradient by `factor`."""
        factor = check_number(factor, "the factor")
        for p in self._members.parameters:
            p._scale_grad(factor)

    def summary(self, optimizer: Any = None) -> Summary:
        """Layouts and bytes per rank, with the state of an optimizer or optimizer class. It allocates nothing."""
        return summarize(self._members, optimizer)


def as_tuple(params: Any) -> ParameterTuple:
    return params if isinstance(params, ParameterTuple) else ParameterTuple(params)
