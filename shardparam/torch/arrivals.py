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
from shardparam.torch.internals import function_modes, never_compiled, registries
from shardparam.torch.uses import is_blind


def _await(values: Any) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            _await(value)
        elif isinstance(value, torch.nn.Parameter) and (guard := find_guard(value)) and guard.await_values:
            guard.await_values()


class _Lookout(torch.overrides.TorchFunctionMode):
    """Waits for the weights in what never asks their class: `torch.tensor(weight)`, or an extension in a forward.

    It watches the thread that has stepped, and leaves at the first forward that finds all values there.
    """

    def __init__(self) -> None:
        self.awaited: weakref.WeakSet[Arrivals] = weakref.WeakSet()
        hook = torch.nn.modules.module.register_module_forward_pre_hook(
            functools.partial(_on_forward, weakref.ref(self))
        )
        self._unhook = weakref.finalize(self, hook.remove)

    @classmethod
    def on_duty(cls) -> _Lookout | None:
        """That of this thread. There can be none inside a mode of the program's, whose exit would remove it."""
        modes = function_modes() or [cls().__enter__()]
        return modes[0] if len(modes) == 1 and isinstance(modes[0], cls) else None

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_blind(function):
            _await((*args, *(kwargs or {}).values()))
        return function(*args, **(kwargs or {}))

    def leave_if_done(self) -> None:
        for arrivals in self.awaited:
            arrivals.release_arrived()
        if not any(self.awaited) and function_modes()[-1:] == [self]:
            self.__exit__(None, None, None)
            self._unhook()


@never_compiled
def _on_forward(lookout: Any, module: Any, _: Any) -> None:
    _await(registries(module)[0].values())
    if found := lookout():
        found.leave_if_done()


class Arrivals:
    """The jobs that are bringing one module's values, each with the weights that wait for it."""

    def __init__(self) -> None:
        self._weights: dict[Job, list[Any]] = {}
        self._lookout: _Lookout | None = None
        self.home = ambient.current()

    def __bool__(self) -> bool:
        return bool(self._weights)

    def expect(self, job: Job, weights: list[Any]) -> None:
        if not (lookout := _Lookout.on_duty()):
            job.wait()
            return
        lookout.awaited.add(self)
        _WAITING.add(self)
        self._lookout, self._weights[job], wait = lookout, weights, functools.partial(self.wait, job)
        for weight in weights:
            Guard.of(weight).delay(weight, wait)

    def wait(self, job: Job) -> None:
        job.wait()
        for weight in self._weights.pop(job, ()):
            Guard.of(weight).delay(weight, None)

    def release_arrived(self) -> None:
        """Without blocking, so that weights which the program never uses do not keep the lookout on duty."""
        while self._weights and (job := next(iter(self._weights))).is_done:
            self.wait(job)

    def wait_for_all(self) -> None:
        for job in list(self._weights):
            self.wait(job)
        if self._lookout:
            self._lookout.leave_if_done()
            self._lookout = None


_WAITING: weakref.WeakSet[Arrivals] = weakref.WeakSet()


def _before_fork() -> None:
    """A child gets the memory as it is, and could not wait."""
    for arrivals in list(_WAITING):
        if arrivals.home is ambient.current():
            arrivals.wait_for_all()


os.register_at_fork(before=_before_fork)
