"""Checks that the ranks have treated a module's weights, and the means of their gradients, alike.

Each is collective over the world, and raises on every rank.
"""

from typing import NoReturn

from shardparam.base.errors import CollectiveError
from shardparam.comm.communicator import Communicator
from shardparam.slices import comparison
from shardparam.torch.gradients.weight_gradient import WeightGradient


def explain_edits(world: Communicator, gradients: list[WeightGradient]) -> NoReturn:
    """For ranks whose edits of the means are known to differ."""
    mine = [", ".join(map(str, gradient.mean.edits)) if gradient.mean else "" for gradient in gradients]
    everyones = world.collect("the comparison of the edits of gradients", mine)
    gradient, by_rank = next(pair for pair in zip(gradients, zip(*everyones)) if len(set(pair[1])) > 1)
    rank = next(rank for rank, edits in enumerate(by_rank) if edits != by_rank[0])
    raise CollectiveError(
        f"ranks disagree: the gradient of {gradient.name} got {by_rank[0] or 'no edit'} on rank 0, but "
        f"{by_rank[rank] or 'none'} on rank {rank}. After backward it is the mean over the ranks, so a factor or bound "
        "must be the same on all; to weigh a rank's samples, scale its loss"
    )


def compare_weights(world: Communicator, gradients: list[WeightGradient]) -> None:
    """All bits of these gradients' weights, which PyTorch has written to on some rank."""
    slices = [gradient.slice for gradient in gradients if gradient.slice.array is not None]
    comparison.compare(world, slices, "the comparison of the weights that PyTorch has changed")


def compare_means(world: Communicator, gradients: list[WeightGradient]) -> None:
    """All bits of these gradients' means, which the program has had in its hands on some rank."""
    means = (gradient.mean for gradient in gradients)
    mine = [comparison.hash_of(mean.bits()) if mean and not mean.is_share else None for mean in means]
    everyones = world.collect("the comparison of the gradients that the program has used", mine)
    for gradient, digests in zip(gradients, zip(*everyones)):
        if len(set(digests)) == 1:
            continue
        for rank, digest in enumerate(digests):
            if digest != digests[first := gradient.slice.placement.replicas(rank)[0]]:
                raise CollectiveError(
                    f"ranks disagree: the gradient of {gradient.name} differs between ranks {first} and {rank}. After "
                    "a read it is their mean, so change or assign it alike on all"
                )
