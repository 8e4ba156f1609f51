"""`WeightNorm`: a weight written as `g * v / norm(v)`, with norms that may cross shards."""

import math
from typing import Any

import numpy as np

from shardparam.base.addresses import address
from shardparam.gradients import values
from shardparam.init.initializer import Site
from shardparam.init.meta import MetaTensor
from shardparam.layout.boxes import Box
from shardparam.layout.layout import Layout
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.replicas import Derived
lazy from shardparam.attributes.norm_kernels import blend, dots


def _crossed_axes(v: Parameter, dim: int | None) -> tuple[int, ...]:
    """The axes that cut a norm into pieces. A layerwise parameter's norms are its own."""
    by_dim = () if v.layerwise_parallel else v.slice.placement.grid.axes_by_dim
    return tuple(sorted(axis for d, axes in enumerate(by_dim) if d != dim for axis in axes))


def _sizes(array: np.ndarray, dim: int | None) -> tuple[int, int, int]:
    """The numbers of elements before `dim`, along it and after it."""
    if dim is None:
        return 1, 1, array.size
    return math.prod(array.shape[:dim]), array.shape[dim], math.prod(array.shape[dim + 1 :])


def _dots(v: Parameter, dim: int | None, *others: np.ndarray) -> np.ndarray:
    """Collective over the ranks that share the norms: the norms' squares, then `v`'s products with `others`."""
    data, layout = v.slice.values("take the norm of"), v.slice.placement.grid
    if not v.is_local:
        return np.zeros((1 + len(others), *data.shape))
    before, kept, after = _sizes(data, dim)
    sums = np.zeros((1 + len(others), kept))
    for other, out in zip((data, *others), sums):
        dots(data.dtype, address(data), address(other), before, after, out)
    world = v.slice.world
    group = world.among(layout.along(_crossed_axes(v, dim), world.rank))
    call = f"the weight norm of {v.name!r} ({v.slice.declaration}, dim={dim})"
    with group.operation:
        group.agree(f"{call} backward" if others else call)
        return group.all_reduce(sums).reshape(len(sums), *(n if d == dim else 1 for d, n in enumerate(data.shape)))


class _NormOf(Derived):
    """Initializes `g` as the norm of `v`, so that the weight starts equal to `v`."""

    def __init__(self, v: Parameter, dim: int | None) -> None:
        self._v, self._dim = v, dim

    def derive(self) -> np.ndarray:
        self._v.init_data()
        return np.sqrt(_dots(self._v, self._dim)[0])

    def make(self, site: Site, box: Box) -> np.ndarray:
        raise RuntimeError(
            f"g starts as the norm of {self._v.name!r}, which may need other ranks; "
            "call init_data() on a ParameterTuple that holds both, such as helper.parameters"
        )


class WeightNorm:
    """The parameters `g` and `v` of one weight. `g` has `v`'s number of dims, all of size 1 but `dim`."""

    def __init__(self, name: str, v: MetaTensor, dim: int | None, options: dict[str, Any]) -> None:
        if dim is not None and not -v.ndim <= dim < v.ndim:
            raise ValueError(
                f"the weight norm of {name!r} has dim {dim}, but its shape is {v.shape}; use a dim of it or None"
            )
        self.name, self.dim = name, None if dim is None else dim % v.ndim
        self.v = Parameter(v, f"{name}_v", **options)
        shape = tuple(size if d == self.dim else 1 for d, size in enumerate(v.shape))
        g = MetaTensor(_NormOf(self.v, self.dim), shape, v.dtype)
        options = options | {"layout": self._layout_of_g()}
        self.g = Parameter(g, f"{name}_g", **options)

    def __repr__(self) -> str:
        return f"WeightNorm({self.name!r}, dim={self.dim})"

    def _layout_of_g(self) -> Layout | None:
        layout = self.v.layout
        return layout and layout.with_axes(axes if d == self.dim else () for d, axes in enumerate(layout.axes_by_dim))

    def _gain(self) -> np.ndarray:
        g = self.g.slice.values("use")
        if self.dim is not None and self.g.slices[self.dim] != self.v.slices[self.dim]:
            raise ValueError(
                f"{self.g.name!r} and {self.v.name!r} are cut differently along dim {self.dim}; "
                f"reshard or gather them together, g to {self._layout_of_g()}"
            )
        return g.astype(np.float64)

    def weight(self) -> np.ndarray:
        """Collective over the ranks that share a norm: this rank's slice of the weight. A zero norm gives zeros."""
        gain = self._gain()
        factor = gain * _inverse_root(_dots(self.v, self.dim)[0])
        return self._blend(self.v.data, factor, np.zeros_like(factor))

    def backward(self, dw: Any) -> None:
        """Collective over the ranks that share a norm: accumulate both gradients from that of the weight's slice."""
        gain, dw = self._gain(), values.as_dense(self.v.slice, values.fitted(self.v.slice, dw))
        squares, products = _dots(self.v, self.dim, dw)
        inverse = _inverse_root(squares)
        dg = products * inverse
        self.g.accumulate_grad(dg)
        self.v.gradient.add(self._blend(dw, gain * inverse, -gain * dg * inverse * inverse))

    def _blend(self, x: np.ndarray, of_x: np.ndarray, of_v: np.ndarray) -> np.ndarray:
        out, (before, _, after) = np.empty(x.shape, x.dtype), _sizes(x, self.dim)
        blend(x.dtype, address(x), np.ravel(of_x), address(self.v.data), np.ravel(of_v), before, after, address(out))
        return out


def _inverse_root(squares: np.ndarray) -> np.ndarray:
    return np.divide(1.0, np.sqrt(squares), out=np.zeros_like(squares), where=squares != 0)
