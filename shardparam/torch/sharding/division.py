"""Dividing a module's weights into units, each of which is whole only while one submodule runs."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardparam.base.errors import WrongTypeError
from shardparam.torch.internals import registries

_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)


def _can_run(module: Any) -> bool:
    return type(module).forward is not torch.nn.Module.forward and not isinstance(module, _HOLDERS)


_HOLDERS = (torch.nn.ParameterList, torch.nn.ParameterDict)


def _list_members(module: Any, in_list: bool = False) -> Iterator[Any]:
    """The members of the outermost lists. One that has no `forward`, such as a list, stands for its own members."""
    if in_list and _can_run(module):
        yield module
        return
    for child in module.children():
        yield from _list_members(child, in_list or isinstance(module, _LISTS))


def choose_units(root: Any, units: Any) -> list[Any]:
    if units is None:
        return list(dict.fromkeys(_list_members(root)))
    is_one = isinstance(units, type) or (isinstance(units, torch.nn.Module) and not isinstance(units, _LISTS))
    if not is_one and (isinstance(units, str) or not isinstance(units, Iterable)):
        raise WrongTypeError(f"units takes modules or classes of modules, not {units!r}")
    chosen, modules = [], dict.fromkeys(root.modules())
    for unit in [units] if is_one else units:
        found = [m for m in modules if isinstance(m, unit)] if isinstance(unit, type) else [unit] * (unit in modules)
        what = unit.__name__ if isinstance(unit, type) else f"this {type(unit).__name__}"
        if not found:
            raise ValueError(f"units names {what}, which is not in the module")
        if not all(map(_can_run, found)):
            raise ValueError(f"units names {what}, which has no forward; name its members")
        chosen += found
    return list(dict.fromkeys(chosen))


def around_units(root: Any, units: list[Any]) -> list[Any]:
    """The modules with a forward that hold any of the units."""
    chosen = set(units)
    return [m for m in root.modules() if _can_run(m) and any(inner in chosen for inner in list(m.modules())[1:])]


def owners_of_weights(root: Any, units: list[Any]) -> dict[int, Any]:
    """By a weight's `id`, the innermost unit that holds it; or the root, also for one that several units hold."""
    owners: dict[int, Any] = {}
    chosen = set(units)

    def visit(module: Any, unit: Any) -> None:
        unit = module if module in chosen else unit
        weights, _, children = registries(module)
        for weight in weights.values():
            owners[id(weight)] = unit if owners.get(id(weight), unit) is unit else root
        for child in children.values():
            if child is not None:
                visit(child, unit)

    visit(root, root)
    return owners
