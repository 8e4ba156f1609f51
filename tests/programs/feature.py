"""`Feature`: one thing that a program can do, as a row of the table in `features/`."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from programs.splits import KINDS


class Phase(enum.Enum):
    """Where in a program a feature can stand."""

    NETWORK = enum.auto()  # changes the module before it is split
    HOOK = enum.auto()  # changes it before or after that
    OPTIMIZER = enum.auto()  # returns the `Trainer`; a program has one
    TRAINER = enum.auto()  # adds to the `Trainer`
    BETWEEN = enum.auto()  # runs between steps, and leaves no gradients
    LOSS = enum.auto()  # is the loss of the passes that follow, and so takes a `Batch` for its generator
    PASS = enum.auto()  # adds to the gradients; a step can have several
    LOOP = enum.auto()  # makes all of a step's gradients
    GRADIENT = enum.auto()  # reads or edits the gradients
    STEP = enum.auto()  # ends a step
    LAST = enum.auto()  # leaves nothing that could be trained on


@dataclass(frozen=True)
class Feature:
    """`act(run, rng)` is called in one plain process and on every rank, each time with an equal generator."""

    act: Callable
    phase: Phase
    kinds: frozenset[str]  # the kinds of split under which it must work
    needs: tuple[Feature, ...]  # what a program that has it must be set up with
    uses: frozenset[str]
    rules_out: frozenset[str]  # no program has both this feature and one that `uses` any of these

    @property
    def name(self):
        return self.act.__name__


FEATURES: dict[str, Feature] = {}


def feature(phase, kinds=KINDS, needs=(), uses=(), rules_out=()):
    """A decorator that adds a function to the table, under its name."""

    def add(act):
        assert act.__name__ not in FEATURES
        needed = tuple(FEATURES[function.__name__] for function in needs)
        FEATURES[act.__name__] = Feature(act, phase, frozenset(kinds), needed, frozenset(uses), frozenset(rules_out))
        return act

    return add
