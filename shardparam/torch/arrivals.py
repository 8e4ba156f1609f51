"""`Arrivals`: new values that are still crossing from other hosts when the step returns.

The next forward pass starts at once, and each weight waits when it is first used. That is safe only for a weight whose
memory nothing else refers to, so the step waits for any other.
"""

import functools
import os
import weakref
from typing import Any

import torch

from shardparam.base import ambient
from shardparam.comm.lanes import Job
from shardparam.torch.guards import Guard, find_guard
from shardparam.torch.internals import never_compiled, registries


@never_compiled
def _before_any_forward(module: Any, _: Any) -> None:
    """An extension's kernel takes a weight without asking its class."""
    for weight in registries(module)[0].values():
        if weight is not None and (guard := find_guard(weight)) and guard.await_values:
            guard.await_values()


class Arrivals:
    """The jobs that are bringing one module's values, each with the weights that wait for it."""

    def __init__(self) -> None:
        self._weights: dict[Job, list[Any]] = {}
        self._unhook: Any = None
        self.home = ambient.current()

    def __bool__(self) -> bool:
        return bool(self._weights)

    def expect(self, job: Job, weights: list[Any]) -> None:
        if not self._weights:
            hook = torch.nn.modules.module.register_module_forward_pre_hook(_before_any_forward)
            self._unhook = weakref.finalize(self, hook.remove)
            _WAITING.add(self)
        self._weights[job], wait = weights, functools.partial(self.wait, job)
        for weight in weights:
            Guard.of(weight).delay(weight, wait)

    def wait(self, job: Job) -> None:
        job.wait()
        for weight in self._weights.pop(job, ()):
            Guard.of(weight).delay(weight, None)
        if not self._weights:
            self._unhook()

    def wait_for_all(self) -> None:
        for job in list(self._weights):
            self.wait(job)


_WAITING: "weakref.WeakSet[Arrivals]" = weakref.WeakSet()


def _before_fork() -> None:
    """A child gets the memory as it is, and could not wait."""
    for arrivals in list(_WAITING):
        if arrivals.home is ambient.current():
            arrivals.wait_for_all()


os.register_at_fork(before=_before_fork)
