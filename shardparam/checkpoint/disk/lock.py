"""One writer at a time for each path, by a lock that the system frees when its holder dies."""

import contextlib
import enum
import errno
import fcntl
import os
import time
from collections.abc import Iterator

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.disk import system
from shardparam.comm.transport import report_seconds

_held: set[int] = set()


class Reach(enum.Enum):
    """Whom a lock keeps out."""

    # A network file system may have no locks, or each host's own. `swap` then still keeps writers from committing
    # each other's files.
    UNKNOWN = enum.auto()
    EVERYONE = enum.auto()


def _close_inherited() -> None:
    """A forked worker would keep its parent's locks alive."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_inherited)


def _acquire(descriptor: int, lock_path: str) -> Reach | None:
    """Lock an open file. Returns `None` if another writer has it, or has just removed it."""
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, 0o666)  # whoever may write the folder may take over a dead writer's file
    reach = Reach.UNKNOWN
    try:
        with system.if_supported(errno.ENOLCK, errno.EPERM):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            reach = Reach.EVERYONE if system.is_local(descriptor) else Reach.UNKNOWN
        return reach if os.path.samestat(os.fstat(descriptor), os.stat(lock_path)) else None
    except OSError as error:
        if error.errno in (errno.EWOULDBLOCK, errno.EACCES, errno.ENOENT, errno.ESTALE):  # SMB says EACCES
            return None
        raise


@contextlib.contextmanager
def locked_if_free(path: str) -> Iterator[Reach | None]:
    """Be the only writer of `path`, or get `None` at once if there is another."""
    lock_path = system.beside(path, "lock")
    descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
    _held.add(descriptor)
    reach = None
    try:
        reach = _acquire(descriptor, lock_path)
        yield reach
    finally:
        if reach:
            with contextlib.suppress(OSError):
                os.unlink(lock_path)
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Be the only writer of `path`. It waits a while for another to finish, and then refuses."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    seconds, start = report_seconds(), time.monotonic()
    while True:
        with locked_if_free(path) as reach:
            if reach:
                yield
                return
        if time.monotonic() - start > seconds:
            raise CheckpointError(
                f"another job has been writing {path} for {seconds:g} s, and holds {system.beside(path, 'lock')}; "
                "give each job its own path"
            )
        time.sleep(0.002)
