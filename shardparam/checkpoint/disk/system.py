"""Paths, errors, and the calls that only some systems, builds of Python or file systems have, with their fallbacks."""

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

from shardparam.base.errors import CheckpointError, WrongTypeError

_ENOTSUPP = 524  # internal to Linux, but Cray's DVS, Lustre and 9p let it out
_UNSUPPORTED = {errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.ENOTTY, _ENOTSUPP}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# Linux's numbers for ext4, XFS, Btrfs, ZFS, tmpfs and overlayfs.
_LOCAL_FILE_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630)
_libc = ctypes.CDLL(None)


def as_path(path: Any) -> str:
    """The absolute form of a path that the user has given."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise WrongTypeError(f"expected the path of a checkpoint, not {path!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))


def beside(path: str, suffix: str) -> str:
    """The hidden name `.<name>.<suffix>` in the same folder."""
    parent, name = os.path.split(path)
    return os.path.join(parent, f".{name}.{suffix}")


@contextlib.contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Report the operating system's errors as `CheckpointError`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action}: {error}") from error


@contextlib.contextmanager
def if_supported(*also: int) -> Iterator[None]:
    """Pass over the errors by which a file system says that it lacks a call, and those with these numbers."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED and error.errno not in also:
            raise


def sync_file(descriptor: int) -> None:
    """Make what was written durable."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync leaves the bytes in the drive's cache
        with if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    with if_supported():
        os.fsync(descriptor)


def sync_folder(folder: str) -> None:
    """Make a folder's names durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with if_supported(errno.EBADF):  # the answer of those that sync only what is open for writing
            sync_file(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: str, text: str) -> None:
    """Durably write a new file."""
    with open(path, "x", encoding="utf-8") as file:
        file.write(text + "\n")
        file.flush()
        sync_file(file.fileno())


def read_at(descriptor: int, out: memoryview, start: int) -> int:
    """Read from byte `start` into `out`, and return how many bytes came."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [out], start)
    data = os.pread(descriptor, len(out), start)
    out[: len(data)] = data
    return len(data)


def may_change(folder: str) -> bool:
    """Whether this process may add names to a folder and remove them."""
    return os.access(folder, os.W_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids)


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, as Linux can on a local file system. Returns whether that has happened."""
    if not hasattr(_libc, "renameat2"):
        return False
    return _libc.renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0


def is_local(descriptor: int) -> bool:
    """Whether a file is known to lie where no other host can write, so that its locks and leases tell the truth."""
    if sys.platform != "linux":
        return False
    status = (ctypes.c_long * 32)()  # `struct statfs`, which begins with the type
    return _libc.fstatfs(descriptor, status) == 0 and status[0] & 0xFFFFFFFF in _LOCAL_FILE_SYSTEMS


def set_lease(descriptor: int, is_wanted: bool) -> None:
    """Take or give up a read lease, where Linux grants one: to a local file's owner. Writers then have to wait."""
    with contextlib.suppress(AttributeError, OSError):
        # A waiting writer is announced by a signal. The default one would end the process; this one is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK if is_wanted else fcntl.F_UNLCK)


def has_lease(descriptor: int) -> bool:
    """Whether there is a read lease, and no process has tried to open the file for writing since it was taken."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK
    except AttributeError, OSError:
        return False
