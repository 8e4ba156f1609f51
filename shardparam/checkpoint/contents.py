"""What `save` and `load` have in common: their arguments as variables by key, and failing on all ranks together."""

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from shardparam.base.errors import CheckpointError, WrongTypeError
from shardparam.checkpoint.disk.system import as_path, file_errors
from shardparam.checkpoint.format.names import STATE_PREFIX
from shardparam.comm.group import Details, Group
from shardparam.parameters.members import Members
from shardparam.parameters.stored_state import StoredState
from shardparam.parameters.variable import Variable
from shardparam.slices.interim import Use


def stored_states(action: str, optimizer: Any, settings: list[Any] | None) -> list[StoredState]:
    """The states of what a user has passed as `optimizer`: nothing, an optimizer or average, or a list of them.

    Those that store their settings are given a checkpoint's `settings`, in their order.
    """
    if optimizer is None:
        return []
    states, remaining = [], list(settings or ())
    for owner in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if isinstance(owner, type) or not hasattr(owner, "stored_state"):
            raise WrongTypeError(
                f"{action} takes an optimizer of sp.optim or sp.torch.shard_optimizer, or a list of them, not {owner!r}"
            )
        its = owner.stored_state()
        states += its[0].for_settings(remaining.pop(0)) if its[0].for_settings and remaining else its
    return states


class Contents:
    """The variables that one call saves or loads, each by its *key*: the name under which a save stores it.

    Attributes:
        variables: all of them, the members of `params` first.
        state: those that belong to optimizers.
        optional: the keys of the state that a checkpoint need not have.
        settings: of the optimizers that store theirs.
        details: what the ranks must agree on.
    """

    def __init__(
        self, action: str, use: Use, path: Any, members: Members, optimizer: Any, settings: list[Any] | None = None
    ) -> None:
        members.begin(action, use)
        self._use, self._optimizer = use, optimizer
        self.action, self.path, self.members, self.world = action, as_path(path), members, members.world
        self.stored_states = stored_states(action, optimizer, settings)
        self.settings = [stored.settings for stored in self.stored_states if stored.for_settings]
        self.state: dict[str, Variable] = {}
        self.optional: set[str] = set()
        kinds: Counter[str] = Counter()
        for stored in self.stored_states:
            kinds[stored.kind] += 1
            number = kinds[stored.kind] if kinds[stored.kind] > 1 else ""
            self._add_state(f"{STATE_PREFIX}{stored.kind}{number}/", stored)
        if taken := members.by_key.keys() & self.state.keys():
            raise ValueError(f"the parameter name {min(taken)!r} is that of optimizer state; rename it")
        self.variables = members.by_key | self.state
        for variable in self.variables.values():
            variable.slice.refuse_empty()
            variable.slice.check_use(use, action)
        self.details = members.details + Details.of(f"{key!r} {v.slice.declaration}" for key, v in self.state.items())

    def _add_state(self, prefix: str, stored: StoredState) -> None:
        if any(key.startswith(prefix) for key in self.state):
            raise ValueError(f"the states of two optimizers would both be stored as {prefix!r}; rename a rule")
        by_key = {prefix + v.name: v for v in (*stored.required, *stored.optional)}
        self.state |= dict(sorted(by_key.items()))
        self.optional |= {prefix + v.name for v in stored.optional}

    def for_settings(self, stored: Callable[[], list[Any]]) -> Contents:
        """Collective over the world: the contents that a checkpoint with these optimizers' settings has."""
        if not self.settings:
            return self
        return Contents(self.action, self._use, self.path, self.members, self._optimizer, stored())

    def leave_out(self, state_keys: Iterable[str]) -> None:
        """Drop some optional state."""
        for key in state_keys:
            del self.state[key], self.variables[key]

    def together[Result](self, phase: str, work: Callable[[], Result]) -> Result:
        """Collective over the world: run a phase of the call here, and raise on every rank if it fails on any."""
        return together(self.world, f"{self.action}: {phase}", f"{self.action} {self.path}", work)


def together[Result](world: Group, call: str, action: str, work: Callable[[], Result]) -> Result:
    """Collective over the world: run `work` here, and raise on every rank if it fails on any.

    `call` is for the call check, and `action` completes "cannot ..." for an error of the system.
    """
    result, failure, cause = None, None, None
    try:
        with file_errors(action):
            result = work()
    except CheckpointError as error:
        failure, cause = type(error)(with_rank(world, str(error))), error.__cause__
    if first := world.agree(call, failure, lambda a, b: a or b):
        raise first from cause
    return cast(Result, result)


def with_rank(world: Group, message: str) -> str:
    """The message of a failure here, as other ranks should see it."""
    return f"{message} (on rank {world.rank})" if world.size > 1 else message


def finish_background_save(world: Group) -> None:
    """Collective over the world, if a save is under way in the background: wait for it, and raise if it has failed."""
    if background_save := world.transport.home.saves.get(world):
        background_save.wait()


@contextlib.contextmanager
def paused_garbage_collection() -> Iterator[None]:
    """A checkpoint takes dozens of small objects for each tensor, which would set off full garbage collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
