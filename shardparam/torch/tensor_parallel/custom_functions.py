"""Gives a custom `autograd.Function` a split weight whole. Its `apply` does not ask the class of its arguments."""

from typing import Any

import torch

from shardparam.torch.uses import Watched

_apply = vars(torch.autograd.Function)["apply"]  # a class method of C++


def _whole(value: Any) -> Any:
    """Autograd would refuse the function's gradient, which has the whole's shape, for a piece."""
    source = value.shardparam_source(None) if isinstance(value, Watched) else None
    return value.clone() if source and source.whole_shape(value) else value


def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    return _apply(cls, *(map(_whole, args) if torch.overrides.has_torch_function(args) else args), **kwargs)


def watch_custom_functions() -> None:
    torch.autograd.Function.apply = classmethod(apply)
