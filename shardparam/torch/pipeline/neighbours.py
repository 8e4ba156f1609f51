"""`Neighbour`: the messages between two stages that follow each other."""

import pickle
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from shardparam.base.dtypes import as_array
from shardparam.comm.communicator import Communicator
from shardparam.torch.arrays import to_torch


class Message(NamedTuple):
    """Something small that is pickled, and tensors by their keys."""

    kind: str
    content: Any = None
    tensors: dict[int, Any] = {}  # noqa: RUF012 (it is never changed)


END = "end"  # the last message of a run, however that went


class NeighbourFailed(BaseException):
    """Ends a stage's run because another's has ended early. The model's own `except Exception` does not catch it."""


class Neighbour:
    """The stage before or after this one."""

    def __init__(self, comm: Communicator, rank: int) -> None:
        self._comm, self._rank = comm, rank
        self._early: deque[Message] = deque()  # that came while another kind was awaited
        self._has_ended = False

    def send(self, kind: str, content: Any = None, tensors: dict[int, Any] | None = None) -> None:
        """It does not wait for the receiver."""
        arrays = {key: as_array(t.detach().to_dense().resolve_neg(), "a stage") for key, t in (tensors or {}).items()}
        self._comm.send(np.frombuffer(pickle.dumps((kind, content, list(arrays))), np.uint8), self._rank)
        for array in arrays.values():
            self._comm.send(array, self._rank)

    def receive(self, *kinds: str) -> Message:
        """Waits for its next message of one of these kinds."""
        for k, message in enumerate(self._early):
            if message.kind in kinds:
                del self._early[k]
                return message
        while not self._has_ended:
            if (message := self._next()).kind in kinds:
                return message
            self._early.append(message)
        raise NeighbourFailed

    def _next(self) -> Message:
        kind, content, keys = pickle.loads(self._comm.recv(self._rank))
        self._has_ended = kind == END
        return Message(kind, content, {key: to_torch(self._comm.recv(self._rank)) for key in keys})

    def drain(self) -> None:
        """Takes whatever it has still sent in this run."""
        while not self._has_ended:
            self._next()
