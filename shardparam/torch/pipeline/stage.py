"""`Stage`: runs this rank's units of a module, skips the earlier stages', and ends the forward at a later stage's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardparam.base.text import table
from shardparam.comm.communicator import Communicator
from shardparam.torch.arrays import digest_of_arguments, tensors_in, with_copies
from shardparam.torch.internals import is_in_backward, never_compiled, outside_graphs, wrap_calls
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.pipeline.arguments import are_alike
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
        for module in outer:
            if isinstance(module, torch.nn.TransformerEncoder):
                module.use_nested_tensor = False  # it would choose by its first layer's weights, which one stage has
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
        if not are_alike(effects.arguments or [], current.fingerprints.of(args, kwargs)):
            raise RuntimeError(
                f"stage {self.comm.rank} would call {name!r} with other arguments than its own stage has. Only the "
                "last stage runs the code after the units, so change a count, a buffer or a generator of your own "
                "before the first unit, or between steps"
            )
        current.note_skipped(list(tensors_in((args, kwargs))))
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
        begun = None if self.comm.rank == self.comm.size - 1 else self._begin_unit(current, module, args, kwargs)
        self._is_in_unit = True
        try:
            output = run_module(*args, **kwargs)
        finally:
            self._is_in_unit = False
        return self._end_unit(current, name, output, *begun) if begun else output

    @never_compiled
    def _begin_unit(self, current: Pass, module: Any, args: Any, kwargs: Any) -> tuple[Reach, list[Any]]:
        return Reach(roots_of(self._reached[module], args, kwargs)), current.fingerprints.of(args, kwargs)

    @never_compiled
    def _end_unit(self, current: Pass, name: str, output: Any, reach: Reach, arguments: list[Any]) -> Any:
        """The caller gets copies, since a later stage repeats whatever it does to them, in place or by a hook."""
        effects = record(name, output, reach, functools.partial(current.keep, name), self._names)
        current.note_call(effects._replace(arguments=arguments))
        return with_copies(output, lambda tensor: current.is_kept(tensor) and not reach.path_among_arguments(tensor))

    @outside_graphs
    def _plain_call(self, module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Collective along the axis: the last stage's output, and the effects of its call, on every stage."""
        name = self._names[module] or type(module).__name__
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{name!r} is split into stages, so it cannot be called with gradients; train it with "
                "sp.torch.backward(optimizer, loss_of, micro_batches), and call it plainly under torch.no_grad()"
            )
        self.link.initialize_if_pretrained()
        roots = roots_of([(self._names[inner], inner) for inner in module.modules()], args, kwargs)
        with torch.inference_mode(False), torch.no_grad():  # so that tensors count their edits in place
            with Run(self, self.comm) as run:
                run.share_generator(f"the forward of {name!r}")
                reach, current = Reach(roots), run.begin(0)
                output = self.forward(current, lambda: call(*args, **kwargs))
                effects, tensors = self._conclude(run, current, name, output, reach)
            reach.undo()
            return take_over(effects, roots, tensors.__getitem__, self._modules)

    @never_compiled
    def _conclude(self, run: Run, current: Pass, name: str, output: Any, reach: Reach) -> tuple[Effects, Any]:
        """Hands the last stage's effects back through the stages, with all their tensors."""
        found: dict[int, Any] = {}  # by their ids, which serve as keys

        def keep(tensor: Any) -> int:
            found[id(tensor)] = tensor
            return id(tensor)

        if run.is_last:
            effects, tensors = record(name, output, reach, keep, self._names), with_values(found)
        else:
            _, effects, tensors = run.await_reply(current)
        current.reply(effects, tensors)
        return effects, tensors
