"""Finding a PyTorch model's weights among stored names: ties, `torch.compile`'s prefix, and another architecture."""

import functools

import numpy as np

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.catalog import Catalog, Tensor
from shardparam.layout.boxes import chunks, shape_of
from shardparam.parameters.members import Members
from shardparam.slices.link import without_wrappers
from shardparam.slices.slice import Slice

_OF_ACTIVATIONS = ("input_scale", "output_scale", "k_scale", "v_scale")  # a quantizer's, which floats do not need
_CHUNK_ELEMENTS = 1 << 20


def _are_equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    for box in chunks(a.shape, _CHUNK_ELEMENTS):
        first, second = (np.empty(shape_of(box), tensor.entry.dtype) for tensor in (a, b))
        a.read(box, first)
        b.read(box, second)
        if first.tobytes() != second.tobytes():
            return False
    return True


class Names:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.used: set[str] = set()

    @functools.cached_property
    def _by_plain_name(self) -> dict[str, Tensor]:
        return {without_wrappers(name): tensor for name, tensor in self._catalog.tensors.items()}

    def find(self, key: str, slice: Slice) -> Tensor | None:
        """The tensor that is stored for a key, under any of its names."""
        names = [key, *slice.link.other_names(slice)] if slice.link else [key]
        stored = (self._catalog.tensors.get(name) or self._by_plain_name.get(without_wrappers(name)) for name in names)
        found = [tensor for tensor in stored if tensor]
        if not found:
            return None
        first, *others = found
        for other in others:
            if not _are_equal(first, other):
                raise CheckpointError(
                    f"{first.name!r} and {other.name!r} are one tied weight, but {self._catalog.path} holds different "
                    "values for them; untie them in the model"
                )
        self.used.update(tensor.name for tensor in found)
        return first

    def check_architecture(self, members: Members) -> None:
        """Raise if a name that was not used shows that the files are of another model than a whole one here."""
        asked, record = set(members.slices), self._catalog.manifest
        whole = [link for link in members.links if asked.issuperset(link.slices)]
        surplus = self._catalog.tensors.keys() - self.used - set(record.state if record else ()) if whole else ()
        for name in sorted(surplus):
            if name.rpartition(".")[2] in _OF_ACTIVATIONS:
                continue
            reasons = [link.contradiction(without_wrappers(name)) for link in whole]
            if reason := next(filter(None, reasons), None):
                raise CheckpointError(
                    f"{self._catalog.path} holds {name!r}, but {reason}, so it is of another architecture; "
                    "build the model that was saved, or pass strict=False to load what fits"
                )
