"""`HeldFile`: a file that stays readable when its path is given to another, or removed."""

import contextlib
import ctypes
import errno
import functools
import os
import resource
import stat
import threading
import weakref
from collections.abc import Iterator

from shardparam.base import pages
from shardparam.base.errors import CheckpointError
from shardparam.checkpoint.disk import system


class Replaced(CheckpointError):
    """A save has replaced files that were not held yet, or that a network file system does not keep for readers."""


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """Which file it is, in the first two numbers, and which contents it has."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class HeldFile:
    """Keeps a file readable by a descriptor or, when those run short, by a mapping.

    Every read is a system call, so a file that is cut short gives an error, where touching a mapping would give SIGBUS.
    """

    def __init__(self, path: str, descriptor: int, status: os.stat_result) -> None:
        self.size, self._path, self._identity = status.st_size, path, _identity(status)
        self._descriptor: int | None = None
        self._lessees = 0
        if self.size and len(_HELD) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 > 0:
            with contextlib.suppress(OSError):  # some file systems cannot be mapped
                self._mapped_at = pages.map_pages(self.size, descriptor)
                weakref.finalize(self, pages.unmap, self._mapped_at, self.size)
                return
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read_into(self, out: memoryview, start: int) -> bool:
        """Fill `out` from byte `start`. Returns whether the file had that many."""
        if self._descriptor is not None:
            return self._read_descriptor(self._descriptor, out, start)
        with contextlib.suppress(OSError), open(self._path, "rb", buffering=0) as file:
            if _identity(os.fstat(file.fileno())) == self._identity:  # as a rule it is still there, which is faster
                return self._read_descriptor(file.fileno(), out, start)
        return start + len(out) <= self.size and self._read_mapping(out, start)

    def _read_descriptor(self, descriptor: int, out: memoryview, start: int) -> bool:
        try:
            while len(out) and (count := system.read_at(descriptor, out, start)):
                out, start = out[count:], start + count
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise Replaced(f"another host has replaced {self._path} while it was read; open it again") from None
            raise OSError(error.errno, error.strerror, self._path) from None
        return not len(out)

    def _read_mapping(self, out: memoryview, start: int) -> bool:
        """Copy through a pipe, so that the system touches the pages, and answers EFAULT if they are gone."""
        mapped = memoryview((ctypes.c_char * len(out)).from_address(self._mapped_at + start))
        reader, writer = os.pipe()
        try:
            os.set_blocking(writer, False)
            done = 0
            while done < len(out):
                count = os.write(writer, mapped[done:])
                done += os.readv(reader, [out[done : done + count]])
        except OSError as error:
            if error.errno == errno.EFAULT:
                return False
            raise
        finally:
            os.close(reader)
            os.close(writer)
        return True

    def was_overwritten(self) -> bool:
        """Whether something has written to this very file since it was opened."""
        try:
            now = _identity(os.stat(self._path if self._descriptor is None else self._descriptor))
        except OSError:
            return False
        return now[:2] == self._identity[:2] and now != self._identity

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Make a process that opens the file for writing wait, where the system can."""
        self._add_lessees(1)
        try:
            yield
        finally:
            self._add_lessees(-1)

    def is_leased(self) -> bool:
        """Whether nothing can have written to the file since `leased` began: no process has even tried."""
        return self._descriptor is not None and self._is_local and system.has_lease(self._descriptor)

    @functools.cached_property
    def _is_local(self) -> bool:
        return self._descriptor is not None and system.is_local(self._descriptor)

    def _add_lessees(self, count: int) -> None:
        with _LOCK:
            had_any = self._lessees > 0
            self._lessees += count
            if self._descriptor is not None and had_any != (self._lessees > 0):
                system.set_lease(self._descriptor, not had_any)


# Simulated ranks share these, or N ranks would hold N * N descriptors.
_HELD: weakref.WeakValueDictionary[tuple[object, ...], HeldFile] = weakref.WeakValueDictionary()
_LOCK = threading.RLock()
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


def hold_file(path: str) -> HeldFile:
    """The file that is at `path` now."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a named pipe would wait for a writer
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        key = (path, *_identity(status))
        return _HELD.get(key) or _HELD.setdefault(key, HeldFile(path, descriptor, status))
    finally:
        os.close(descriptor)
