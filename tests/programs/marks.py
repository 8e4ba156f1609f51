"""What is known to fail. The random programs avoid it, and its own tests are strict expected failures.

Whoever mends a fault deletes its mark, and the random programs then use those features too.
"""

from typing import NamedTuple

from programs.splits import WITH_SHARDING


class Mark(NamedTuple):
    """A program that has all these features may fail under these kinds of split."""

    features: str  # their names, with spaces between
    kinds: set[str] | frozenset[str]
    reason: str
    shown_with: str = ""  # further features, if a short program needs them in order to fail

    @property
    def example(self):
        """The features of a short program that fails."""
        return f"{self.features} {self.shown_with}".strip()


_NO_GRAPH = "a unit whose output needs a gradient on only some ranks is fetched for backward on only those"

MARKS = [
    Mark("offsets_on_some_replicas train_only_the_offsets", WITH_SHARDING, _NO_GRAPH),
    Mark("offsets_on_some_replicas freeze_and_thaw", WITH_SHARDING, _NO_GRAPH, shown_with="train_only_the_offsets"),
]


def may_fail(names, kind):
    """Whether a random program must not have all these features."""
    return any(kind in mark.kinds and set(mark.features.split()) <= set(names) for mark in MARKS)


def mark_of(names, kind):
    """The first mark by which a short program with these features fails, if there is one."""
    return next((mark for mark in MARKS if kind in mark.kinds and set(mark.example.split()) <= set(names)), None)
