"""Quantized weights: those that are multiplied by the scale stored beside them, and those that are refused.

A weight's *companions* are the stored tensors that say what its numbers mean: scales, zero points and the like.
"""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardparam.base.dtypes import FLOATS, widened
from shardparam.base.errors import CheckpointError
from shardparam.hf import config
from shardparam.layout.boxes import Box, Shape

# A companion's name is the weight's with an ending, or another name in the module of a `weight`.
_SCALE_ENDINGS = ("_scale", "_scale_inv")
_SCALE_NEIGHBOURS = ("scale", "qscale_weight", "scale_weight")  # DeepSeek's, Mistral's and ComfyUI's, for FP8
_OTHER_ENDINGS = (
    "_scale_2",
    "_scales",
    "_global_scale",
    "_zero_point",
    "_zeros",
    "_offset",
    "_g_idx",
    ".absmax",
    ".quant_map",
)
_OTHER_NEIGHBOURS = ("SCB", "scales", "zero", "zeros", "zero_point", "qzeros", "g_idx")
_NO_SCALES = ("zero_point", "zero", "zeros", "_offset", "g_idx")
_PACKED = ("qweight", "weight_packed", "weight._data", "W_q")  # in place of `weight`
_SCALE_WORD = re.compile(r"scal|amax|absmax", re.IGNORECASE)
_STATISTIC = re.compile(r"bias|running_(mean|var)")
_ACTIVATION_SCALE = re.compile(
    r"(.*[._])?(input|output|activation|act|q|k|v|kv|prob)_(scale|zero_point)(_ub|_inv)?"
    r"|(.*\.)?(qscale_act|scale_input|(input|output)_quantizer\.\w+)"
)


