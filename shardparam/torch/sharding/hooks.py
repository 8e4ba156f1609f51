"""ZeRO-3 through hooks: when each unit is made whole, and when its gradients leave.

Ranks that run the same units do both in the same order, even if some weights get no gradient on some of them, since
nothing here waits for a unit's gradients. Autograd runs later nodes first: when it reaches a result of one call, it has
finished every call that began after that one ended.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardparam.slices.slice import Slice
from shardparam.torch.arrays import tensors_in, with_copies
from shardparam.torch.guards import hook_gradient
from shardparam.torch.internals import (
    at_end_of_backward,
    backward_number,
    base_of,
    ignoring_subclasses,
    is_in_backward,
    never_compiled,
    outside_graphs,
    wrap_calls,
)
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.sharding.division import around_units
from shardparam.torch.sharding.turns import Turns
from shardparam.torch.sharding.unit import Unit


class _Call:
    """One run of a unit's forward, with the ticks at which it began and ended."""

    def __init__(self, unit: Unit, start: int) -> None:
        self.unit, self.start, self.end = unit, start, math.inf
        self.has_graph = False
        self.begun_in: _Backward | None = None

    def end_forward(self, tick: int) -> None:
        self.end = tick
        self.unit.leave(self)

    def note_graph(self) -> None:
        self.has_graph = True

    def begin_backward(self, backward: _Backward) -> None:
        self.begun_in = backward
        self.unit.begin_backward(self)

    def end_backward(self) -> None:
        """A graph that is retained may begin it again."""
        self.begun_in = None


class _Backward:
    """One run of autograd's engine. A reentrant activation checkpoint starts another inside it."""

    def __init__(self, number: int, is_outermost: bool) -> None:
        self.number, self.is_outermost = number, is_outermost
        self.late: set[Unit] = set()  # those that have got a gradient outside their turn


class _Holding(torch.autograd.Function):
    """Passes a gradient on, and keeps an object alive for as long as any graph that is built on it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Any, anchor: Any, held: object) -> Any:
        return gradient.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.held = inputs[2]

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient, None, None


def _nodes(tensors: Iterable[Any]) -> list[Any]:
    """Where the gradients of these tensors enter the graph. An in-place edit of a view would bypass the view's node."""
    with ignoring_subclasses():
        nodes = [found.grad_fn for tensor in tensors for found in (tensor, base_of(tensor)) if found is not None]
    return [node for node in nodes if node is not None]


@never_compiled
def _call_weakly(method: Any, unit: Any, _: Any) -> None:
    if on_gradient := method():
        on_gradient(unit())


