"""The terms that a gradient is the sum of. Each is some values, with a `Record` of what they mean."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardparam.comm.transport import Section
from shardparam.gradients.values import Value

EVERY_AXIS = -1
_SEVERAL_LOOPS = Section("several loops", "")


class Given(NamedTuple):
    """The program gave a `gathered` block this weight, so it must give the step the same."""

    weight: float | None


class Alike(NamedTuple):
    """Some ranks' gradients were combined before their weights were known, so those must turn out equal."""

    cause: str
    ranks: tuple[int, ...] | None = None  # by default, all


class Record(NamedTuple):
    """What a term's values mean. It is immutable, and an edit of the values keeps it."""

    axis: int | None = None  # along which they are reduced: none, one of the mesh's, or `EVERY_AXIS`
    weight: float | None = None  # of the samples that they are the mean of. `None` is what the step will be told
    made_in: Section | None = None  # the loop over `accumulate` that weighs them
    assumed: frozenset[Given | Alike] = frozenset()  # of the weights that the step will be told

    def plus(self, other: Record) -> Record:
        """That of the sum of two terms which are reduced along the same axis."""
        if other is self:
            return self
        made_in = self.made_in if self.made_in is other.made_in else _SEVERAL_LOOPS
        return Record(self.axis, other.weight, made_in, self.assumed | other.assumed)


OWN, OVER_REPLICAS = Record(), Record(EVERY_AXIS)


class Share(NamedTuple):
    """A reduced gradient of which each replica has only its share, as a flat array."""

    array: np.ndarray


class Term(NamedTuple):
    """Values and their meaning. Only a reduced term's can be a `Share`."""

    values: Value | Share
    record: Record


class EarlyShare(NamedTuple):
    """This rank's share of the mean of the ranks' own terms, which left during the backward pass."""

    weight: float | None  # that this rank's term was given
    wait: Callable[[], np.ndarray]


class Terms(NamedTuple):
    """All that one rank has of a gradient."""

    own: Term | None = None  # for this rank's samples
    scattered: Term | None = None  # the mean along the axis that shards the parameter
    reduced: Term | None = None  # the mean over all replicas
    is_frozen: bool = False
    early: EarlyShare | None = None


# What a gradient hands to a reduction: its array if that is all there is to it, which is the usual case.
Offer = np.ndarray | Terms
NOTHING, IGNORED = Terms(), Terms(is_frozen=True)
