"""`Stage`: runs this rank's units of a module, skips the earlier stages', and ends the forward at a later stage's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardparam.base.text import table
from shardparam.comm.communicator import Communicator
from shardparam.torch.arrays import digest_of_arguments
from shardparam.torch.internals import is_in_backward, never_compiled, outside_graphs, wrap_calls
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.pipeline.effects import Effects, record, take_over
from shardparam.torch.pipeline.partition import Partition
from shardparam.torch.pipeline.passes import Pass
from shardparam.torch.pipeline.reach import Reach, roots_of
from shardparam.torch.pipeline.remote import with_local_arguments, with_values
from shardparam.torch.pipeline.run import Run
from shardparam.torch.sharding.division import around_units


class _StageEnds(BaseException):
    """Leaves the model's forward. Its own `except Exception` does not catch this."""


class Stage:
    """One rank's part of a pipeline. `comm` has one rank of each stage."""

    def __init__(self, link: ModuleLink, partition: Partition, axis: str, comm: Communicator) -> None:
        self.link, self.comm, self._partition, self._axis = link, comm, partition, axis
        self.wanted: set[int] = set()  # the keys of the tensors that the next stage has used last time
        self._names = {module: name for name, module in link.module.named_modules()}
        self._modules = {name: module for module, name in self._names.items()}
        self._pass: Pass | None = None  # whose forward is running
        self._is_in_unit = False
        outer = around_units(link.module, list(partition.stages))
        self._reached = {unit: [(self._names[m], m) for m in (*unit.modules(), *outer)] for unit in partition.stages}
        for module in [*partition.stages, *(module for module in outer if module not in partition.stages)]:
            wrap_calls(module, functools.partial(self._call, module))

    def describe(self) -> str:
        return table([[f"stage along {self._axis!r}", "units"], *self._partition.rows()], right=0)

    def forward(self, current: Pass, run: Callable[[], Any]) -> Any:
        """Runs a function that calls the model, as far as this stage goes. Only the last stage has its result."""
        result = None
        with self._running(current), self.link.scope("a micro-batch's forward"), contextlib.suppress(_StageEnds):
            result = run()
        if unused := current.unused_effects():
            raise self._went_apart(unused, "no further unit")
        current.hand_on()
        return result

    @contextlib.contextmanager
    def _running(self, current: Pass) -> Iterator[None]:
        self._pass = current
        try:
            yield
        finally:
            self._pass = None

    @outside_graphs
    def _call(self, module: Any, run_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In place of the call of a module that one stage runs, or of one around such modules."""
        stage, current = self._partition.stages.get(module), self._pass
        if self.link.is_whole:
            return run_module(*args, **kwargs)
        if self._is_in_unit or (is_in_backward() and current is None):
            self._check_nested(module, stage)
            args, kwargs = with_local_arguments(args, kwargs)
            return run_module(*args, **kwargs)
        if current is None:
            return self._plain_call(module, functools.partial(self._call, module, run_module), args, kwargs)
        if current.digest is None:
            current.digest = digest_of_arguments(args, kwargs)
        if stage is None:
            return run_module(*args, **kwargs)
        if stage > self.comm.rank:
            raise _StageEnds
        if stage < self.comm.rank:
            return self._skip(current, module, args, kwargs)
        return self._run_unit(current, module, run_module, args, kwargs)

    def _check_nested(self, module: Any, stage: int | None) -> None:
        if stage not in (None, self.comm.rank):
            cause = "another unit calls it" if self._is_in_unit else "an activation checkpoint around it repeats it"
            raise RuntimeError(
                f"cannot run {self._names[module]!r} of stage {stage} on stage {self.comm.rank}, where {cause}; "
                "a unit must hold the modules that it calls, and a checkpoint must lie inside a unit, or around one "
                "with use_reentrant=False"
            )

    @never_compiled
    def _skip(self, current: Pass, module: Any, args: Any, kwargs: Any) -> Any:
        effects, name = current.next_effects(), self._names[module]
        if effects is None:
            raise RuntimeError(
                f"{name!r} lies on stage {self._partition.stages[module]}, but is called after a module of a later "
                "stage, so this model cannot be staged so. The stages must run in order, once for each micro-batch; "
                "name other units= or stages="
            )
        if effects.name != name:
            raise self._went_apart(effects, repr(name))
        return take_over(effects, roots_of(self._reached[module], args, kwargs), current.remote, self._modules)

    def _went_apart(self, effects: Effects, here: str) -> RuntimeError:
        return RuntimeError(
            f"an earlier stage has called {effects.name!r} where stage {self.comm.rank} calls {here}; the code "
            "outside the units must do the same on every stage"
        )

    @outside_graphs
    def _run_unit(self, current: Pass, module: Any, run_module: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = self._names[module]
        if unused := current.unused_effects():
            raise self._went_apart(unused, repr(name))
        args, kwargs = with_local_arguments(args, kwargs)
        self._is_in_unit = True
        try:
            if self.comm.rank == self.comm.size - 1:
                return run_module(*args, **kwargs)
            reach, keep = Reach(roots_of(self._reached[module], args, kwargs)), functools.partial(current.keep, name)
            output, effects = record(name, lambda: run_module(*args, **kwargs), reach, keep, self._names)
        finally:
            self._is_in_unit = False
        current.note_call(effects)
        return output

    @outside_graphs
    def _plain_call(self, module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Collective along the axis: the last stage's output, and its changes to the arguments, on every stage."""
        name = self._names[module] or type(module).__name__
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{name!r} is split into stages, so it cannot be called with gradients; train it with "
                "sp.torch.backward(optimizer, loss_of, micro_batches), and call it plainly under torch.no_grad()"
            )
        self.link.initialize_if_pretrained()
        roots, tensors = roots_of([], args, kwargs), dict[int, Any]()

        def keep(tensor: Any, _: bool) -> int:
            key = next((key for key, known in tensors.items() if known is tensor), len(tensors))
            tensors[key] = tensor
            return key

        # Without inference mode, tensors count their edits in place.
        with torch.inference_mode(False), torch.no_grad(), Run(self.comm, self.comm, self.wanted) as run:
            run.share_generator(f"the forward of {name!r}")
            reach, current = Reach(roots), run.begin(0)
            recording = functools.partial(record, name, lambda: call(*args, **kwargs), reach, keep, self._names)
            if run.is_last:
                effects, tensors = self.forward(current, recording)[1], with_values(tensors)
            else:
                self.forward(current, lambda: call(*args, **kwargs))
                _, effects, tensors = run.await_reply(current)
            current.reply(effects, tensors)
        with torch.inference_mode(False), torch.no_grad():
            reach.undo()
            return take_over(effects, roots, tensors.__getitem__, self._modules)
