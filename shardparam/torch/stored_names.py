"""The names under which a file may hold a module's tensors."""

import re
from typing import Any

import torch

from shardparam.slices.stored_names import WRAPPERS, StoredNames
from shardparam.torch.internals import registries

_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList)
_NOW_COMPUTED = ("rotary_emb.inv_freq", "position_ids")  # buffers that Hugging Face's models once stored
_OLD_NAMES = [("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")]  # as BERT's files have


class ModuleNames(StoredNames):
    """Matches a PyTorch module's `state_dict` with the names in a file."""

    def __init__(self, module: Any, tied: dict[Any, list[str]]) -> None:
        self.module, self._tied = module, tied

    def other_names(self, slice: Any) -> list[str]:
        return self._tied[slice]

    @property
    def _base_prefix(self) -> str:
        """Under which a Hugging Face model with a head holds its base model. Either loads the other's files."""
        prefix = getattr(_unwrapped(self.module), "base_model_prefix", None)
        return f"{prefix}." if isinstance(prefix, str) and prefix else ""

    def spellings(self, name: str) -> list[str]:
        if not (prefix := self._base_prefix):
            return []
        names = [name, name.removeprefix(prefix) if name.startswith(prefix) else prefix + name]
        return names + [name.removesuffix(new) + old for name in names for new, old in _OLD_NAMES if name.endswith(new)]

    def contradiction(self, stored_name: str) -> str | None:
        prefix, root = self._base_prefix, _unwrapped(self.module)
        if any(re.search(p, stored_name) for p in getattr(root, "_keys_to_ignore_on_load_unexpected", None) or ()):
            return None
        children, first = registries(root)[2], stored_name.partition(".")[0]
        if prefix and first not in children:
            stored_name = prefix + stored_name if prefix[:-1] in children else stored_name.removeprefix(prefix)
        *path, leaf = stored_name.split(".")
        if stored_name.endswith(_NOW_COMPUTED):
            return None
        owner = _unwrapped(self.module)
        for depth, part in enumerate([*path, leaf]):
            rest = ".".join([*path, leaf][depth:])
            if any(re.search(p, rest) for p in getattr(owner, "_keys_to_ignore_on_load_unexpected", None) or ()):
                return None
            where = repr(".".join(path[:depth])) if depth else "the module"
            if part not in registries(owner)[2]:
                if isinstance(owner, _CONTAINERS) and part.isdecimal():
                    return f"{where} has only {len(owner)} members"
                return f"{where} has no {leaf!r}" if depth and depth == len(path) and not _has(owner, leaf) else None
            owner = _unwrapped(registries(owner)[2][part])
        return None


def _has(owner: Any, attribute: str) -> bool:
    return getattr(owner, attribute, None) is not None


def _unwrapped(module: Any) -> Any:
    """Within the wrappers whose own names a `state_dict` or a load leaves out."""
    while module is not None and (inner := registries(module)[2].keys() & WRAPPERS):
        module = registries(module)[2][inner.pop()]
    return module if module is not None else torch.nn.Identity()
