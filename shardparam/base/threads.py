"""How many threads a rank computes with, and a pool that spreads a kernel over them."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from shardparam.base.environment import cores, has_user_set_threads

OWN_PREFIX = "shardparam:"  # of the names of the threads that this package starts for itself
_allowed: int | None = None


def divide_cores(ranks: int) -> None:
    """Say that at least `ranks` ranks, this one included, run on this process's cores."""
    global _allowed
    _allowed = max(1, min(_allowed or len(cores()), len(cores()) // ranks))


def count() -> int:
    """How many cores are this rank's, or the user's OMP_NUM_THREADS where that is lower."""
    allowed = _allowed or len(cores())
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(allowed, int(asked))) if asked.isdigit() else allowed


@functools.lru_cache(maxsize=1)
def _blas_libraries(modules: int) -> Any:
    """Finding them takes milliseconds, so it is repeated only when the number of imported modules has changed."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _set_blas_threads(library: Any, threads: int) -> None:
    """Newer threadpoolctl heeds only the thread that first set OpenBLAS's count, and simulated ranks take turns."""
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(threads)
    release(force=True)


class _OneThread:
    """Limits BLAS and PyTorch to one thread while a caller is inside. Simulated ranks enter and leave in any order."""

    def __init__(self) -> None:
        self._lock, self._callers = threading.RLock(), 0
        # The counts before the first caller came.
        self._blas_threads: dict[Any, int] = {}
        self._torch_threads: int | None = None

    def __enter__(self) -> None:
        torch = sys.modules.get("torch")
        with self._lock:
            if torch and self._torch_threads is None:
                self._torch_threads = torch.get_num_threads()
            if not self._callers:
                self._blas_threads = {library: library.num_threads for library in _blas_libraries(len(sys.modules))}
            self._callers += 1
            # Every caller sets them, since OpenMP and MKL keep a count for each calling thread.
            for library in self._blas_threads:
                _set_blas_threads(library, 1)
            if torch:
                torch.set_num_threads(1)

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._callers -= 1
            if self._torch_threads:
                sys.modules["torch"].set_num_threads(self._torch_threads)
            if not self._callers:
                for library, threads in self._blas_threads.items():
                    _set_blas_threads(library, threads)
                self._torch_threads = None


_ONE_THREAD, _UNCHANGED = _OneThread(), contextlib.nullcontext()


def reproducible(is_wanted: bool = True) -> contextlib.AbstractContextManager[None]:
    """A context in which matrix products and reductions round alike on any number of ranks.

    They round by the number of threads, which by default is a rank's share of the cores. So BLAS and PyTorch get one
    thread, unless the user has set the count.
    """
    return _ONE_THREAD if is_wanted and not has_user_set_threads() else _UNCHANGED


@functools.cache
def _pool(pid: int) -> Any:
    """One pool per process, since a forked child inherits no threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(len(cores()), OWN_PREFIX)


def spread(work: Callable[[int, int], object], first: int, last: int, elements: int, most: int = 1024) -> None:
    """Run `work(start, stop)` over stretches of `first..last`, a job that touches `elements` elements in all."""
    threads = min(count(), elements >> 17, last - first, most) if elements >> 18 else 1
    if threads <= 1:
        work(first, last)
        return
    # Stretches shrink towards the end, so that the threads finish together.
    edges, least = [first], -(-((last - first) << 17) // elements)
    while left := last - edges[-1]:
        edges.append(edges[-1] + min(left, max(least, left // (4 * threads))))
    stretches = iter(list(itertools.pairwise(edges)))  # taking the next from a list iterator is atomic

    def drain() -> None:
        for start, stop in stretches:
            work(start, stop)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # once the main thread has ended, a pool takes no work
            for _ in range(threads - 1):
                helpers.append(_pool(os.getpid()).submit(drain))
        drain()
    finally:
        for _ in stretches:  # after an exception, leave the helpers nothing more
            pass
        for helper in helpers:  # all end before any raises: they write to memory that the caller may then free
            helper.exception()
    for helper in helpers:
        helper.result()
