"""`Fused`: SGD and Adam, in one kernel with the clip and the regularizer."""

import functools
from typing import Any

import numpy as np

from shardparam.comm.exchange import Visit
from shardparam.optim.updaters import kernels
from shardparam.optim.updaters.segments import Segments
from shardparam.optim.updaters.updater import Update, Updater


def _visit(segments: Segments, arguments: tuple[Any, ...], sums: np.ndarray) -> Visit:
    return lambda first, last: kernels.update(segments.plan.dtype, first, last, segments.table, sums, *arguments)


class Fused(Updater):
    """Runs the update kernel with the rule's `kernel_arguments`."""

    runs_user_code = False

    def moves_rows_only(self, settings: np.ndarray) -> bool:
        return self._rule.moves_rows_only(settings)

    def _run(self, updates: list[Update], settings: np.ndarray, rate: float) -> None:
        arguments = (settings, rate, *self._rule.kernel_arguments())
        self.has_changed = bool(updates)
        for update in updates:
            update.apply(functools.partial(_visit, update.segments, arguments), on_threads=True)
