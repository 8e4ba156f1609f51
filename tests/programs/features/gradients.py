"""What is done with the gradients between a backward pass and the step."""

import math

import torch
from programs.feature import Phase, feature
from programs.splits import REPLICATED

import shardparam as sp

_READ = ["dense gradients"]


def _gradients(run, names):
    """Those that are not None, by name."""
    found = {name: run.weights[name].grad for name in names}
    run.observe("which gradients are None", [gradient is None for gradient in found.values()])
    return {name: gradient for name, gradient in found.items() if gradient is not None}


@feature(Phase.GRADIENT)
def all_reduce_grads(run, rng):
    if run.is_split:
        run.params.all_reduce_grads()
    for name, weight in run.weights.items():
        if not weight.requires_grad:
            continue
        if run.is_split:
            p = run.params[name]
            gradient = p.grad.to_dense(p.shape[0])[p.slices[0]] if isinstance(p.grad, sp.SelectedRows) else p.grad
            run.observe(f"the gradient of {name}", gradient, p.slices)
        else:
            run.observe(f"the gradient of {name}", weight.grad)


@feature(Phase.GRADIENT)
def scale_grads(run, rng):
    factor = float(rng.choice([0.5, -0.7]))
    if run.is_split:
        run.params.scale_grads(factor)
    else:
        for gradient in (weight.grad for weight in run.model.parameters() if weight.grad is not None):
            gradient.mul_(factor)


@feature(Phase.GRADIENT)
def drop_some_gradients(run, rng):
    names = run.some_names(rng)
    run.note(f"of {names}")
    for name in names:
        run.weights[name].grad = None


@feature(Phase.GRADIENT)
def zero_a_blocks_gradients_in_place(run, rng):
    """A gradient of zeros is not None: momentum and decay still move its weight."""
    run.model.blocks[1].zero_grad(set_to_none=False)


@feature(Phase.GRADIENT)
def freeze_after_backward(run, rng):
    run.model.blocks[rng.integers(len(run.model.blocks))].requires_grad_(False)


@feature(Phase.GRADIENT, uses=_READ)
def clip_grad_norm(run, rng):
    order = float(rng.choice([2, 2, 1, math.inf]))
    module = run.model if rng.random() < 0.7 else run.model.blocks
    foreach = bool(rng.random() < 0.5) or None
    run.note(f"of the {type(module).__name__}, with norm_type={order} and foreach={foreach}")
    norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 0.05, order, foreach=foreach)
    run.observe("the norm", norm)


@feature(Phase.GRADIENT, uses=_READ)
def clip_grad_value(run, rng):
    weights = [weight for weight in run.model.parameters() if weight.grad is not None]
    if weights:  # PyTorch refuses an empty list
        torch.nn.utils.clip_grad_value_(weights, 0.01)


@feature(Phase.GRADIENT, uses=_READ)
def read_gradient_norms(run, rng):
    for name, gradient in _gradients(run, run.some_names(rng)).items():
        run.observe(f"the norm of the gradient of {name}", gradient.norm())


@feature(Phase.GRADIENT, uses=_READ)
def normalize_gradients(run, rng):
    for gradient in _gradients(run, run.some_names(rng)).values():
        gradient.div_(gradient.norm() + 0.5)


@feature(Phase.GRADIENT, {REPLICATED}, uses=_READ)
def read_whole_gradients(run, rng):
    for name, gradient in _gradients(run, run.some_names(rng)).items():
        run.observe(f"the gradient of {name}", gradient)


@feature(Phase.GRADIENT, {REPLICATED}, uses=_READ)
def assign_gradients_after_a_read(run, rng):
    for name, gradient in _gradients(run, run.some_names(rng)).items():
        run.weights[name].grad = gradient.sign() * gradient.square()


@feature(Phase.GRADIENT, uses=_READ)
def one_rank_reads_before_a_clip(run, rng):
    if not run.is_split or sp.world().rank == 0:
        gradient = run.model.temperature.grad
        run.observe("the gradient of the temperature", gradient)
    run.observe("the norm", torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.05))
