"""Seeded programs over a PyTorch module, each run split over the ranks and with plain PyTorch in one process.

`features/` is the table of what a program can do. Every feature has a short program, and random programs mix them
all. A failure prints its program.

By default a short program runs under one kind of split. With `SHARDPARAM_TEST_SEEDS=20` it runs under every kind, and
each test takes the seeds 0 to 19; `SHARDPARAM_TEST_SEEDS=7:8` is seed 7 alone. `-k random` or `-k NAME` picks tests.
`shrink.py` cuts a failing random program down.
"""

import functools
import os
import zlib

import pytest

import shardparam as sp

pytest.importorskip("torch")

from programs.features import COMBINATIONS, FEATURES
from programs.program import random_program, short_program, with_needs
from programs.splits import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore:Full backward hook")

CHOSEN_SEEDS = os.environ.get("SHARDPARAM_TEST_SEEDS")
SEEDS = range(*map(int, (CHOSEN_SEEDS or "1").split(":")))


def short_cases():
    for text in dict.fromkeys([*FEATURES, *COMBINATIONS]):
        names = tuple(text.split())
        features = with_needs([FEATURES[name] for name in names])
        kinds = sorted(KINDS.intersection(*(feature.kinds for feature in features)))
        if CHOSEN_SEEDS is None:
            kinds = [kinds[zlib.crc32(text.encode()) % len(kinds)]]
        for kind in kinds:
            yield pytest.param(names, kind, id=f"{'+'.join(names)}-{kind}")


@functools.lru_cache(maxsize=2)
def with_expectation(draw, *arguments):
    """Simulated ranks share one plain run."""
    program = draw(*arguments)
    return program, program.expectation()


def check(draw, *arguments, seed, folder):
    program, expected = with_expectation(draw, *arguments, sp.world().size, seed)
    program.check(expected, folder)


@pytest.mark.ranks(4, ranks_per_host=2)
@pytest.mark.parametrize(("names", "kind"), list(short_cases()))
def test_a_feature_acts_as_in_one_process(names, kind, shared_tmp_path):
    for seed in SEEDS:
        check(short_program, names, kind, seed=seed, folder=shared_tmp_path)


@pytest.mark.ranks(2, 6)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", sorted(KINDS))
def test_a_random_program_on_one_host(kind, seed, shared_tmp_path):
    check(random_program, kind, seed=2 * seed, folder=shared_tmp_path)


@pytest.mark.ranks(6, ranks_per_host=2)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", sorted(KINDS))
def test_a_random_program_across_hosts(kind, seed, shared_tmp_path):
    check(random_program, kind, seed=2 * seed + 1, folder=shared_tmp_path)
