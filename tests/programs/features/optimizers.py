"""The optimizers and their steps."""

import copy

import pytest
import torch
from programs.feature import Phase, feature
from programs.splits import KINDS, REPLICATED, WITH_SHARDING

import shardparam as sp

_EPSILON = 1e-2  # a small one would blow up the rounding of a gradient that is nearly zero
_TORCH_CLASSES = [
    (torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    (torch.optim.AdamW, {"eps": _EPSILON}),
    (torch.optim.Adam, {"eps": _EPSILON}),
    (torch.optim.Adam, {"eps": _EPSILON, "amsgrad": True}),
    (torch.optim.RMSprop, {"eps": 0.1, "momentum": 0.5}),
    (torch.optim.Adafactor, {"eps": (_EPSILON, 1e-3)}),
]


class Trainer:
    """A run's optimizers, with what a plain loop calls before and after their steps."""

    def __init__(self, *optimizers, clip=None):
        self.optimizers = optimizers
        self.scheduler = None
        self._clip = clip

    @property
    def optimizer(self):
        (optimizer,) = self.optimizers
        return optimizer

    def step(self, **options):
        if self._clip:
            self._clip()
        for optimizer in self.optimizers:
            optimizer.step(**options)
        if self.scheduler:
            self.scheduler.step()
        for optimizer in self.optimizers:
            if isinstance(optimizer, torch.optim.Optimizer):
                optimizer.zero_grad()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()


class Anchored(torch.optim.Optimizer):
    """SGD whose rate also depends on the one that it was made with, as AdaBound's bounds do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.first_rate = lr

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight -= (group["lr"] + self.first_rate) * weight.grad


def _members(run, is_chosen):
    """The weights whose names are chosen, as this run's optimizers take them."""
    if run.is_split:
        return run.params.select(lambda p: is_chosen(p.name))
    return [weight for name, weight in run.weights.items() if is_chosen(name)]


def _sgd(run, is_chosen=bool, **options):
    if run.is_split:
        return sp.optim.SGD(_members(run, is_chosen), 0.05, momentum=0.8, weight_decay=0.1, **options)
    return torch.optim.SGD(_members(run, is_chosen), 0.05, momentum=0.8, weight_decay=0.1)


def _adamw(run, is_chosen=bool, **options):
    if run.is_split:
        return sp.optim.AdamW(_members(run, is_chosen), 0.05, epsilon=_EPSILON, weight_decay=0.1, **options)
    return torch.optim.AdamW(_members(run, is_chosen), 0.05, eps=_EPSILON, weight_decay=0.1)


def _two_optimizers(run, rng):
    first = {"head.bias", *run.some_names(rng, share=0.5)} - {"temperature"}
    return _sgd(run, lambda name: name in first), _adamw(run, lambda name: name not in first)


def _clip_by_global_norm(run, bound):
    """By hand, since `clip_grad_norm_` adds 1e-6 to the norm."""
    gradients = [weight.grad for weight in run.model.parameters() if weight.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients).item()
    for gradient in gradients:
        gradient.mul_(bound / max(bound, norm))


def _torch_optimizer(run, rng):
    """One of PyTorch's, with two parameter groups."""
    cls, options = _TORCH_CLASSES[rng.integers(len(_TORCH_CLASSES))]
    matrices = [weight for weight in run.model.parameters() if weight.ndim == 2]
    others = [weight for weight in run.model.parameters() if weight.ndim != 2]
    return cls([{"params": matrices, "weight_decay": 0.1}, {"params": others, "lr": 0.02}], lr=0.05, **options)


@feature(Phase.OPTIMIZER)
def sgd(run, rng):
    return Trainer(_sgd(run))


@feature(Phase.OPTIMIZER)
def adamw(run, rng):
    return Trainer(_adamw(run))


@feature(Phase.OPTIMIZER)
def adamw_with_a_norm_clip(run, rng):
    if run.is_split:
        return Trainer(_adamw(run, grad_clip=sp.ClipGradByGlobalNorm(0.3)))
    return Trainer(_adamw(run), clip=lambda: _clip_by_global_norm(run, 0.3))


@feature(Phase.OPTIMIZER)
def sgd_with_a_value_clip(run, rng):
    def clip():
        for gradient in (weight.grad for weight in run.model.parameters() if weight.grad is not None):
            gradient.clamp_(-0.02, 0.02)

    if run.is_split:
        return Trainer(_sgd(run, grad_clip=sp.ClipGradByValue(0.02)))
    return Trainer(_sgd(run), clip=clip)


@feature(Phase.OPTIMIZER, rules_out=["accumulate", "sp.save"])
def two_optimizers(run, rng):
    return Trainer(*_two_optimizers(run, rng))


@feature(Phase.OPTIMIZER)
def combined_with_a_norm_clip(run, rng):
    if run.is_split:
        return Trainer(sp.optim.Combined(_two_optimizers(run, rng), grad_clip=sp.ClipGradByGlobalNorm(0.3)))
    return Trainer(*_two_optimizers(run, rng), clip=lambda: _clip_by_global_norm(run, 0.3))


@feature(Phase.OPTIMIZER)
def torch_class_as_a_rule(run, rng):
    is_whole = bool(rng.random() < 0.5)
    cls, options = _TORCH_CLASSES[-1 if is_whole else -2]
    if run.is_split:
        return Trainer(sp.torch.optimizer(run.params, cls, 0.05, whole=is_whole, **options))
    return Trainer(cls(run.model.parameters(), lr=0.05, **options))


@feature(Phase.OPTIMIZER, rules_out=["rollback"])
def optimizer_with_a_memory(run, rng):
    if run.is_split:
        return Trainer(sp.torch.optimizer(run.params, Anchored, lambda steps: 0.05 / (1 + steps)))
    trainer = Trainer(Anchored(run.model.parameters(), 0.05))
    trainer.scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda steps: 1 / (1 + steps))
    return trainer


