"""ZeRO-3 through hooks: when each unit is made whole, and when its gradients leave.

Ranks must do both in the same order, even if some weights get no gradient on some of them. So nothing here waits for
a unit's gradients. Autograd runs later nodes first: when it reaches the output of one call, it has finished every
call that began after that one ended.
"""

import functools
import itertools
import weakref
from collections.abc import Container, Iterator
from typing import Any

import torch

from shardparam.slices.slice import Slice
from shardparam.torch.arrays import tensors_in, with_copies
from shardparam.torch.internals import at_end_of_backward, base_of, is_in_backward
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.sharding.unit import Unit


class _Call:
    """One run of a unit's forward, with the ticks at which it began and ended."""

    def __init__(self, unit: Unit, start: int, before: list[Any]) -> None:
        self.unit, self.start, self.end, self.before = unit, start, start, before
        self.has_begun_backward = False


def _nodes(value: Any) -> list[Any]:
    """Where the gradients of these tensors enter the graph. An in-place edit of a view would bypass the view's node."""
    tensors = [found for tensor in tensors_in(value) for found in (tensor, base_of(tensor)) if found is not None]
    return [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]


def _own_modules(module: Any, units: Container[Any]) -> Iterator[Any]:
    yield module
    for child in module.children():
        if child not in units:
            yield from _own_modules(child, units)


def _stored(modules: list[Any]) -> list[tuple[Any, str]]:
    """Where they keep tensors as plain attributes, such as an auxiliary loss. These are outputs too."""
    return [(own, key) for own in map(vars, modules) for key, value in own.items() if type(value) is torch.Tensor]


def _call_weakly(method: Any, unit: Any, _: Any) -> None:
    if on_gradient := method():
        on_gradient(unit())


class Sharding:
    """Opens and closes a module's units from its hooks, in forward and in backward."""

    def __init__(self, link: ModuleLink, units: dict[Any, Unit], by_slice: dict[Slice, Unit], regather: bool) -> None:
        self._link, self._by_slice, self._regather = link, by_slice, regather
        self._root, self._ticks = units.get(link.module), itertools.count()
        self._modules = {unit: list(_own_modules(module, units)) for module, unit in units.items()}
        self._forwards: list[_Call] = []
        self._backwards: list[_Call] = []
        self._late: dict[Unit, None] = {}
        for module, unit in units.items():
            module.register_forward_pre_hook(
                functools.partial(self._before_forward, unit), prepend=True, with_kwargs=True
            )
            module.register_forward_hook(functools.partial(self._after_forward, unit), always_call=True)
        for slice, unit in by_slice.items():
            # The garbage collector cannot follow what a tensor's hooks hold, so it would keep the module for good.
            hook = functools.partial(_call_weakly, weakref.WeakMethod(self._on_gradient), weakref.ref(unit))
            tensor = link.ties[slice].tensor
            is_trained = tensor.requires_grad  # only such a one takes a hook, and it may be unfrozen later
            tensor.requires_grad_(True).register_post_accumulate_grad_hook(hook)
            tensor.requires_grad_(is_trained)

    def _before_forward(self, unit: Unit, module: Any, args: Any, kwargs: Any) -> None:
        if self._link.is_whole:
            return
        self.abandon_backward()
        stored = [own[key] for own, key in _stored(self._modules[unit])]
        before = _nodes((args, kwargs, stored)) if torch.is_grad_enabled() else []
        unit.open(f"the forward of {unit.name}", is_kept_good=is_in_backward())
        self._forwards.append(_Call(unit, next(self._ticks), before))

    def _after_forward(self, unit: Unit, module: Any, args: Any, output: Any) -> Any:
        if not self._forwards or self._forwards[-1].unit is not unit:
            return None  # it was never opened
        call = self._forwards.pop()
        output, stored = with_copies(output, unit.holds), []  # such as a table of positions, returned as it is
        for own, key in _stored(self._modules[unit]):
            own[key] = with_copies(own[key], unit.holds)
            stored.append(own[key])
        nodes = [node for node in _nodes((output, stored)) if not any(node is old for old in call.before)]
        call.end, call.before = next(self._ticks), []
        for node in nodes:
            node.register_prehook(functools.partial(self._before_backward, call))
        is_kept = unit is self._root or not self._regather or unit.is_wanted_next
        unit.close(keep=bool(nodes) and is_kept, after_forward=True)
        return output

    def _before_backward(self, call: _Call, _: Any) -> None:
        if call.has_begun_backward:
            return
        self._refuse_while_whole()
        for later in [other for other in self._backwards if other.start > call.end]:
            self._finish(later)
        call.unit.open(f"the backward of {call.unit.name}", is_kept_good=True)
        call.has_begun_backward = True
        self._backwards.append(call)
        at_end_of_backward(functools.partial(self._end, call))

    def _end(self, call: _Call) -> None:
        self._finish(call)
        call.has_begun_backward = False  # a graph that is retained may run again

    def _finish(self, call: _Call) -> None:
        if call in self._backwards:
            self._backwards.remove(call)
            call.unit.close(keep=False)
            call.unit.reduce_scatter()

    def _on_gradient(self, unit: Unit) -> None:
        """A gradient may come after its unit's turn, as through a cast that autocast has kept from an earlier pass."""
        self._refuse_while_whole()
        if unit not in self._late and not any(call.unit is unit for call in self._backwards):
            self._late[unit] = None
            at_end_of_backward(functools.partial(self._send_late, unit))

    def _send_late(self, unit: Unit) -> None:
        self._late.pop(unit, None)
        if unit.has_gradients():
            unit.reduce_scatter()

    def _refuse_while_whole(self) -> None:
        if self._link.is_whole:
            raise RuntimeError("cannot run backward inside sp.torch.gathered, where the weights are temporary copies")

    def abandon_backward(self) -> None:
        """If a backward has raised, and left units open, close them."""
        if (self._backwards or self._late) and not is_in_backward():
            for unit in {*(call.unit for call in self._backwards), *self._late}:
                unit.reset()
            for call in self._backwards:
                call.has_begun_backward = False
            self._backwards, self._late = [], {}

    def outdate(self, slice: Slice) -> None:
        self._by_slice[slice].outdate()
