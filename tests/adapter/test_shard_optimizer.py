"""`sp.torch.shard_optimizer`, beside the same optimizer in one process."""

import copy

import pytest
from expect import close
from torch_models import assert_same_weights, batch_for, build, loss_of, torch

import shardparam as sp

optim = torch.optim


class Remembering(optim.Optimizer):
    """A stranger's class: elementwise, with state that it makes at once, and a rate for each group that it keeps."""

    def __init__(self, params, lr=0.01, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.first_rates = [group["lr"] for group in self.param_groups]
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            self.state[weight] = {"step": 0, "sum": torch.ones_like(weight)}

    @torch.no_grad()
    def step(self, closure=None):
        for group, first in zip(self.param_groups, self.first_rates):
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                self.state[weight]["step"] += 1
                weight -= (group["lr"] + first) * weight.grad / self.state[weight]["sum"].add_(weight.grad.abs())


class Normalizing(optim.SGD):
    """Divides by the norm of each gradient, or of all together."""

    def __init__(self, params, together):
        super().__init__(params, 0.1)
        self.together = together

    @torch.no_grad()
    def step(self, closure=None):
        weights = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        total = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        for weight in weights:
            weight -= 0.1 * weight.grad / (total if self.together else weight.grad.norm())


CLASSES = {
    "SGD": (optim.SGD, {}),
    "Nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "dampened": (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    "Adam": (optim.Adam, {"eps": 1e-3}),
    "fused AdamW": (optim.AdamW, {"eps": 1e-3, "fused": True}),
    "amsgrad": (optim.AdamW, {"eps": 1e-3, "amsgrad": True, "maximize": True}),
    "NAdam": (optim.NAdam, {"eps": 1e-3}),
    "ASGD": (optim.ASGD, {"t0": 1}),
    "Adagrad": (optim.Adagrad, {"initial_accumulator_value": 0.1, "lr_decay": 0.1}),
    "Adafactor": (optim.Adafactor, {}),
    "a stranger's": (Remembering, {}),
}


def make(name, model, is_taken_over):
    cls, options = CLASSES[name]
    weights = list(model.parameters())
    groups = [{"params": weights[:4], "weight_decay": 0.1}, {"params": weights[4:], "lr": 0.02}]
    optimizer = cls(groups, lr=0.05, **options)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    return sp.torch.shard_optimizer(optimizer) if is_taken_over else optimizer, scheduler


def train(model, optimizer, scheduler, steps, ranks=None):
    for step in steps:
        batch = torch.cat([batch_for("plain", step), batch_for("plain", step + 50)])[:6]
        loss_of(model, batch[ranks.rank :: ranks.size] if ranks else batch).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        optimizer.zero_grad()


def split(shard="dp", dtype=torch.float64):
    model = build("plain", dtype)
    sp.from_torch(model, shard=shard)
    return model


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("error::UserWarning")  # as from a scheduler that has not seen the step
@pytest.mark.parametrize("name", CLASSES)
def test_state_goes_to_pytorch_and_back(name):
    """Two steps here, two in PyTorch from our state, and two here from PyTorch's."""
    model, twin, unbroken = split(), build("plain"), build("plain")
    (ours, our_scheduler), (theirs, their_scheduler) = make(name, model, True), make(name, twin, False)
    train(model, ours, our_scheduler, [0, 1], sp.world())
    with sp.torch.gathered(model):
        twin.load_state_dict(model.state_dict())
    stored = ours.state_dict()
    theirs.load_state_dict(stored | {"state": theirs.state_dict()["state"] | stored["state"]})
    their_scheduler.load_state_dict(our_scheduler.state_dict())
    train(twin, theirs, their_scheduler, [2, 3])
    for key, weight in twin.named_parameters():
        ours.params[key].set_parameter_data(weight)
    ours.load_state_dict(theirs.state_dict())
    our_scheduler.load_state_dict(their_scheduler.state_dict())
    train(model, ours, our_scheduler, [4, 5], sp.world())
    train(unbroken, *make(name, unbroken, False), range(6))
    assert_same_weights(model, unbroken, 1e-7)
    assert (
        sum(clone.data.size for group in ours.sharded.stepper.groups for clone in group.used_state() if clone.is_init)
        < 1100
    )


@pytest.mark.parametrize("name", ["SGD", "Adam", "NAdam", "a stranger's"])
def test_a_checkpoint_keeps_the_groups_settings_under_another_split(name, tmp_path):
    def edit(optimizer):
        optimizer.param_groups[1]["weight_decay"] = 0.3
        if name == "SGD":
            optimizer.param_groups[0]["momentum"] = 0.5

    def run(shard, steps):
        model, checkpoints = split(shard), sp.Checkpoints(tmp_path)
        optimizer, scheduler = make(name, model, True)
        if checkpoints.resume(optimizer.params, optimizer) is None:
            edit(optimizer)
        else:
            scheduler.load_state_dict(checkpoints.extra)
        train(model, optimizer, scheduler, steps, sp.world())
        checkpoints.save(steps[-1], optimizer.params, optimizer, extra=scheduler.state_dict())
        twin = build("plain")
        theirs, scheduler = make(name, twin, False)
        edit(theirs)
        train(twin, theirs, scheduler, range(steps[-1] + 1))
        assert_same_weights(model, twin, 1e-7)

    sp.simulate(run, "dp", [0, 1], ranks=3)
    sp.simulate(run, None, [2, 3], ranks=2)


@pytest.mark.ranks(2)
def test_a_checkpoint_keeps_the_masters(shared_tmp_path):
    def start():
        model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        torch.nn.init.ones_(model.weight)
        sp.from_torch(model)
        return model, sp.torch.shard_optimizer(optim.SGD(model.parameters(), 2.0**-10))

    model, optimizer = start()
    for _ in range(4):  # each step is too small for bfloat16
        model.weight.sum().backward()
        optimizer.step()
        sp.save(shared_tmp_path / "c", optimizer.params, optimizer)
        model, optimizer = start()
        sp.load(shared_tmp_path / "c", optimizer.params, optimizer)
    assert model.weight.item() == 1 - 2.0**-8


@pytest.mark.ranks(2)
def test_it_is_still_that_object():
    model, twin, calls = split(), build("plain"), []

    def run(module, ranks):
        first, *rest = module.parameters()
        optimizer = optim.SGD([first], 0.1)
        optimizer.register_step_pre_hook(lambda *_: calls.append(ranks))
        if ranks:
            assert sp.torch.shard_optimizer(optimizer) is optimizer and isinstance(optimizer, optim.SGD)
        train(module, optimizer, None, [0], ranks)
        module.zero_grad()
        optimizer.add_param_group({"params": rest, "weight_decay": 0.1})
        train(module, optimizer, optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=9), [1, 2], ranks)
        optimizer.param_groups[1].update(dampening=0.5)  # which our kernel has not, so the state moves to another rule
        train(module, optimizer, None, [3], ranks)
        loss = optimizer.step(lambda: (loss := loss_of(module, batch_for("plain", 0)), loss.backward())[0])
        return loss.item()

    close(run(model, sp.world()), run(twin, None))
    assert_same_weights(model, twin, 1e-12)
    assert calls == [sp.world()] * 5 + [None] * 5