class Stored(Protocol):
    """What is needed here of a tensor in a file."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype_name(self) -> str: ...

    def read_all(self) -> np.ndarray: ...


class Scale(NamedTuple):
    """A quantized tensor's factors, one for each block of this shape."""

    factors: np.ndarray
    block: Shape

    def over(self, box: Box) -> np.ndarray:
        """The factors for a box, which broadcast against it."""
        factors = self.factors
        for dim, (side, size) in enumerate(zip(box, self.block)):
            if factors.shape[dim] > 1:
                factors = factors.take(np.arange(side.start, side.stop) // size, dim)
        return factors


def is_activation_scale(name: str) -> bool:
    """Whether a tensor is for quantizing activations, so that a model of floats has no use for it."""
    return _ACTIVATION_SCALE.fullmatch(name) is not None


def unpacked_name(name: str) -> str | None:
    """The name of the weight that is packed into a tensor of this name, if one is."""
    return next((name.removesuffix(end) + "weight" for end in _PACKED if f".{name}".endswith(f".{end}")), None)


class Quantization:
    """How the tensors of one model, which lies at `path` in `folder`, are turned into floats."""

    def __init__(self, tensors: Mapping[str, Stored], path: str, folder: str) -> None:
        self._tensors, self._path, self._folder = tensors, path, folder

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The `quantization_config` in the folder."""
        return config.quantization_of(config.read_config(self._folder))

    def companions(self, name: str) -> list[str]:
        """A tensor's companions, as far as their names are known. A tensor of plain floats has none."""
        if not _may_be_quantized(name, self._tensors[name].dtype_name):
            return []
        return self._beside(name, _SCALE_ENDINGS + _OTHER_ENDINGS, _SCALE_NEIGHBOURS + _OTHER_NEIGHBOURS)

    def refuse_packed(self, weight: str) -> None:
        """Raise if a weight is missing only because it is stored in a packed form."""
        for ending in _PACKED:
            packed = weight.removesuffix("weight") + ending
            if packed in self._tensors and unpacked_name(packed) == weight:
                raise self._refusal(weight, f"it is packed into {packed!r}")

    def scale(self, name: str, target: np.dtype, asked: Container[str] = ()) -> Scale | None:
        """What a tensor is multiplied by on its way into `target`. Whoever has `asked` for its scales gets it raw."""
        dtype_name = self._tensors[name].dtype_name
        if target not in FLOATS or not _may_be_quantized(name, dtype_name):
            return None
        known = self.companions(name)
        suspects = self._suspects(name, known) if _is_fp8(dtype_name) else []
        scales = [other for other in known + suspects if not other.endswith(_NO_SCALES)]
        if scales and all(other in asked for other in scales):
            return None
        found = [other for other in known + suspects if other not in asked or other not in scales]
        if not found:
            if (_is_fp8(dtype_name) or dtype_name.endswith("int8")) and name.endswith("weight") and self.config:
                raise self._refusal(name, "config.json says that it is quantized, but it has no weight_scale")
            return None
        needed = [other for other in found if other != f"{name}_zero_point" or self._tensors[other].read_all().any()]
        understood = self._beside(name, _SCALE_ENDINGS, _SCALE_NEIGHBOURS if _is_fp8(dtype_name) else ())
        if not (_is_fp8(dtype_name) or dtype_name == "int8") or len(needed) != 1 or needed[0] not in understood:
            beside = " and ".join(map(repr, needed or found))
            raise self._refusal(name, f"it is {dtype_name}, and seems to be quantized with {beside}")
        block = self._block(name, needed[0])
        factors = self._factors(name, needed[0]).astype(widened(target))
        return Scale(factors.reshape(_grid(self._tensors[name].shape, block)), block)

    def _beside(self, name: str, endings: tuple[str, ...], neighbours: tuple[str, ...]) -> list[str]:
        names = [name + ending for ending in endings]
        if _leaf(name) == "weight":
            names += [name.removesuffix("weight") + neighbour for neighbour in neighbours]
        return [other for other in names if other in self._tensors]

    def _suspects(self, name: str, known: list[str]) -> list[str]:
        """The tensors of unknown names that could be an FP8 tensor's scale, by their name or their size."""
        size, has_scale = math.prod(self._tensors[name].shape), any(not k.endswith(_NO_SCALES) for k in known)
        own = self._extensions(name)
        module = _module(name)
        neighbours = self._strays.get(module, []) if _leaf(name) == "weight" else self._stray_scales.get(module, [])
        suspects = []
        for other in dict.fromkeys(own + neighbours):
            if other == name or other in known or is_activation_scale(other) or _STATISTIC.search(_leaf(other)):
                continue
            tensor = self._tensors[other]
            could_be = _holds_factors(tensor.dtype_name) and math.prod(tensor.shape) < max(size, 2)
            if _SCALE_WORD.search(other[len(module) :]) or (could_be and not has_scale):
                suspects.append(other)
        return suspects

    @functools.cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._tensors)

    def _extensions(self, name: str) -> list[str]:
        """The names that go on from this one with `_` or `.`."""
        names, found = self._sorted_names, []
        for mark in "._":
            first, last = (bisect.bisect_left(names, name + end) for end in (mark, chr(ord(mark) + 1)))
            found += names[first:last]
        return found

    @functools.cached_property
    def _strays(self) -> dict[str, list[str]]:
        """By module, the names that do not go on from another tensor's, and so could belong to any."""
        owned = set(itertools.chain.from_iterable(map(self._extensions, self._tensors)))
        strays: dict[str, list[str]] = {}
        for name in self._tensors:
            if name not in owned:
                strays.setdefault(_module(name), []).append(name)
        return strays

    @functools.cached_property
    def _stray_scales(self) -> dict[str, list[str]]:
        return {module: [n for n in names if _SCALE_WORD.search(_leaf(n))] for module, names in self._strays.items()}

    def _block(self, name: str, scale_name: str) -> Shape:
        """The shape of the blocks that each factor covers."""
        tensor, stored = self._tensors[name], self._tensors[scale_name].shape
        shape = tuple(max(1, size) for size in tensor.shape)
        if math.prod(stored) == 1:
            return shape
        for sizes in config.block_sizes(self.config):
            block = (1,) * (len(shape) - len(sizes)) + sizes
            if len(block) == len(shape) and _is_same_grid(_grid(shape, block), stored):
                return block
        # Without a size that fits, the grid must leave no doubt. If blocks of a power of two tile a dim exactly, no
        # other power of two gives as many. But int8 with such scales may be two FP4 numbers in a byte.
        grid = stored + (1,) * (len(shape) - len(stored))
        if len(grid) == len(shape) and all(grid) and all(size % count == 0 for size, count in zip(shape, grid)):
            block = tuple(size // count for size, count in zip(shape, grid))
            cuts = [length for length, count in zip(block, grid) if length > 1 and count > 1]
            may_cut = len(stored) == len(shape) and _is_fp8(tensor.dtype_name)
            if not cuts or (may_cut and all(length.bit_count() == 1 for length in cuts)):
                return block
        raise self._refusal(
            name,
            f"its {scale_name!r}, of shape {stored}, is not per tensor or row of {tensor.shape}, and no config.json "
            "beside it gives a weight_block_size that fits",
        )

    def _factors(self, name: str, scale_name: str) -> np.ndarray:
        stored, is_fp8 = self._tensors[scale_name], _is_fp8(self._tensors[name].dtype_name)
        if is_fp8 and stored.dtype_name == "uint8":  # MXFP8's exponents, which are E8M0 by another name
            return np.ldexp(1.0, stored.read_all().astype(int) - 127)
        if "float" not in stored.dtype_name or (not is_fp8 and stored.dtype_name.startswith("float8")):
            raise self._refusal(name, f"its {scale_name!r} is {stored.dtype_name}, and no scale that fits it")
        return stored.read_all()

    def _refusal(self, name: str, why: str) -> CheckpointError:
        return CheckpointError(
            f"cannot make floats of {name!r} in {self._path}: {why}. Only FP8 and int8 weights with one scale, such as "
            "weight_scale or weight_scale_inv, are understood; use the unquantized model"
        )


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_fp8(dtype_name: str) -> bool:
    """E8M0 is for scales alone."""
    return dtype_name.startswith("float8") and "e8m0" not in dtype_name


def _holds_factors(dtype_name: str) -> bool:
    return dtype_name == "uint8" or ("float" in dtype_name and not _is_fp8(dtype_name))


def _may_be_quantized(name: str, dtype_name: str) -> bool:
    """Wider integers count only in a weight, and not in positions beside their own offset."""
    return _is_fp8(dtype_name) or dtype_name in ("int8", "uint8") or ("int" in dtype_name and "weight" in name)


def _grid(shape: Shape, block: Shape) -> Shape:
    """How many blocks there are along each dim."""
    return tuple(-(-max(1, size) // length) for size, length in zip(shape, block))


def _is_same_grid(grid: Shape, stored: Shape) -> bool:
    """A file may add or leave out dims of 1."""
    if len(grid) == len(stored):
        return grid == stored
    return [count for count in grid if count != 1] == [count for count in stored if count != 1]
