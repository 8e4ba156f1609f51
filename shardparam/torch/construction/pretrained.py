"""Lazy tensors whose values lie in the files of a pretrained model."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardparam.base import allocation
from shardparam.checkpoint.disk.system import file_errors
from shardparam.checkpoint.reading.catalog import Catalog, Tensor, catalog_of
from shardparam.checkpoint.reading.converted import Converted, as_seen
from shardparam.checkpoint.reading.source import Source
from shardparam.hf.conversions import Conversions
from shardparam.hf.quantization import is_activation_scale
from shardparam.init.initializer import Initializer, Site
from shardparam.layout.boxes import Box, Shape, shape_of
from shardparam.torch.construction.storage import Tracker


@dataclass(frozen=True, eq=False, repr=False)
class Pretrained(Initializer):
    """A recipe that reads a box of a stored or converted tensor."""

    tensor: Tensor | Converted
    catalog: Catalog
    source: str = ""
    light = False
    keyed = False

    def __repr__(self) -> str:
        return f"Pretrained({self.tensor.name!r})"

    @property
    def signature(self) -> str:
        return repr(self)

    def make(self, site: Site, box: Box) -> np.ndarray:
        out = allocation.zeros(shape_of(box), site.dtype)
        if isinstance(self.tensor, Converted):
            self.tensor.read_into(out, box)
        else:
            self.tensor.read_into(out, box, self.catalog.quantization.scale(self.tensor.name, site.dtype))
        return out


class _Files:
    """One model's files. They are held, so what replaces them later changes nothing."""

    def __init__(self, catalog: Catalog, tracker: Tracker) -> None:
        self._catalog, self._tracker, self._digest = catalog, tracker, catalog.source.values_digest()
        self._scales = {other for name in catalog.tensors for other in catalog.quantization.companions(name)}
        self._scales.update(filter(is_activation_scale, catalog.tensors if self._scales else ()))

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self._catalog.tensors.items() if name not in self._scales}

    def lazy_tensors(self, conversions: Conversions) -> dict[str, Callable[[Any], Any]]:
        seen = as_seen(self._catalog, [conversions])
        return {name: functools.partial(self._lazy, its) for name, its in seen.items() if name not in self._scales}

    def _lazy(self, tensor: Tensor | Converted, dtype: Any) -> Any:
        if 0 in tensor.shape:
            return torch.empty(tensor.shape, dtype=dtype)
        return self._tracker.create(tensor.shape, dtype, Pretrained(tensor, self._catalog, self._digest))


class PretrainedModels:
    """Opens the files of the models that `from_pretrained` makes in one `lazy()` block, and remembers those."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._models: list[Any] = []

    def open(self, paths: list[str], index: dict[str, str]) -> _Files:
        folder = os.path.dirname(paths[0])
        names = [os.path.relpath(path, folder) for path in paths]
        with file_errors(f"read {folder}"):
            return _Files(catalog_of(Source(folder, False, (names, index))), self._tracker)

    def note_model(self, model: Any) -> None:
        self._models.append(model)

    def weights(self) -> list[Any]:
        """Those that the models have now, new heads and adapters among them."""
        return [weight for model in self._models for weight in model.parameters()]