@pytest.mark.ranks(2)
def test_state_from_before_the_takeover_is_kept_and_two_modules_may_share_names():
    def run(is_split):
        torch.manual_seed(0)
        modules, x = [torch.nn.Linear(3, 3).double() for _ in range(2)], torch.ones(3).double()
        optimizer = optim.Adam([weight for module in modules for weight in module.parameters()], 0.1)
        for step in range(4):
            if is_split and step == 2:
                sp.from_torch(modules[0]), sp.from_torch(modules[1], shard="dp")
                sp.torch.shard_optimizer(optimizer)
            modules[1](modules[0](x)).square().sum().backward()
            torch.nn.utils.clip_grad_norm_([weight for module in modules for weight in module.parameters()], 0.1)
            optimizer.step(), optimizer.zero_grad()
        return modules

    for ours, theirs in zip(run(True), run(False)):
        assert_same_weights(ours, theirs, 1e-12)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [None, "dp"])
def test_a_grad_scaler_is_heeded(shard):
    def run(model, ranks):
        optimizer, scaler = optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=True), torch.amp.GradScaler("cpu")
        if ranks:
            sp.torch.shard_optimizer(optimizer)
        for step in range(3):
            batch = batch_for("plain", step)[:4]
            overflow = float("inf") if step == 1 and not (ranks and ranks.rank) else 1
            scaler.scale(overflow * loss_of(model, batch[ranks.rank :: 2] if ranks else batch)).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return scaler.get_scale()

    model, twin = split(shard, torch.float32), build("plain", torch.float32)
    assert run(model, sp.world()) == run(twin, None) == 2**15
    assert_same_weights(model, twin, 1e-5)


@pytest.mark.ranks(2)
def test_accumulate_weighs_micro_batches_and_a_clip_follows():
    model, twin, batch = split(), build("plain"), batch_for("plain", 0)
    ours, theirs = sp.torch.shard_optimizer(optim.SGD(model.parameters(), 0.5)), optim.SGD(twin.parameters(), 0.5)
    for rows in ours.accumulate(batch.split([1, 2, 1, 1])[sp.world().rank :: 2], weight=len):
        loss_of(model, rows).backward()
    loss_of(twin, batch).backward()
    for module, optimizer in (model, ours), (twin, theirs):
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.01)
        optimizer.step()
    assert_same_weights(model, twin, 1e-12)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (lambda weights: Normalizing(weights, together=False), {"whole": False}, "needs whole=True"),
        (lambda weights: Normalizing(weights, together=True), {}, "depends on the others"),
        (optim.LBFGS, {}, "closure"),
        (optim.SparseAdam, {}, "SparseAdam"),
        (lambda weights: optim.SGD([*weights, torch.ones(7, requires_grad=True)]), {}, r"shape \(7,\).*from_torch"),
        (lambda weights: optim.SGD, {}, "takes an optimizer"),
    ],
)
def test_what_cannot_be_taken_over_is_refused(optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        sp.torch.shard_optimizer(optimizer(split(None).parameters()), **options)


@pytest.mark.ranks(2)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(shared_tmp_path):
    model = split()
    optimizer, scheduler = make("Adam", model, True)
    train(model, optimizer, scheduler, [0], sp.world())
    before = optimizer.state_dict()
    wrong = copy.deepcopy(before)
    wrong["state"][0]["exp_avg"] += 1
    wrong["state"][3]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"'exp_avg' of shape .* one of shape \(2,\)"):
        optimizer.load_state_dict(wrong)
    assert optimizer.state_dict()["state"][0]["exp_avg"].equal(before["state"][0]["exp_avg"])
    sp.save(shared_tmp_path / "c", optimizer.params, optimizer)
    with pytest.raises(sp.CheckpointError, match="2 parameter groups, and this one has 1"):
        sp.load(shared_tmp_path / "c", optimizer.params, sp.torch.shard_optimizer(optim.Adam(model.parameters())))
    with pytest.raises(TypeError, match=r"sp\.save"):
        copy.deepcopy(optimizer)
