"""Environment variables that our launchers choose for a rank, told apart from those that the user has set.

This module needs only the standard library, since a rank runs it before NumPy loads.
"""

import os
import sys
from collections.abc import Iterable, Mapping

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_HUGE_TENSORS = "THP_MEM_ALLOC_ENABLE"
_CHOSEN = "SHARDPARAM_CHOSEN"  # our choices, as in "OMP_NUM_THREADS=4 RANK=0"; launch/slurm.sbatch writes it too


def _choices() -> dict[str, str]:
    pairs = (word.partition("=") for word in os.environ.get(_CHOSEN, "").split())
    return {name: value for name, _, value in pairs}


def choose(values: Mapping[str, str]) -> None:
    """Set variables, and note that they are our choice."""
    os.environ.update(values)
    os.environ[_CHOSEN] = " ".join(f"{name}={value}" for name, value in {**_choices(), **values}.items())


def choose_allocator() -> None:
    """Has PyTorch put large tensors into huge pages, unless the user has said otherwise.

    Those take far fewer page faults, and glibc keeps fewer of them once they are freed. PyTorch reads the variable
    when it makes its first tensor.
    """
    if sys.platform == "linux" and _HUGE_TENSORS not in os.environ:
        choose({_HUGE_TENSORS: "1"})


def withdraw(names: Iterable[str]) -> None:
    """Unset those of these variables that are our choice."""
    for name in (os.environ.keys() - users_own().keys()).intersection(names):
        del os.environ[name]


def users_own() -> dict[str, str]:
    """The environment without our choices. A value that the program has changed since is the user's."""
    ours = _choices()
    return {name: value for name, value in os.environ.items() if name != _CHOSEN and ours.get(name) != value}


def has_user_set_threads() -> bool:
    """Whether the job was started with a thread count of the user's."""
    is_set = any(name in os.environ for name in THREAD_VARIABLES)
    return is_set and _choices().keys().isdisjoint(THREAD_VARIABLES)


def cores(process: int = 0) -> frozenset[int]:
    """The cores on which a process, by default this one, is allowed to run."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(process))
    return frozenset(range(os.cpu_count() or 1))


def choose_threads(neighbours: int, launcher: int = 0) -> None:
    """Give each of so many ranks on this host an equal number of threads, unless the user has set any.

    They share the cores of the process that launched them, which may have pinned each to a few.
    """
    if given := [os.environ[name] for name in THREAD_VARIABLES if name in os.environ]:
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, given[0])
        return
    mine = len(cores())
    share = max(mine, len(cores(launcher))) // neighbours
    choose(dict.fromkeys(THREAD_VARIABLES, str(max(1, min(mine, share)))))
