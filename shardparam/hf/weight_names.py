"""The names under which transformers finds a model's weights in a file, and the stored names that it may pass over.

A model with a head holds its *base model* under a prefix, such as `model.` or `bert.`. Either loads the other's files.
These functions take any PyTorch module, and have nothing to say of one that is not Hugging Face's.
"""

import re
from typing import Any

from shardparam.hf import internals

_NOW_COMPUTED = ("rotary_emb.inv_freq", "position_ids")  # buffers that models once stored
_OLD_ENDINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}  # as BERT's files have


def _base_prefix(module: Any) -> str:
    prefix = getattr(module, "base_model_prefix", None)
    return prefix if isinstance(prefix, str) else ""


def spellings(module: Any, name: str) -> list[str]:
    """The other names under which a file may hold one of a module's weights."""
    if not (base := _base_prefix(module)):
        return []
    other = name.removeprefix(f"{base}.") if name.startswith(f"{base}.") else f"{base}.{name}"
    old = [n.removesuffix(new) + old for n in (name, other) for new, old in _OLD_ENDINGS.items() if n.endswith(new)]
    return [other, *old]


def is_ignored(module: Any, name: str) -> bool:
    """Whether a module says that it has no use for a stored name, which is given relative to it."""
    patterns = internals.patterns_of_unexpected(module)
    names = [name, *spellings(module, name)]
    return name.endswith(_NOW_COMPUTED) or any(re.search(pattern, n) for pattern in patterns for n in names)


def may_lack(module: Any, name: str) -> bool:
    """Whether a model inside a module says that files need not have one of the module's weights."""
    models = internals.outermost_models(module)
    return any(re.search(pattern, name) for model in models for pattern in internals.patterns_of_missing(model))


def is_head(module: Any, child: str) -> bool:
    """Whether a submodule of this name would belong to a model's head, which differs from task to task."""
    base = _base_prefix(module)
    if base in dict(module.named_children()):
        return child != base
    return bool(base) and child == "pooler"  # the one head that lies inside a base model
