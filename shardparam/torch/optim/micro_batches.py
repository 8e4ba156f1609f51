"""`backward`: one step's gradients from micro-batches, under any split."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardparam.base.errors import WrongTypeError, check_number
from shardparam.gradients.terms import Alike
from shardparam.optim.base_optimizer import BaseOptimizer
from shardparam.torch.guards import gradient_of
from shardparam.torch.module_link import ModuleLink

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


def _run(loss_of: Callable[[Any], Any], batch: Any, factor: float) -> float:
    """Adds the gradient of the loss times the factor, and returns that product."""
    with torch.enable_grad():
        loss = loss_of(batch)
    if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise WrongTypeError(f"loss_of must return a micro-batch's mean loss, a tensor of one element, not {found}")
    loss.backward(torch.full_like(loss, factor))
    return loss.item() * factor


def _finite(grad: Any) -> Any:
    return None if grad is None else torch.nan_to_num(grad.coalesce() if grad.is_sparse else grad, 0.0, 0.0, 0.0)


def _pad(links: list[ModuleLink], loss_of: Callable[[Any], Any], batch: Any) -> None:
    """Runs a batch with a weight of 0. What other ranks' losses send back still counts, but 0 times NaN does not."""
    with contextlib.ExitStack() as padding:
        for link in links:
            padding.enter_context(link.padding())
            for weight in link.module.parameters():
                if weight.requires_grad:
                    padding.enter_context(weight.register_hook(_finite))
        _run(loss_of, batch, 0.0)


def backward(
    optimizer: Any, loss_of: Callable[[Any], Any], batches: Iterable[Any], weight: Callable[[Any], Any] | None = None
) -> float:
    """Collective over the world: makes one step's gradients, and returns the weighted mean loss over all ranks.

    Each loss is weighed before its backward pass, so the result is right even where the ranks' gradients mix. Where
    the forward is collective, a rank that has fewer micro-batches repeats its last with a weight of 0.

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
    work = [(batch, count) for batch, count in zip(listed, weights) if count] or [(batch, 0.0) for batch in listed[-1:]]
    with world.operation:
        totals, lengths = zip(*world.collect("sp.torch.backward()", (math.fsum(weights), len(work))))
    if not (total := math.fsum(totals)):
        return math.nan
    is_collective = any(link.has_collective_forward for link in links)
    if is_collective and not all(lengths):
        raise ValueError(
            f"rank {lengths.index(0)} has no micro-batch, but the forward is collective; give every rank at least one, "
            "which may have a weight of 0"
        )
    with contextlib.ExitStack() as assumptions:
        for link in links:
            assumptions.enter_context(link.gradients.assuming(_WEIGHED))
        losses, calls = [], world.transport.calls
        for k in range(max(lengths)):
            if k < len(work) and work[k][1]:
                losses.append(_run(loss_of, work[k][0], work[k][1] * world.size / total))
            elif work and (is_collective or k == 0):
                _pad(links, loss_of, work[-1][0])
            if k == 0 and not is_collective and len(set(lengths)) > 1:  # the program may make collective calls itself
                is_collective = world.all_reduce(world.transport.calls > calls, "max")
    for link in links:
        link.gradients.note_backward()
    return world.all_reduce(math.fsum(losses), "mean")
