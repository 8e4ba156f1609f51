"""The differentiable collectives, each as a function on arrays and its adjoint. They know no autograd library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.errors import WrongTypeError, check_integer
from shardparam.comm.communicator import Communicator
from shardparam.comm.views import move
from shardparam.layout.boxes import Shape, along, cut, piece_of

Map = Callable[[np.ndarray], np.ndarray]


class Pair(NamedTuple):
    """For one input shape. `None` stands for the array as it is."""

    forward: Map | None
    backward: Map | None
    shape: Shape  # of the result


def _check(name: str, comm: Any, grad: Any = "same") -> None:
    if not isinstance(comm, Communicator):
        raise WrongTypeError(f'{name} takes a communicator, such as mesh["tp"] or sp.world(), not {comm!r}')
    if grad not in ("same", "sum"):
        raise ValueError(
            f'{name}\'s grad must be "same", for ranks that go on to compute the same thing, or "sum", for ranks '
            f"whose samples or later work differ; not {grad!r}"
        )


def _dim(name: str, shape: Shape, dim: Any) -> int:
    if not -len(shape) <= check_integer(dim, f"{name}'s dim") < len(shape):
        raise ValueError(f"{name}: dim {dim} is out of range for shape {shape}")
    return int(dim) % len(shape)


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _my_length(comm: Communicator, length: int) -> int:
    side = cut(length, comm.size, comm.rank)
    return side.stop - side.start


def _sides(name: str, comm: Communicator, length: int) -> list[slice]:
    """Collective over `comm`: where each rank's length lies when they are joined."""
    stops = np.cumsum(comm.lengths(name, length)).tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops)]


def all_reduce(shape: Shape, comm: Communicator, grad: str) -> Pair:
    _check("all_reduce", comm, grad)
    return Pair(comm.all_reduce, comm.all_reduce if grad == "sum" else None, shape)


def fan_out(shape: Shape, comm: Communicator) -> Pair:
    _check("fan_out", comm)
    return Pair(None, comm.all_reduce, shape)


def all_gather(shape: Shape, comm: Communicator, dim: int, grad: str) -> Pair:
    """Collective over `comm`, whose ranks may differ along `dim`."""
    _check("all_gather", comm, grad)
    dim = _dim("all_gather", shape, dim)
    sides = _sides("all_gather", comm, shape[dim])
    is_even = sides == [cut(sides[-1].stop, comm.size, rank) for rank in range(comm.size)]

    def backward(gradient: np.ndarray) -> np.ndarray:
        if grad == "sum" and is_even:
            return comm.reduce_scatter(gradient, dim)
        whole = comm.all_reduce(gradient) if grad == "sum" else gradient
        return whole[along(whole.shape, dim, sides[comm.rank])].copy()

    return Pair(lambda x: comm.all_gather(x, dim), backward, _resized(shape, dim, sides[-1].stop))


def split(shape: Shape, comm: Communicator, dim: int) -> Pair:
    _check("split", comm)
    dim = _dim("split", shape, dim)
    piece = _resized(shape, dim, _my_length(comm, shape[dim]))
    return Pair(lambda x: piece_of(x, dim, comm.size, comm.rank).copy(), lambda g: comm.all_gather(g, dim), piece)


def reduce_scatter(shape: Shape, comm: Communicator, dim: int) -> Pair:
    _check("reduce_scatter", comm)
    dim = _dim("reduce_scatter", shape, dim)
    return split(shape, comm, dim)._replace(forward=lambda x: comm.reduce_scatter(x, dim))


def all_to_all(shape: Shape, comm: Communicator, split_dim: int, concat_dim: int) -> Pair:
    """Collective over `comm`, whose ranks may differ along `concat_dim`."""
    _check("all_to_all", comm)
    cut_at, join_at = _dim("all_to_all", shape, split_dim), _dim("all_to_all", shape, concat_dim)
    sides = _sides("all_to_all", comm, shape[join_at])
    if cut_at == join_at:
        stops = np.cumsum([_my_length(comm, side.stop - side.start) for side in sides]).tolist()
        sides = [slice(start, stop) for start, stop in zip([0, *stops], stops)]
    result = _resized(_resized(shape, cut_at, _my_length(comm, shape[cut_at])), join_at, sides[-1].stop)

    def backward(gradient: np.ndarray) -> np.ndarray:
        out = np.empty(shape, gradient.dtype)
        with comm.operation:
            comm.agree(f"the backward of all_to_all({cut_at}, {join_at})")
            sends = ((j, gradient[along(gradient.shape, join_at, side)]) for j, side in enumerate(sides))
            move(comm, sends, ((j, piece_of(out, cut_at, comm.size, j)) for j in range(comm.size)))
        return out

    return Pair(lambda x: comm.all_to_all(x, cut_at, join_at), backward, result)


class Collectives:
    """The public functions, for a library that can `apply(make_pair, x, *arguments)` to one of its own arrays."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply

    def all_reduce(self, x: Any, comm: Communicator, *, grad: str) -> Any:
        """Collective over `comm`: the sum of every rank's `x`.

        With `grad="same"`, for ranks that go on to compute the same thing, the gradient passes as it is. With
        `grad="sum"`, for ranks whose samples or later work differ, it is summed.
        """
        return self._apply(all_reduce, x, comm, grad)

    def all_gather(self, x: Any, comm: Communicator, dim: int = 0, *, grad: str) -> Any:
        """Collective over `comm`: every rank's `x`, joined along `dim`, in which they may differ.

        The gradient is this rank's piece of the result's if `grad="same"`, and of the ranks' sum of those if "sum".
        """
        return self._apply(all_gather, x, comm, dim, grad)

    def fan_out(self, x: Any, comm: Communicator) -> Any:
        """Collective over `comm` in backward: `x` itself, for ranks that each use a part. Its gradient is summed."""
        return self._apply(fan_out, x, comm)

    def split(self, x: Any, comm: Communicator, dim: int = 0) -> Any:
        """Collective over `comm` in backward: this rank's piece along `dim` of a common `x`. Gradients are joined."""
        return self._apply(split, x, comm, dim)

    def reduce_scatter(self, x: Any, comm: Communicator, dim: int = 0) -> Any:
        """Collective over `comm`: this rank's piece along `dim` of the ranks' summed `x`. Gradients are joined."""
        return self._apply(reduce_scatter, x, comm, dim)

    def all_to_all(self, x: Any, comm: Communicator, split_dim: int, concat_dim: int) -> Any:
        """Collective over `comm`: cut `x` along `split_dim`, send piece `j` to rank `j`, and join along `concat_dim`.

        The gradient goes the reverse way.
        """
        return self._apply(all_to_all, x, comm, split_dim, concat_dim)
