"""The cores that this process may use, and a pool that spreads a kernel over them."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

OWN_PREFIX = "shardparam:"  # of the names of the threads that this package starts for itself
_allowed: int | None = None


def cores() -> frozenset[int]:
    """The cores on which this process is allowed to run."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def divide_cores(ranks: int) -> None:
    """Say that at least `ranks` ranks, this one included, run on this process's cores."""
    global _allowed
    _allowed = max(1, min(_allowed or len(cores()), len(cores()) // ranks))


def count() -> int:
    """How many cores are this rank's, or the user's OMP_NUM_THREADS where that is lower."""
    allowed = _allowed or len(cores())
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(allowed, int(asked))) if asked.isdigit() else allowed


@functools.cache
def _pool(pid: int) -> Any:
    """One pool per process, since a forked child inherits no threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(len(cores()), OWN_PREFIX)


def spread(work: Callable[[int, int], object], first: int, last: int, elements: int, most: int = 1024) -> None:
    """Run `work(start, stop)` over parts of `first..last`, a job that touches `elements` elements in all."""
    threads = min(count(), elements >> 17, last - first, most) if elements >> 18 else 1
    if threads <= 1:
        work(first, last)
        return
    # Parts shrink towards the end, so that the threads finish together.
    edges, least = [first], -(-((last - first) << 17) // elements)
    while left := last - edges[-1]:
        edges.append(edges[-1] + min(left, max(least, left // (4 * threads))))
    parts = iter(list(itertools.pairwise(edges)))  # taking the next from a list iterator is atomic

    def drain() -> None:
        for start, stop in parts:
            work(start, stop)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # once the main thread has ended, a pool takes no work
            for _ in range(threads - 1):
                helpers.append(_pool(os.getpid()).submit(drain))
        drain()
    finally:
        for _ in parts:  # after an exception, leave the helpers nothing more
            pass
        for helper in helpers:  # all end before any raises: they write to memory that the caller may then free
            helper.exception()
    for helper in helpers:
        helper.result()
