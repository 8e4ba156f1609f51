"""Tensors as the arrays that a collective reads and writes."""

import functools
from typing import Any

import numpy as np
import torch

from shardparam.base.dtypes import NAMES, named
from shardparam.torch.distributed.private_names import AsyncCollectiveTensor, has_own_dispatch


class _Memory:
    """Shows NumPy a tensor's memory, and keeps it alive. `Tensor.numpy` would forbid resizing it, which FSDP does."""

    def __init__(self, tensor: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._tensor = tensor
        strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": shape,
            "strides": strides,
            "typestr": dtype.str,
            "version": 3,
        }


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _computing_dtype(dtype: Any) -> np.dtype | None:
    """NumPy's counterpart of a real dtype, if shardparam computes in it."""
    name = dtype_name(dtype)
    return named(name) if name == "bfloat16" or name in NAMES.values() else None


def as_memory(tensor: Any, call: str) -> np.ndarray:
    """A view of a tensor. Complex numbers are pairs along a last dim, and dtypes such as float8 are raw integers."""
    if type(tensor) is not torch.Tensor:
        tensor = _unwrapped(tensor, call)
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise NotImplementedError(
            f"shardparam's {call} takes dense tensors on the CPU, not a {tensor.layout} one on {tensor.device}"
        )
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError(f"{call} cannot use a lazily negated or conjugated view; pass its clone()")
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    shape = tuple(tensor.shape)
    dtype = _computing_dtype(tensor.dtype) or np.dtype(f"u{tensor.element_size()}")
    if 0 in shape:
        return np.empty(shape, dtype)
    if not tensor.untyped_storage().nbytes():
        raise ValueError(f"{call} got a tensor of shape {shape} whose storage has been freed")
    array = np.asarray(_Memory(tensor, shape, dtype))
    return array if array.dtype is dtype else array.view(dtype)


def _unwrapped(tensor: Any, call: str) -> Any:
    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.trigger_wait()
    if has_own_dispatch(tensor):
        raise NotImplementedError(
            f"shardparam's {call} takes plain tensors, not a {type(tensor).__name__}; of a DTensor, pass its to_local()"
        )
    return tensor


@functools.cache
def check_reduction(op: str, dtype: Any, call: str) -> None:
    """Refuse a reduction that means nothing for a dtype."""
    if _computing_dtype(dtype.to_real()) is None:
        is_allowed = False
    elif dtype.is_complex:
        is_allowed = op in ("sum", "mean")
    else:
        is_allowed = op not in (("and", "or", "xor") if dtype.is_floating_point else ("mean",))
    if not is_allowed:
        raise NotImplementedError(f"shardparam's {call} cannot take the {op!r} of {dtype_name(dtype)} tensors")


def describe(dtype: Any, shape: Any) -> str:
    return f"{dtype_name(dtype)} {tuple(shape)}"


def shapes_fit(a: Any, b: Any) -> bool:
    """Whether two shapes hold the same elements in the same order: they differ in dims of size 1, or one is flat."""
    if a == b:
        return True
    a, b = ([size for size in shape if size != 1] for shape in (a, b))
    return a == b or (min(len(a), len(b)) == 1 and np.prod(a) == np.prod(b))


def check_fit(tensor: Any, place: Any, call: str) -> None:
    if tensor.dtype != place.dtype or not shapes_fit(tensor.shape, place.shape):
        raise ValueError(
            f"{call} cannot put {describe(tensor.dtype, tensor.shape)} into {describe(place.dtype, place.shape)}"
        )
