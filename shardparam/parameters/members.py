"""`Members`: the distinct variables of a tuple, with the plans that are kept for them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from shardparam.base.errors import WrongTypeError
from shardparam.comm.group import Details
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.variable import Variable
from shardparam.runtime.world import world
from shardparam.slices.interim import Use
from shardparam.slices.slice import Changes


def _by_key(variables: list[Variable], may_share_names: bool) -> dict[str, Variable]:
    """By name. Unnamed variables after the first get `#1`, `#2` and so on, by position."""
    index: dict[str, Variable] = {}
    unnamed: Counter[str] = Counter()
    for item in variables:
        key = name = item.slice.name
        if may_share_names or not item.slice.is_named:
            key += f"#{unnamed[name]}" if unnamed[name] else ""
            unnamed[name] += 1
        if index.setdefault(key, item) is not item:
            raise ValueError(
                f"two different parameters are named {key!r}; rename one, or list the same object twice to tie them"
            )
    return index


def not_a_parameter(value: Any, expected: str, advice: str) -> WrongTypeError:
    """The error, which has other advice for PyTorch's habits."""
    kind = type(value).__name__
    if theirs := [cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith("torch.")]:
        kind, advice = f"PyTorch's {theirs[0]}", "pass what sp.from_torch(module) returns, or an optimizer's params"
    elif isinstance(value, dict) and "params" in value:
        advice = "for groups, use sp.optim.Combined, or AdamW's apply_decay_param_fun"
    return WrongTypeError(f"{expected}, not {kind}; {advice}")


class Members:
    """The distinct variables of a tuple. It keeps plans for them until one is moved or renamed."""

    def __init__(self, items: Iterable[Any], may_share_names: bool = False) -> None:
        self.changes, self._may_share_names = Changes(), may_share_names
        self.variables: list[Variable] = list({id(item): item for item in items}.values())
        for item in self.variables:
            if not isinstance(item, Variable):
                raise not_a_parameter(item, "a ParameterTuple holds parameters", "use sp.Parameter(...)")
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
        self.slices = [item.slice.stands_in_for or item.slice for item in self.variables]
        for slice in self.slices:
            slice.report_to(self.changes)
        self.links = list({slice.link: None for slice in self.slices if slice.link})
        self._by_key, self._names = _by_key(self.variables, self._may_share_names), 0
        self._kept: dict[Hashable, Any] = {}
        self._places, self._interims = 0, -1  # the counts of changes at which the plans, and no interim, were found

    def __del__(self) -> None:
        self.changes.close()

    def begin(self, action: str, use: Use) -> None:
        """What every operation on the members' values starts with: `check`, and a wait for those on their way."""
        self.check(action, use)
        for link in self.links:
            link.await_values()

    def check(self, action: str, use: Use) -> None:
        """Catches up with PyTorch, and refuses an operation that the members' state does not allow."""
        for link in self.links:
            link.follow_model()
        if self._interims != self.changes.interims:
            unsettled = [slice for slice in self.slices if slice.interim]
            for slice in unsettled:
                slice.check_use(use, action)
            self._interims = -1 if unsettled else self.changes.interims

    def before_reduction(self, weight: float | None, is_whole: bool = False) -> None:
        """Collective over the world: lets the members' models finish what the program has begun with the gradients."""
        if self.links:
            self.links[0].before_reduction(self.links, weight, is_whole)

    def kept[Kept](self, key: Hashable, build: Callable[[], Kept]) -> Kept:
        """What `build` returned, unless a member's placement, memory or name has changed since."""
        if self._places != self.changes.places:
            self._places, self._kept = self.changes.places, {}
        if key not in self._kept:
            self._kept[key] = build()
        return self._kept[key]

    @property
    def by_key(self) -> dict[str, Variable]:
        if self._names != self.changes.names:
            self._by_key, self._names = _by_key(self.variables, self._may_share_names), self.changes.names
        return self._by_key

    def find(self, key: str) -> Variable | None:
        """Renaming one member after another, each found by its name, makes no new index."""
        found = self._by_key.get(key)
        if found and found.slice.is_named and found.slice.name == key:
            return found
        return self.by_key.get(key) or (self.kept("ties", self._by_other_name).get(key) if self.links else None)

    def _by_other_name(self) -> dict[str, Variable]:
        linked = ((v, slice, slice.link) for v, slice in zip(self.variables, self.slices) if slice.link)
        return {name: v for v, slice, link in linked for name in link.names.other_names(slice)}

    @property
    def details(self) -> Details:
        lines = (f"{key!r} {slice.declaration}" for key, slice in zip(self.by_key, self.slices))
        return self.kept("details", lambda: Details.of(lines))

    def begin_on_values(self, action: str, use: Use) -> None:
        """`begin`, for an operation that needs them all in memory."""
        self.begin(action, use)
        self.kept("in memory", lambda: [slice.values(action) is None for slice in self.slices])
