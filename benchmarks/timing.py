"""Timing cases on the ranks of one job. Ours and the peers' run in the same processes, in turns."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import hosts
import numpy as np
import torch
from mpi4py import MPI

import shardparam as sp

COMM = MPI.COMM_WORLD
CASES: list[Case] = []
TORCH = {"float32": torch.float32, "float64": torch.float64, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Case(NamedTuple):
    name: str
    suites: tuple[str, ...]
    targets: dict[str, float]  # by peer: the least ratio of its time to ours
    build: Callable[[], dict[str, Any]]  # "ours" and each peer: a function, or (untimed set-up, function)
    # Under `None` it may have a function that finishes what they have left running.
    size: int | None  # in which the bytes that cross between hosts are counted


def case(name, suites, targets, build, *args, size=None, **options):
    CASES.append(Case(name, tuple(suites.split()), targets, functools.partial(build, *args, **options), size))


def declare(shapes, dtype="float32", layout=lambda shape: None, init="normal"):
    return sp.ParameterTuple(
        sp.Parameter(sp.initializer(init, shape, dtype), f"p{i}", layout=layout(shape))
        for i, shape in enumerate(shapes)
    )


def filled(shape, dtype="float32"):
    return np.full(shape, 0.001 * (1 + COMM.rank), dtype)


class Loop(NamedTuple):
    """A training step that is timed back to back, since it may leave traffic for the next to hide."""

    step: Callable[[], Any]
    timed_steps: int = 3  # after one that is not timed


class Timed(NamedTuple):
    """Work that times itself, and returns the seconds."""

    run: Callable[[], float]


def _time_loop(loop):
    COMM.Barrier()
    loop.step()
    start = time.perf_counter()
    for _ in range(loop.timed_steps):
        loop.step()
    seconds = (time.perf_counter() - start) / loop.timed_steps
    for job in [job for lane in sp.world().transport.lanes for job in list(lane.jobs)]:
        job.wait()
    return COMM.allreduce(seconds, MPI.MAX)


def _once(contender, repeats):
    if isinstance(contender, Loop):
        return _time_loop(contender)
    if isinstance(contender, Timed):
        return COMM.allreduce(contender.run(), MPI.MAX)
    prepare, function = contender if isinstance(contender, tuple) else (None, contender)
    total = 0.0
    if torch.get_num_threads() > 1:
        time.sleep(0.05)  # OpenMP's idle threads spin for a while, which would take a core from the next contender
    for _ in range(repeats if prepare else 1):
        if prepare:
            prepare()
        COMM.Barrier()
        start = time.perf_counter()
        for _ in range(1 if prepare else repeats):
            result = function()
        total += time.perf_counter() - start
        del result
    return COMM.allreduce(total / repeats, MPI.MAX)


def measure(contenders):
    """Each contender's median seconds, on its slowest rank."""
    warm = {name: [_once(contender, 1) for _ in range(2)][-1] for name, contender in contenders.items()}
    times = {name: [] for name in contenders}
    for _ in range(3 if sum(warm.values()) > 2 else 5 if _has_loops(contenders) else 9):
        for name, contender in contenders.items():
            times[name].append(_once(contender, max(1, min(200, int(0.02 / warm[name])))))
    return {name: statistics.median(found) for name, found in times.items()}


def _has_loops(contenders):
    return any(isinstance(contender, Loop) for contender in contenders.values())


def count_bytes(contenders, size):
    """What each contender's first host sends over the link in one run, headers and all, as a multiple of `size`."""
    found = {}
    for name, contender in contenders.items():
        COMM.Barrier()
        before = hosts.bytes_sent_by_this_host()
        _once(contender, 1)
        runs = 1 + contender.timed_steps if isinstance(contender, Loop) else 1
        found[name] = (hosts.bytes_sent_by_this_host() - before) / size / runs
    return found
