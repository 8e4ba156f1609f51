"""Norms of whole gradients, and the factors that clip them."""

from collections.abc import Hashable

import numpy as np

from shardparam.comm.communicator import Communicator
from shardparam.parameters.parameter import Parameter
from shardparam.parameters.policies import Clip, ClipGradByGlobalNorm, NormClip


def clip_of(p: Parameter, default: Clip | None) -> Clip | None:
    return (p.gradient_clip or default) if p.need_clip else None


class Norms:
    """Which parameters' squares add up to which norm."""

    def __init__(self, parameters: list[Parameter], default: Clip | None, check_finite: bool) -> None:
        self._parameters, self._check_finite = parameters, check_finite
        groups: dict[Hashable, int] = {None: 0}  # 0 is not clipped by a norm
        limits, members, own = [1.0], [], []
        for i, p in enumerate(parameters):
            clip = clip_of(p, default)
            key = clip if isinstance(clip, ClipGradByGlobalNorm) else i if isinstance(clip, NormClip) else None
            if key not in groups and isinstance(clip, NormClip):
                groups[key] = len(groups)
                limits.append(clip.clip_norm)
            members.append(groups[key])
            own.append(key == i and p._layerwise)
        self._groups, self._limits, self._own = np.array(members, np.int64), np.array(limits), np.array(own, bool)
        self._reported = groups.get(default) if isinstance(default, ClipGradByGlobalNorm) else None
        if self._reported is None:
            self._reported = next((n for key, n in groups.items() if isinstance(key, ClipGradByGlobalNorm)), None)
        self.needed = check_finite or len(groups) > 1

    def factors(self, world: Communicator, squares: np.ndarray) -> tuple[np.ndarray, float | None]:
        """Collective over the world: each gradient's factor and the global norm, from this rank's squares."""
        whole = world.all_reduce(squares)
        bad = np.flatnonzero(~np.isfinite(whole) & ((self._groups > 0) | self._check_finite))
        if len(bad):
            more = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
            raise FloatingPointError(
                f"the gradient of {self._parameters[bad[0]].name!r}{more} has a norm that is not finite; nothing was "
                "changed, so call zero_grad() to skip this batch"
            )
        norms = np.sqrt(np.bincount(self._groups, np.where(self._own, squares, whole), len(self._limits)))
        factors = np.divide(self._limits, norms, out=np.ones_like(norms), where=norms > self._limits)
        factors[0] = 1.0
        if self._reported is not None:
            return factors[self._groups], float(norms[self._reported])
        return factors[self._groups], float(np.sqrt(whole.sum())) if self._check_finite else None
