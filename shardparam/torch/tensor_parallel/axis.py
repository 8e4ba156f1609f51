"""`Axis`: keeps the ranks along a tensor-parallel axis computing the same thing wherever nothing is split."""

from collections.abc import Callable
from typing import Any

import torch
import xxhash

from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.init.streams import mix
from shardparam.layout.boxes import cut
from shardparam.torch.arrays import digest_of_arguments, to_torch
from shardparam.torch.internals import is_in_backward, never_compiled, next_node_number, outside_graphs
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.replaced_forward import ReplacedForward

_KEPT_STATES = 1024  # of 5 kB each: more than the blocks whose backward is still to come


class Axis:
    """The ranks that compute one batch together, and the calls of the split module that are under way on them."""

    def __init__(self, name: str, comm: Communicator, link: ModuleLink) -> None:
        self.name, self.comm, self.link = name, comm, link
        self.running: list[Any] = []  # the modules whose forward has begun, outermost first
        self.first_node = 0  # the number that autograd had reached when the outermost began
        self._common_states: dict[int, Any] = {}  # of the generator, by the seed of this rank's own that replaced each

    def side(self, length: int) -> slice:
        """This rank's piece of a dim."""
        return cut(length, self.comm.size, self.comm.rank)

    @outside_graphs
    def run(self, module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Collective along the axis: calls a module's forward. The outermost call compares the ranks' inputs."""
        if not self.running:
            self.first_node = next_node_number()
            if not is_in_backward():
                self.agree(module, args, kwargs)
            elif not self._has_own_generator():  # a checkpoint has restored what each rank had before its forward
                self.agree(module, (), {})
        self.running.append(module)
        try:
            return forward(*args, **kwargs)
        finally:
            self.running.pop()

    @never_compiled
    def agree(self, module: Any, args: Any, kwargs: Any) -> None:
        """Collective along the axis: raises if the inputs differ. All ranks take the first one's generator."""
        if self.comm.size == 1:
            return
        state = torch.default_generator.get_state().numpy()
        mine = digest_of_arguments(args, kwargs), xxhash.xxh3_64_intdigest(state.data)
        call = f"the forward of {type(module).__name__}, in {'training' if module.training else 'eval'} mode"
        with self.comm.operation:
            digests, states = zip(*self.comm.collect(call, mine))
            if len(set(digests)) > 1:
                other = next(rank for rank, digest in zip(self.comm.ranks, digests) if digest != digests[0])
                raise CollectiveError(
                    f"ranks {self.comm.ranks[0]} and {other} lie along {self.name!r}, but were given different "
                    "inputs; tensor-parallel ranks compute one batch together, so choose it by the rank along the "
                    "other axes, and seed any sampling alike"
                )
            if len(set(states)) > 1:
                torch.default_generator.set_state(to_torch(self.comm.broadcast(state)))

    @never_compiled
    def _has_own_generator(self) -> bool:
        """Asked of the generator, since activation checkpointing sets its state behind our back."""
        return torch.default_generator.initial_seed() in self._common_states

    def part_generators(self) -> None:
        """From now on each rank draws numbers of its own."""
        if not self._has_own_generator():
            seed = mix(int(torch.randint(1 << 62, ())), self.comm.rank)
            self._common_states[seed] = torch.default_generator.get_state()
            torch.default_generator.manual_seed(seed)
            if len(self._common_states) > _KEPT_STATES:
                del self._common_states[next(iter(self._common_states))]

    @never_compiled
    def join_generators(self) -> None:
        """From now on all ranks draw the same numbers again."""
        if self._common_states and self._has_own_generator():
            torch.default_generator.set_state(self._common_states[torch.default_generator.initial_seed()])


class Forward(ReplacedForward):
    """The forward of a module that holds split layers. By itself it only tells the axis of each call."""

    def __init__(self, module: Any, axis: Axis) -> None:
        super().__init__(module, axis.link)
        self.axis = axis

    @outside_graphs
    def run(self, args: Any, kwargs: Any) -> Any:
        """Collective along the axis: the forward, while the module is split."""
        return self.axis.run(self.module, self.original, args, kwargs)