@feature(Phase.OPTIMIZER, {REPLICATED}, uses=["dense gradients"], rules_out=["accumulate", "sp.save", "step weights"])
def plain_torch_optimizer(run, rng):
    return Trainer(_torch_optimizer(run, rng))


@feature(Phase.OPTIMIZER, rules_out=["step weights"])
def shard_optimizer(run, rng):
    optimizer = _torch_optimizer(run, rng)
    return Trainer(sp.torch.shard_optimizer(optimizer) if run.is_split else optimizer)


@feature(Phase.TRAINER, needs=[shard_optimizer], rules_out=["rollback"])
def scheduler(run, rng):
    optimizer = run.trainer.optimizer
    has_momentum = "momentum" in optimizer.defaults or "betas" in optimizer.defaults
    run.trainer.scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [0.1, 0.04], total_steps=30, pct_start=0.15, div_factor=4, cycle_momentum=has_momentum
    )


@feature(Phase.BETWEEN, needs=[shard_optimizer])
def edit_a_groups_settings(run, rng):
    group = run.trainer.optimizer.param_groups[rng.integers(2)]
    group["lr"], group["weight_decay"] = float(rng.uniform(0.01, 0.05)), float(rng.choice([0.0, 0.2]))


@feature(Phase.BETWEEN, needs=[shard_optimizer])
def optimizer_state_to_torch(run, rng):
    stored = run.trainer.optimizer.state_dict()
    run.observe("which weights have state", sorted(stored["state"]))
    for number, state in stored["state"].items():
        run.observe(f"the size of the state of weight {number}", len(state))
        for key, value in state.items():
            run.observe(f"{key} of weight {number}", value)
    for number, group in enumerate(stored["param_groups"]):
        run.observe(f"the rate and the members of group {number}", [group["lr"], *group["params"]])


@feature(Phase.BETWEEN, needs=[shard_optimizer])
def optimizer_state_from_torch(run, rng):
    """That of a plain optimizer, which has made two steps of its own with some of the weights."""
    optimizer = run.trainer.optimizer
    values = run.random_weights(rng)
    stand_ins = {id(weight): values[name] for name, weight in run.weights.items()}
    groups = [
        group | {"params": [stand_ins[id(weight)] for weight in group["params"]]} for group in optimizer.param_groups
    ]
    cls = next(cls for cls, _ in _TORCH_CLASSES if isinstance(optimizer, cls))
    other = cls(groups)
    for _ in range(2):
        for weight in (weight for group in groups for weight in group["params"] if rng.random() < 0.7):
            weight.grad = torch.tensor(rng.normal(0, 0.1, tuple(weight.shape)), dtype=weight.dtype)
        other.step()
    optimizer.load_state_dict(copy.deepcopy(other.state_dict()))


@feature(Phase.STEP)
def step(run, rng):
    run.trainer.step()


@feature(Phase.STEP, needs=[two_optimizers])
def step_one_and_clear_the_other(run, rng):
    stepped, cleared = (run.trainer.optimizers[number] for number in rng.permutation(2))
    Trainer(stepped).step()
    cleared.zero_grad()


@feature(Phase.PASS, needs=[two_optimizers])
def step_one_between_passes(run, rng):
    Trainer(run.trainer.optimizers[rng.integers(2)]).step()
    run.backward(run.draw_batches(rng))


@feature(Phase.BETWEEN, KINDS - WITH_SHARDING, uses=["step weights"])
def step_with_unequal_weights(run, rng):
    batches = run.draw_batches(rng, rng.permutation(run.split.replica_count) + rng.integers(1, 3))
    run.note(f"of {[batch.weight for batch in batches]}")
    run.backward(batches)
    if run.is_split:
        run.trainer.step(weight=run.own(batches)[0].weight)
    else:
        run.trainer.step()


@feature(Phase.LAST, WITH_SHARDING, needs=[two_optimizers])
def second_optimizer_refuses_late_weights(run, rng):
    """The gradients were averaged in the backward pass, so unequal weights come too late."""
    run.model.requires_grad_(True)
    run.backward(run.draw_batches(rng))
    if run.is_split and run.split.replica_count > 1:
        first, second = run.trainer.optimizers
        first.step()
        with pytest.raises(ValueError, match="weight"):
            second.step(weight=1 + run.replicas[0])
