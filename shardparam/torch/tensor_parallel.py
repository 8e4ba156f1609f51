"""Running split `nn.Linear`s: their collectives, the check of the inputs, and dropout."""

import functools
from typing import Any

import numpy as np
import torch
import xxhash

from shardparam.base.dtypes import as_array
from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.init.streams import mix
from shardparam.torch.arrays import tensors_in, to_torch
from shardparam.torch.collectives import all_reduce, fan_out
from shardparam.torch.guards import Guard
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.plan import COLUMN, PARTIAL, Planned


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
        self._link, self._axis, self._comm, self._generator = link, axis, comm, _Generator(comm.rank)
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
        link.module.register_forward_pre_hook(self._compare_inputs, with_kwargs=True)
        link.module.register_forward_hook(lambda *_: self._generator.join(), always_call=True)

    def _forward(self, planned: Planned, guards: list[tuple[Any, Guard]], input: Any) -> Any:
        module, linear = planned.module, torch.nn.functional.linear
        if self._link.is_whole:
            return linear(input, module.weight, module.bias)
        reasons = [guard.lift(weight, "split") for weight, guard in guards]
        try:
            if planned.style == COLUMN:
                if module.training and self._comm.size > 1:
                    self._generator.part()
                return linear(fan_out(input, self._comm), module.weight, module.bias)
            if module.training:
                self._generator.join()
            if input.shape[-1] != module.weight.shape[1]:
                raise RuntimeError(
                    f"{planned.name!r} is split by row, and takes this rank's {module.weight.shape[1]} of its "
                    f'{module.in_features} features, not {input.shape[-1]}; split what feeds it by "column"'
                )
            total = all_reduce(linear(input, module.weight), self._comm, grad="same")
            return total if module.bias is None else total + module.bias.to(total.dtype)
        finally:
            for (weight, guard), reason in zip(guards, reasons):
                guard.block(weight, "split", reason or "")

    def _compare_inputs(self, module: Any, args: Any, kwargs: Any) -> None:
        """Collective along the axis. In training the ranks also take the first one's generator, for dropout."""
        if self._link.is_whole or self._comm.size == 1:
            return
        inputs = xxhash.xxh3_64()
        for tensor in tensors_in((args, dict(sorted(kwargs.items())))):
            inputs.update(repr(tensor.shape).encode())
            inputs.update(np.ascontiguousarray(as_array(tensor, "an input")).reshape(-1).view(np.uint8).data)
        state = torch.default_generator.get_state().numpy() if module.training else np.empty(0, np.uint8)
        with self._comm.operation:
            mine = inputs.intdigest(), xxhash.xxh3_64_intdigest(state.data)
            call = f"the forward of {type(module).__name__}, in {'training' if module.training else 'eval'} mode"
            digests, states = zip(*self._comm.collect(call, mine))
            if len(set(digests)) > 1:
                other = next(rank for rank, digest in zip(self._comm.ranks, digests) if digest != digests[0])
                raise CollectiveError(
                    f"ranks {self._comm.ranks[0]} and {other} lie along {self._axis!r}, but were given different "
                    "inputs; tensor-parallel ranks compute one batch together, so choose it by the rank along the "
                    "other axes, and seed any sampling alike"
                )
            if len(set(states)) > 1:
                torch.default_generator.set_state(to_torch(self._comm.broadcast(state)))
