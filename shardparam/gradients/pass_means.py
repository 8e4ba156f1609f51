"""`PassMeans`: where a loop's gradients wait between its passes."""

from typing import Any

import numpy as np

from shardparam.gradients.gradient import Gradient, Mark, Parts, two_axes
from shardparam.gradients.means import Means


class PassMeans:
    """The running means of some gradients' local parts, and those of their scattered parts."""

    def __init__(self, gradients: list[Gradient]) -> None:
        self._gradients, slices = gradients, [gradient.slice for gradient in gradients]
        self.local, self._scattered = Means(slices), Means(slices)
        self._axes: dict[int, int | None] = {}  # of the scattered parts

    def clear(self) -> None:
        self.local.clear()
        self._scattered.clear()
        self._axes = {}

    def collect(self, weight: float) -> Exception | None:
        """Move a pass's gradients into the means. Returns what is wrong with them, if anything is."""
        terms: dict[int, Any] = dict(enumerate([gradient.offer() for gradient in self._gradients]))
        blocks, fault = {}, None
        for i, parts in [item for item in terms.items() if type(item[1]) is not np.ndarray]:
            del terms[i]
            if isinstance(parts, Parts) and parts.local is not None:
                terms[i] = parts.local
            if isinstance(parts, Parts) and parts.scattered is not None and parts.mark:
                blocks[i] = parts.scattered, parts.mark.samples or 0.0
                if self._axes.setdefault(i, parts.mark.axis) != parts.mark.axis:
                    fault = fault or two_axes(self._gradients[i].slice)
        self.local.add(list(terms), list(terms.values()), np.full(len(terms), weight))
        if blocks:
            means, samples = zip(*blocks.values())
            self._scattered.add(list(blocks), list(means), np.array(samples))
        for gradient in self._gradients:
            gradient.clear()
        return fault

    def publish(self, total_weight: float) -> None:
        """Make the means the gradients."""
        own, blocks = self.local.results(total_weight), self._scattered.results()
        for i, (mean, samples) in blocks.items():
            self._gradients[i].take_mean(own.pop(i, (None, 0))[0], mean, Mark(self._axes[i], frozenset(), samples))
        for i, (mean, _) in own.items():
            self._gradients[i].take_mean(mean, None, None)
