"""What an optimizer hands to `save` and `load`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardparam.parameters.parameter import Parameter
from shardparam.parameters.variable import Variable


class StoredState(NamedTuple):
    """The state of one parameter group or average. An optimizer's first may also carry the settings of all."""

    kind: str  # names it in a checkpoint
    required: list[Parameter]
    optional: list[Parameter]  # stored only if it is in memory, such as the state of a parameter that is frozen
    after_load: Callable[[set[Variable]], None]  # is told what the checkpoint lacked
    settings: Any = None  # data to store with it, on which it depends
    for_settings: Callable[[Any], list[StoredState]] | None = None  # all the optimizer's states, for stored settings
