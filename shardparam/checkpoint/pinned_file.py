"""A file that stays readable when its path is given to another, or removed."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import resource
import signal
import stat
import threading
import weakref
from collections.abc import Iterator

from shardparam.base import pages
from shardparam.base.errors import CheckpointError

# Linux's numbers for ext4, XFS, Btrfs, ZFS, tmpfs and overlayfs.
_LOCAL = (0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630)


class Replaced(CheckpointError):
    """Another host has deleted the file, which a network file system does not keep for its readers."""


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class PinnedFile:
    """Every read is a system call, so a file that is cut short gives an error, where a mapping would give SIGBUS.

    A descriptor pins it. When those run short a mapping does, and is read through the process's own memory file.
    """

    def __init__(self, path: str, descriptor: int, status: os.stat_result) -> None:
        self.size, self._path, self._identity = status.st_size, path, _identity(status)
        self._descriptor: int | None = None
        self._guards = 0
        if self.size and len(_PINNED) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 > 0:
            self._mapped_at = pages.map_pages(self.size, descriptor)
            weakref.finalize(self, pages.unmap, self._mapped_at, self.size)
        else:
            self._descriptor = os.dup(descriptor)
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read_into(self, out: memoryview, start: int) -> bool:
        """Fill `out` from byte `start`. Returns whether the file had that many."""
        if self._descriptor is not None:
            return self._fill(out, self._descriptor, start)
        with contextlib.suppress(OSError), open(self._path, "rb", buffering=0) as file:
            if _identity(os.fstat(file.fileno())) == self._identity:  # as a rule it is still there, which is faster
                return self._fill(out, file.fileno(), start)
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return start + len(out) <= self.size and self._fill(out, memory.fileno(), self._mapped_at + start)

    def _fill(self, out: memoryview, descriptor: int, start: int) -> bool:
        try:
            while len(out) and (count := os.preadv(descriptor, [out], start)):
                out, start = out[count:], start + count
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise Replaced(f"another host has replaced {self._path} while it was read; open it again") from None
            raise OSError(error.errno, error.strerror, self._path) from None
        return not len(out)

    def was_overwritten(self) -> bool:
        try:
            now = _identity(os.stat(self._path if self._descriptor is None else self._descriptor))
        except OSError:
            return False
        return now[:2] == self._identity[:2] and now != self._identity

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Make a process that opens the file for writing wait, where Linux grants a lease: to a local file's owner."""
        self._count_guard(1, fcntl.F_RDLCK)
        try:
            yield
        finally:
            self._count_guard(-1, fcntl.F_UNLCK)

    def is_guarded(self) -> bool:
        """Whether nothing can have written to the file since the guard began: no process has even tried."""
        descriptor = self._descriptor
        return descriptor is not None and self._is_local and fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK

    @functools.cached_property
    def _is_local(self) -> bool:
        """A lease on another file system may say nothing about other hosts."""
        status = (ctypes.c_long * 32)()  # `struct statfs`, which begins with the type
        return not ctypes.CDLL(None).fstatfs(self._descriptor, status) and status[0] & 0xFFFFFFFF in _LOCAL

    def _count_guard(self, change: int, lease: int) -> None:
        with _LOCK, contextlib.suppress(OSError):
            self._guards += change
            if self._descriptor is not None and self._guards == (change > 0):
                # A waiting writer is announced by a signal. The default one would end the process; this is ignored.
                fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, lease)


# Simulated ranks share these, or N ranks would hold N * N descriptors.
_PINNED: weakref.WeakValueDictionary[tuple[object, ...], PinnedFile] = weakref.WeakValueDictionary()
_LOCK = threading.RLock()
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


def pin_file(path: str) -> PinnedFile:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a named pipe would wait for a writer
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        key = (path, *_identity(status))
        return _PINNED.get(key) or _PINNED.setdefault(key, PinnedFile(path, descriptor, status))
    finally:
        os.close(descriptor)
