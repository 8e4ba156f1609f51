"""What splitting needs to know of transformers and peft: their plans, caches, experts and LoRA layers."""

import contextlib
import importlib
import inspect
import sys
from typing import Any, NamedTuple

from shardparam.hf import internals

# Those that register styles. Each version of transformers has some of them.
_STYLE_MODULES = ("integrations.tensor_parallel", "distributed.tensor_parallel", "distributed.expert_parallel")


class Lora(NamedTuple):
    """The parts of a LoRA layer, which computes `base(x) + b(a(dropout(x)))` for each adapter."""

    base: Any
    a: list[Any]
    b: list[Any]
    dropouts: list[Any]
    is_plain: bool  # no variant, such as DoRA, puts the parts together in another way


def own_plan(root: Any) -> dict[str, str]:
    """The plans of the base models inside a module, with patterns that start at the module."""
    plan: dict[str, str] = {}
    for name, module in root.named_modules():
        own = getattr(getattr(module, "config", None), "base_model_tp_plan", None)
        if own and getattr(module, "base_model", None) is module:
            plan |= {f"{name}.{pattern}".lstrip("."): style for pattern, style in own.items()}
    return plan


def is_style(style: str) -> bool:
    """Whether transformers has a style of this name."""
    if "transformers" not in sys.modules:
        return False
    styles: set[str] = set()
    for name in _STYLE_MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            styles.update(getattr(importlib.import_module(f"transformers.{name}"), "ALL_PARALLEL_STYLES", ()))
    return style in styles


def is_cache(value: Any) -> bool:
    """Whether this is where a model keeps its keys and values from one token to the next."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def computes_each_choice_alone(experts: Any) -> bool:
    """Whether a module has transformers' interface for experts.

    It then gives each token the sum of its chosen experts' outputs, each times a factor, and knows the experts only as
    `num_experts` rows of its own weights. A buffer or a submodule's weight might be indexed by an expert's number too.
    """
    own = list(experts.parameters(recurse=False))
    has_no_others = len(own) == len([*experts.parameters(), *experts.buffers()])
    has_rows = all(len(weight) == getattr(experts, "num_experts", None) for weight in own)
    return internals.has_interface_of_experts(experts) and has_no_others and has_rows


def expert_arguments(forward: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """The tokens, the experts that each has chosen, and their factors, if a call has just these."""
    given = tuple(inspect.signature(forward).bind(*args, **kwargs).arguments.values()) if kwargs else args
    return given if len(given) == 3 and all(getattr(value, "ndim", 0) == 2 for value in given) else None


def lora_parts(module: Any) -> Lora | None:
    """Those of one of peft's LoRA layers."""
    if not all(hasattr(module, field) for field in ("base_layer", "lora_A", "lora_B", "lora_dropout")):
        return None
    a, b, dropouts = (list(its.values()) for its in (module.lora_A, module.lora_B, module.lora_dropout))
    return Lora(module.base_layer, a, b, dropouts, not getattr(module, "lora_variant", None))
