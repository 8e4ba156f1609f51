"""Copies of modules for a trial or an export, which must leave no trace, and putting back what cannot be copied."""

import contextlib
import copy
import functools
import inspect
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from shardparam.torch.internals import fields_without_hooks

_SHARED = (int, float, str, type, types.FunctionType, types.ModuleType, types.BuiltinFunctionType)


def _is_shared(value: Any) -> bool:
    """Whether it cannot change, counts by its identity, or is one of ours, such as a communicator."""
    is_ours = str(type(value).__module__).startswith("shardparam.")
    return value is None or type(value) is object or isinstance(value, _SHARED) or is_ours


def _is_plain_object(value: Any) -> bool:
    """Whether all its state is in its attributes."""
    return hasattr(value, "__dict__") and type(value).__new__ is object.__new__ and not _is_shared(value)


class Copier:
    """Makes deep copies whose modules have no hooks. Unlike `deepcopy`, it shares whatever it cannot copy.

    `replace` is asked first about each value, and returns `NotImplemented` for one that is to be copied as usual.
    """

    def __init__(self, replace: Callable[[Any], Any]) -> None:
        self._replace = replace
        self._copies: dict[int, tuple[Any, Any]] = {}  # with each original, so that its id stays its own

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._copies:
            replacement = self._replace(value)
            self._copies[id(value)] = value, self._copy(value) if replacement is NotImplemented else replacement
        return self._copies[id(value)][1]

    def _begin(self, value: Any, empty: Any) -> Any:
        """Notes a copy before it is filled, since it may hold itself."""
        self._copies[id(value)] = value, empty
        return empty

    def _copy(self, value: Any) -> Any:
        if _is_shared(value):
            return value
        if isinstance(value, dict):
            made = self._begin(value, copy.copy(value))
            for key, member in list(value.items()):
                made[key] = self(member)
        elif isinstance(value, list):
            made = self._begin(value, copy.copy(value))
            made[:] = map(self, value)
        elif isinstance(value, tuple):
            members = list(map(self, value))
            made = type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
        elif isinstance(value, types.MethodType):
            made = types.MethodType(value.__func__, self(value.__self__))
        elif isinstance(value, functools.partial):
            made = functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        elif isinstance(value, torch.Generator):
            made = torch.Generator().set_state(value.get_state())
        elif _is_plain_object(value):
            made = self._begin(value, object.__new__(type(value)))
            fields = fields_without_hooks(value) if isinstance(value, torch.nn.Module) else vars(value)
            vars(made).update({key: self(member) for key, member in list(fields.items())})
        else:
            try:
                made = copy.copy(value)
            except Exception:
                made = value
        return made


def tensors_held_by(value: Any) -> list[Any]:
    """Those in an object's attributes and containers, at any depth."""
    found = []

    def note(member: Any) -> Any:
        if not isinstance(member, torch.Tensor):
            return NotImplemented
        found.append(member)
        return member

    Copier(note)(value)
    return found


@contextlib.contextmanager
def restoring_generators() -> Iterator[None]:
    """Undoes what is drawn from the global generators of PyTorch, NumPy and Python."""
    with torch.random.fork_rng([]), contextlib.ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(random.setstate, random.getstate())
        yield


def _outer_values(module: Any) -> Iterator[Any]:
    """What a module's forward names outside the module: globals, variables that it closes over, its class's fields."""
    yield from (value for key, value in vars(type(module)).items() if not key.startswith("__"))
    forward = inspect.unwrap(type(module).forward)
    if isinstance(forward, types.FunctionType):
        yield from (forward.__globals__.get(name) for name in forward.__code__.co_names)
        for cell in forward.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                yield cell.cell_contents


@contextlib.contextmanager
def restoring_outer_values(block: Any) -> Iterator[None]:
    """Undoes what the block's modules add to lists and dicts outside them, such as a registry of auxiliary losses."""
    held: dict[int, tuple[Any, Any]] = {}
    for module in {type(module): module for module in block.modules()}.values():
        for value in _outer_values(module):
            containers = [vars(value), *vars(value).values()] if _is_plain_object(value) else [value]
            held |= {id(its): (its, its.copy()) for its in containers if type(its) in (list, dict)}
    try:
        yield
    finally:
        for container, before in held.values():
            if isinstance(container, list):
                container[:] = before
            else:
                container.update(before)
                for key in container.keys() - before.keys():
                    del container[key]
