"""What `merge` writes: which tensors, under which names, and in which dtypes."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardparam.base.casts import is_float
from shardparam.base.dtypes import widened
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.format.names import split_state_name
from shardparam.checkpoint.format.safetensors_file import Entry
from shardparam.checkpoint.reading.catalog import Catalog, Tensor
from shardparam.checkpoint.reading.reads import Conversion
from shardparam.hf.quantization import Scale, unpacked_name
from shardparam.layout.boxes import Box, shape_of


class LowRankTerm(NamedTuple):
    """LoRA's `scale * B @ A`, or its transpose."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool

    def over(self, box: Box, dtype: np.dtype) -> np.ndarray:
        """Its values in a box of the weight."""
        rows, columns = reversed(box) if self.is_transposed else box
        inner = slice(0, self.a.shape[0])
        product = self.b.read((rows, inner), dtype) @ self.a.read((inner, columns), dtype)
        product *= self.scale
        return product.T if self.is_transposed else product


class Output(NamedTuple):
    """A tensor of the merged files: its entry there, and the stored tensor that it is made from."""

    entry: Entry
    source: Tensor
    is_state: bool
    read_scale: Callable[[], Scale | None] | None = None  # if it is dequantized. Only one scale is held at a time
    terms: tuple[LowRankTerm, ...] = ()  # that are added to the source

    @property
    def name(self) -> str:
        return self.entry.name

    def named(self, name: str) -> Output:
        return self._replace(entry=self.entry._replace(name=name))

    def add_up(self, box: Box, scale: Scale | None, out: np.ndarray) -> None:
        """Fill `out` with a box of the source plus the terms, which is rounded only once."""
        total = np.empty(shape_of(box), widened(out.dtype))
        self.source.read_into(total, box, scale)
        for term in self.terms:
            total += term.over(box, total.dtype)
        np.copyto(out, Conversion(self.name, total.dtype, out.dtype).checked(total, box), casting="unsafe")


def select(catalog: Catalog, with_optimizer: bool = False, dtype: np.dtype | None = None) -> list[Output]:
    """The outputs for a catalog. `dtype` is for float and quantized weights; state keeps its own, to go on from."""
    outputs, applied, quantization = [], set[str](), catalog.quantization
    for name, tensor in catalog.tensors.items():
        if name in catalog.state:
            if with_optimizer:
                outputs.append(Output(tensor.entry, tensor, True))
        elif dtype is None:
            outputs.append(Output(tensor.entry, tensor, False))
        elif quantization.scale(name, dtype):
            applied.update(quantization.companions(name))
            read_scale = functools.partial(quantization.scale, name, dtype)
            outputs.append(Output(Entry.of(name, dtype, tensor.shape), tensor, False, read_scale))
        else:
            quantization.refuse_packed(unpacked_name(name) or "")
            entry = Entry.of(name, dtype, tensor.shape) if is_float(tensor.dtype) else tensor.entry
            outputs.append(Output(entry, tensor, False))
    return [output for output in outputs if output.name not in applied]


def with_names(outputs: list[Output], new_name: Callable[[str], str], cause: str) -> list[Output]:
    """With another name for each parameter, which its state's names follow. An error blames the `cause`."""
    found: dict[str, Output] = {}
    for output in outputs:
        slot, parameter = split_state_name(output.name) if output.is_state else ("", output.name)
        name = slot + new_name(parameter) if parameter else slot
        if parameter and name == slot:
            raise CheckpointError(f"{cause} would leave {output.source.name!r} without a name")
        if other := found.get(name):
            both = f"{other.source.name!r} and {output.source.name!r}"
            raise CheckpointError(f"{cause} would give {both} the same name, {name!r}")
        found[name] = output.named(name)
    return list(found.values())


def renamed(outputs: list[Output], old: str, new: str) -> list[Output]:
    """With `new` in place of the first `old` in each name. Both are whole parts, whatever dots they are given with."""
    # `old` begins and ends where a part does, and a layerwise copy's last part ends at its `@`. A dot of its own keeps
    # it from the name's start or end. If it is empty, it is at the start.
    pattern = "^"
    if parts := old.strip("."):
        start = r"(?<=\.)" if old.startswith(".") else r"(?<![^.])"
        end = r"(?=\.)" if old.endswith(".") else r"(?![^.@])"
        pattern = start + re.escape(parts) + end
    matched = []

    def new_name(name: str) -> str:
        if not (match := re.search(pattern, name)):
            return name
        matched.append(name)
        before, after = name[: match.start()].removesuffix("."), name[match.end() :]
        head = ".".join(filter(None, [before, *new.split(".")]))
        if after.startswith("@"):
            return head and head + after
        return ".".join(filter(None, [head, after.removeprefix(".")]))

    outputs = with_names(outputs, new_name, f"--rename {old}={new}")
    if not matched:
        raise CheckpointError(
            f"--rename {old}={new} matches no name; it takes whole parts between dots, and `shardparam inspect` lists "
            "the names"
        )
    return outputs
