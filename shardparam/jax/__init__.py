"""JAX: differentiable collectives, which keep their order under `jit`.

Importing it imports JAX, so `import shardparam` leaves that to the first use of `sp.jax`.
"""

from shardparam.base import versions as _versions

_versions.require("jax", "0.12", "sp.jax")

from shardparam.comm.adjoints import Collectives
from shardparam.jax.primitive import apply

_COLLECTIVES = Collectives(apply)
all_reduce, all_gather, fan_out = _COLLECTIVES.all_reduce, _COLLECTIVES.all_gather, _COLLECTIVES.fan_out
split, reduce_scatter, all_to_all = _COLLECTIVES.split, _COLLECTIVES.reduce_scatter, _COLLECTIVES.all_to_all

__all__ = ["all_gather", "all_reduce", "all_to_all", "fan_out", "reduce_scatter", "split"]
