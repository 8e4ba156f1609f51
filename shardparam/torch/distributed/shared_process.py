"""Gives each simulated rank, and each multi-rank test, its own copy of the globals of `torch.distributed`."""

import contextlib
import itertools
from dataclasses import dataclass, field
from typing import Any

from shardparam.base import ambient
from shardparam.runtime.simulated_transport import SimulatedTransport
from shardparam.torch.distributed import private_names

_identities = itertools.count(1)


@dataclass
class _Rank:
    """One rank's globals. Its identity is never used again, since caches outlive it."""

    tables: private_names.GroupTables = field(default_factory=private_names.GroupTables)
    identity: int = field(default_factory=_identities.__next__)


_ranks: dict[Any, _Rank] = {}  # by the stack that ends the rank, which a second thread's settings share
_replaced = contextlib.ExitStack()  # while there are any


def _this_rank() -> _Rank | None:
    here = ambient.current()
    if not here.sealed:
        return None
    if here.at_end not in _ranks:
        _ranks[here.at_end] = _Rank()
        here.at_end.callback(_leave, here.at_end)
    return _ranks[here.at_end]


class _CallersTables:
    """Stands in for the process's tables of groups, and leads each rank to its own."""

    def __init__(self, of_process: Any) -> None:
        vars(self)["_of_process"] = of_process

    def _find(self) -> Any:
        return rank.tables if (rank := _this_rank()) else self._of_process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._find(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._find(), name, value)


def _identity() -> int | None:
    return rank.identity if (rank := _this_rank()) else None


def _is_simulated() -> bool:
    """Simulated ranks take turns, so a thread cannot make collective calls beside its rank's."""
    world = ambient.current().world
    return world is not None and isinstance(world.transport, SimulatedTransport)


def enter() -> None:
    """From now until it ends, the calling rank has its own globals. A process's only rank has them anyway."""
    if not ambient.current().sealed:
        return
    if not _ranks:
        replacements = [
            *private_names.rank_replacements(_CallersTables(private_names.process_tables()), _identity),
            private_names.saving_at_once(_is_simulated),
        ]
        for holder, name, value in replacements:
            _replaced.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        private_names.give_threads_own_group_names(True)
        _replaced.callback(private_names.give_threads_own_group_names, False)
        _replaced.callback(private_names.forget_group_names)
    _this_rank()


def _leave(rank: Any) -> None:
    del _ranks[rank]
    if not _ranks:
        _replaced.close()
