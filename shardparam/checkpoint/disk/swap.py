"""Replacing a checkpoint's folder atomically: write a hidden folder beside it, then swap the two.

Where the file system cannot swap, the old folder is first renamed to `.<name>.previous`. A hidden folder that a killed
save has left is a *leftover*. Only files with a checkpoint's names are ever deleted: whatever else lay in the old
folder moves to the new one.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.disk import system
from shardparam.checkpoint.disk.lock import Reach, locked_if_free
from shardparam.checkpoint.format.names import is_checkpoint_file

_STILL_OPEN = re.compile(r"\.(nfs|fuse_hidden|smb)[0-9a-fA-F]+")
_HIDDEN = re.compile(r"\.(.+)\.(?:saving-[0-9a-f]+|previous)", re.DOTALL)
_IDLE_SECONDS = 600  # after which nobody on another host can still be writing a hidden folder


class Location(NamedTuple):
    """Where a checkpoint is now, and which save that is."""

    folder: str
    stamp: tuple[int, int] | None  # it differs after every save; `None` if nothing is there


def locate(path: str) -> Location:
    """`path`, or the old checkpoint if a save is, or died, between the two renames that stand in for a swap."""
    previous = system.beside(os.path.realpath(path), "previous")
    for folder in (path, previous, path):  # the second rename may come between the first two looks
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(folder)
            return Location(folder, (status.st_ino, status.st_ctime_ns))
    return Location(path, None)


def names_in(folder: str) -> list[str]:
    """A folder's names, without those under which a network file system keeps deleted files for their readers."""
    return [name for name in os.listdir(folder) if not _STILL_OPEN.fullmatch(name)]


def prepare(path: str) -> str:
    """Make room by clearing leftovers, and return a new hidden folder beside `path`.

    The caller holds the lock of `path`, which has no symlinks.
    """
    exists = _recover(path)
    if exists:
        _check_replaceable(path)
    for leftover, its_path in leftovers(os.path.dirname(path)):
        if its_path == path:
            discard(leftover, path)
        else:
            _discard_if_abandoned(leftover, its_path)
    staging = _new_hidden_name(path)
    os.mkdir(staging)
    if exists:
        _inherit_access(path, staging)
    return staging


def commit(staging: str, path: str) -> None:
    """Make the finished `staging` folder the checkpoint at `path`."""
    system.sync_folder(staging)
    old = staging
    if not os.path.exists(path):
        os.rename(staging, path)
    elif not system.exchange(staging, path):
        old = system.beside(path, "previous")
        os.rename(path, old)
        try:
            os.rename(staging, path)
        except BaseException:
            os.rename(old, path)
            raise
    system.sync_folder(os.path.dirname(path))
    discard(old, path)


def remove(path: str) -> None:
    """Take a checkpoint away in one step, and delete its files. A folder that holds others as well comes back."""
    _recover(path)
    discard(system.beside(path, "previous"), path)
    _delete(path, path)


def leftovers(parent: str) -> Iterator[tuple[str, str]]:
    """The hidden folders in `parent` that hold no checkpoint in use, each with the path that it belongs to."""
    for name in os.listdir(parent):
        if match := _HIDDEN.fullmatch(name):
            hidden, path = os.path.join(parent, name), os.path.join(parent, match[1])
            if os.path.isdir(hidden) and not os.path.islink(hidden) and not _is_in_use(hidden, path):
                yield hidden, path


def discard(hidden: str, path: str) -> None:
    """Delete a hidden folder of `path`, if it is there. What cannot be deleted is left for the next save."""
    try:
        _delete(hidden, path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EBUSY):
            warnings.warn(f"cannot remove {hidden}, which an earlier save has left: {error}", stacklevel=2)


def _delete(folder: str, path: str) -> None:
    """Delete the checkpoint's files in a folder, and give any others to `path`."""
    # Renamed first, it can neither be committed half emptied, nor block its name if some of it has to stay.
    doomed = _new_hidden_name(path)
    os.rename(folder, doomed)
    if not system.may_change(doomed):
        os.chmod(doomed, stat.S_IRWXU)
    for name in filter(is_checkpoint_file, os.listdir(doomed)):
        os.unlink(os.path.join(doomed, name))
    if others := names_in(doomed):
        heir, stamp = locate(path)
        if stamp is None:
            os.rename(doomed, path)
            return
        for name in others:
            if not os.path.lexists(os.path.join(heir, name)):
                os.rename(os.path.join(doomed, name), os.path.join(heir, name))
    if not os.listdir(doomed):
        os.rmdir(doomed)


def _discard_if_abandoned(hidden: str, path: str) -> None:
    """Delete a hidden folder of another path, such as an earlier step's, if its save is known to be dead."""
    with contextlib.suppress(OSError):
        if not any(map(is_checkpoint_file, os.listdir(hidden))):  # it takes no room, and may be another program's
            return
        with locked_if_free(path) as reach:
            is_dead = reach is Reach.EVERYONE or (reach is not None and _idle_seconds(hidden) > _IDLE_SECONDS)
            if is_dead and not _is_in_use(hidden, path):
                _delete(hidden, path)


def _is_in_use(hidden: str, path: str) -> bool:
    """Whether it is the old checkpoint, and no new one has taken its place."""
    return hidden.endswith(".previous") and not os.path.exists(path)


def _idle_seconds(folder: str) -> float:
    paths = [folder, *(os.path.join(folder, name) for name in os.listdir(folder))]
    return time.time() - max(os.lstat(path).st_ctime for path in paths)


def _new_hidden_name(path: str) -> str:
    return system.beside(path, f"saving-{os.urandom(6).hex()}")


def _recover(path: str) -> bool:
    """Bring back a checkpoint whose save died between two renames. Returns whether anything is at `path`."""
    folder, stamp = locate(path)
    if folder != path:
        os.rename(folder, path)
    return stamp is not None


def _check_replaceable(path: str) -> None:
    names = names_in(path) if os.path.isdir(path) else None
    if names is None or (names and not any(map(is_checkpoint_file, names))):
        raise CheckpointError(f"{path} exists and is not a checkpoint; save to a new folder, such as one inside it")
    if os.path.ismount(path) or os.path.samefile(path, os.curdir):
        raise CheckpointError(
            f"{path} is a mount point or the working folder, and cannot be swapped; save to a folder inside it"
        )
    if not system.may_change(path):
        raise PermissionError(errno.EACCES, "Permission denied: the checkpoint's folder is write-protected", path)


def _inherit_access(path: str, staging: str) -> None:
    """Give the new folder the old one's owner, group, mode and ACLs, before files in it take theirs from it."""
    old = os.stat(path)
    for owner in (-1, old.st_uid):  # a member may hand it to a group, and only root to another user
        with contextlib.suppress(OSError):
            os.chown(staging, owner, old.st_gid)
    with system.if_supported(errno.EPERM, errno.EACCES):
        os.chmod(staging, stat.S_IMODE(old.st_mode))  # `copystat` would not come to it where ACLs fail
        shutil.copystat(path, staging)
