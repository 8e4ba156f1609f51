"""Cuts a failing random program down to the actions that make it fail, and prints it.

In `tests/`, run `python -m programs.shrink KIND RANKS SEED [RANKS_PER_HOST]`, with the seed that the failure printed.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

from programs.feature import Phase
from programs.program import random_program

import shardparam as sp


def failure_of(program, ranks, ranks_per_host):
    """The error that it ends with on simulated ranks, if any."""
    expected = program.expectation()
    with tempfile.TemporaryDirectory() as folder:
        try:
            sp.simulate(program.check, expected, Path(folder), ranks=ranks, ranks_per_host=ranks_per_host)
        except Exception as error:
            return error
    return None


def smaller_programs(program):
    """Each lacks one whole step, or one feature that no other depends on."""
    setup, actions = program.setup, program.actions
    ends = [number + 1 for number, action in enumerate(actions) if action.feature.phase is Phase.STEP]
    for start, end in reversed(list(zip([1, *ends], ends))):
        yield dataclasses.replace(program, actions=actions[:start] + actions[end:])
    for number in reversed(range(1, len(actions))):  # the first action chooses the loss
        if actions[number].feature.phase is not Phase.STEP:
            yield dataclasses.replace(program, actions=actions[:number] + actions[number + 1 :])
    needed = {feature for action in setup + actions for feature in action.feature.needs}
    for number, action in enumerate(setup):
        if action.feature.phase is not Phase.OPTIMIZER and action.feature not in needed:
            yield dataclasses.replace(program, setup=setup[:number] + setup[number + 1 :])


def shrunk_failure(program, ranks, ranks_per_host):
    """The error of a smallest program that fails with the same type of error."""
    error = failure_of(program, ranks, ranks_per_host)
    if error is None:
        return None
    while True:
        for smaller in smaller_programs(program):
            its_error = failure_of(smaller, ranks, ranks_per_host)
            if type(its_error) is type(error):
                program, error = smaller, its_error
                break
        else:
            return error


def main(kind, ranks, seed, ranks_per_host=None):
    program = random_program(kind, int(ranks), int(seed))
    error = shrunk_failure(program, int(ranks), int(ranks_per_host or ranks))
    print("it passes" if error is None else "\n".join([f"{type(error).__name__}: {error}", *error.__notes__]))


if __name__ == "__main__":
    main(*sys.argv[1:])
