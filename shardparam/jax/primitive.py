"""A collective as a linear primitive of JAX's, which compiled code runs by calling back into Python.

`io_callback` would not do: it copies its arguments on the thread pool that it is itself blocking, which can hang.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import effects  # the registries of effects have no public name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from shardparam.base import ambient
from shardparam.base.errors import CollectiveError
from shardparam.comm.adjoints import Map, Pair
from shardparam.comm.communicator import Communicator
from shardparam.layout.boxes import Shape
from shardparam.runtime import jax_threads


class _Order(effects.Effect):
    """An effect, which makes JAX run the collectives in the order of the program."""


_ORDER = _Order()
for _registry in (
    effects.lowerable_effects,
    effects.ordered_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _registry.add_type(_Order)


@dataclass(frozen=True, eq=False)
class _Linear:
    """A map between arrays of two shapes, with its adjoint."""

    name: str
    comm: Communicator
    forward: Map | None
    backward: Map | None
    source: Shape
    target: Shape

    def adjoint(self) -> _Linear:
        return _Linear(self.name, self.comm, self.backward, self.forward, self.target, self.source)

    def run(self, x: Any) -> np.ndarray:
        assert self.forward
        result = np.asarray(self.forward(np.asarray(x)), x.dtype)
        if result.shape != self.target:
            raise CollectiveError(
                f"sp.jax.{self.name} was traced for a result of shape {self.target}, but the ranks' arrays now give "
                f"{result.shape}; under jit, a new shape on one rank needs a new trace on all, so pad to fixed shapes"
            )
        return result

    def call_back(self, x: np.ndarray) -> tuple[np.ndarray]:
        """On one of XLA's threads, while the rank's own may have gone on."""
        home = self.comm.transport.home
        with jax_threads.occupying_one(home), home.owner.standing_in():
            return (ambient.run_as(home, self.run, x),)


_PRIMITIVE = Primitive("shardparam_collective")


@_PRIMITIVE.def_impl
def _run_now(x: Any, *, linear: _Linear) -> Any:
    return jax.numpy.asarray(x if linear.forward is None else linear.run(x))


@_PRIMITIVE.def_effectful_abstract_eval
def _result(x: Any, *, linear: _Linear) -> Any:
    return jax.core.ShapedArray(linear.target, x.dtype), set() if linear.forward is None else {_ORDER}


def _lower(context: Any, x: Any, *, linear: _Linear) -> Any:
    if linear.forward is None:
        return [x]
    results, token, _ = mlir.emit_python_callback(
        context,
        linear.call_back,
        context.tokens_in.get(_ORDER),
        [x],
        context.avals_in,
        context.avals_out,
        has_side_effect=True,
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_ORDER: token})))
    return results


def _one_by_one(arguments: Any, dims: Any, *, linear: _Linear) -> Any:
    stacked = jax.numpy.moveaxis(arguments[0], dims[0], 0)
    return jax.lax.map(lambda x: _PRIMITIVE.bind(x, linear=linear), stacked), 0


mlir.register_lowering(_PRIMITIVE, _lower)
ad.deflinear2(_PRIMITIVE, lambda gradient, _, *, linear: [_PRIMITIVE.bind(gradient, linear=linear.adjoint())])
batching.primitive_batchers[_PRIMITIVE] = _one_by_one


def apply(make_pair: Callable[..., Pair], x: Any, comm: Communicator, *arguments: Any) -> Any:
    x = jax.numpy.asarray(x)
    pair = make_pair(x.shape, comm, *arguments)
    comm.transport.check_home("this communicator")
    comm.operation.expect_stand_ins(jax.effects_barrier)
    linear = _Linear(make_pair.__name__, comm, pair.forward, pair.backward, x.shape, pair.shape)
    return _PRIMITIVE.bind(x, linear=linear)
