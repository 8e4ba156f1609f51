"""Replacing a checkpoint's folder atomically: write beside it, then swap.

Only files with a checkpoint's names are ever deleted. Whatever else lay in the folder moves to the new one.
"""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import stat
import warnings
from typing import NamedTuple

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import manifest

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_STILL_OPEN = re.compile(r"\.(nfs|fuse_hidden|smb)[0-9a-fA-F]+")


class Location(NamedTuple):
    place: str
    version: tuple[int, int] | None  # it differs after every save; `None` if nothing is there


def beside(path: str, suffix: str) -> str:
    parent, name = os.path.split(path)
    return os.path.join(parent, f".{name}.{suffix}")


def _hidden(path: str) -> str:
    """A new name, under which whatever is left is cleared by the next save."""
    return beside(path, f"saving-{os.urandom(6).hex()}")


def is_deleted(name: str) -> bool:
    """Whether a network file system has renamed a deleted file to this, to keep it until its last reader closes it."""
    return _STILL_OPEN.fullmatch(name) is not None


def locate(path: str) -> Location:
    """`path`, or the old checkpoint if a save is, or died, between the two renames that stand in for a swap."""
    previous = beside(os.path.realpath(path), "previous")
    for place in (path, previous, path):  # the second rename may come between the first two looks
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(place)
            return Location(place, (status.st_ino, status.st_ctime_ns))
    return Location(path, None)


def sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot, and need not
            raise
    finally:
        os.close(descriptor)


def _check_replaceable(path: str) -> None:
    names = [name for name in os.listdir(path) if not is_deleted(name)] if os.path.isdir(path) else None
    if names is None or (names and not any(map(manifest.is_ours, names))):
        raise CheckpointError(f"{path} exists and is not a checkpoint; save to a new folder, such as one inside it")
    if os.path.ismount(path) or os.path.samefile(path, os.curdir):
        raise CheckpointError(
            f"{path} is a mount point or the working folder, and cannot be swapped; save to a folder inside it"
        )
    if not os.access(path, os.W_OK | os.X_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, "Permission denied: the checkpoint's folder is write-protected", path)


def _inherit_access(path: str, staging: str) -> None:
    """Give the new folder the old one's owner, group, mode and ACLs, before files in it take theirs from it."""
    old = os.stat(path)
    for owner in (-1, old.st_uid):  # a member may hand it to a group, and only root to another user
        with contextlib.suppress(OSError):
            os.chown(staging, owner, old.st_gid)
    try:
        shutil.copystat(path, staging)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS):  # some have no modes
            raise


def recover(path: str) -> tuple[int, int] | None:
    """Bring back a checkpoint whose save died between two renames. Returns its version, if there is one."""
    place, version = locate(path)
    if place != path:
        os.rename(place, path)
    return version


def prepare(path: str) -> str:
    """Clear what crashed saves have left, and return a new, empty folder beside `path`, which has no symlinks."""
    version = recover(path)
    if version:
        _check_replaceable(path)
    parent, prefix = os.path.split(beside(path, "saving-"))
    for name in os.listdir(parent):
        if name.startswith(prefix) and name.removeprefix(prefix).isalnum():
            discard(os.path.join(parent, name), path)
    discard(beside(path, "previous"), path)
    os.mkdir(staging := _hidden(path))
    if version:
        _inherit_access(path, staging)
    return staging


def discard(folder: str, heir: str) -> None:
    """Delete a folder's checkpoint files, and move any others to `heir`. What fails is left for the next save."""
    try:
        # Renamed first, it can neither be committed half emptied, nor block its name if some of it has to stay.
        os.rename(folder, renamed := _hidden(heir))
        folder = renamed
        if not os.access(folder, os.W_OK, effective_ids=True):
            os.chmod(folder, stat.S_IRWXU)
        for name in sorted(os.listdir(folder), key=manifest.is_ours):
            if manifest.is_ours(name):
                os.unlink(os.path.join(folder, name))
            elif not is_deleted(name) and not os.path.lexists(os.path.join(heir, name)):
                os.rename(os.path.join(folder, name), os.path.join(heir, name))
        os.rmdir(folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EBUSY):
            warnings.warn(f"cannot remove {folder}, which an earlier save has left: {error}", stacklevel=2)


def remove(path: str) -> None:
    """Take a checkpoint away in one step, and delete its files. A folder that holds others as well comes back."""
    recover(path)
    discard(beside(path, "previous"), path)
    hidden = _hidden(path)
    os.rename(path, hidden)
    clear_leftover(hidden, path)


def clear_leftover(hidden: str, path: str) -> None:
    """Delete the checkpoint's files in a hidden folder of `path`. Any others get that name again, if it is free."""
    for name in filter(manifest.is_ours, os.listdir(hidden)):
        os.unlink(os.path.join(hidden, name))
    if not os.listdir(hidden):
        os.rmdir(hidden)
    elif not os.path.lexists(path) and not all(map(is_deleted, os.listdir(hidden))):
        os.rename(hidden, path)


def _exchange(a: str, b: str) -> bool:
    """Swap two paths in one step, where the system can: Linux on a local file system."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 and not renameat2(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE):
        return True
    code = ctypes.get_errno()
    if renameat2 and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), b)
    return False


def commit(staging: str, path: str) -> None:
    """Make the finished `staging` folder the checkpoint at `path`."""
    sync(staging)
    old = staging
    if not os.path.exists(path):
        os.rename(staging, path)
    elif not _exchange(staging, path):
        old = beside(path, "previous")
        os.rename(path, old)
        try:
            os.rename(staging, path)
        except BaseException:
            os.rename(old, path)
            raise
    sync(os.path.dirname(path))
    discard(old, path)
