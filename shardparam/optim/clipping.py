"""Norms of whole gradients, and the factors that clip them."""

import numpy as np

from shardparam.optim.settings import Choice
from shardparam.parameters.policies import Clip, ClipGradByGlobalNorm, ClipGradByNorm, NormClip
from shardparam.slices.slice import Slice


class Norms:
    """Which parameters' squares add up to which norm. Norm 0 stands for those that no norm clips."""

    def __init__(self, slices: list[Slice], clips: list[Choice], default: Clip | None, check_finite: bool) -> None:
        """`clips` has a choice for each stretch of the slices. The norm of the `default` clip is the one reported."""
        self._slices, self._check_finite = slices, check_finite
        in_use = (clip for choice in clips for clip in choice.options if isinstance(clip, ClipGradByGlobalNorm))
        joint: dict[Clip | None, int] = {clip: number for number, clip in enumerate(dict.fromkeys(in_use), 1)}
        numbers, alone, limits = (
            np.concatenate([choice.column(convert) for choice in clips])
            for convert in (
                lambda clip: joint.get(clip, 0),
                lambda clip: isinstance(clip, ClipGradByNorm),
                lambda clip: clip.clip_norm if isinstance(clip, NormClip) else np.inf,
            )
        )
        self._numbers = np.where(alone, len(joint) + np.cumsum(alone), numbers).astype(np.int64)
        self._limits = np.full(1 + self._numbers.max(initial=0), np.inf)
        self._limits[self._numbers] = limits
        self._own = np.zeros(len(slices), bool)  # those whose norm is this rank's alone
        for i in np.flatnonzero(alone).tolist():
            self._own[i] = not slices[i].placement.is_averaged
        self._reported = joint.get(default, 1) if joint else None
        self.are_needed = check_finite or len(self._limits) > 1

    def factors(self, squares: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, float | None]:
        """Each gradient's factor and the global norm, from the sums of its squares on this rank and on all."""
        bad = np.flatnonzero(~np.isfinite(whole) & ((self._numbers > 0) | self._check_finite))
        if len(bad):
            more = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
            raise FloatingPointError(
                f"the gradient of {self._slices[bad[0]].name!r}{more} has a norm that is not finite; nothing was "
                "changed, so call zero_grad() to skip this batch"
            )
        norms = np.sqrt(np.bincount(self._numbers, np.where(self._own, squares, whole), len(self._limits)))
        factors = np.divide(self._limits, norms, out=np.ones_like(norms), where=norms > self._limits)
        if self._reported is not None:
            return factors[self._numbers], float(norms[self._reported])
        return factors[self._numbers], float(np.sqrt(whole.sum())) if self._check_finite else None
