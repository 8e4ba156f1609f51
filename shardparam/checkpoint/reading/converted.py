"""A catalog's tensors as a model of transformers' sees them: under other names, or converted from several."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
lazy import torch

from shardparam.base import allocation
from shardparam.base.casts import is_float
from shardparam.base.dtypes import FLOATS, NAMES, as_array
from shardparam.checkpoint.reading.catalog import Catalog, Tensor
from shardparam.checkpoint.reading.reads import Conversion
from shardparam.hf.conversions import Conversions, Converter
from shardparam.layout.boxes import Box, Shape, shape_of, view_of, whole


class Converted(NamedTuple):
    """A weight that is computed from stored tensors. To read any box of it, all of it is made."""

    name: str
    shape: Shape
    converter: Converter
    catalog: Catalog

    @property
    def sources(self) -> list[Tensor]:
        return [self.catalog.tensors[name] for name in self.converter.sources]

    @property
    def dtype(self) -> np.dtype:
        return self.sources[0].dtype

    def can_fail(self, dtype: np.dtype) -> bool:
        """Whether reading it in this dtype may find a value that does not fit."""
        scale = self.catalog.quantization.scale
        return any(Conversion(t.name, t.dtype, dtype, scale(t.name, dtype)).can_fail for t in self.sources)

    def read_into(self, out: np.ndarray, box: Box) -> None:
        if out.size:
            made = self.converter.run(lambda name: self._read_source(self.catalog.tensors[name], out.dtype))
            np.copyto(out, view_of(as_array(made[self.name], self.name), box), casting="unsafe")

    def read(self, box: Box, dtype: np.dtype) -> np.ndarray:
        out = np.empty(shape_of(box), dtype)
        self.read_into(out, box)
        return out

    def _read_source(self, tensor: Tensor, dtype: np.dtype) -> Any:
        scale = self.catalog.quantization.scale(tensor.name, dtype)
        dtype = dtype if dtype in FLOATS and (scale or is_float(tensor.dtype)) else tensor.dtype
        values = allocation.zeros(tensor.shape, dtype)  # pages of its own, which the heap would keep
        tensor.read_into(values, whole(tensor.shape), scale)
        return torch.from_numpy(values.view(f"i{dtype.itemsize}")).view(getattr(torch, NAMES[dtype]))


def as_seen(catalog: Catalog, models: Iterable[Conversions]) -> dict[str, Tensor | Converted]:
    """The tensors by the names that these models give them. One that none of them changes keeps its name."""
    seen: dict[str, Tensor | Converted] = {}
    changed: set[str] = set()
    for model in models:
        for name, (converter, shape) in model.made.items():
            seen.setdefault(name, Converted(name, shape, converter, catalog))
            changed.update(converter.sources)
        for stored, name in model.renamed.items():
            if name != stored and not model.is_taken(name):
                seen.setdefault(name, catalog.tensors[stored])
                changed.add(stored)
    return {name: tensor for name, tensor in catalog.tensors.items() if name not in changed} | seen
