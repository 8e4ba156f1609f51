"""Settings and counters that belong to one rank: the process's own, or a simulated rank's."""

import contextlib
import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardparam.base.dtypes import FLOATS, as_dtype, float32
from shardparam.base.errors import WrongTypeError, check_integer
from shardparam.base.ownership import Owner


@dataclass(eq=False)
class Ambient:
    """One rank's settings, counters and world, which the API reads without being handed them."""

    seed: int = 0
    default_dtype: np.dtype = float32
    global_initializers: tuple[Any, Any] = (None, None)  # for weights, for biases
    sealed: bool = False  # a simulated rank or a multi-rank test, which may not use what was made outside it
    world: Any = None  # the Communicator, once something has asked for it
    names: dict[str, int] = field(default_factory=dict)  # parameters made since the last `set_seed`
    saves: dict[Any, Any] = field(default_factory=dict)  # by world, the one that goes on in the background
    clones: int = 0
    deep_copies: int = 0
    owner: Owner = field(default_factory=Owner)
    in_main_thread: Callable[[Callable[[], Any]], Any] = operator.call  # a simulated rank has to ask it
    at_end: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # of a simulated rank or a test

    def child(self, **fields: Any) -> Ambient:
        """The same settings, sealed, with fresh counters and no world."""
        return Ambient(self.seed, self.default_dtype, self.global_initializers, sealed=True, **fields)

    def set_seed(self, seed: int) -> None:
        self.seed = check_integer(seed, "the seed")
        self.names.clear()

    def set_default_dtype(self, dtype: Any) -> None:
        chosen = as_dtype(dtype, "the default dtype")
        if chosen not in FLOATS:
            raise WrongTypeError(f"the default dtype must be float16, bfloat16, float32 or float64, not {chosen}")
        self.default_dtype = chosen

    def set_global_initializers(self, weight: Any, bias: Any) -> None:
        self.global_initializers = weight, bias

    def join(self, world: Any) -> Any:
        """Make a communicator this rank's world. Returns the one that it had, or `None`."""
        before, self.world = self.world, world
        return before

    def next_clone(self) -> int:
        """The number of a new clone, from 0."""
        self.clones += 1
        return self.clones - 1

    def next_deep_copy(self) -> int:
        """The number of a new deep copy, from 0."""
        self.deep_copies += 1
        return self.deep_copies - 1


_PROCESS = Ambient()
CURRENT: ContextVar[Ambient] = ContextVar("shardparam_ambient", default=_PROCESS)
current = CURRENT.get


def run_as(here: Ambient, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = CURRENT.set(here)
    try:
        return function(*args, **kwargs)
    finally:
        CURRENT.reset(token)


def set_seed(seed: int) -> None:
    """Set the seed of the parameters that this rank makes from now on, and restart the count of their names."""
    current().set_seed(seed)


def set_default_dtype(dtype: Any) -> None:
    """Set the dtype of Python floats and of `LayerHelper` parameters on this rank."""
    current().set_default_dtype(dtype)


def get_default_dtype() -> np.dtype:
    """The dtype that Python floats and `LayerHelper` parameters get on this rank."""
    return current().default_dtype
