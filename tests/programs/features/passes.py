"""How gradients are made: backward passes, loops over micro-batches, and passes that fail."""

import contextlib

import pytest
import torch
from programs.feature import Phase, feature
from programs.network import DEPTH
from programs.splits import KINDS, REPLICATED, WITH_SHARDING

import shardparam as sp


class Planted(Exception):
    """Stands for any error that a program catches, such as a lack of memory."""


def _some_layer(run, rng):
    name = f"blocks.{rng.integers(DEPTH)}{rng.choice(['', '.norm', '.up', '.down'])}"
    run.note(f"at {name}")
    return run.model.get_submodule(name)


def _fail_in_forward(run, rng, error):
    def fail(*_):
        raise error

    with _some_layer(run, rng).register_forward_hook(fail):
        for batch in run.own(run.draw_batches(rng)):
            with pytest.raises(error):
                run.model(batch.tokens)


def _fail_in_backward(run, rng, replicas):
    """On these replicas. Which gradients are there afterwards is left open."""

    def fail(gradient):
        raise Planted

    def plant(module, args, output):
        if output.requires_grad:
            output.register_hook(fail)

    layer = _some_layer(run, rng)
    for batch in run.own(run.draw_batches(rng)):
        with contextlib.ExitStack() as stack:
            if batch.replica in replicas:
                stack.enter_context(layer.register_forward_hook(plant))
                stack.enter_context(contextlib.suppress(Planted))
            run.model(batch.tokens).mean().backward()


def _draw_micro_batches(run, rng, counts, least_weight):
    """So many for each replica, with unequal weights of which the very first is not 0."""
    weights = rng.integers(least_weight, 5, (max(counts), len(counts)))
    weights[0, counts.index(max(counts))] += 1
    rows = [run.draw_batches(rng, row) for row in weights]
    by_replica = [[row[replica] for row in rows[:count]] for replica, count in enumerate(counts)]
    run.note(f"the replicas' weights are {[[batch.weight for batch in its] for its in by_replica]}")
    return [batch for its in by_replica for batch in its]


def _unequal_counts(run, rng, least):
    return rng.permutation([3, least, *rng.integers(least, 4, 4)][: run.split.replica_count]).tolist()


def _accumulate(run, batches):
    if run.is_split:
        for batch in run.trainer.optimizer.accumulate(run.own(batches), weight=lambda batch: batch.weight):
            run.loss(batch).backward()
    else:
        run.backward(batches)


@feature(Phase.PASS)
def backward(run, rng):
    run.backward(run.draw_batches(rng))


@feature(Phase.PASS)
def backward_twice_through_one_graph(run, rng):
    for batch in run.own(run.draw_batches(rng)):
        loss = run.loss(batch) / len(run.replicas)
        loss.backward(retain_graph=True)
        loss.backward()


@feature(Phase.PASS)
def forwards_before_their_backwards(run, rng):
    losses = [[run.loss(batch) for batch in run.own(run.draw_batches(rng))] for _ in range(3)]
    for number in rng.permutation(3)[:2]:  # the third graph is dropped
        (sum(losses[number]) / len(run.replicas)).backward()


@feature(Phase.PASS)
def gradient_by_hand(run, rng):
    name = str(rng.choice(["head.bias", "blocks.1.up.bias", "blocks.2.down.weight", "unused.weight"]))
    weight, gradient = run.weights[name], rng.normal(size=run.shapes[name])
    run.note(f"for {name}")
    if not weight.requires_grad:
        return
    if run.is_split:
        run.params[name].accumulate_grad(gradient[run.params[name].slices])
    else:
        weight.grad = torch.tensor(gradient, dtype=weight.dtype) + (0 if weight.grad is None else weight.grad)


@feature(Phase.PASS)
def exception_in_forward(run, rng):
    _fail_in_forward(run, rng, Planted)


@feature(Phase.PASS)
def interrupt_in_forward(run, rng):
    _fail_in_forward(run, rng, KeyboardInterrupt)
    run.trainer.zero_grad()
    backward(run, rng)


@feature(Phase.PASS)
def exception_in_backward(run, rng):
    _fail_in_backward(run, rng, run.replicas)
    run.trainer.zero_grad()
    backward(run, rng)


@feature(Phase.PASS)
def exception_in_backward_and_the_modules_zero_grad(run, rng):
    _fail_in_backward(run, rng, run.replicas)
    run.model.zero_grad()
    backward(run, rng)


@feature(Phase.PASS, {REPLICATED})
def exception_in_one_replicas_backward(run, rng):
    _fail_in_backward(run, rng, [rng.integers(run.split.replica_count)])
    run.trainer.zero_grad()
    backward(run, rng)


@feature(Phase.LOOP, uses=["accumulate"])
def accumulate(run, rng):
    counts = [int(rng.integers(1, 4))] * run.split.replica_count
    _accumulate(run, _draw_micro_batches(run, rng, counts, least_weight=0))


@feature(Phase.LOOP, KINDS - WITH_SHARDING, uses=["accumulate"])
def accumulate_unequally_many(run, rng):
    _accumulate(run, _draw_micro_batches(run, rng, _unequal_counts(run, rng, least=0), least_weight=0))


@feature(Phase.LOOP, uses=["accumulate"])
def accumulate_after_a_failed_loop(run, rng):
    passes = [run.draw_batches(rng) for _ in range(2)]
    failing = rng.integers(2)
    if run.is_split:
        with pytest.raises(Planted):
            for number, batches in enumerate(run.trainer.optimizer.accumulate(passes)):
                run.model(run.own(batches)[0].tokens).mean().backward()
                if number == failing:
                    raise Planted
        run.trainer.zero_grad()
    accumulate(run, rng)


@feature(Phase.LOOP, uses=["accumulate"], rules_out=["other units for each batch"])
def sp_torch_backward(run, rng):
    """A replica with fewer micro-batches repeats its last, which must run the same units as the others' next."""
    batches = _draw_micro_batches(run, rng, _unequal_counts(run, rng, least=1), least_weight=1)
    if run.is_split:
        loss = sp.torch.backward(run.trainer.optimizer, run.loss, run.own(batches), weight=lambda batch: batch.weight)
    else:
        loss = run.backward(batches)
    run.observe("the mean loss", loss)


@feature(Phase.LOOP, uses=["accumulate"])
def sp_torch_backward_where_gradients_mix(run, rng):
    """Each replica's loss has all replicas' outputs in it, as a contrastive loss does."""
    batches = _draw_micro_batches(run, rng, [1] * run.split.replica_count, least_weight=1)

    def loss_of(batch):
        if run.is_split:
            replicas = run.mesh[run.split.data_axes]
            outputs = sp.torch.all_gather(run.model(batch.tokens), replicas, grad="sum")
        else:
            outputs = torch.cat([run.model(other.tokens) for other in batches])
        return (outputs - batch.replica).sin().mean()

    if run.is_split:
        sp.torch.backward(run.trainer.optimizer, loss_of, run.own(batches), weight=lambda batch: batch.weight)
    else:
        total = sum(batch.weight for batch in batches)
        sum(loss_of(batch) * batch.weight / total for batch in batches).backward()
