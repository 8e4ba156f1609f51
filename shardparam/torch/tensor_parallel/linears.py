"""Running split `nn.Linear`s: their collectives, and dropout."""

import functools
from typing import Any

import torch

from shardparam.comm.communicator import Communicator
from shardparam.init.streams import mix
from shardparam.torch.collectives import unwatched
from shardparam.torch.guards import Guard
from shardparam.torch.internals import is_in_backward
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.tensor_parallel.agreement import Agreement
from shardparam.torch.tensor_parallel.plan import COLUMN, PARTIAL, Planned


def split_weights(planned: Planned) -> list[Any]:
    """A row's bias is added once, after the sum, and stays whole."""
    module = planned.module
    return [module.weight, *([module.bias] if planned.style == COLUMN and module.bias is not None else [])]


class _Generator:
    """Between a column and its row PyTorch's generator is this rank's own, and elsewhere that of all ranks."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._own_seed: int | None = None
        self._common: Any = None

    def _is_own(self) -> bool:
        """Asked of the generator, since activation checkpointing sets its state behind our back."""
        return torch.default_generator.initial_seed() == self._own_seed

    def part(self) -> None:
        if not self._is_own():
            self._own_seed = mix(int(torch.randint(1 << 62, ())), self._rank)
            self._common = torch.default_generator.get_state()
            torch.default_generator.manual_seed(self._own_seed)

    def join(self) -> None:
        if self._is_own():
            torch.default_generator.set_state(self._common)


class TensorParallel:
    def __init__(self, link: ModuleLink, axis: str, comm: Communicator, plan: list[Planned]) -> None:
        self._link, self._comm, self._generator = link, comm, _Generator(comm.rank)
        self._agreement, self._is_in_root = Agreement(axis, comm), False
        for planned in plan:
            if planned.style != PARTIAL:
                reason = (
                    f"outside the forward of {planned.name!r}, since this rank has only a slice of it; use it inside "
                    "`with sp.torch.gathered(module):`, or leave that module out of the plan"
                )
                guards = [(weight, Guard.of(weight)) for weight in split_weights(planned)]
                for weight, guard in guards:
                    guard.block(weight, "split", reason)
                planned.module.forward = functools.partial(self._forward, planned, guards)
        link.module.register_forward_pre_hook(self._enter_root, with_kwargs=True)
        link.module.register_forward_hook(self._leave_root, always_call=True)
        columns = {planned.module for planned in plan if planned.style == COLUMN}
        for module in link.module.modules():  # LoRA drops out a column's input, which all ranks have
            if getattr(module, "base_layer", None) in columns:
                for dropout in getattr(module, "lora_dropout", {}).values():
                    dropout.register_forward_pre_hook(lambda *_: self._generator.join())
        uneven = {id(w) for p in plan for w in (p.module.parameters() if p.style == PARTIAL else split_weights(p))}
        for name, weight in link.module.named_parameters():
            if comm.size > 1 and weight.requires_grad and id(weight) not in uneven:
                self._agreement.watch(name, weight)

    def _enter_root(self, module: Any, args: Any, kwargs: Any) -> None:
        self._is_in_root = True
        if self._comm.size > 1 and not self._link.is_whole:
            self._agreement.compare_inputs(module, args, kwargs)

    def _leave_root(self, *_: Any) -> None:
        self._is_in_root = False
        self._generator.join()

    def _forward(self, planned: Planned, guards: list[tuple[Any, Guard]], input: Any) -> Any:
        module, linear = planned.module, torch.nn.functional.linear
        if self._link.is_whole:
            return linear(input, module.weight, module.bias)
        reasons = [guard.lift(weight, "split") for weight, guard in guards]
        try:
            if planned.style == COLUMN:
                if not (self._is_in_root or is_in_backward()):
                    self._agreement.compare_activations(planned.name, input)
                if module.training and self._comm.size > 1:
                    self._generator.part()
                return linear(unwatched.fan_out(input, self._comm), module.weight, module.bias)
            if module.training:
                self._generator.join()
            if input.shape[-1] != module.weight.shape[1]:
                raise RuntimeError(
                    f"{planned.name!r} is split by row, and takes this rank's {module.weight.shape[1]} of its "
                    f'{module.in_features} features, not {input.shape[-1]}; split what feeds it by "column"'
                )
            total = unwatched.all_reduce(linear(input, module.weight), self._comm, grad="same")
            return total if module.bias is None else total + module.bias.to(total.dtype)
        finally:
            for (weight, guard), reason in zip(guards, reasons):
                guard.block(weight, "split", reason or "")
