"""`Program`: a seeded list of actions, how one is drawn, and how it is checked."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from programs.feature import Feature, Phase
from programs.features import FEATURES
from programs.runs import PlainRun, SplitRun
from programs.splits import KINDS, Split

import shardparam as sp

_SETUP = (Phase.NETWORK, Phase.HOOK, Phase.OPTIMIZER, Phase.TRAINER)


class Action(NamedTuple):
    """A feature, and the seed of what it draws."""

    feature: Feature
    seed: int

    def rng(self):
        return np.random.default_rng(self.seed)


@dataclass(frozen=True)
class Program:
    """How a model is built and split, and what is then done with it."""

    seed: int
    split: Split
    other_split: Split  # for a resume
    hooks_first: bool  # before `sp.from_torch`
    setup: list[Action]
    actions: list[Action]

    def listing(self, notes):
        """The program as text, up to the last action that has begun."""
        lines = [f"the program of seed {self.seed}, {self.split}"]
        lines.append(f"  set up with {', '.join(action.feature.name for action in self.setup)}")
        for number, its_notes in notes.items():
            lines.append(f"  {number:2} {self.actions[number].feature.name}  {'; '.join(its_notes)}".rstrip())
        return "\n".join(lines)

    def expectation(self):
        """What plain PyTorch sees in one process."""
        run = PlainRun(self)
        self._start(run)
        return run.seen

    def check(self, expected, folder):
        """Collective over the world: run it split. If it fails on one rank, it does on all."""
        self._start(SplitRun(self, expected, folder))
        sp.world().barrier()

    def _start(self, run):
        try:
            run.start()
        except BaseException as error:
            error.add_note(f"in the last action of {self.listing(run.notes)}")
            raise


def with_needs(features):
    """The features and all that they need, in the table's order."""
    found = set(features)
    for feature in features:
        found.update(with_needs(feature.needs))
    return [feature for feature in FEATURES.values() if feature in found]


def _in_phases(features, *phases):
    return [feature for feature in features if feature.phase in phases]


def _assemble(seed, kinds, ranks, setup, body, rng):
    """End the body with a comparison of all weights, and give each action its seed."""
    last = _in_phases(body, Phase.LAST)
    body = [FEATURES["plain_loss"], *(feature for feature in body if feature not in last), FEATURES["gather"], *last]
    split, other_split = (Split.draw(kind, ranks, rng) for kind in kinds)
    setup, actions = ([Action(feature, int(rng.integers(1 << 30))) for feature in part] for part in (setup, body))
    return Program(seed, split, other_split, bool(rng.random() < 0.5), setup, actions)


def short_program(names, kind, ranks, seed):
    """A plain step, and two with the named features in their order. No other feature or mark changes it."""
    rng = np.random.default_rng((seed, zlib.crc32(" ".join(names).encode())))
    named = [FEATURES[name] for name in names]
    setup = _in_phases(with_needs(named), *_SETUP)
    if not _in_phases(setup, Phase.OPTIMIZER):
        setup.append(FEATURES["adamw"])
    plain_step = [FEATURES["backward"], FEATURES["step"]]
    step = [
        *_in_phases(named, Phase.LOSS, Phase.BETWEEN),
        *(_in_phases(named, Phase.LOOP) or [FEATURES["backward"]]),
        *_in_phases(named, Phase.PASS, Phase.GRADIENT),
        *(_in_phases(named, Phase.STEP) or [FEATURES["step"]]),
    ]
    body = [*plain_step, *step, *step, *_in_phases(named, Phase.LAST)]
    return _assemble(seed, (kind, kind), ranks, setup, body, rng)


class _Picker:
    """Picks features that can stand in one program with those that it has picked, and that no mark says will fail."""

    def __init__(self, kinds, rng):
        self._kinds, self._rng = kinds, rng
        self._picked = set()

    def _fits(self, feature):
        together = self._picked | {feature}
        ruled_out = set().union(*(other.rules_out for other in together))
        return (
            feature.kinds.issuperset(self._kinds)
            and self._picked.issuperset(feature.needs)
            and not any(other.uses & ruled_out for other in together)
        )

    def pick(self, phase, count=1):
        """So many features of a phase, or none if none fits."""
        picked = []
        for _ in range(count):
            if fitting := [feature for feature in _in_phases(FEATURES.values(), phase) if self._fits(feature)]:
                picked.append(fitting[self._rng.integers(len(fitting))])
                self._picked.add(picked[-1])
        return picked

    def pick_up_to(self, phase, most):
        return self.pick(phase, self._rng.integers(most + 1))


def _random_step(picker, rng):
    step = picker.pick_up_to(Phase.BETWEEN, 2) + picker.pick_up_to(Phase.LOSS, 1)
    if rng.random() < 0.35 and (loop := picker.pick(Phase.LOOP)):
        step += loop + picker.pick_up_to(Phase.GRADIENT, 2)
    else:
        step += [FEATURES["backward"], *picker.pick_up_to(Phase.GRADIENT, 2)]
        for _ in range(rng.integers(3)):
            step += picker.pick_up_to(Phase.LOSS, 1) + picker.pick(Phase.PASS) + picker.pick_up_to(Phase.GRADIENT, 1)
    return step + picker.pick(Phase.STEP)


def random_program(kind, ranks, seed):
    """A few steps of any features that are not marked."""
    rng = np.random.default_rng((seed, ranks, zlib.crc32(kind.encode())))
    kinds = (kind, str(rng.choice(sorted(KINDS))) if rng.random() < 0.4 else kind)
    picker = _Picker(kinds, rng)
    setup = picker.pick(Phase.OPTIMIZER)
    for phase, most in (Phase.NETWORK, 4), (Phase.HOOK, 2), (Phase.TRAINER, 2):
        setup += picker.pick_up_to(phase, most)
    body = [feature for _ in range(4) for feature in _random_step(picker, rng)]
    if rng.random() < 0.2:
        body += picker.pick(Phase.LAST)
    return _assemble(seed, kinds, ranks, with_needs(setup), body, rng)
