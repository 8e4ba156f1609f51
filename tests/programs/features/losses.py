"""The losses. Each takes one replica's `Batch`."""

import contextlib

import torch
from programs.feature import Phase, feature
from programs.network import DEPTH, WIDTH, Path
from programs.splits import HYBRID, KINDS, WITH_SHARDING


def _score(logits):
    return (logits - 1).square().mean()


@contextlib.contextmanager
def _outputs_of(module):
    outputs = []
    with module.register_forward_hook(lambda module, args, output: outputs.append(output)):
        yield outputs


def _loss_and_slope(run, batch, create_graph):
    """A loss, and its gradient for a shift of the embeddings."""
    shift = torch.zeros(WIDTH, dtype=run.model.temperature.dtype, requires_grad=True)
    loss = _score(run.model(batch.tokens, shift=shift))
    (slope,) = torch.autograd.grad(loss, shift, create_graph=create_graph)
    return loss, slope


@feature(Phase.LOSS)
def plain_loss(run, batch):
    return _score(run.model(batch.tokens))


@feature(Phase.LOSS, uses=["other units for each batch"])
def skipped_and_repeated_blocks(run, batch):
    rng = batch.common_rng()
    blocks = tuple(rng.integers(0, DEPTH, rng.integers(5)).tolist())
    return _score(run.model(batch.tokens, Path(blocks, with_offsets=bool(rng.random() < 0.5))))


@feature(Phase.LOSS)
def offsets_on_some_replicas(run, batch):
    chosen = batch.common_rng().integers(run.split.replica_count)
    return _score(run.model(batch.tokens, Path(with_offsets=bool(batch.replica == chosen))))


@feature(Phase.LOSS, KINDS - WITH_SHARDING)
def other_blocks_on_each_replica(run, batch):
    return _score(run.model(batch.tokens, Path(((batch.seed + batch.replica) % DEPTH,))))


@feature(Phase.LOSS, {HYBRID})
def other_blocks_on_each_copy(run, batch):
    return _score(run.model(batch.tokens, Path(tuple(range(DEPTH - run.split.copy_of(batch.replica))))))


@feature(Phase.LOSS)
def two_forwards(run, batch):
    return _score(run.model(batch.tokens) * run.model(batch.tokens.flip(1)).tanh())


@feature(Phase.LOSS)
def own_output_as_target(run, batch):
    logits = run.model(batch.tokens)
    with torch.no_grad():
        target = run.model(batch.tokens.flip(1))
    return _score(logits - target)


@feature(Phase.LOSS, uses=["tensors from inside a block"])
def loss_from_a_hook_too(run, batch):
    with _outputs_of(run.model.blocks[batch.seed % DEPTH].down) as outputs:
        logits = run.model(batch.tokens)
    return _score(logits) + _score(outputs[0])


@feature(Phase.LOSS, uses=["tensors from inside a block"])
def loss_from_a_hook_alone(run, batch):
    with _outputs_of(run.model.blocks[-1].norm) as outputs:
        logits = run.model(batch.tokens)
    return _score(outputs[0] if outputs[0].requires_grad else logits)


@feature(Phase.LOSS, uses=["autograd.grad"])
def adversarial_input(run, batch):
    _, slope = _loss_and_slope(run, batch, create_graph=False)
    return _score(run.model(batch.tokens, shift=slope))


@feature(Phase.LOSS, uses=["autograd.grad"])
def gradient_penalty(run, batch):
    loss, slope = _loss_and_slope(run, batch, create_graph=True)
    return loss + slope.tanh().square().sum()


@feature(Phase.LOSS)
def penalty_on_the_weights(run, batch):
    return plain_loss(run, batch) + 0.01 * sum(weight.square().sum() for weight in run.model.parameters())


@feature(Phase.LOSS, uses=["other units for each batch"])
def layers_called_directly(run, batch):
    model = run.model
    return _score(model.blocks[batch.seed % DEPTH].up(model.table(batch.tokens)) * model.temperature)
