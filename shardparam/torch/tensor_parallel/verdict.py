"""`Verdict`: the form in which a block runs."""

from typing import NamedTuple

SAFE = "safe"  # each column gathers its outputs, and each row takes its piece of a whole input
FAST = "fast"  # the features stay split from the columns to the rows, and have been shown not to mix
PLANNED = "as planned"  # they stay split, since the block cannot run on whole features


class Verdict(NamedTuple):
    """Modules and weights are given by their names in the block."""

    form: str
    reason: str = ""
    inner_weights: tuple[str, ...] = ()  # whole, and applied to split features: a rank has a part of their gradient
    dropouts: tuple[tuple[str, int, int], ...] = ()  # on split features, each with the split dim and its whole length


OUTSIDE = Verdict(SAFE)  # for a layer that is in no block, or is called from outside it
