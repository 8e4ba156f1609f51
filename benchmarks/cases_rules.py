"""Rules written in NumPy, settings that change each step, micro-batches and moving averages."""

import itertools

import numpy as np
import torch
from cases_steps import MEDIUM, Buckets, with_gradients
from gpt2 import GPT2
from timing import COMM, case, declare, filled

import shardparam as sp

SMALL = [(256,)] * 5000
MATRICES = [(512, 1536), (512, 512), (512, 2048), (2048, 512)] * 3


class Lion(sp.optim.Rule):
    """As in docs/optimizers.md."""

    name = "lion"
    whole = False

    def state(self, shape, dtype):
        return {"momentum": sp.initializer("zeros", shape, dtype)}

    def update(self, data, grad, state, rate, step):
        data -= rate * np.sign(0.9 * state["momentum"] + 0.1 * grad)
        state["momentum"] *= 0.99
        state["momentum"] += 0.01 * grad


def lion(shapes, whole=False):
    """The peer updates in place, tensor by tensor or in one call for all, whichever is faster for these shapes."""
    rule, buckets = Lion(), Buckets(shapes)
    rule.whole = whole
    ours = sp.optim.Optimizer(declare(shapes), rule, 1e-4)
    data, momenta = ([torch.zeros_like(view) for view in buckets.views] for _ in range(2))

    def one_by_one():
        buckets.mean()
        for values, gradient, momentum in zip(data, buckets.views, momenta):
            values.add_(momentum.lerp(gradient, 0.1).sign_(), alpha=-1e-4)
            momentum.lerp_(gradient, 0.01)

    def all_at_once():
        buckets.mean()
        directions = torch._foreach_lerp(momenta, buckets.views, 0.1)
        torch._foreach_sign_(directions)
        torch._foreach_add_(data, directions, alpha=-1e-4)
        torch._foreach_lerp_(momenta, buckets.views, 0.01)

    peer = all_at_once if len(shapes) > 1000 else one_by_one
    return {"ours": with_gradients(ours.params, ours.step), "Gloo + PyTorch": peer}


def muon():
    ours, buckets = sp.optim.Muon(declare(MATRICES)), Buckets(MATRICES)
    params = [torch.nn.Parameter(torch.zeros_like(view)) for view in buckets.views]
    theirs, rng = torch.optim.Muon(params), np.random.default_rng(COMM.rank)
    gradients = [rng.standard_normal(shape, np.float32) for shape in MATRICES]
    for p, view, gradient in zip(params, buckets.views, gradients):
        p.grad = view.copy_(torch.from_numpy(gradient))

    def our_step():
        for p, gradient in zip(ours.params, gradients):
            p.grad = gradient
        ours.step()

    return {"ours": our_step, "Gloo + PyTorch": lambda: (buckets.mean(), theirs.step())}


def changing(change):
    """A step after `change(optimizer, a new number)`, beside a plain one."""
    changed, plain = (sp.optim.AdamW(declare(SMALL)) for _ in range(2))
    numbers, step = itertools.cycle(np.linspace(0.8, 0.9, 1000).tolist()), with_gradients(changed.params, changed.step)
    return {
        "ours": lambda: (change(changed, next(numbers)), step()),
        "a plain step": with_gradients(plain.params, plain.step),
    }


def set_every_rate(optimizer, rate):
    for p in optimizer.params:
        p.learning_rate = rate


def micro_batches(shapes, passes=4, exact=False):
    ours, buckets = sp.optim.AdamW(declare(shapes)), Buckets(shapes)
    params = [torch.nn.Parameter(torch.zeros_like(view)) for view in buckets.views]
    theirs, gradients = torch.optim.AdamW(params, fused=True), [filled(shape) for shape in shapes]
    tensors = list(map(torch.from_numpy, gradients))
    for p, view in zip(params, buckets.views):
        p.grad = view

    def our_step():
        for _ in ours.accumulate(range(passes), exact=exact):
            for p, gradient in zip(ours.params, gradients):
                p.grad = gradient
        ours.step()

    def their_step():
        torch._foreach_copy_(buckets.views, tensors)
        for _ in range(passes - 1):
            torch._foreach_add_(buckets.views, tensors)
        buckets.mean()
        theirs.step()

    return {"ours": our_step, "Gloo + fused": their_step}


def ema():
    model = torch.nn.ParameterList(torch.ones(shape) for shape in MEDIUM)
    theirs = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn())
    return {"ours": sp.optim.EMA(declare(MEDIUM), 0.999).step, "PyTorch": lambda: theirs.update_parameters(model)}


PEER, WITHIN = "Gloo + PyTorch", {"a plain step": 1 / 1.5}
case("Lion in NumPy, GPT-2", "targets", {PEER: 2}, lion, GPT2)
case("Lion in NumPy, 5,000 tensors of 256", "targets", {PEER: 2}, lion, SMALL)
case("a step after changing beta1, 5,000 tensors", "targets", WITHIN, changing, lambda o, x: setattr(o, "beta1", x))
for _name, _suite, _change in [
    ("one parameter's rate", "targets", lambda o, x: setattr(o.params[7], "learning_rate", x)),
    ("every parameter's rate", "sweep", set_every_rate),
    ("the decay", "sweep", lambda o, x: setattr(o, "weight_decay", x)),
    ("the clip", "sweep", lambda o, x: setattr(o, "grad_clip", sp.ClipGradByValue(x))),
]:
    case(f"a step after changing {_name}, 5,000 tensors", _suite, WITHIN, changing, _change)
case("Lion in NumPy with whole = True, GPT-2", "sweep", {}, lion, GPT2, whole=True)
case("Lion in NumPy with whole = True, 5,000 tensors of 256", "sweep", {}, lion, SMALL, whole=True)
case("Muon step, 12 matrices of up to 512 x 2048", "sweep", {}, muon)
case("4 micro-batches and a step, 25 M values", "sweep", {}, micro_batches, MEDIUM)
case("4 micro-batches and a step, 5,000 tensors of 256", "sweep", {}, micro_batches, SMALL)
case("4 exact micro-batches and a step, 25 M values", "sweep", {}, micro_batches, MEDIUM, exact=True)
case("4 exact micro-batches and a step, 5,000 tensors of 256", "sweep", {}, micro_batches, SMALL, exact=True)
case("EMA step, 25 M values", "sweep", {}, ema)
