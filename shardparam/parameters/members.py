"""`Members`: the distinct variables of a tuple, with the plans that are kept for them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from shardparam.base.errors import WrongTypeError
from shardparam.comm.group import Details
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.variable import Variable
from shardparam.runtime.world import world
from shardparam.slices.interim import Use

Kept = TypeVar("Kept")


def _by_key(variables: list[Variable]) -> dict[str, Variable]:
    """By name. Unnamed variables after the first get `#1`, `#2` and so on, by position."""
    index: dict[str, Variable] = {}
    unnamed: Counter[str] = Counter()
    for item in variables:
        key = name = item.slice.name
        if not item.slice.is_named:
            key += f"#{unnamed[name]}" if unnamed[name] else ""
            unnamed[name] += 1
        if index.setdefault(key, item) is not item:
            raise ValueError(
                f"two different parameters are named {key!r}; rename one, or list the same object twice to tie them"
            )
    return index


class NameIndex:
    """Finds a variable in constant time, whatever is edited between two searches."""

    def __init__(self, variables: list[Variable]) -> None:
        self._variables, self._by_key, self._is_watching = variables, _by_key(variables), False

    def find(self, key: str) -> Variable | None:
        found = self._by_key.get(key)
        if not (self._is_watching or (found and found.slice.name == key and found.slice.is_named)):
            self._by_key, self._is_watching = _by_key(self._variables), True
            for variable in self._variables:  # only now, since most tuples are never asked for a name that they lack
                variable.slice.watch_name(self)
        return self._by_key.get(key)

    def outdate(self) -> None:
        self._is_watching = False


class Members:
    def __init__(self, items: Iterable[Any]) -> None:
        self.variables: list[Variable] = list({id(item): item for item in items}.values())
        for item in self.variables:
            if not isinstance(item, Variable):
                hint = "sp.from_torch(module)" if type(item).__module__.startswith("torch") else "sp.Parameter(...)"
                raise WrongTypeError(f"a ParameterTuple holds parameters, not {type(item).__name__}; use {hint}")
            if not item.persistable:
                raise WrongTypeError(f"{item.name!r} cannot be in a ParameterTuple; make it with persistable=True")
        self.parameters = [item for item in self.variables if isinstance(item, Parameter)]
        self.world = self.variables[0].slice.world if self.variables else world()
        for item in self.variables:
            if item.slice.world is not self.world:
                raise ValueError(
                    f"{self.variables[0].name!r} and {item.name!r} were made in different worlds; "
                    "keep a ParameterTuple for each, and make them inside the function that each rank runs"
                )
        self.names = NameIndex(self.variables)
        self.edition = object()  # a new one whenever plans are outdated, for those who keep their own
        self._followers = [item.slice.follow for item in self.variables if item.slice.follow]
        self._versions: list[object] = []
        self._kept: dict[Hashable, Any] = {}

    def begin(self, action: str, use: Use) -> None:
        """What every operation on the members' values starts with: refuse it if need be, and drop outdated plans."""
        for follow in self._followers:
            follow()
        if [v.slice.interim or v.slice.version for v in self.variables] != self._versions:
            for variable in self.variables:
                variable.slice.check_use(use, action)
            self.refresh()

    def refresh(self) -> None:
        versions = [v.slice.version for v in self.variables]
        if versions != self._versions:
            self._versions, self._kept, self.edition = versions, {}, object()

    def kept(self, key: Hashable, build: Callable[[], Kept]) -> Kept:
        """What `build` returned, unless `begin` or `refresh` has found a variable changed since."""
        if key not in self._kept:
            self._kept[key] = build()
        return self._kept[key]

    @property
    def by_key(self) -> dict[str, Variable]:
        return self.kept("keys", lambda: _by_key(self.variables))

    @property
    def details(self) -> Details:
        lines = (f"{key!r} {v.slice.declaration}" for key, v in self.by_key.items())
        return self.kept("details", lambda: Details.of(lines))

    def begin_on_values(self, action: str, use: Use) -> None:
        """`begin`, for an operation that needs them all in memory."""
        self.begin(action, use)
        self.kept("in memory", lambda: [v.slice.values(action) is None for v in self.variables])