class Sharding:
    """Opens and closes a module's units around their calls, in forward and in backward."""

    def __init__(
        self, link: ModuleLink, units: dict[Any, Unit], by_slice: dict[Slice, Unit], turns: Turns, regather: bool
    ) -> None:
        self._link, self._by_slice, self._turns, self._regather = link, by_slice, turns, regather
        self._units, self._root, self._ticks = list(units.values()), units.get(link.module), itertools.count()
        self._backwards: dict[int, _Backward] = {}  # those that are running, by number
        self._begun: list[_Call] = []  # the calls whose backward is under way
        self._held: set[Unit] = set()  # for second derivatives
        for module, unit in units.items():
            wrap_calls(module, functools.partial(self._run, unit))
        for module in around_units(link.module, list(units)):
            wrap_calls(module, functools.partial(self._run_around, f"the forward of {type(module).__name__}"))
        for slice, unit in by_slice.items():
            # The garbage collector cannot follow what a tensor's hooks hold, so it would keep the module for good.
            hook = functools.partial(_call_weakly, weakref.WeakMethod(self._on_gradient), weakref.ref(unit))
            hook_gradient(link.ties[slice].tensor, hook)

    # Forward

    @outside_graphs
    def _run_around(self, what: str, run_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a module that holds units, of which the ranks may skip different ones."""
        if self._link.is_whole or is_in_backward():
            return run_module(*args, **kwargs)
        with self._turns.scope(what):
            return self._watch_for_backward(run_module(*args, **kwargs))

    @never_compiled
    def _watch_for_backward(self, output: Any) -> Any:
        """So that the outermost backward is known before any that a reentrant checkpoint starts inside it."""
        for node in _nodes(tensors_in(output)) if torch.is_grad_enabled() else ():
            node.register_prehook(self._note_backward)
        return output

    @never_compiled
    def _note_backward(self, _: Any) -> None:
        self._this_backward()

    @outside_graphs
    def _run(self, unit: Unit, run_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a unit's module, with its hooks. Unlike a forward hook, this also sees a `KeyboardInterrupt`."""
        if self._link.is_whole:
            return run_module(*args, **kwargs)
        call = _Call(unit, next(self._ticks))
        try:
            before = self._begin_forward(call, (args, kwargs))
            return self._end_forward(call, before, run_module(*args, **kwargs))
        finally:
            call.end_forward(next(self._ticks))

    @never_compiled
    def _begin_forward(self, call: _Call, inputs: Any) -> list[Any]:
        """Returns the nodes of the inputs, which the module may hand back."""
        self._release_unheld()
        call.unit.begin_forward(call, functools.partial(self._watch_results, call), is_kept_good=is_in_backward())
        return _nodes(tensors_in(inputs)) if torch.is_grad_enabled() else []

    @never_compiled
    def _end_forward(self, call: _Call, before: list[Any], output: Any) -> Any:
        unit = call.unit
        output = with_copies(output, unit.holds)  # such as a table of positions, which is then not fetched again
        self._watch(call, [node for node in _nodes(tensors_in(output)) if not any(node is old for old in before)])
        is_kept = unit is self._root or not self._regather or unit.is_wanted_next
        unit.end_forward(call, keep=call.has_graph and is_kept)
        return output

    def _watch_results(self, call: _Call, results: list[Any]) -> None:
        """What is computed from a weight may leave the unit unseen, as through a hook or a list."""
        self._watch(call, _nodes(results))

    def _watch(self, call: _Call, nodes: list[Any]) -> None:
        for node in nodes:
            call.note_graph()
            node.register_prehook(functools.partial(self._before_node, call))

    # Backward

    @never_compiled
    def _before_node(self, call: _Call, gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if call.begun_in is None and call.end < math.inf:  # else the forward itself is asking for a gradient
            self._begin_backward(call)
        if not torch.is_grad_enabled():
            return None
        # With create_graph=True, the nodes that are made now will read the weights too, and no hook sees them run.
        self._held.add(call.unit)
        anchor, hold = torch.empty(0, requires_grad=True), call.unit.hold()
        return tuple(None if gradient is None else _Holding.apply(gradient, anchor, hold) for gradient in gradients)

    def _begin_backward(self, call: _Call) -> None:
        self._refuse_while_whole()
        for later in [other for other in self._begun if other.start > call.end]:
            self._finish(later)
        self._begun.append(call)
        call.begin_backward(self._this_backward())

    def _finish(self, call: _Call) -> None:
        call.unit.leave(call)
        call.unit.reduce_scatter()
        self._begun.remove(call)
        call.end_backward()

    def _on_gradient(self, unit: Unit) -> None:
        """A gradient comes outside its unit's turn if the weight was used outside it, or autocast had kept a cast."""
        if not any(call.unit is unit for call in self._begun):
            self._this_backward().late.add(unit)
        self._refuse_while_whole()

    def _this_backward(self) -> _Backward:
        if (number := backward_number()) not in self._backwards:
            backward = self._backwards[number] = _Backward(number, not (self._backwards or self._turns.is_in_scope))
            ending = functools.partial(self._end_backward, backward)
            at_end_of_backward(ending)
            # The engine lets go of its callbacks when the run is over, and has not called them if that has raised.
            weakref.finalize(ending, self._clean_up, backward).atexit = False
        return self._backwards[number]

    @never_compiled
    def _end_backward(self, backward: _Backward) -> None:
        for call in [call for call in reversed(self._begun) if call.begun_in is backward]:
            self._finish(call)
        for unit in self._units if backward.late else ():
            if unit in backward.late and unit.has_gradients():
                unit.reduce_scatter()
        backward.late.clear()
        if backward.is_outermost:
            self._turns.end("the backward")

    @never_compiled
    def _clean_up(self, backward: _Backward) -> None:
        """If a backward has raised, closes its units and drops the gradients that have not left."""
        del self._backwards[backward.number]
        for call in [call for call in self._begun if call.begun_in is backward]:
            self._begun.remove(call)
            call.end_backward()
            call.unit.leave(call)
            call.unit.drop_gradients()
        for unit in backward.late:
            unit.drop_gradients()
        self._release_unheld()

    def _release_unheld(self) -> None:
        for unit in [unit for unit in self._held if not unit.is_held]:
            self._held.remove(unit)
            unit.release()

    def _refuse_while_whole(self) -> None:
        if self._link.is_whole:
            raise RuntimeError("cannot run backward inside sp.torch.gathered, where the weights are temporary copies")

    def outdate(self, slice: Slice) -> None:
        self._by_slice[slice].outdate(slice)
