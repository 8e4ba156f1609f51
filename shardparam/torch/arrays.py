"""Between tensors and arrays, in the same memory."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from shardparam.base.dtypes import NAMES, as_dtype
from shardparam.torch.internals import refuse_access, storage_without_memory, tree_leaves, tree_map


def to_torch(array: np.ndarray) -> Any:
    if NAMES[array.dtype] == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def tensor_without_memory(shape: tuple[int, ...], dtype: Any, message: str) -> Any:
    """Any access to its values raises the message."""
    tensor = tensor_over(storage_without_memory(math.prod(shape) * dtype.itemsize), dtype, shape)
    refuse_access(tensor.untyped_storage(), message)
    return tensor


def tensor_over(storage: Any, dtype: Any, shape: tuple[int, ...], first_byte: int = 0) -> Any:
    """A contiguous tensor in a storage."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, first_byte // dtype.itemsize, shape)


def numpy_dtype(dtype: Any, owner: str) -> np.dtype:
    return as_dtype(str(dtype).removeprefix("torch."), owner)


def _fields(value: Any) -> list[str]:
    """Of an object that is a container of tensors."""
    if isinstance(value, torch.distributions.Distribution):
        return list(vars(value))
    return list(getattr(type(value), "__dataclass_fields__", ()))


def tensors_in(value: Any) -> Iterator[Any]:
    """Those in nested containers, dataclasses and distributions."""
    for leaf in [value] if isinstance(value, torch.Tensor) else tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, dict | list | tuple):  # a subclass that PyTorch does not know
            yield from tensors_in(list(leaf.values() if isinstance(leaf, dict) else leaf))
        elif fields := _fields(leaf):
            yield from tensors_in([getattr(leaf, field, None) for field in fields])


def with_copies(value: Any, is_chosen: Callable[[Any], bool]) -> Any:
    """The same containers, with a clone in place of each chosen tensor. Objects are changed in place."""

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone() if is_chosen(leaf) else leaf
        for field in _fields(leaf):
            object.__setattr__(leaf, field, with_copies(getattr(leaf, field, None), is_chosen))
        return leaf

    return tree_map(replace, value) if any(map(is_chosen, tensors_in(value))) else value


def digest_of_arguments(args: Any, kwargs: Any) -> int:
    """Of all the tensors, arrays, numbers and strings among a call's arguments."""
    digest, arguments = xxhash.xxh3_64(), (args, sorted(kwargs.items()))
    for tensor in tensors_in(arguments):
        parts = tensor.unbind() if tensor.is_nested else [tensor]
        for part in parts:
            values = part.detach().to_dense().resolve_conj().resolve_neg()
            digest.update(f"{values.dtype}{values.shape}".encode())
            flat = values.reshape(-1) if values.is_contiguous() else values.contiguous().view(-1)
            digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            digest.update(repr(leaf.shape).encode() + leaf.tobytes())
        elif isinstance(leaf, numbers.Number | str) and not isinstance(leaf, bool):
            digest.update(repr(leaf).encode())
    return digest.intdigest()


def with_subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [cls, *(found for child in children for found in with_subclasses(child))]
