"""Between tensors and arrays, in the same memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from shardparam.base.dtypes import NAMES, as_dtype
from shardparam.torch.internals import tree_leaves


def to_torch(array: np.ndarray) -> Any:
    if NAMES[array.dtype] == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def numpy_dtype(dtype: Any, owner: str) -> np.dtype:
    return as_dtype(str(dtype).removeprefix("torch."), owner)


def tensors_in(value: Any) -> Iterator[Any]:
    """Those in nested containers, dataclasses and named tuples."""
    for leaf in [value] if isinstance(value, torch.Tensor) else tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, dict | list | tuple):  # a subclass that PyTorch does not know
            yield from tensors_in(list(leaf.values() if isinstance(leaf, dict) else leaf))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            yield from tensors_in([getattr(leaf, field, None) for field in leaf.__dataclass_fields__])
