"""`Reach`: the objects that a unit's call could change, and what it has changed in them.

A unit may hand something on without returning it: by a list or a cache among its arguments, an attribute, a hook's
closure, or a global. Each such object is known by its path, which means the same on every stage.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from shardparam.torch.internals import hooks_of, never_compiled
from shardparam.torch.pipeline.members import LISTS, Gone, assign, members_of, refill
from shardparam.torch.pipeline.remote import edits_of

Path = tuple[Any, ...]
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})


class Change(NamedTuple):
    """A member that was set, or with a `key` of `None`, what a list has gained or become."""

    path: Path
    key: Any
    value: Any
    is_appended: bool = False


@never_compiled
def roots_of(modules: list[tuple[str, Any]], args: Any, kwargs: Any) -> dict[Any, Any]:
    """Where the paths begin: at a call's arguments, and at some named modules with their hooks."""
    roots: dict[Any, Any] = {"args": args, "kwargs": kwargs}
    for name, module in modules:
        roots["module", name] = module
        before, after = hooks_of(module)
        for k, hook in enumerate(before + after):
            roots["hook", name, k, getattr(hook, "__qualname__", "")] = hook
    return roots


class Reach:
    """Notes what lies at each path, and the state of PyTorch's generator, before a call."""

    @never_compiled
    def __init__(self, roots: dict[Any, Any]) -> None:
        self.generator = torch.get_rng_state()
        self._paths: dict[int, Path] = {}
        self._containers: list[tuple[Path, Any, dict[Any, Any]]] = []
        self._tensors: list[tuple[Path, Any, int]] = []
        for key, root in roots.items():
            self._visit((key,), root)

    def _visit(self, path: Path, value: Any) -> None:
        if id(value) in self._paths:
            return
        if isinstance(value, torch.Tensor):
            self._paths[id(value)] = path
            self._tensors.append((path, value, edits_of(value)))
        elif (members := members_of(value)) is not None:
            self._paths[id(value)] = path
            self._containers.append((path, value, members))
            for key, member in members.items():
                if type(member) not in _ATOMS and not isinstance(member, torch.nn.Module):
                    self._visit((*path, key), member)

    def path_among_arguments(self, value: Any) -> Path | None:
        """Of a tensor or a changeable object that the call was given."""
        path = None if type(value) is tuple or callable(value) else self._paths.get(id(value))
        return path if path and path[0] in ("args", "kwargs") and all(type(key) in _ATOMS for key in path) else None

    def changes(self) -> Iterator[Change]:
        for path, container, before in self._containers:
            now = before if type(container) is tuple else members_of(container) or {}
            changed = [key for key, member in now.items() if before.get(key, Gone) is not member]
            gone = before.keys() - now.keys()
            if not isinstance(container, LISTS):
                yield from (Change(path, key, now[key]) for key in changed)
                yield from (Change(path, key, Gone) for key in gone)
            elif gone:
                yield Change(path, None, list(container))
            else:
                yield from (Change(path, key, now[key]) for key in changed if key in before)
                if len(now) > len(before):
                    yield Change(path, None, list(container)[len(before) :], is_appended=True)

    def undo(self) -> None:
        """Puts back what the containers held."""
        befores = {path: (container, before) for path, container, before in self._containers}
        for change in list(self.changes()):
            container, before = befores[change.path]
            if isinstance(container, LISTS):
                refill(container, before.values())
            else:
                assign(container, change.key, before.get(change.key, Gone))

    def edited(self) -> Iterator[tuple[Path, Any]]:
        """The tensors that the call has changed in place."""
        return ((path, tensor) for path, tensor, edits in self._tensors if edits_of(tensor) != edits)


def resolve(roots: dict[Any, Any], path: Path) -> Any:
    """Raises `KeyError` if this stage has no such object, as with a hook that only another has."""
    value = roots[path[0]]
    for key in path[1:]:
        value = (members_of(value) or {})[key]
    return value


def deferred(change: Change, roots: dict[Any, Any]) -> Callable[[], None] | None:
    """A function that makes the same change on this stage, if it has the object."""
    try:
        target = resolve(roots, change.path)
    except KeyError:
        return None
    if not isinstance(target, LISTS) or change.key is not None:
        return functools.partial(assign, target, change.key, change.value)
    if change.is_appended:
        return functools.partial(target.extend, change.value)
    return functools.partial(refill, target, change.value)
