"""`backward`: one step's gradients from micro-batches, under any split."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardparam.base.errors import WrongTypeError, check_number
from shardparam.comm.communicator import Communicator
from shardparam.gradients.terms import Alike
from shardparam.optim.base_optimizer import BaseOptimizer
from shardparam.torch.guards import gradient_of
from shardparam.torch.module_link import ModuleLink
from shardparam.torch.pipeline import schedule

_WEIGHED = Alike("sp.torch.backward has weighed the losses, so the step takes no weight: the gradients were averaged")


def _links_of(optimizer: Any) -> list[ModuleLink]:
    if isinstance(optimizer, BaseOptimizer):
        links: list[Any] = optimizer.params.members.links
    elif isinstance(optimizer, torch.optim.Optimizer):
        gradients = (gradient_of(weight) for group in optimizer.param_groups for weight in group["params"])
        links = list(dict.fromkeys(gradient.slice.link for gradient in gradients if gradient))
    else:
        raise WrongTypeError(f"sp.torch.backward takes an optimizer first, not {type(optimizer).__name__}")
    if not links:
        raise ValueError("sp.torch.backward needs an optimizer whose weights have been through sp.from_torch")
    return links


def _finite(grad: Any) -> Any:
    return None if grad is None else torch.nan_to_num(grad.coalesce() if grad.is_sparse else grad, 0.0, 0.0, 0.0)


class _MicroBatch:
    """A batch with the factor on its loss. One whose factor is 0 only keeps the other ranks company."""

    def __init__(self, links: list[ModuleLink], loss_of: Callable[[Any], Any], batch: Any, factor: float) -> None:
        self._loss_of, self.batch, self.factor = loss_of, batch, factor
        self._padded = [] if factor else links

    def run(self) -> float:
        with self.in_forward():
            loss = self.forward()
        with self.in_backward():
            return self.backward(loss)

    def forward(self) -> Any:
        with torch.enable_grad():
            return self._loss_of(self.batch)

    def backward(self, loss: Any) -> float:
        """Adds the gradient of the loss times the factor, and returns that product."""
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise WrongTypeError(f"loss_of must return a micro-batch's mean loss, a tensor of one element, not {found}")
        loss.backward(torch.full_like(loss, self.factor))
        return loss.item() * self.factor if self.factor else 0.0

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        """Padding leaves the buffers alone."""
        with contextlib.ExitStack() as padding:
            for link in self._padded:
                padding.enter_context(link.padding())
            yield

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        """In padding, what other ranks' losses send back still counts, but 0 times NaN does not."""
        with self.in_forward(), contextlib.ExitStack() as hooks:  # an activation checkpoint repeats the forward
            for weight in (weight for link in self._padded for weight in link.module.parameters()):
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(_finite))
            yield


def _in_turn(world: Communicator, work: list[_MicroBatch], padding: list[_MicroBatch], is_even: bool) -> list[float]:
    """Without stages. The padding is run only if the program turns out to make collective calls itself."""
    calls = world.transport.calls
    losses = [micro.run() for micro in work[:1]]
    if not is_even and world.all_reduce(world.transport.calls > calls, "max"):
        work = work + padding
    return losses + [micro.run() for micro in work[1:]]


def backward(
    optimizer: Any, loss_of: Callable[[Any], Any], batches: Iterable[Any], weight: Callable[[Any], Any] | None = None
) -> float:
    """Collective over the world: makes one step's gradients, and returns the weighted mean loss over all ranks.

    Each loss is weighed before its backward pass, so the result is right even where the ranks' gradients mix. Where
    the forward is collective, a rank that has fewer micro-batches repeats its last with a weight of 0. Stages overlap,
    each running one forward and one backward in turn.

    Args:
        optimizer: shardparam's or PyTorch's, for modules that have been through `sp.from_torch`.
        loss_of: a function that returns a micro-batch's mean loss.
        batches: this rank's micro-batches.
        weight: a function that gives a micro-batch's number of samples or tokens. Without it, all count alike.
    """
    links = _links_of(optimizer)
    if not callable(loss_of) or not (weight is None or callable(weight)):
        raise WrongTypeError("sp.torch.backward's loss_of and weight are functions of a micro-batch")
    world, listed = links[0].gradients.world, list(batches)
    weights = [
        check_number(weight(batch), "the weight of a micro-batch", least=0) if weight else 1.0 for batch in listed
    ]
    # One without samples may have a loss of NaN, so it is run only if there is nothing else to repeat.
    counted = [pair for pair in zip(listed, weights) if pair[1]] or [(batch, 0.0) for batch in listed[-1:]]
    with world.operation:
        totals, lengths = zip(*world.collect("sp.torch.backward()", (math.fsum(weights), len(counted))))
    if not (total := math.fsum(totals)):
        return math.nan
    is_collective = any(link.has_collective_forward for link in links)
    if is_collective and not all(lengths):
        raise ValueError(
            f"rank {lengths.index(0)} has no micro-batch, but the forward is collective; give every rank at least one, "
            "which may have a weight of 0"
        )
    stages = [link.stage for link in links if link.stage]
    if len(stages) > 1:
        raise ValueError("sp.torch.backward runs one module with stages; put both into one module, and split that")
    work = [_MicroBatch(links, loss_of, batch, count * world.size / total) for batch, count in counted]
    padding = [_MicroBatch(links, loss_of, batch, 0.0) for batch, _ in counted[-1:]] * (max(lengths) - len(work))
    with contextlib.ExitStack() as assumptions:
        for link in links:
            assumptions.enter_context(link.gradients.assuming(_WEIGHED))
        if stages:
            losses = schedule.train(stages[0], work + padding if is_collective else work)
        elif is_collective:
            losses = [micro.run() for micro in work + padding]
        else:
            losses = _in_turn(world, work, padding, is_even=len(set(lengths)) == 1)
    for link in links:
        link.gradients.note_backward()
    return world.all_reduce(math.fsum(losses), "mean")
