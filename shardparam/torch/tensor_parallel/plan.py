"""A tensor-parallel plan: which `nn.Linear`s are split and how, checked against the module."""

import fnmatch
import re
from collections import defaultdict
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
    """A module that the plan names, with its style."""

    name: str
    module: Any
    style: str

    @property
    def split_features(self) -> int:
        """How many features of a column or a row are divided among the ranks."""
        return self.module.out_features if self.style == COLUMN else self.module.in_features


def read_plan(root: Any, plan: Any, ranks: int) -> list[Planned]:
    """The plain `nn.Linear`s that are split, and the modules whose weights' gradients are parts of a sum."""
    if plan is None:
        matched = _match(root, _default_plan(root), must_match=False)  # it also covers layers that a config leaves out
    elif isinstance(plan, Mapping) and all(type(text) is str for text in (*plan, *plan.values())):
        matched = _match(root, plan, must_match=True)
    else:
        raise WrongTypeError(f'plan is a dict such as {{"*.up_proj": "column", "*.down_proj": "row"}}, not {plan!r}')
    by_module: dict[Any, Planned] = {}
    for match in matched:
        for planned in _unwrap(match):
            if by_module.setdefault(planned.module, planned).style != planned.style:
                raise ValueError(f"the plan gives {planned.name!r} two styles")
    if not by_module:
        raise ValueError("the plan splits nothing")
    if ranks > 1:
        _check_splits(root, [match for match in matched if match.style != PARTIAL], ranks)
    return list(by_module.values())


def _default_plan(root: Any) -> dict[str, str]:
    """That of each Hugging Face base model in the module, but for embeddings, which are not split."""
    plan = {}
    for name, module in root.named_modules():
        its_plan = getattr(getattr(module, "config", None), "base_model_tp_plan", None)
        if not its_plan or getattr(module, "base_model", None) is not module:
            continue
        for pattern, style in its_plan.items():
            if not style.startswith("embedding"):
                plan[f"{name}.{pattern}" if name else pattern] = style
    if not plan:
        raise ValueError(
            f"this {type(root).__name__} has no tensor-parallel plan of its own; pass one, such as "
            'plan={"*.up_proj": "column", "*.down_proj": "row"}'
        )
    return plan


def _match(root: Any, plan: Mapping[str, str], must_match: bool) -> list[Planned]:
    """The modules whose names match the plan's patterns."""
    # A wrapper such as activation checkpointing is in no `state_dict`'s names, and in no plan's.
    modules = {without_wrappers(name): module for name, module in root.named_modules(remove_duplicate=False)}
    matched = []
    for pattern, given_style in plan.items():
        names = [name for name in modules if fnmatch.fnmatchcase(name, pattern)]
        if not names and must_match:
            raise ValueError(f"the plan's pattern {pattern!r} matches no module's name")
        style = _HUGGING_FACE.get(given_style, given_style)
        if names and style not in (COLUMN, ROW, PARTIAL):
            raise ValueError(
                f"{names[0]!r} has the style {given_style!r} in the plan; "
                'only "column", "row" and "partial" can be used'
            )
        matched += [Planned(name, modules[name], style) for name in names]
    return matched


def _unwrap(planned: Planned) -> Iterator[Planned]:
    """The module itself, or in a LoRA layer of peft's, its base and the adapters' matrices on the split side."""
    name, module, style = planned
    if style == PARTIAL:
        yield planned
    elif all(hasattr(module, field) for field in ("base_layer", "lora_A", "lora_B")):
        side = "lora_B" if style == COLUMN else "lora_A"
        yield from _unwrap(Planned(f"{name}.base_layer", module.base_layer, style))
        for adapter, linear in getattr(module, side).items():
            yield from _unwrap(Planned(f"{name}.{side}.{adapter}", linear, style))
    elif type(module).forward is torch.nn.Linear.forward and "weight" in dict(module.named_parameters()):
        yield planned
    else:
        raise ValueError(f"cannot split {name!r} by {style}: it is a {type(module).__name__}, and no plain nn.Linear")


def _ancestors(name: str) -> Iterator[str]:
    """The names of the modules above one, from its parent to the root."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _check_splits(root: Any, linears: list[Planned], ranks: int) -> None:
    """A rank's features of a column must be what its rows take in, and whole heads."""
    features: defaultdict[tuple[str, str], set[int]] = defaultdict(set)  # by an ancestor's name and a style
    for linear in linears:
        for ancestor in _ancestors(linear.name):
            features[ancestor, linear.style].add(linear.split_features)
    for linear in linears:
        if linear.style == COLUMN:
            _check_heads(linear, root.get_submodule(linear.name.rpartition(".")[0]), ranks)
        other_style = ROW if linear.style == COLUMN else COLUMN
        block = next((ancestor for ancestor in _ancestors(linear.name) if features[ancestor, other_style]), None)
        if block is None:
            raise ValueError(
                f'the plan splits {linear.name!r} by {linear.style}, but has no "{other_style}" to go with it'
            )
        if linear.style == COLUMN:
            _check_not_fused(linear, features[block, COLUMN], features[block, ROW])


def _first_int_attribute(module: Any, names: tuple[str, ...]) -> int | None:
    values = (getattr(module, name, None) for name in names)
    return next((value for value in values if type(value) is int), None)


def _check_heads(column: Planned, parent: Any, ranks: int) -> None:
    head_size = _first_int_attribute(parent, _HEAD_SIZES)
    head_count = _first_int_attribute(parent, _HEAD_COUNTS)
    if head_size:
        heads, rest = divmod(column.split_features, head_size)
        if rest == 0 and heads % ranks != 0:
            raise ValueError(
                f"cannot split {column.name!r} over {ranks} ranks: that would cut through one of its {heads} attention "
                f"heads; use a number of ranks that divides {heads}, or leave the attention out of the plan"
            )
    elif head_count and column.split_features % head_count == 0:
        raise ValueError(
            f"cannot split {column.name!r}: its module knows only its number of heads, {head_count}, and would cut "
            "through them; give it a `head_dim`, and reshape with -1 for the number of heads"
        )


def _check_not_fused(column: Planned, column_features: set[int], row_features: set[int]) -> None:
    """A fused projection shows by its name, or by having a multiple of the features that the rows beside it take."""
    is_multiple = any(column.split_features % features == 0 for features in row_features)
    if _FUSED.search(column.name.rpartition(".")[2]) or (is_multiple and column_features.isdisjoint(row_features)):
        raise ValueError(
            f"cannot split {column.name!r} by column: it is a fused projection, whose parts a cut would separate; "
            "make it one Linear for each part, or leave it and its row out of the plan"
        )
