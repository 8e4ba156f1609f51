"""Differentiable collectives on tensors."""

import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from shardparam.base.dtypes import as_array
from shardparam.base.errors import WrongTypeError
from shardparam.comm.adjoints import Collectives, Map, Pair
from shardparam.comm.communicator import Communicator
from shardparam.gradients.terms import Alike
from shardparam.torch.arrays import to_torch
from shardparam.torch.guards import gradient_of
from shardparam.torch.internals import never_compiled

# It is told of each collective that the program calls, before anything is sent.
listener: ContextVar[Callable[[Communicator], None] | None] = ContextVar("listener", default=None)


def _announce(comm: Any) -> None:
    if (listen := listener.get()) and isinstance(comm, Communicator):
        listen(comm)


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
    @never_compiled
    def backward(context: Any, gradient: Any) -> Any:
        return _Linear.apply(gradient, *context.maps), None, None


def _note_mixing(node: Any, comm: Communicator, name: str) -> None:
    """Has the modules whose gradients pass through this node check that its ranks' samples count alike."""
    alike = Alike(f"the backward of sp.torch.{name} has mixed their gradients", comm.ranks)

    def tell_modules(*_: Any) -> None:
        waiting = [node_reference()]
        while waiting:
            if (current := waiting.pop()) is not None and alike.ranks not in current.metadata:
                current.metadata[alike.ranks] = True  # so that the graph is walked once, however many calls it has
                waiting += [following for following, _ in current.next_functions]
                if (weight := getattr(current, "variable", None)) is not None and (gradient := gradient_of(weight)):
                    del current.metadata[alike.ranks]  # a weight's node may outlive this graph
                    gradient.siblings.assume(alike)

    if comm.size > 1 and node is not None:
        node_reference = weakref.ref(node)
        node.register_prehook(tell_modules)


@never_compiled
def _apply_and_watch(make_pair: Callable[..., Pair], x: Any, comm: Communicator, *arguments: Any) -> Any:
    _announce(comm)
    result = _apply(make_pair, x, comm, *arguments)
    if result is not x and "same" not in arguments:  # that backward sends nothing
        _note_mixing(result.grad_fn, comm, make_pair.__name__)
    return result


@never_compiled
def _apply(make_pair: Callable[..., Pair], x: Any, *arguments: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        raise WrongTypeError(f"sp.torch.{make_pair.__name__} takes a tensor, not {type(x).__name__}")
    forward, backward, _ = make_pair(tuple(x.shape), *arguments)
    if x.requires_grad and torch.is_grad_enabled():
        return _Linear.apply(x, forward, backward)
    return x if forward is None else _run(forward, x)


class _Exchange(torch.autograd.Function):
    """Sends each rank its piece. It is its own adjoint."""

    @staticmethod
    def forward(context: Any, comm: Communicator, *pieces: Any) -> Any:
        context.comm = comm
        return tuple(map(to_torch, comm.exchange([piece.resolve_neg() for piece in pieces])))

    @staticmethod
    @never_compiled
    def backward(context: Any, *gradients: Any) -> Any:
        return None, *_Exchange.apply(context.comm, *gradients)


@never_compiled
def exchange(pieces: Iterable[Any], comm: Communicator) -> list[Any]:
    """Collective over `comm`: send `pieces[j]` to rank `j`, and return what arrives. The gradients go back.

    The backward pass is collective too, so on every rank some piece must need a gradient, and some result be used.
    """
    listed = list(pieces)
    if not isinstance(comm, Communicator) or not all(isinstance(piece, torch.Tensor) for piece in listed):
        raise WrongTypeError('sp.torch.exchange takes a list of tensors, and then a communicator such as mesh["ep"]')
    _announce(comm)
    arrived = list(_Exchange.apply(comm, *listed))
    _note_mixing(next((piece.grad_fn for piece in arrived if piece.grad_fn), None), comm, "exchange")
    return arrived


unwatched = Collectives(_apply)  # for callers that see to the ranks' weights themselves
_COLLECTIVES = Collectives(_apply_and_watch)
all_reduce, all_gather, fan_out = _COLLECTIVES.all_reduce, _COLLECTIVES.all_gather, _COLLECTIVES.fan_out
split, reduce_scatter, all_to_all = _COLLECTIVES.split, _COLLECTIVES.reduce_scatter, _COLLECTIVES.all_to_all
