"""peft's adapters: what a save notes about them, and how they fold into the base model's weights.

A LoRA layer computes with `W + scale * B @ A`. The files have W, A and B, but only the live model knows the scale, and
which adapters are active. So a save stores *records*, which are JSON data of three kinds:

- `{"lora": module, "scales": {adapter: scale}, "embedding": bool, "transposed": bool}`
- `{"copy": module, "adapter": name or None}`, for `modules_to_save`: the trained copy that stands in for the module
- `{"tie": names}`, for a tied weight, which is stored once but may be adapted differently under each name
"""

import contextlib
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardparam.base.errors import CheckpointError

Record = dict[str, Any]
_PREFIX = "base_model.model."
_INSIDE_WRAPPER = re.compile(r"(.+?)\.(base_layer|lora_\w+|original_module|modules_to_save)\.(.+)")
_WRAPPER_PART = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


class Update(NamedTuple):
    """The term `scale * B @ A` that is added to a weight, or its transpose, with the names of A and B."""

    a: str
    b: str
    scale: float
    is_transposed: bool


class Folded(NamedTuple):
    """A weight of the base model: the name of the stored tensor that it starts from, and what is added to that."""

    source: str
    updates: tuple[Update, ...] = ()


def describe(modules: Iterable[tuple[str, Any]], ties: Iterable[list[str]]) -> list[Record]:
    """The records of a model with these named modules and tied names. What cannot be folded gets none."""
    lora, utilities = sys.modules.get("peft.tuners.lora"), sys.modules.get("peft.utils")
    if lora is None or utilities is None:
        return []
    records: list[Record] = []
    for path, module in modules:
        with contextlib.suppress(AttributeError):  # a version of peft that we do not know must not cost a save
            if isinstance(module, utilities.ModulesToSaveWrapper):
                active = [name for name in _active_adapters(module) if name in module.modules_to_save]
                records.append({"copy": path, "adapter": active[0] if active else None})
            elif isinstance(module, lora.Linear | lora.Embedding) and (scales := _scales(module)) is not None:
                is_embedding = isinstance(module, lora.Embedding)
                is_transposed = is_embedding or bool(module.fan_in_fan_out)
                records.append({"lora": path, "scales": scales, "embedding": is_embedding, "transposed": is_transposed})
    return records + [{"tie": names} for names in ties if any(map(is_adapted, names))]


def _active_adapters(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else list(layer.active_adapters)


def _scales(layer: Any) -> dict[str, float] | None:
    """By adapter, the scale of each term that a LoRA layer adds. `None` if it does anything else, as DoRA does."""
    if layer.merged:
        return None if layer.disable_adapters else {}
    active = [name for name in _active_adapters(layer) if name in layer.scaling]
    if any(name in layer.lora_variant or layer.lora_bias.get(name) for name in active):
        return None
    return {name: float(layer.scaling[name]) for name in active}


def is_adapted(name: str) -> bool:
    """Whether a tensor lies inside one of the wrappers that peft puts around a module."""
    return _INSIDE_WRAPPER.fullmatch(name) is not None


def base_name(name: str) -> str:
    """The base model's name for a weight of a peft model."""
    return _WRAPPER_PART.sub("", name.removeprefix(_PREFIX))


def fold(stored_names: Iterable[str], records: list[Record], path: str) -> dict[str, Folded]:
    """The weights that remain of the checkpoint at `path` when its adapters are folded in, under peft's names."""
    sources = {name: name for name in stored_names}
    for record in records:
        if stored := [name for name in record.get("tie", []) if name in sources]:
            sources |= dict.fromkeys(record["tie"], sources[stored[0]])
    by_module = {record.get("lora", record.get("copy")): record for record in records}
    folded = {}
    for name, source in sources.items():
        if not (match := _INSIDE_WRAPPER.fullmatch(name)):
            folded[name] = Folded(source)
            continue
        module, part, rest = match.groups()
        if module not in by_module:
            raise _refusal(path, f"{name!r} is not plain LoRA, or the files do not say how it is scaled")
        record = by_module[module]
        if "copy" in record:
            in_use = f"modules_to_save.{record['adapter']}." if record["adapter"] else "original_module."
            if f"{part}.{rest}".startswith(in_use):
                folded[name] = Folded(source)
        elif part == "base_layer":
            folded[name] = Folded(source, _updates(record, sources, path) if rest == "weight" else ())
        elif f"{module}.base_layer.weight" not in sources:
            raise _refusal(path, f"it has {name!r}, but not the weight that this adapts")
    return folded


def _updates(record: Record, sources: dict[str, str], path: str) -> tuple[Update, ...]:
    form = "{}.lora_embedding_{}.{}" if record["embedding"] else "{}.lora_{}.{}.weight"
    updates = []
    for adapter, scale in record["scales"].items():
        a, b = (form.format(record["lora"], matrix, adapter) for matrix in "AB")
        if a not in sources or b not in sources:
            raise _refusal(path, f"it lacks {a!r} or {b!r}")
        updates.append(Update(sources[a], sources[b], scale, record["transposed"]))
    return tuple(updates)


def _refusal(path: str, why: str) -> CheckpointError:
    return CheckpointError(
        f"cannot fold the adapters of {path} into its weights: {why}. Load it into the peft model, and export that "
        "with merge_and_unload() and save_pretrained(); for plain LoRA, an sp.save of all its parameters can be merged"
    )
