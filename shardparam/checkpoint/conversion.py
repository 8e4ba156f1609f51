"""How stored values become a parameter's: copied, cast by the rule of `base.casts`, or multiplied by their scale."""

from typing import NamedTuple

import numpy as np

from shardparam.base.casts import can_lose, first_lost
from shardparam.base.dtypes import widened
from shardparam.base.errors import CheckpointError
from shardparam.layout.boxes import Box, Shape


class Scale(NamedTuple):
    """A quantized tensor's factors, one for each block of this shape."""

    factors: np.ndarray
    block: Shape

    def over(self, box: Box) -> np.ndarray:
        """The factors for a box, which broadcast against it."""
        factors = self.factors
        for dim, (side, size) in enumerate(zip(box, self.block)):
            if factors.shape[dim] > 1:
                factors = factors.take(np.arange(side.start, side.stop) // size, dim)
        return factors


class Conversion:
    def __init__(self, name: str, source: np.dtype, target: np.dtype, scale: Scale | None = None) -> None:
        self.source, self._name, self._target, self._scale = source, name, target, scale
        self.is_copy = source == target and scale is None
        self.can_fail = scale is not None or can_lose(source, target, True)

    def checked(self, stored: np.ndarray, box: Box) -> np.ndarray:
        """The values of `box`, which the target's dtype is known to hold."""
        if self._scale:
            stored = stored.astype(widened(self._target)) * self._scale.over(box)
        if self.can_fail and (lost := first_lost(stored, self._target, exact=True)) is not None:
            raise CheckpointError(
                f"the stored {self._name!r} holds {lost}, which {self._target} cannot; load it into a wider dtype"
            )
        return stored
