"""What `merge` writes: which tensors, under which names, and in which dtypes."""

import re
from typing import NamedTuple

import numpy as np

from shardparam.base.casts import is_float
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.catalog import Catalog, Tensor
from shardparam.checkpoint.naming import split_state_name
from shardparam.checkpoint.quantized import Quantization
from shardparam.checkpoint.safetensors_file import Entry


class Output(NamedTuple):
    entry: Entry
    source: Tensor
    is_state: bool
    quantization: Quantization | None = None  # if the source is to be multiplied by its scale


def select(catalog: Catalog, with_optimizer: bool = False, dtype: np.dtype | None = None) -> list[Output]:
    """`dtype` is for float and quantized weights. An optimizer's state keeps its own, which it needs to go on."""
    state, quantization, outputs, applied = catalog.state, Quantization(catalog), [], set[str]()
    for name, tensor in catalog.tensors.items():
        output = Output(tensor.entry, tensor, name in state)
        if dtype is not None and name not in state:
            quantization.refuse_if_packed(name)
            is_scaled = quantization.scale(tensor, dtype) is not None
            applied.update(quantization.companions(tensor) if is_scaled else ())
            if is_scaled or is_float(tensor.entry.dtype):
                output = Output(Entry.of(name, dtype, tensor.shape), tensor, False, quantization if is_scaled else None)
        outputs += [output] * (with_optimizer or name not in state)
    return [output for output in outputs if output.entry.name not in applied]


def _pattern(old: str) -> re.Pattern[str]:
    """Whole parts between dots, or the start of the name if it is empty."""
    start, end = r"(?<![^.])" * (old[:1] != "."), r"(?![^.@])" * old[-1:].isalnum()
    return re.compile(start + re.escape(old) + end)


def renamed(outputs: list[Output], old: str, new: str) -> list[Output]:
    """With `new` in place of the first `old` in each parameter's name, which its state's names follow."""
    pattern, found, matches = _pattern(old), dict[str, Output](), 0
    for output in outputs:
        head, name = split_state_name(output.entry.name) if output.is_state else ("", output.entry.name)
        name, count = pattern.subn(lambda _: new, name, 1) if name else (name, 0)
        if count and not name:
            raise CheckpointError(f"--rename {old}={new} would leave {output.source.name!r} without a name")
        if other := found.get(head + name):
            both = f"{other.source.name!r} and {output.source.name!r}"
            raise CheckpointError(f"--rename {old}={new} would give {both} the same name, {head + name!r}")
        found[head + name], matches = output._replace(entry=output.entry._replace(name=head + name)), matches + count
    if not matches:
        raise CheckpointError(
            f"--rename {old}={new} matches no name; it takes whole parts between dots, and `shardparam inspect` lists "
            "the names"
        )
    return list(found.values())
