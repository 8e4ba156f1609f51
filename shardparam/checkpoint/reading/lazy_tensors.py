"""`open_checkpoint`: stored tensors as `MetaTensor`s, which can be sliced and transposed before anything is read."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardparam.base import allocation
from shardparam.base.casts import check_cast, is_float
from shardparam.base.dtypes import float32
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.disk.system import file_errors
from shardparam.checkpoint.reading.catalog import Tensor, open_catalog
from shardparam.hf.quantization import Quantization
from shardparam.init.initializer import Initializer, Site
from shardparam.init.meta import MetaTensor, initializer
from shardparam.layout.boxes import Box, Shape, shape_of, whole


@dataclass(frozen=True, eq=False, repr=False)
class _View(Initializer):
    """`box` of a stored tensor, seen with its dims in the order `dims`. Those left out have been indexed away."""

    tensor: Tensor
    box: Box
    dims: tuple[int, ...]
    quantization: Quantization
    source: str = ""  # tells this save from others
    light = False

    def __repr__(self) -> str:
        return f"Stored({self.tensor.name!r}, {[(side.start, side.stop) for side in self.box]}, dims={self.dims})"

    @property
    def signature(self) -> str:
        return repr(self)

    @property
    def shape(self) -> Shape:
        sizes = shape_of(self.box)
        return tuple(sizes[dim] for dim in self.dims)

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        if shape != self.shape:
            raise ValueError(f"the stored {self.tensor.name!r} has shape {self.shape}, not {shape}")
        check_cast(self.tensor.dtype, dtype, "the dtype")

    def narrowed(self, box: Box) -> Box:
        """A box of this view, as one of the stored tensor."""
        stored = list(self.box)
        for dim, side in zip(self.dims, box):
            stored[dim] = slice(stored[dim].start + side.start, stored[dim].start + side.stop)
        return tuple(stored)

    def make(self, site: Site, box: Box) -> np.ndarray:
        out = allocation.zeros(shape_of(box), site.dtype)
        gone = [dim for dim in range(len(self.box)) if dim not in self.dims]
        as_stored = out.reshape(out.shape + (1,) * len(gone)).transpose(np.argsort([*self.dims, *gone]))
        with file_errors(f"read {self.tensor.name!r}"):
            scale = self.quantization.scale(self.tensor.name, site.dtype)
        if scale and not is_float(self.tensor.dtype):  # the caller sees the scale too, and may apply it
            raise CheckpointError(
                f"{self.tensor.name!r} is quantized, so its integers are not its values; use sp.load, which applies "
                "the stored scale, or read() it as integers and multiply by the scale"
            )
        self.tensor.read_into(as_stored, self.narrowed(box), scale)
        return out


class StoredTensor(MetaTensor):
    """A `MetaTensor` whose values lie in a checkpoint's files."""

    init: _View
    _FIX = "call read() on it, or init_data() on a parameter made from it"

    def _with(self, box: Box, dims: tuple[int, ...]) -> StoredTensor:
        view = replace(self.init, box=box, dims=dims)
        return StoredTensor(view, view.shape, self.dtype)

    def __getitem__(self, key: Any) -> StoredTensor:  # type: ignore[override]
        """Integers, slices with a step of 1, and one `...`."""
        items = list(key) if isinstance(key, tuple) else [key]
        at = next((i for i, item in enumerate(items) if item is ...), len(items))
        before, after = items[:at], items[at + 1 :]
        items = before + [slice(None)] * (self.ndim - len(before) - len(after)) + after
        if len(items) != self.ndim:
            raise IndexError(f"too many indices for the stored {self.init.tensor.name!r}, of shape {self.shape}")
        box, dims = [], []
        for item, size, dim in zip(items, self.shape, self.init.dims):
            if isinstance(item, slice) and item.step in (None, 1):
                chosen = range(size)[item]
                box.append(slice(chosen.start, chosen.start + len(chosen)))
                dims.append(dim)
            elif isinstance(item, int | np.integer) and -size <= item < size:
                box.append(slice(operator.index(item) % size, operator.index(item) % size + 1))
            else:
                raise IndexError(
                    f"cannot index the stored {self.init.tensor.name!r} {self.shape} with {item!r}; "
                    "use integers in range and slices with a step of 1, or read() it first"
                )
        return self._with(self.init.narrowed(tuple(box)), tuple(dims))

    def transpose(self, *dims: Any) -> StoredTensor:
        """As NumPy's."""
        order = np.empty(range(self.ndim)).transpose(*dims).shape  # a shape that spells out where each dim goes
        return self._with(self.init.box, tuple(self.init.dims[dim] for dim in order))

    @property
    def T(self) -> StoredTensor:
        return self.transpose()

    def astype(self, dtype: Any) -> StoredTensor:
        """The same values, to be read in another dtype."""
        return StoredTensor(self.init, self.shape, initializer(self.init, self.shape, dtype).dtype)

    def read(self) -> np.ndarray:
        """All of it, as an array."""
        return self.init.make(Site(self.shape, self.dtype), whole(self.shape))


def open_checkpoint(path: Any) -> dict[str, StoredTensor]:
    """Each stored tensor by name. The files are held, so a later save cannot change what they read.

    8-bit floats, which a parameter cannot hold, appear as float32, multiplied by their scale, which is then left out.

    Args:
        path: anything that `load` reads.
    """
    catalog = open_catalog(path)
    if catalog.tensors and all(tensor.entry.bits < 8 for tensor in catalog.tensors.values()):
        raise CheckpointError(f"{catalog.path} holds only packed dtypes, which NumPy cannot")
    stored, digest, applied = {}, catalog.source.values_digest(), set()
    for name, tensor in catalog.tensors.items():
        is_narrow = tensor.entry.bits < 8 or (tensor.entry.bits == 8 and is_float(tensor.dtype))
        dims = tuple(range(len(tensor.shape)))
        view = _View(tensor, whole(tensor.shape), dims, catalog.quantization, digest)
        stored[name] = StoredTensor(view, tensor.shape, float32 if is_narrow else tensor.dtype)
        if is_narrow and tensor.entry.bits == 8:
            applied.update(catalog.quantization.companions(name))
    return {name: tensor for name, tensor in stored.items() if name not in applied}
