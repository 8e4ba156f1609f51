"""Tagged messages between two ranks of a process group."""

import functools
from collections import defaultdict, deque
from typing import Any

import numpy as np

from shardparam.base.dtypes import NAMES
from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.comm.in_place import Tagged
from shardparam.torch.distributed.tensors import as_memory, shapes_fit
from shardparam.torch.distributed.work import Request
from shardparam.torch.internals import never_compiled


class Messages:
    """A send leaves a copy with the transport, and never waits. A receive takes it when it is waited for."""

    def __init__(self, ranks: Communicator, name: str) -> None:
        self._tagged = functools.lru_cache(maxsize=256)(functools.partial(Tagged, ranks.transport, ranks.ranks, name))
        self._open: dict[tuple[int, int], deque[Receiving]] = defaultdict(deque)  # by source and tag, oldest first

    def send(self, tensor: Any, to: int, tag: int) -> Request:
        self._tagged(tag).send(as_memory(tensor, "send"), to)
        return Request([tensor])

    def receive(self, tensor: Any, source: int, tag: int) -> Receiving:
        receiving = Receiving(tensor, self, source, tag)
        self._open[source, tag].append(receiving)
        return receiving

    def deliver_next(self, source: int, tag: int) -> None:
        """Wait for a rank's next message with a tag, which belongs to the oldest open receive."""
        message, waiting = self._tagged(tag).recv(source), self._open[source, tag]
        waiting.popleft().accept(message)
        if not waiting:
            del self._open[source, tag]


class Receiving(Request):
    """An `irecv`."""

    def __init__(self, tensor: Any, messages: Messages, source: int, tag: int) -> None:
        super().__init__([tensor])
        self._place, self._messages, self._source, self._tag = as_memory(tensor, "recv"), messages, source, tag
        self._has_arrived = self._was_polled = False
        self._mismatch: str | None = None

    def accept(self, message: np.ndarray) -> None:
        place, self._has_arrived = self._place, True
        if message.dtype == place.dtype and shapes_fit(message.shape, place.shape):
            np.copyto(place, message.reshape(place.shape))
        else:
            self._mismatch = (
                f"ranks disagree: recv expects {NAMES[place.dtype]} {place.shape} with tag {self._tag}, but rank "
                f"{self._source} of its group has sent {NAMES[message.dtype]} {message.shape}"
            )

    @never_compiled
    def wait(self, timeout: Any = None) -> bool:
        while not self._has_arrived:
            self._messages.deliver_next(self._source, self._tag)
        if self._mismatch:
            raise CollectiveError(self._mismatch)
        return True

    def is_completed(self) -> bool:
        """Only a wait delivers the message. So that a loop of polls ends, any after the first is one."""
        was_polled, self._was_polled = self._was_polled, True
        return (self._has_arrived or was_polled) and self.wait()

    def source_rank(self) -> int:
        return self._source

    _source_rank = source_rank
