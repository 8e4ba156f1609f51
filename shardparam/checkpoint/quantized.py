"""Quantized weights: those that are multiplied by the scale stored beside them, and those that are refused."""

import functools
import math
import os
from collections.abc import Container
from typing import Any

import numpy as np

from shardparam.base.casts import is_float
from shardparam.base.dtypes import FLOATS, widened
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import manifest
from shardparam.checkpoint.catalog import Catalog, Tensor
from shardparam.checkpoint.conversion import Scale
from shardparam.layout.boxes import Shape

_PER_ROW, _PER_BLOCK = "_scale", "_scale_inv"
# What quantizers store beside a weight: under its name with an ending, or under another name in its module.
_ENDINGS = [_PER_ROW, _PER_BLOCK, "_scale_2", "_scales", "_global_scale", "_zero_point", "_zeros", "_offset", "_g_idx"]
_ENDINGS += [".absmax", ".quant_map"]
_NEIGHBOURS = ("SCB", "scale", "scales", "scale_weight", "zero", "zeros", "zero_point", "qzeros", "g_idx")
_NO_SCALES = ("zero_point", "zero", "zeros", "_offset", "g_idx")
_PACKED = ("qweight", "weight_packed", "weight._data", "W_q")  # in place of `weight`


class Quantization:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def companions(self, tensor: Tensor) -> list[str]:
        """The stored names that say what a tensor's numbers mean."""
        names = [tensor.name + ending for ending in _ENDINGS]
        if tensor.name.rpartition(".")[2] == "weight":
            names += [tensor.name.removesuffix("weight") + neighbour for neighbour in _NEIGHBOURS]
        return [name for name in names if name in self._catalog.tensors]

    def refuse_packed(self, name: str) -> None:
        """Raise if a name is missing only because it is stored in a packed form."""
        for packed in _PACKED if name.endswith("weight") else ():
            if (found := name.removesuffix("weight") + packed) in self._catalog.tensors:
                raise self._refusal(name, f"it is packed into {found!r}")

    def refuse_if_packed(self, stored_name: str) -> None:
        for packed in _PACKED:
            if stored_name.endswith(f".{packed}"):
                self.refuse_packed(stored_name.removesuffix(packed) + "weight")

    def scale(self, tensor: Tensor, target: np.dtype, asked: Container[str] = ()) -> Scale | None:
        """What the tensor is multiplied by on its way into `target`. Whoever has `asked` for its scale gets it raw."""
        if target not in FLOATS or tensor.entry.dtype in FLOATS:
            return None
        name, found = tensor.name, self.companions(tensor)
        if tensor.entry.bits > 8 and "weight" not in name:  # such as positions, beside their own offset
            return None
        if any(other in asked and not other.endswith(_NO_SCALES) for other in found):
            return None
        if not found:
            if tensor.entry.bits <= 8 and name.endswith("weight") and self._config:
                raise self._refusal(name, "config.json says that it is quantized, but it has no weight_scale")
            return None
        if (zero := f"{name}_zero_point") in found and not self._catalog.tensors[zero].whole().any():
            found.remove(zero)
        is_signed_byte = tensor.entry.code == "I8" or tensor.entry.code.startswith("F8")
        if not is_signed_byte or found not in ([name + _PER_ROW], [name + _PER_BLOCK]):
            beside = " and ".join(map(repr, found or [zero]))
            raise self._refusal(name, f"it is {tensor.entry.dtype_name}, quantized with {beside}")
        stored = self._catalog.tensors[found[0]]
        block = self._block(tensor, stored) if found[0].endswith(_PER_BLOCK) else self._row(tensor, stored)
        grid = tuple(-(-size // length) for size, length in zip(tensor.shape, block))
        if not is_float(stored.entry.dtype) or _squeezed(stored.shape) != _squeezed(grid):
            described = f"{stored.entry.dtype_name} {stored.shape}"
            raise self._refusal(name, f"its {stored.name!r} is {described}, and not {grid} floats")
        return Scale(stored.whole().astype(widened(target)).reshape(grid), block)

    def _row(self, tensor: Tensor, scale: Tensor) -> Shape:
        """The block that one factor covers: everything, or a row."""
        everything = tuple(max(1, size) for size in tensor.shape)
        if math.prod(scale.shape) == 1:
            return everything
        if scale.shape[:1] != tensor.shape[:1]:
            raise self._refusal(tensor.name, f"its {scale.name!r}, of shape {scale.shape}, is not per tensor or row")
        return (1, *everything[1:])

    def _block(self, tensor: Tensor, scale: Tensor) -> Shape:
        sizes = self._config.get("weight_block_size")
        sound = type(sizes) is list and all(type(size) is int and size > 0 for size in sizes)
        if not (sound and sizes and len(sizes) <= len(tensor.shape)):
            raise self._refusal(
                tensor.name,
                f"its {scale.name!r} is per block, but no config.json beside it gives weight_block_size as a list of "
                "positive integers",
            )
        return (1,) * (len(tensor.shape) - len(sizes)) + tuple(sizes)

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        """The model's `quantization_config`."""
        path = os.path.join(self._catalog.folder, "config.json")
        config = manifest.read_json(path) if os.path.exists(path) else {}
        for section in (config, config.get("text_config")):
            if isinstance(section, dict) and isinstance(found := section.get("quantization_config"), dict):
                return found
        return {key: config[key] for key in config.keys() & {"weight_block_size"}}

    def _refusal(self, name: str, why: str) -> CheckpointError:
        return CheckpointError(
            f"cannot make floats of {name!r} in {self._catalog.path}: {why}. Only FP8 and int8 weights with a "
            "weight_scale or weight_scale_inv are understood; use the unquantized model"
        )


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
