"""One writer at a time for each path, by a lock that the system frees when its holder dies."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.folder import beside
from shardparam.comm.transport import report_seconds

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_held: set[int] = set()


def _close_inherited() -> None:
    """A forked worker would keep its parent's locks alive."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_inherited)


def _try_lock(path: str) -> int | None:
    """The descriptor of the locked file, or `None` while another writer has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
    try:
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, 0o666)  # whoever may write the folder may take over a dead writer's file
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:  # there `folder` still keeps writers from committing each other's files
                raise
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # else its last holder has just removed it
            return os.dup(descriptor)
    except OSError as error:
        if error.errno not in (errno.EWOULDBLOCK, errno.ENOENT, errno.ESTALE):
            raise
    finally:
        os.close(descriptor)
    return None


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Be the only writer of `path`. It waits a while for another to finish, and then refuses."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    lock, seconds, start = beside(path, "lock"), report_seconds(), time.monotonic()
    while (descriptor := _try_lock(lock)) is None:
        if time.monotonic() - start > seconds:
            raise CheckpointError(
                f"another job has been writing {path} for {seconds:g} s, and holds {lock}; give each job its own path"
            )
        time.sleep(0.002)
    _held.add(descriptor)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(lock)
        _held.discard(descriptor)
        os.close(descriptor)
