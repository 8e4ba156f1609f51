"""`Members`: the distinct variables of a tuple, with the plans that are cached for them."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from shardparam.base.errors import WrongTypeError
from shardparam.comm.group import Details
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.variable import Variable
from shardparam.runtime.world import world
from shardparam.slices.interim import Use
from shardparam.slices.slice import edits

Cached = TypeVar("Cached")


class Members:
    def __init__(self, items: Iterable[Any]) -> None:
        self.variables: list[Variable] = list({id(item): item for item in items}.values())
        for item in self.variables:
            if not isinstance(item, Variable):
                raise WrongTypeError(
                    f"a ParameterTuple holds parameters, not {type(item).__name__}; use sp.Parameter(...)"
                )
            if not item.persistable:
                raise WrongTypeError(f"{item.name!r} cannot be in a ParameterTuple; make it with persistable=True")
        self.parameters = [item for item in self.variables if isinstance(item, Parameter)]
        self.world = self.variables[0]._world if self.variables else world()
        for item in self.variables:
            if item._world is not self.world:
                raise ValueError(
                    f"{self.variables[0].name!r} and {item.name!r} were made in different worlds; "
                    "keep a ParameterTuple for each, and make them inside the function that each rank runs"
                )
        self._followers = [item for item in self.variables if type(item)._follow is not Variable._follow]
        self._cache: dict[Any, Any] = {}
        self._edits = edits.count
        self.by_key  # noqa: B018 (refuses equal names)

    def cached(self, key: Any, build: Callable[[], Cached]) -> Cached:
        """What `build` returned, unless a variable has been edited since."""
        if self._edits != edits.count:
            self._cache, self._edits = {}, edits.count
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    @property
    def by_key(self) -> dict[str, Variable]:
        """By name. Unnamed variables after the first get `#1`, `#2` and so on, by position."""
        return self.cached("keys", self._index)

    def _index(self) -> dict[str, Variable]:
        index: dict[str, Variable] = {}
        unnamed: Counter[str] = Counter()
        for item in self.variables:
            key = item._name
            if not item._named:
                key += f"#{unnamed[key]}" if unnamed[key] else ""
                unnamed[item._name] += 1
            if index.setdefault(key, item) is not item:
                raise ValueError(
                    f"two different parameters are named {key!r}; rename one, or list the same object twice to tie them"
                )
        return index

    @property
    def details(self) -> Details:
        return self.cached("details", lambda: Details(f"{key!r} {v._declaration()}" for key, v in self.by_key.items()))

    def begin(self, action: str, use: Use = Use.READ) -> None:
        """What every operation on the members' values starts with."""
        for variable in self.variables:
            variable._check_use(use, action)
        for variable in self._followers:
            variable._follow()

    def require_values(self, action: str, use: Use = Use.READ) -> None:
        self.begin(action, use)
        self.cached("initialized", lambda: [v._array(action) is None for v in self.variables])
