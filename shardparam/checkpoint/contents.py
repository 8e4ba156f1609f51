"""What `save` and `load` have in common: the variables by stored name, and failing on all ranks together."""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shardparam.base.errors import CheckpointError, WrongTypeError
from shardparam.checkpoint.pinning import as_path, file_errors
from shardparam.comm.group import Details, Group
from shardparam.parameters.members import Members
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Use

Result = TypeVar("Result")


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A checkpoint takes dozens of small objects for each tensor, which would set off full garbage collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def finish_saving(world: Group) -> None:
    """Collective over the world, if a save is under way in the background: wait for it, and raise if it has failed."""
    if saving := world.transport.home.saves.get(world):
        saving.wait()


def _listed(action: str, optimizer: Any) -> list[Any]:
    owners = [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for owner in owners:
        if isinstance(owner, type) or not hasattr(owner, "stored_state"):
            raise WrongTypeError(f"{action} takes an optimizer of sp.optim or a list of them, not {owner!r}")
    return owners


class Contents:
    def __init__(self, action: str, use: Use, path: Any, members: Members, optimizer: Any) -> None:
        members.begin(action, use)
        self.action, self.path, self.world = action, as_path(path), members.world
        self.members = members
        self.state: dict[str, Variable] = {}
        self.optional: set[str] = set()
        self.stored = [stored for owner in _listed(action, optimizer) for stored in owner.stored_state()]
        kinds: Counter[str] = Counter()
        for kind, required, optional, _ in self.stored:
            kinds[kind] += 1
            prefix = f"optimizer/{kind}{kinds[kind] if kinds[kind] > 1 else ''}/"
            if any(key.startswith(prefix) for key in self.state):
                raise ValueError(f"the states of two optimizers would both be stored as {prefix!r}; rename a rule")
            self.state |= dict(sorted({prefix + v.name: v for v in (*required, *optional)}.items()))
            self.optional |= {prefix + v.name for v in optional}
        self.variables = members.by_key | self.state
        for key in members.by_key.keys() & self.state.keys():
            raise ValueError(f"the parameter name {key!r} is that of optimizer state; rename it")
        for variable in self.variables.values():
            variable.slice.refuse_empty()
            variable.slice.check_use(use, action)
        self.details = members.details + Details.of(f"{key!r} {v.slice.declaration}" for key, v in self.state.items())

    def together(self, phase: str, work: Callable[[], Result]) -> Result:
        return together(self.world, self.action, self.path, work, phase)


def together(world: Group, action: str, path: str, work: Callable[[], Result], phase: str = "") -> Result:
    """Collective over the world: run `work` here, and raise on every rank if it fails on any."""
    result, failure = None, None
    try:
        with file_errors(f"{action} {path}"):
            result = work()
    except CheckpointError as error:
        failure = error
    message = failure and f"{failure}{f' (on rank {world.rank})' * (world.size > 1)}"
    call = f"{action}: {phase}".removesuffix(": ")
    if first := world.agree(call, failure and type(failure)(message), lambda a, b: a or b):
        raise first from (failure and failure.__cause__)
    return result  # type: ignore[return-value]


def layout_record(variable: Variable) -> Any:
    """A layerwise variable's layout, as the manifest has it."""
    layout = variable.layout
    return layout and [list(layout.dev_mat), [list(e) if isinstance(e, tuple) else e for e in layout.tensor_map]]
