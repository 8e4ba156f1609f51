"""`Reach`: the objects that a unit's call could change, and what it has changed in them.

A unit may hand something on without returning it: by a list or a cache among its arguments, an attribute, a hook's
closure, or a global. Each such object is known by its path, which means the same on every stage.
"""

import collections
import contextvars
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from shardparam.torch.internals import MODULE_FIELDS, hooks_of, version_of
from shardparam.torch.pipeline.remote import Remote

Path = tuple[Any, ...]
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_KEYS = (str, int, tuple)
_STANDARD_CONTAINERS = (types.SimpleNamespace, collections.UserDict, collections.UserList)
_LIBRARIES = frozenset({"torch", "transformers", "peft"})  # whose forwards hand nothing on by a global


class _Gone:
    """The new value of a member that was deleted."""


class Change(NamedTuple):
    """A member that was set, or with a `key` of `None`, what a list has gained or become."""

    path: Path
    key: Any
    value: Any
    is_appended: bool = False


def _package(value: Any) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def _is_opaque(kind: type) -> bool:
    """Such as a file, a logger or a communicator."""
    package = _package(kind)
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return package == "shardparam" or (is_standard and not issubclass(kind, _STANDARD_CONTAINERS))


def _members(value: Any) -> dict[Any, Any] | None:
    """What an object refers to, by a key of each; or `None` if it is not looked into."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return {key: member for key, member in value.items() if isinstance(key, _KEYS)}
    if isinstance(value, torch.nn.Module):
        return {key: member for key, member in vars(value).items() if key not in MODULE_FIELDS}
    if isinstance(value, types.FunctionType):
        return None if _package(value) == "shardparam" else _variables_of(value)
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, contextvars.ContextVar):
        return {"value": value.get(None)}
    return None if _is_opaque(type(value)) else getattr(value, "__dict__", None) and dict(vars(value))


def _variables_of(function: Any) -> dict[Any, Any]:
    """Its defaults, its closure and the globals that it names."""
    found = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # it has not been assigned yet
            continue
    return found | {0: function.__defaults__}


def _assign(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, types.FunctionType) and key in target.__code__.co_freevars:
        target.__closure__[target.__code__.co_freevars.index(key)].cell_contents = value  # type: ignore[index]
    elif isinstance(target, contextvars.ContextVar):
        target.set(value)
    else:
        is_function = isinstance(target, types.FunctionType)
        members = target.__globals__ if is_function else target if isinstance(target, dict) else vars(target)
        if value is _Gone:
            members.pop(key, None)
        else:
            members[key] = value


def roots_of(modules: list[tuple[str, Any]], args: Any, kwargs: Any) -> dict[Any, Any]:
    """Where the paths begin: at a call's arguments, and at some named modules, with their hooks and forwards."""
    roots: dict[Any, Any] = {"args": args, "kwargs": kwargs}
    for name, module in modules:
        roots["module", name] = module
        if _package(type(module)) not in _LIBRARIES:
            roots["forward", name] = type(module).forward
        before, after = hooks_of(module)
        for k, hook in enumerate(before + after):
            roots["hook", name, k, getattr(hook, "__qualname__", "")] = hook
    return roots


class Reach:
    """Notes what lies at each path, before a call."""

    def __init__(self, roots: dict[Any, Any]) -> None:
        self._paths: dict[int, Path] = {}
        self._containers: list[tuple[Path, Any, dict[Any, Any]]] = []
        self._tensors: list[tuple[Path, Any, int | None]] = []
        for key, root in roots.items():
            self._visit((key,), root)

    def _visit(self, path: Path, value: Any) -> None:
        if id(value) in self._paths:
            return
        if isinstance(value, torch.Tensor):
            self._paths[id(value)] = path
            self._tensors.append((path, value, version_in_use(value)))
        elif (members := _members(value)) is not None:
            self._paths[id(value)] = path
            self._containers.append((path, value, members))
            for key, member in members.items():
                if type(member) not in _ATOMS and not isinstance(member, torch.nn.Module):
                    self._visit((*path, key), member)

    def path_of(self, value: Any) -> Path | None:
        """Of an object that was there before the call."""
        return None if type(value) is tuple else self._paths.get(id(value))

    def changes(self) -> Iterator[Change]:
        for path, container, before in self._containers:
            now = before if type(container) is tuple else _members(container) or {}
            changed = [key for key, member in now.items() if before.get(key, _Gone) is not member]
            gone = before.keys() - now.keys()
            if not isinstance(container, list):
                yield from (Change(path, key, now[key]) for key in changed)
                yield from (Change(path, key, _Gone) for key in gone)
            elif gone:
                yield Change(path, None, list(container))
            else:
                yield from (Change(path, key, now[key]) for key in changed if key in before)
                if len(now) > len(before):
                    yield Change(path, None, container[len(before) :], is_appended=True)

    def undo(self) -> None:
        """Puts back what the containers held."""
        befores = {path: (container, before) for path, container, before in self._containers}
        for change in list(self.changes()):
            container, before = befores[change.path]
            if isinstance(container, list):
                container[:] = before.values()
            else:
                _assign(container, change.key, before.get(change.key, _Gone))

    def edited(self) -> Iterator[tuple[Path, Any]]:
        """The tensors that the call has changed in place."""
        for path, tensor, version in self._tensors:
            if not isinstance(tensor, torch.nn.Parameter) and (version_in_use(tensor) or 0) != (version or 0):
                yield path, tensor


def version_in_use(tensor: Any) -> int | None:
    """The count of a tensor's edits in place, if it has one."""
    if isinstance(tensor, Remote):
        return None if (local := vars(tensor)["_local"]) is None else version_of(local)
    return None if isinstance(tensor, torch.nn.Parameter) or tensor.is_inference() else version_of(tensor)


def resolve(roots: dict[Any, Any], path: Path) -> Any:
    """Raises `KeyError` if this stage has no such object, as with a hook that only another has."""
    value = roots[path[0]]
    for key in path[1:]:
        value = (_members(value) or {})[key]
    return value


def deferred(change: Change, roots: dict[Any, Any]) -> Callable[[], None] | None:
    """A function that makes the same change on this stage, if it has the object."""
    try:
        target = resolve(roots, change.path)
    except KeyError:
        return None
    if not isinstance(target, list):
        return functools.partial(_assign, target, change.key, change.value)
    if change.is_appended:
        return functools.partial(target.extend, change.value)
    return functools.partial(target.__setitem__, slice(None) if change.key is None else change.key, change.value)
