"""A tensor-parallel plan: which `nn.Linear`s are split and how, checked against the module."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from shardparam.base.errors import WrongTypeError
from shardparam.slices.stored_names import without_wrappers

COLUMN, ROW, PARTIAL = "column", "row", "partial"
_HUGGING_FACE = {"colwise": COLUMN, "rowwise": ROW, "replicated_with_grad_allreduce": PARTIAL}
_HEAD_SIZES = ("head_dim", "attention_head_size", "head_size", "d_head", "dim_head", "d_k", "key_value_proj_dim")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_FUSED = re.compile(r"qkv|(^|_)kv($|_)|gate_up|query_key_value|c_attn|in_proj|w12|w13", re.IGNORECASE)


class Planned(NamedTuple):
    name: str
    module: Any
    style: str


def _default_plan(root: Any) -> dict[str, str]:
    """That of each Hugging Face base model in the module, but for embeddings, which stay whole."""
    plan: dict[str, str] = {}
    for name, module in root.named_modules():
        own = getattr(getattr(module, "config", None), "base_model_tp_plan", None)
        if own and getattr(module, "base_model", None) is module:
            plan |= {f"{name}.{p}".lstrip("."): s for p, s in own.items() if not s.startswith("embedding")}
    if not plan:
        raise ValueError(
            f"this {type(root).__name__} has no tensor-parallel plan of its own; pass one, such as "
            'plan={"*.up_proj": "column", "*.down_proj": "row"}'
        )
    return plan


def _matches(root: Any, plan: Mapping[str, str], is_default: bool) -> Iterator[Planned]:
    modules = dict(root.named_modules(remove_duplicate=False))
    # A wrapper such as activation checkpointing is in no `state_dict`'s names, and in no plan's.
    plain = {without_wrappers(name): module for name, module in modules.items()}
    for pattern, style in plan.items():
        names = [name for name in plain if fnmatch.fnmatchcase(name, pattern)]
        if not names and not is_default:  # a model's own plan also covers layers that its config leaves out
            raise ValueError(f"the plan's pattern {pattern!r} matches no module's name")
        known = _HUGGING_FACE.get(style, style)
        if names and known not in (COLUMN, ROW, PARTIAL):
            raise ValueError(
                f'{names[0]!r} has the style {style!r} in the plan; only "column", "row" and "partial" can be used'
            )
        yield from (Planned(name, plain[name], known) for name in names)


def _linears(planned: Planned) -> Iterator[Planned]:
    """The module itself, or in a LoRA layer of peft's, its base and the adapters' matrices on the split side."""
    name, module, style = planned
    if style != PARTIAL and all(hasattr(module, field) for field in ("base_layer", "lora_A", "lora_B")):
        side = "lora_B" if style == COLUMN else "lora_A"
        yield from _linears(Planned(f"{name}.base_layer", module.base_layer, style))
        for adapter, linear in getattr(module, side).items():
            yield from _linears(Planned(f"{name}.{side}.{adapter}", linear, style))
    elif style == PARTIAL or (
        type(module).forward is torch.nn.Linear.forward and "weight" in dict(module.named_parameters())
    ):
        yield planned
    else:
        raise ValueError(f"cannot split {name!r} by {style}: it is a {type(module).__name__}, and no plain nn.Linear")


def _attribute(module: Any, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if type(value := getattr(module, name, None)) is int), None)


def _check_heads(name: str, width: int, parent: Any, ranks: int) -> None:
    size, count = _attribute(parent, _HEAD_SIZES), _attribute(parent, _HEAD_COUNTS)
    if size and not width % size and (heads := width // size) % ranks:
        raise ValueError(
            f"cannot split {name!r} over {ranks} ranks: that would cut through one of its {heads} attention heads; "
            f"use a number of ranks that divides {heads}, or leave the attention out of the plan"
        )
    if count and not size and not width % count:
        raise ValueError(
            f"cannot split {name!r}: its module knows only its number of heads, {count}, and would cut through them; "
            "give it a `head_dim`, and reshape with -1 for the number of heads"
        )


def _check_cuts(root: Any, matched: list[Planned], ranks: int) -> None:
    """A rank's columns must be what its rows take in, and whole heads."""
    widths: dict[str, dict[str, set[int]]] = {}  # by the name of each module above a split one, and by style
    for name, module, style in matched:
        if style != PARTIAL:
            for depth in range(name.count(".") + 1):
                above = widths.setdefault(".".join(name.split(".")[:depth]), {COLUMN: set(), ROW: set()})
                above[style].add(module.out_features if style == COLUMN else module.in_features)
    for name, module, style in matched:
        if style == PARTIAL:
            continue
        parent, _, leaf = name.rpartition(".")
        if style == COLUMN:
            _check_heads(name, module.out_features, root.get_submodule(parent), ranks)
        while parent and not all(widths[parent].values()):
            parent = parent.rpartition(".")[0]
        columns, rows = widths[parent][COLUMN], widths[parent][ROW]
        if not (columns and rows):
            raise ValueError(
                f'the plan splits {name!r} by {style}, but has no "{ROW if columns else COLUMN}" to go with it'
            )
        is_multiple = not columns & rows and any(not module.out_features % width for width in rows)
        if style == COLUMN and (_FUSED.search(leaf) or is_multiple):
            raise ValueError(
                f"cannot split {name!r} by column: it is a fused projection, whose parts a cut would separate; "
                "make it one Linear for each part, or leave it and its row out of the plan"
            )


def read_plan(root: Any, plan: Any, ranks: int) -> list[Planned]:
    """The plain `nn.Linear`s that are split, and the modules whose weights' gradients are parts of a sum."""
    if plan is not None and not (isinstance(plan, Mapping) and all(type(x) is str for x in (*plan, *plan.values()))):
        raise WrongTypeError(f'plan is a dict such as {{"*.up_proj": "column", "*.down_proj": "row"}}, not {plan!r}')
    matched = list(_matches(root, _default_plan(root) if plan is None else plan, plan is None))
    styles: dict[Any, Planned] = {}
    for planned in (linear for found in matched for linear in _linears(found)):
        if styles.setdefault(planned.module, planned).style != planned.style:
            raise ValueError(f"the plan gives {planned.name!r} two styles")
    if not styles:
        raise ValueError("the plan splits nothing")
    if ranks > 1:
        _check_cuts(root, matched, ranks)
    return list(styles.values())
