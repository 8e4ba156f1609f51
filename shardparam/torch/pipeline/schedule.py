"""One step's micro-batches through a pipeline: one forward and one backward in turn (1F1B)."""

import contextlib
import random
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from shardparam.base.dtypes import as_array
from shardparam.base.errors import CollectiveError
from shardparam.init.streams import mix
from shardparam.torch.arrays import digest_of_arguments, to_torch
from shardparam.torch.copies import restoring_generators, tensors_held_by
from shardparam.torch.pipeline.passes import Pass
from shardparam.torch.pipeline.run import Run
from shardparam.torch.pipeline.stage import Stage


class MicroBatch(Protocol):
    """What a schedule needs of one."""

    batch: Any
    factor: float

    def forward(self) -> Any: ...

    def in_forward(self) -> contextlib.AbstractContextManager[None]: ...

    def in_backward(self) -> contextlib.AbstractContextManager[None]: ...

    def backward(self, loss: Any) -> float: ...


def _common_seed(stage: Stage, micro_batches: Sequence[MicroBatch]) -> tuple[int, bool]:
    """Collective along the axis: a draw of the first stage's, and whether all have the same micro-batches."""
    digest = digest_of_arguments(
        [(micro.batch, tensors_held_by(micro.batch), micro.factor) for micro in micro_batches], {}
    )
    with stage.comm.operation:
        found = stage.comm.collect("the start of the stages' run", (int(torch.randint(1 << 62, ())), digest))
    return found[0][0], all(other == digest for _, other in found)


def _seed(seed: int) -> None:
    """A stage never sees what later ones draw, so each micro-batch starts the global generators anew."""
    torch.default_generator.manual_seed(seed % (1 << 63))
    random.seed(seed)
    np.random.seed(seed % (1 << 32))


def train(stage: Stage, micro_batches: Sequence[MicroBatch]) -> list[float]:
    """Collective over the world: makes this stage's gradients, and returns its terms of the sum of the losses."""
    comm = stage.comm
    stage.link.initialize_if_pretrained()
    seed, are_same = _common_seed(stage, micro_batches)
    in_flight: deque[tuple[MicroBatch, Pass, Any]] = deque()
    losses = []
    with restoring_generators(), Run(stage, stage.link.gradients.world) as run:
        if not are_same:
            raise CollectiveError(
                f"ranks {list(comm.ranks)} are the stages of one pipeline, but were given different micro-batches; "
                "choose those by the rank along the other axes"
            )
        for number, micro in enumerate(micro_batches):
            _seed(mix(seed, number))
            current = run.begin(number)
            with micro.in_forward():
                in_flight.append((micro, current, stage.forward(current, micro.forward)))
            if len(in_flight) == comm.size - comm.rank:
                losses.append(_backward(stage, run, *in_flight.popleft()))
        while in_flight:
            losses.append(_backward(stage, run, *in_flight.popleft()))
    _share_buffers(stage)
    return [loss * comm.size for loss in losses]  # the last stage speaks for all


def _backward(stage: Stage, run: Run, micro: MicroBatch, current: Pass, loss: Any) -> float:
    gradients = {} if run.is_last else run.await_reply(current).tensors
    with micro.in_backward(), stage.link.scope("a micro-batch's backward"):  # in which a replica may have nothing to do
        weighed = micro.backward(loss) if run.is_last else 0.0
        current.backward(gradients)
        current.reply(None, current.gradients_for_earlier(gradients))
    return weighed


def _share_buffers(stage: Stage) -> None:
    """Only the last stage has run all the code outside the units, so its buffers there are the model's."""
    for buffer in stage.link.buffers_on_all_stages() if stage.link.module.training else ():
        buffer.data.copy_(to_torch(stage.comm.broadcast(as_array(buffer, "a buffer"), stage.comm.size - 1)))
