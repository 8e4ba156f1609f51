"""File operations that fail, or at which the process is killed."""

import builtins
import contextlib
import errno
import itertools
import os
import signal
from unittest import mock

import shardparam as sp
from shardparam.checkpoint.disk import system


def disk_is_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def failing(rank, number, fault, can_swap):
    """Call `fault` in place of `rank`'s file operation `number`. Yields a list that is filled if it came to that."""
    counter, hit, real_open = itertools.count(), [], open

    def guarded(function):
        def call(*args, **kwargs):
            if sp.world().rank == rank and next(counter) == number:
                hit.append(function)
                fault()
            return function(*args, **kwargs)

        return call

    @contextlib.contextmanager
    def opened(*args, **kwargs):
        with guarded(real_open)(*args, **kwargs) as file:
            yield mock.Mock(wraps=file, write=guarded(file.write))

    with contextlib.ExitStack() as stack:
        for name in ("mkdir", "rename", "fsync", "unlink", "rmdir", "chmod"):
            stack.enter_context(mock.patch.object(os, name, guarded(getattr(os, name))))
        stack.enter_context(mock.patch.object(builtins, "open", opened))
        stack.enter_context(
            mock.patch.object(system, "exchange", guarded(system.exchange) if can_swap else lambda *_: False)
        )
        yield hit
