"""Replacing a checkpoint's folder atomically: write beside it, then swap.

Only files with a checkpoint's names are ever deleted. Whatever else lay in the folder moves to the new one.
"""

import contextlib
import ctypes
import errno
import os
import shutil

from shardparam.base.errors import CheckpointError
from shardparam.checkpoint import manifest

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _beside(path: str, suffix: str) -> str:
    parent, name = os.path.split(path)
    return os.path.join(parent, f".{name}.{suffix}")


def readable(path: str) -> str:
    """`path`, or the old checkpoint if a save died between the two renames that stand in for a swap."""
    previous = _beside(os.path.realpath(path), "previous")
    return previous if not os.path.exists(path) and os.path.isdir(previous) else path


def sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def prepare(path: str) -> str:
    """Clear what crashed saves have left, and return a new, empty folder beside `path`, which has no symlinks."""
    if readable(path) != path:
        os.rename(readable(path), path)
    if os.path.exists(path):
        if not os.path.isdir(path) or not any(map(manifest.is_ours, os.listdir(path) or [manifest.NAME])):
            raise CheckpointError(f"{path} exists and is not a checkpoint; save to a new folder, such as one inside it")
        if os.path.ismount(path) or os.path.samefile(path, os.curdir):
            raise CheckpointError(
                f"{path} is a mount point or the working folder, and cannot be swapped; save to a folder inside it"
            )
    parent, prefix = os.path.split(_beside(path, "saving-"))
    os.makedirs(parent, exist_ok=True)
    for name in os.listdir(parent):
        if name.startswith(prefix) and name.removeprefix(prefix).isalnum():
            discard(os.path.join(parent, name), path)
    discard(_beside(path, "previous"), path)
    staging = _beside(path, f"saving-{os.urandom(6).hex()}")
    os.mkdir(staging)
    return staging


def discard(folder: str, heir: str) -> None:
    """Delete a folder's checkpoint files, and move any others to `heir`. What fails is left for the next save."""
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(folder), key=manifest.is_ours):
            if manifest.is_ours(name):
                os.unlink(os.path.join(folder, name))
            elif not os.path.lexists(os.path.join(heir, name)):
                os.rename(os.path.join(folder, name), os.path.join(heir, name))
        os.rmdir(folder)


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
    else:
        shutil.copymode(path, staging)
        if not _exchange(staging, path):
            old = _beside(path, "previous")
            os.rename(path, old)
            try:
                os.rename(staging, path)
            except OSError:
                os.rename(old, path)
                raise
    sync(os.path.dirname(path))
    discard(old, path)
