"""`Run`: some passes through a pipeline, which end on every stage or raise on every stage."""

from types import TracebackType
from typing import Self

import torch

from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.comm.in_place import Tagged
from shardparam.torch.pipeline.neighbours import END, Message, Neighbour, NeighbourFailed
from shardparam.torch.pipeline.passes import Pass


class Run:
    """A context, collective over `everyone`, in which the stages along `comm` exchange messages. None is left over."""

    def __init__(self, comm: Communicator, everyone: Communicator, wanted: set[int]) -> None:
        self._comm, self._everyone, self._wanted = comm, everyone, wanted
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
        transport = self._comm.transport
        if transport.failure or transport.refusal:
            return
        neighbours = list(filter(None, (self._before, self._after)))
        for neighbour in neighbours:
            neighbour.send(END)
        for neighbour in neighbours:
            neighbour.drain()
        is_own = error is not None and not isinstance(error, NeighbourFailed)
        mine = f"stage {self._comm.rank} (rank {transport.rank}) has raised {error!r}" if is_own else None
        with self._everyone.operation:
            failure = self._everyone.agree("the end of the stages' run", mine, lambda a, b: a or b)
        if not is_own and (failure or error):
            raise CollectiveError(failure or "another stage has run fewer micro-batches") from None
