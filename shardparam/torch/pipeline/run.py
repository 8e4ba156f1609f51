"""`Run`: some passes through a pipeline, which end on every stage or raise on every stage."""

import operator
from types import TracebackType
from typing import Protocol, Self

import torch

from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.comm.in_place import Tagged
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.pipeline.neighbours import END, Message, Neighbour, NeighbourFailed
from shardparam.torch.pipeline.passes import Pass


class Runner(Protocol):
    """The `Stage` that takes part."""

    comm: Communicator
    link: ModuleLink
    wanted: set[int]


class Run:
    """A context, collective over `everyone`, in which the stages exchange messages. None is left over."""

    def __init__(self, stage: Runner, everyone: Communicator) -> None:
        self._link, self._everyone, self._wanted = stage.link, everyone, stage.wanted
        self._comm = comm = stage.comm
        mail = comm.kept(Run, lambda: Tagged(comm.transport, comm.ranks, "stages", 0))
        self.is_last = comm.rank == comm.size - 1
        self._before = Neighbour(mail, comm.rank - 1) if comm.rank else None
        self._after = None if self.is_last else Neighbour(mail, comm.rank + 1)
        self._passes: dict[int, Pass] = {}

    def share_generator(self, call: str) -> None:
        """Collective along the axis: all stages take the first one's state of PyTorch's generator."""
        with self._comm.operation:
            state = self._comm.agree(call, None if self._comm.rank else torch.get_rng_state().numpy().tobytes())
        torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def begin(self, number: int) -> Pass:
        self._passes[number] = Pass(number, self._before, self._after, self._wanted)
        return self._passes[number]

    def await_reply(self, current: Pass) -> Message:
        reply = current.await_reply(self._passes)
        del self._passes[current.number]
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        for left in self._passes.values():
            left.close()
        transport = self._comm.transport
        if transport.failure or transport.refusal:
            return
        neighbours = list(filter(None, (self._before, self._after)))
        for neighbour in neighbours:
            neighbour.send(END)
        self._link.leave_together("the stages' run")
        for neighbour in neighbours:
            neighbour.drain()
        # A disagreement may only be the echo of another rank's error.
        is_echo = isinstance(error, NeighbourFailed | CollectiveError)
        mine = [(is_echo, f"stage {self._comm.rank} (rank {transport.rank}) has raised {error!r}")]
        is_news = error is not None and not isinstance(error, NeighbourFailed)
        with self._everyone.operation:
            failures = self._everyone.agree("the end of the stages' run", mine if is_news else [], operator.add)
        if failures and (error is None or is_echo) and [min(failures)] != mine:
            raise CollectiveError(min(failures)[1]) from None
        if isinstance(error, NeighbourFailed):
            raise CollectiveError("another stage has run fewer micro-batches") from None
