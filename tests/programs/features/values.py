"""Reads and edits of the weights, loads and resumes."""

import contextlib
import copy

import pytest
import safetensors.torch
import torch
from programs.feature import Phase, feature
from programs.features.modules import float32
from programs.splits import KINDS, REPLICATED, WITH_SHARDING

import shardparam as sp

_BFLOAT16_TOLERANCE = 0.06


def _evaluate(run, batches, what, tolerance=None):
    with torch.no_grad():
        for batch in run.own(batches):
            run.observe(f"{what} for {batch}", run.model(batch.tokens), tolerance=tolerance)


def _autocast():
    return torch.autocast("cpu", torch.bfloat16)


def _load(run, values):
    """From a file that safetensors has written."""
    if not run.is_split:
        run.set_weights(values)
        return
    path = run.new_path().with_suffix(".safetensors")
    if sp.world().rank == 0:
        safetensors.torch.save_file(values, path)
    sp.world().barrier()
    sp.load(path, run.params)


@feature(Phase.BETWEEN)
def gather(run, rng):
    with run.whole():
        for name, value in run.model.state_dict().items():
            run.observe(name, value)


@feature(Phase.BETWEEN)
def evaluate(run, rng):
    run.model.eval()
    with torch.inference_mode(bool(rng.random() < 0.5)):
        _evaluate(run, run.draw_batches(rng), "the output")
    run.model.train()


@feature(Phase.BETWEEN)
def evaluate_whole_on_one_rank(run, rng):
    with run.whole():
        if not run.is_split or sp.world().rank == 0:
            _evaluate(run, run.draw_batches(rng), "the output")


@feature(Phase.BETWEEN)
def keep_a_view_of_a_weight(run, rng):
    """It has the weight's values, or raises."""
    views = []
    layer = run.model.blocks[0].norm
    with layer.register_forward_hook(lambda module, args, output: views.append(module.weight.detach()[1:])):
        _evaluate(run, run.draw_batches(rng), "the output")
    with contextlib.suppress(RuntimeError):
        run.observe("the view", views[0] + 0)


@feature(Phase.BETWEEN)
def set_parameter_data(run, rng):
    values, names = run.random_weights(rng), run.some_names(rng)
    run.note(f"of {names}")
    run.set_weights({name: values[name] for name in names})


@feature(Phase.BETWEEN)
def edit_slices(run, rng):
    for name in run.some_names(rng):
        data = run.params[name].data if run.is_split else run.weights[name].data
        data *= 0.5


@feature(Phase.BETWEEN)
def edit_through_the_module(run, rng):
    """The write reaches a split weight's slices, or raises."""
    for name in run.some_names(rng):
        try:
            run.weights[name].data.mul_(0.5)
        except RuntimeError:
            assert run.split.kind != REPLICATED
            run.params[name].data[...] *= 0.5


@feature(Phase.BETWEEN, {REPLICATED})
def load_state_dict(run, rng):
    run.model.load_state_dict(run.random_weights(rng), strict=False)


@feature(Phase.BETWEEN)
def load(run, rng):
    _load(run, run.random_weights(rng))


@feature(Phase.BETWEEN, uses=["sp.save", "rollback"])
def roll_a_step_back(run, rng):
    stateful = [run.model, *run.trainer.optimizers]
    if run.is_split:
        sp.save(run.new_path(), run.params, run.trainer.optimizer)
    else:
        states = [copy.deepcopy(owner.state_dict()) for owner in stateful]
    run.backward(run.draw_batches(rng))
    run.trainer.step()
    if run.is_split:
        sp.load(run.new_path(), run.params, run.trainer.optimizer)
    else:
        for owner, state in zip(stateful, states):
            owner.load_state_dict(state)


@feature(Phase.BETWEEN, uses=["sp.save"])
def resume(run, rng):
    """With a new model and optimizer, under the program's other split. The plain run just goes on."""
    split = run.program.other_split if run.split is run.program.split else run.program.split
    is_lazy = bool(rng.random() < 0.5)
    run.note(f"{'lazily, ' if is_lazy else ''}as {split}")
    if not run.is_split:
        run.split = split
        return
    is_trained = {name: weight.requires_grad for name, weight in run.weights.items()}
    schedule = run.trainer.scheduler.state_dict() if run.trainer.scheduler else None
    sp.save(run.new_path(), run.params, run.trainer.optimizer, extra={"schedule": schedule})
    run.set_up(split, is_lazy)
    for name, weight in run.weights.items():
        weight.requires_grad_(is_trained[name])
    extra = sp.load(run.new_path(), run.params, run.trainer.optimizer)
    if run.trainer.scheduler:
        run.trainer.scheduler.load_state_dict(extra["schedule"])


@feature(Phase.BETWEEN, needs=[float32])
def load_under_autocast(run, rng):
    batches = run.draw_batches(rng)
    with _autocast():
        _evaluate(run, batches, "the output before", _BFLOAT16_TOLERANCE)
        _load(run, run.random_weights(rng))
        if not run.is_split:
            torch.clear_autocast_cache()
        _evaluate(run, batches, "the output after", _BFLOAT16_TOLERANCE)


@feature(Phase.BETWEEN, needs=[float32])
def average_under_autocast(run, rng):
    """With a decay of 1, the average stays at the values that it was made with."""
    batches, first, second = run.draw_batches(rng), run.random_weights(rng), run.random_weights(rng)
    run.set_weights(first)
    average = sp.optim.EMA(run.params, 1.0) if run.is_split else None
    run.set_weights(second)
    with _autocast():
        _evaluate(run, batches, "the weights' output", _BFLOAT16_TOLERANCE)
        if run.is_split:
            with average.apply():
                _evaluate(run, batches, "the average's output", _BFLOAT16_TOLERANCE)
    if not run.is_split:
        run.set_weights(first)
        with _autocast():
            _evaluate(run, batches, "the average's output", _BFLOAT16_TOLERANCE)
        run.set_weights(second)


@feature(Phase.LAST, KINDS - WITH_SHARDING, uses=["step weights"])
def an_edit_on_one_replica_is_found(run, rng):
    """As when an Embedding with `max_norm` rescales the rows that this replica has looked up."""
    if not run.is_split or run.split.replica_count == 1:
        return
    weight = run.model.table.weight.requires_grad_(True)
    if run.replicas == [1]:
        with torch.no_grad():
            weight[tuple(rng.integers(weight.shape))] += 1
    with pytest.raises(sp.CollectiveError, match=r"table\.weight"):
        run.model(run.own(run.draw_batches(rng))[0].tokens).mean().backward()
        run.trainer.step()
