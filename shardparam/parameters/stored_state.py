"""What an optimizer hands to `save` and `load`."""

from collections.abc import Callable
from typing import NamedTuple

from shardparam.parameters.parameter import Parameter
from shardparam.parameters.variable import Variable


class StoredState(NamedTuple):
    kind: str  # names it in a checkpoint
    required: list[Parameter]
    optional: list[Parameter]  # stored only if it is in memory, such as the state of a parameter that is frozen
    after_load: Callable[[set[Variable]], None]  # is told what the checkpoint lacked
