"""Differentiable collectives on tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from shardparam.base.dtypes import as_array
from shardparam.base.errors import WrongTypeError
from shardparam.comm.adjoints import Collectives, Map, Pair
from shardparam.comm.communicator import Communicator
from shardparam.torch.arrays import to_torch


def _run(function: Map | None, x: Any) -> Any:
    return (
        x.view_as(x) if function is None else to_torch(np.asarray(function(as_array(x.resolve_neg(), "a collective"))))
    )


class _Linear(torch.autograd.Function):
    """A linear map with its adjoint. The adjoint's own adjoint is the map, so it can be differentiated again."""

    @staticmethod
    def forward(context: Any, x: Any, forward: Map | None, backward: Map | None) -> Any:
        context.maps = backward, forward
        return _run(forward, x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _Linear.apply(gradient, *context.maps), None, None


def _apply(make_pair: Callable[..., Pair], x: Any, *arguments: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        raise WrongTypeError(f"sp.torch.{make_pair.__name__} takes a tensor, not {type(x).__name__}")
    forward, backward, _ = make_pair(tuple(x.shape), *arguments)
    if x.requires_grad and torch.is_grad_enabled():
        return _Linear.apply(x, forward, backward)
    return x if forward is None else _run(forward, x)


class _Exchange(torch.autograd.Function):
    """It is its own adjoint."""

    @staticmethod
    def forward(context: Any, comm: Communicator, *pieces: Any) -> Any:
        context.comm = comm
        return tuple(map(to_torch, comm.exchange([piece.resolve_neg() for piece in pieces])))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, *_Exchange.apply(context.comm, *gradients)


def exchange(pieces: Iterable[Any], comm: Communicator) -> list[Any]:
    """Collective over `comm`: send `pieces[j]` to rank `j`, and return what arrives. The gradients go back.

    The backward pass is collective too, so on every rank some piece must need a gradient, and some result be used.
    """
    listed = list(pieces)
    if not isinstance(comm, Communicator) or not all(isinstance(piece, torch.Tensor) for piece in listed):
        raise WrongTypeError('sp.torch.exchange takes a list of tensors, and then a communicator such as mesh["ep"]')
    return list(_Exchange.apply(comm, *listed))


_COLLECTIVES = Collectives(_apply)
all_reduce, all_gather, fan_out = _COLLECTIVES.all_reduce, _COLLECTIVES.all_gather, _COLLECTIVES.fan_out
split, reduce_scatter, all_to_all = _COLLECTIVES.split, _COLLECTIVES.reduce_scatter, _COLLECTIVES.all_to_all
