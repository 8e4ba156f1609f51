"""What a verdict depends on. A block is tried again when any of it changes."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from shardparam.torch.internals import global_hooks, has_hooks, hooks_of, registries
from shardparam.torch.tensor_parallel.layers import SplitLayer

# A branch may depend on the value of one of these, as on a dropout's rate or a count of steps.
_SWITCHES = frozenset({bool, int, float, str, type(None)})


def _is_users(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return not (getattr(hook, "__module__", None) or "").startswith("shardparam.")


def users_hooks(module: Any) -> tuple[bool, bool]:
    """Whether the program has hooked a module's inputs, and its outputs."""
    before, after = hooks_of(module)
    return any(map(_is_users, before)), any(map(_is_users, after))


def has_global_hooks() -> bool:
    return any(map(_is_users, global_hooks()))


def _kind(value: Any) -> Any:
    """Of an argument. A dim of length 1 counts, since it may hide a mixture, as a softmax over one key does."""
    if isinstance(value, torch.Tensor):
        return value.requires_grad, value.is_nested or tuple([length > 1 for length in value.shape])
    if isinstance(value, str) or type(value) in _SWITCHES:
        return type(value), value
    if isinstance(value, tuple | list):
        return tuple(map(_kind, value))
    if isinstance(value, dict):
        return tuple([(key, _kind(member)) for key, member in value.items()])
    return type(value)


def circumstances(block: Any, args: Any, kwargs: Any) -> Hashable:
    """The kinds of a call's arguments, and the classes, modes, switches and hooks of the modules in the block."""
    found: list[Any] = [torch.is_grad_enabled(), has_global_hooks(), _kind(args), _kind(kwargs)]
    modules = [block]
    for module in modules:
        found.append(type(module))
        if module is None:
            continue
        if module is not block and has_hooks(module):
            found.append(users_hooks(module))
        fields = vars(module)
        if not isinstance(fields.get("forward"), SplitLayer):
            found += [value for value in fields.values() if type(value) in _SWITCHES]
            modules += registries(module)[2].values()
    return tuple(found)
