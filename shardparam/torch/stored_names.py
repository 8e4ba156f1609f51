"""The names under which a file may hold a module's tensors."""

from typing import Any

import torch

from shardparam.hf import adapters, internals, weight_names
from shardparam.hf.conversions import Conversions
from shardparam.slices.stored_names import WRAPPERS, StoredNames, without_wrappers
from shardparam.torch.internals import registries

_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList)


class ModuleNames(StoredNames):
    """Matches a PyTorch module's `state_dict` with the names in a file. `tied` has each slice's other names."""

    def __init__(self, module: Any, tied: dict[Any, list[str]]) -> None:
        self.module, self._tied = module, tied

    def other_names(self, slice: Any) -> list[str]:
        return self._tied[slice]

    def spellings(self, name: str) -> list[str]:
        return weight_names.spellings(unwrapped(self.module), name)

    def conversions(self, shapes: dict[str, tuple[int, ...]], is_plain: bool) -> list[Conversions]:
        models = [model for model in internals.outermost_models(self.module) if internals.is_recent()]
        return [Conversions(model, shapes, is_plain=is_plain) for model in models]

    def may_lack(self, name: str) -> bool:
        return weight_names.may_lack(self.module, name)

    def contradiction(self, name: str) -> str | None:
        owner, parts, is_in_head = unwrapped(self.module), name.split("."), False
        for depth, part in enumerate(parts):
            if weight_names.is_ignored(owner, ".".join(parts[depth:])):
                return None
            is_in_head = is_in_head or weight_names.is_head(owner, part)
            parameters, _, children = registries(owner)
            if children.get(part) is not None:
                owner = unwrapped(children[part])
                continue
            where = repr(".".join(parts[:depth])) if depth else "the module"
            if isinstance(owner, _CONTAINERS) and part.isdecimal():
                return f"{where} has only {len(owner)} members"
            if depth < len(parts) - 1:
                return None if is_in_head else f"{where} has no submodule {part!r}"
            # A name without a dot may be a variable that was saved beside the module.
            is_modules = depth > 0 or part in parameters
            return f"{where} has no {part!r}" if is_modules and getattr(owner, part, None) is None else None
        return None

    def adapters(self) -> list[dict[str, Any]]:
        modules = ((without_wrappers(path), module) for path, module in self.module.named_modules())
        ties = ([without_wrappers(n) for n in (slice.name, *others)] for slice, others in self._tied.items() if others)
        return adapters.describe(modules, ties)


def unwrapped(module: Any) -> Any:
    """The module inside the wrappers whose own names a `state_dict` or a load leaves out."""
    while inner := registries(module)[2].keys() & WRAPPERS:
        module = registries(module)[2][inner.pop()]
    return module
