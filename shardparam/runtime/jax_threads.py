"""What simulated ranks need of JAX, which this module never imports: traces of their own, and enough threads.

A compiled collective waits on a thread of XLA's pool, which all the ranks of a simulation share.
"""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardparam.base import environment
from shardparam.base.ambient import Ambient

_POOL_SIZE = "PJRT_NPROC"  # read once, when JAX first computes
_LEAST_POOL = 16  # for later simulations in the same process
_ranks = itertools.count()
_occupants: set[Ambient] = set()


@contextlib.contextmanager
def pool_for(ranks: int) -> Iterator[None]:
    """If JAX starts inside this block, it has a thread for each rank."""
    is_chosen = _POOL_SIZE in os.environ
    os.environ.setdefault(_POOL_SIZE, str(max(_LEAST_POOL, ranks + 1, len(environment.cores()))))
    try:
        yield
    finally:
        if not is_chosen:
            os.environ.pop(_POOL_SIZE, None)


@functools.cache
def _cache_key() -> Any:
    return sys.modules["jax"].make_user_context()


def own_traces() -> contextlib.AbstractContextManager[Any]:
    """Around a rank's work: a jitted function that ranks share is traced for each, as it is in each process."""
    return (
        _cache_key()(next(_ranks)) if hasattr(sys.modules.get("jax"), "make_user_context") else contextlib.nullcontext()
    )


def _is_in_pool(task: Path) -> bool:
    with contextlib.suppress(OSError):  # it may have ended
        return "XLAEigen" in (task / "comm").read_text()
    return False


@functools.cache
def _pool_size() -> int:
    return sum(map(_is_in_pool, Path("/proc/self/task").iterdir()))


@contextlib.contextmanager
def occupying_one(rank: Ambient) -> Iterator[None]:
    """Around a collective in compiled code. It raises where it could take the last thread from the other ranks."""
    is_simulated = rank.owner.is_simulated and rank.world.size > 1
    if is_simulated and _is_in_pool(Path("/proc/thread-self")):
        if len(_occupants) + 1 >= _pool_size() < rank.world.size:
            raise RuntimeError(
                f"JAX has {_pool_size()} threads, too few for {rank.world.size} simulated ranks that wait in jitted "
                f"collectives; let it first compute inside the simulation, or set {_POOL_SIZE}={rank.world.size}"
            )
        _occupants.add(rank)
    try:
        yield
    finally:
        _occupants.discard(rank)
