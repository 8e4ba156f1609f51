"""A rank's identity in the threads and worker processes that it starts, such as a data loader's."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from shardparam.base import ambient
from shardparam.comm.communicator import Communicator
from shardparam.comm.transport import Alone

_IDENTITY = "SHARDPARAM_RANK"  # "<process> <rank> <size>"
_IMPORTED_BY = os.getpid()
_submitting = ContextVar("shardparam_submitting", default=False)


def announce(rank: int, size: int) -> None:
    """Tell the workers of a real rank who it is. Its threads need no telling."""
    os.environ[_IDENTITY] = f"{os.getpid()} {rank} {size}"


@contextlib.contextmanager
def announced(rank: int, size: int) -> Iterator[None]:
    """`announce`, for a while."""
    before = os.environ.get(_IDENTITY, "")
    announce(rank, size)
    try:
        yield
    finally:
        os.environ[_IDENTITY] = before


def _is_worker() -> bool:
    """Whether this process was forked, or started by multiprocessing or joblib, and is no program of its own.

    The fork server counts, since it imports the script for the workers that it will fork.
    """
    launched_by = (
        "from multiprocessing.",
        "import sys; from multiprocessing.",
        "joblib.externals.loky.",
        "loky.backend.",
    )
    return os.getpid() != _IMPORTED_BY or any(word.startswith(launched_by) for word in sys.orig_argv[1:])


def inherited_identity() -> tuple[int, int] | None:
    """The rank and size of the real rank that this process works for."""
    if os.environ.get(_IDENTITY):
        process, rank, size = map(int, os.environ[_IDENTITY].split())
        if process != os.getpid():
            if _is_worker():
                return rank, size
            del os.environ[_IDENTITY]  # this program's workers are not the rank's either
    return None


def _become(rank: int, size: int) -> None:
    ambient.current().join(Communicator.over(Alone(rank, size)))
    announce(rank, size)


class _Identity(tuple[int, int]):
    """A rank and a size, which a spawned process takes on when it unpickles them."""

    def __reduce__(self) -> Any:
        return _become, tuple(self)


def _replacements() -> list[tuple[Any, str, Any]]:
    """Python passes no context to a thread, a pool's task or a spawned process. These pass on a simulated rank."""
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing import spawn

    start, submit, prepare = threading.Thread.start, ThreadPoolExecutor.submit, spawn.get_preparation_data

    def start_in_rank(thread: threading.Thread) -> None:
        here = ambient.current()
        if here.sealed and not thread.name.startswith(RANK_PREFIX):
            is_of_pool = _submitting.get()
            here.owner.adopt_thread(thread, is_awaited=not (is_of_pool or thread.daemon))
            if not is_of_pool:  # ranks may share a pool, so its tasks carry the rank and its threads do not
                thread.run = functools.partial(ambient.run_as, here, thread.run)  # type: ignore[method-assign]
        start(thread)

    def submit_in_rank(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        here, token = ambient.current(), _submitting.set(True)
        try:
            future = submit(pool, ambient.run_as, here, function, *args, **kwargs)
            here.owner.adopt_task(future)
            return future
        finally:
            _submitting.reset(token)

    def prepare_in_rank(name: str) -> dict[str, Any]:
        here = ambient.current()  # the child unpickles this before it imports the script
        return prepare(name) | ({_IDENTITY: _Identity((here.world.rank, here.world.size))} if here.sealed else {})

    return [
        (threading.Thread, "start", start_in_rank),
        (ThreadPoolExecutor, "submit", submit_in_rank),
        (spawn, "get_preparation_data", prepare_in_rank),
    ]


RANK_PREFIX = "simulated rank "  # of the names of the ranks' own threads
_users: list[None] = []
_originals: list[tuple[Any, str, Any]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def passing_on_ranks() -> Iterator[None]:
    """While a simulation or a multi-rank test runs, what its ranks start belongs to them."""
    with _lock:
        if not _users:
            for holder, name, replacement in _replacements():
                _originals.append((holder, name, getattr(holder, name)))
                setattr(holder, name, replacement)
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            while _originals and not _users:
                setattr(*_originals.pop())
