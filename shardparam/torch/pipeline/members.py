"""Looking into Python objects of any kind, and changing them: containers, instances, classes and functions."""

import collections
import contextlib
import contextvars
import functools
import sys
import types
from typing import Any

import torch

from shardparam.torch.internals import MODULE_FIELDS

LISTS = (list, collections.deque)
_STANDARD_CONTAINERS = (types.SimpleNamespace, collections.UserDict, collections.UserList)
_LIBRARIES = frozenset({"torch", "transformers", "peft", "numpy", "shardparam"})  # their classes keep no results


class Gone:
    """The new value of a member that was deleted."""


def _package(name: str | None) -> str:
    return (name or "").partition(".")[0]


def _is_standard(name: str | None) -> bool:
    return _package(name) in sys.stdlib_module_names and name != "__main__"


def _is_the_programs(name: str | None) -> bool:
    """Whether a Python module of this name is none of the libraries'."""
    return not (_is_standard(name) or _package(name) in _LIBRARIES)


def members_of(value: Any) -> dict[Any, Any] | None:
    """What an object refers to, by a key of each; or `None` for such as a file, a logger or a communicator."""
    if isinstance(value, (*LISTS, tuple)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return {key: member for key, member in value.items() if not isinstance(key, torch.Tensor)}
    if isinstance(value, types.FunctionType):
        return None if _package(value.__module__) == "shardparam" else _variables_of(value)
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, staticmethod | classmethod):
        return {"__func__": value.__func__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, contextvars.ContextVar):
        return {"value": value.get(None)}
    if isinstance(value, type):
        return _members_of_class(value) if _is_the_programs(value.__module__) else None
    name = type(value).__module__
    is_opaque = _package(name) == "shardparam" or (_is_standard(name) and not isinstance(value, _STANDARD_CONTAINERS))
    return None if is_opaque else _attributes_of(value)


def _members_of_class(cls: type) -> dict[Any, Any]:
    own = {key: member for key, member in vars(cls).items() if key == "__call__" or not key.startswith("__")}
    return own | {"__bases__": cls.__bases__}


def _attributes_of(value: Any) -> dict[Any, Any]:
    kind: Any = type(value)
    hidden = MODULE_FIELDS if isinstance(value, torch.nn.Module) else ()
    found = {key: member for key, member in getattr(value, "__dict__", {}).items() if key not in hidden}
    return found | {key: getattr(value, key) for key in _slots(kind) if hasattr(value, key)} | {0: kind}


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    return [key for base in cls.__mro__ for key, its in vars(base).items() if type(its) is types.MemberDescriptorType]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _variables_of(function: Any) -> dict[Any, Any]:
    """Its defaults, its closure, the globals that it names, and what it names of the program's Python modules."""
    names = sorted(_names_in(function.__code__))
    found: dict[Any, Any] = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, module in list(found.items()):
        if isinstance(module, types.ModuleType) and _is_the_programs(module.__name__):
            found |= {(name, attribute): vars(module)[attribute] for attribute in names if attribute in vars(module)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            found[name] = cell.cell_contents
    return found | {0: function.__defaults__}


def assign(target: Any, key: Any, value: Any) -> None:
    """Sets one of `members_of(target)`, or deletes it."""
    if isinstance(target, types.FunctionType):
        if key in target.__code__.co_freevars:
            target.__closure__[target.__code__.co_freevars.index(key)].cell_contents = value  # type: ignore[index]
        elif isinstance(key, tuple):
            assign(target.__globals__[key[0]], key[1], value)
        else:
            assign(target.__globals__, key, value)
    elif isinstance(target, contextvars.ContextVar):
        target.set(value)
    elif isinstance(target, (*LISTS, dict)):
        if value is not Gone:
            target[key] = value
        elif isinstance(target, dict):
            target.pop(key, None)
    elif value is not Gone:
        (type if isinstance(target, type) else object).__setattr__(target, key, value)
    elif hasattr(target, key):
        delattr(target, key)


def refill(target: Any, values: Any) -> None:
    """Of one of the `LISTS`."""
    target.clear()
    target.extend(values)
