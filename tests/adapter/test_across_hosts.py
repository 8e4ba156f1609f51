"""Modules whose ranks lie on several hosts: overlapped traffic, and `exact=True`."""

import copy

import pytest
from expect import finish_background, same_bits
from torch_models import PLANS, assert_trains_as_one_process, batch_for, build, loss_of, torch

import shardparam as sp


def same_as(found, expected):
    for a, b in zip(found, expected, strict=True):
        same_bits(a, b)


@pytest.mark.ranks(4, ranks_per_host=2)
@pytest.mark.parametrize("name", ["plain", "checkpointed", "reentrant"])
@pytest.mark.parametrize("options", [{}, {"shard": "dp"}, {"shard": "dp", "regather": False}], ids=str)
def test_a_model_trains_as_one_process(name, options):
    assert_trains_as_one_process(name, sp.world(), **options)


@pytest.mark.ranks(4, ranks_per_host=2)
def test_tensor_parallelism_goes_on_beside_the_background():
    mesh = sp.Mesh(dp=2, tp=2)
    assert_trains_as_one_process("plain", mesh["dp"], mesh=mesh, shard="dp", tensor_parallel="tp", plan=PLANS["plain"])


def meddle(dtype, clip):
    """Steps in which what has left early is no longer the gradient, on some ranks."""
    model, rank = build("plain", dtype), sp.world().rank
    params = sp.from_torch(model)
    optimizer, last = (
        sp.optim.AdamW(params, 0.01, grad_clip=sp.ClipGradByGlobalNorm(clip)),
        list(model.parameters())[-1],
    )
    for step in range(12):
        counts = [(1, 2, 0), (3, 1, 1), (1, 1, 1)][step % 3]
        for batch in optimizer.accumulate(batch_for("plain", step + rank).split(2)[: counts[rank]], weight=len):
            loss_of(model, batch).backward()
            if (step, rank) == (4, 1):
                loss_of(model, batch.flip(1)).backward()
            if (step, rank) == (5, 0) and last.grad is not None:
                last.grad.data.mul_(3)
            if (step, rank) == (8, 2):
                break
        if step == 6:
            params.scale_grads(0.5)
        if step == 10:
            optimizer.learning_rate = 0.02
        if step == 7:
            params.all_reduce_grads()
        if step == 8:
            with pytest.raises(RuntimeError, match="has not run to its end on rank 2"):
                optimizer.step()
            optimizer.zero_grad()
        else:
            optimizer.step()
    return [p.data for p in params]


@pytest.mark.ranks(3, ranks_per_host=2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("clip", [0.01, 100])
def test_gradients_that_left_early_give_the_bits_of_one_host(dtype, clip):
    same_as(meddle(dtype, clip), sp.simulate(meddle, dtype, clip, ranks=3)[0])


@pytest.mark.ranks(2, ranks_per_host=1)
@pytest.mark.parametrize("passes", [1, 2])
def test_gradients_leave_during_the_last_backward_and_not_again(passes):
    world, model = sp.world(), torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(3)))
    optimizer = sp.optim.SGD(sp.from_torch(model), 0.1)
    for _ in range(2):
        start = world.traffic().between_hosts
        for x in optimizer.accumulate(torch.randn(passes, 1024)):
            model(x).sum().backward()
            finish_background()
            early = world.traffic().between_hosts - start
        optimizer.step()
        finish_background()
    assert (early, world.traffic().between_hosts - start) == pytest.approx((6 << 20, 12 << 20), rel=0.01)


def train_exactly(options):
    model, world = build("llama", torch.float32), sp.world()
    params = sp.from_torch(model, **options)
    optimizer, norms = sp.optim.AdamW(params, 0.01, grad_clip=sp.ClipGradByGlobalNorm(0.1)), []
    for step in range(3):
        numbers = range(5 + -5 % world.size)[world.rank :: world.size]
        for k in optimizer.accumulate(numbers, weight=lambda k: (k + 1) * (k < 5), exact=True):
            loss_of(model, batch_for("llama", step)[: min(k, 4) + 1]).backward()
        optimizer.step()
        norms.append(optimizer.grad_norm)
    return [norms, *(p.gather() for p in params)]


@pytest.mark.ranks(3, 4, ranks_per_host=2)
@pytest.mark.parametrize("options", [{}, {"shard": "dp"}], ids=str)
def test_exact_training_has_the_bits_of_one_rank(options):
    same_as(train_exactly(options), sp.simulate(train_exactly, {}, ranks=1)[0])


def test_exact_refuses_running_statistics():
    optimizer = sp.optim.SGD(sp.from_torch(torch.nn.Sequential(torch.nn.BatchNorm1d(3))), 0.1)
    with pytest.raises(ValueError, match="'0' keeps or shares batch statistics"):
        optimizer.accumulate([0], exact=True)


@pytest.mark.ranks(2, ranks_per_host=1)
def test_a_unit_that_follows_itself_stays_whole_while_a_unit_inside_it_runs():
    def train():
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        model.inner = torch.nn.Linear(4, 4)
        model.forward = lambda x, is_deep: torch.nn.functional.linear(model.inner(x) if is_deep else x, model.weight)
        optimizer = sp.optim.SGD(sp.from_torch(model, shard="dp", units=[model.inner]), 0.1)
        for is_deep in 0, 0, 1, 0, 0, 0, 1, 1:
            with torch.no_grad():
                model(torch.ones(4), False)
            model(torch.ones(4), is_deep).sum().backward()
            optimizer.step()
        return [p.gather() for p in optimizer.params]

    same_as(train(), sp.simulate(train, ranks=2)[0])


@pytest.mark.ranks(2, ranks_per_host=1)
def test_a_program_that_always_spoils_the_early_sums_pays_for_few_and_a_schedule_is_asked_once():
    model, asked = torch.nn.Linear(256, 256, bias=False), []
    optimizer = sp.optim.SGD(sp.from_torch(model), lambda step: asked.append(step) or 0.1)
    start = sp.world().traffic().between_hosts
    for _ in range(50):
        for x in optimizer.accumulate(torch.ones(1, 256)):
            model(x).sum().backward()
        optimizer.params.scale_grads(0.5)
        optimizer.step()
    assert asked == list(range(50)) and sp.world().traffic().between_hosts - start < 1.06 * 50 * 256 * 1024


def plain_loop(optimizer_name, passes, take=lambda model: None):
    """With a clip that bites and a schedule. Returns the weights, and the bytes that left in the last backward."""
    torch.manual_seed(0)
    world, model = sp.world(), torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(3)))
    sp.from_torch(model)
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), 0.01)
    optimizer = optimizer if optimizer_name == "SGD" else sp.torch.shard_optimizer(optimizer)
    scheduler, seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for step in range(3):
        finish_background()
        start = world.traffic().between_hosts
        for k in range(passes):
            model(torch.full((512,), 1.0 + world.rank + step + k)).square().mean().backward()
        finish_background()
        early = world.traffic().between_hosts - start
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        seen.append(take(model))
    return [weight.detach().clone() for weight in model.parameters()], early, seen


@pytest.mark.ranks(2, ranks_per_host=1)
@pytest.mark.parametrize("optimizer", ["AdamW", "RMSprop", "Adafactor", "SGD"])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_plain_loop_overlaps_its_gradients_and_gives_the_bits_of_one_host(optimizer, passes):
    weights, early, _ = plain_loop(optimizer, passes)
    same_as(weights, sp.simulate(plain_loop, optimizer, passes, ranks=2)[0][0])
    assert early == pytest.approx(3 << 19, rel=0.01)


USES = {
    "a function": lambda model: model[2].weight.sum().item(),
    "a new tensor": lambda model: torch.asarray(model[2].weight, copy=True, requires_grad=False).sum().item(),
    "numpy": lambda model: float(model[2].weight.detach().numpy().sum()),
    "a copy": lambda model: copy.deepcopy(model)[2].weight.sum().item(),
    "the state_dict": lambda model: model.state_dict()["2.weight"].sum().item(),
    "a kept view": lambda model: vars(model).setdefault("view", model[2].weight.detach()).sum().item(),
    "a kept array": lambda model: float(vars(model).setdefault("kept", sp.from_torch(model)[2].data).sum()),
}


@pytest.mark.ranks(2, ranks_per_host=1)
@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_weight_waits_for_its_new_values(use):
    assert plain_loop("AdamW", 1, USES[use])[2] == sp.simulate(plain_loop, "AdamW", 1, USES[use], ranks=2)[0][2]


def test_a_step_returns_before_its_values_have_arrived():
    def is_waiting(model):
        return any(lane.jobs for lane in sp.world().transport.lanes)

    by_rank = sp.simulate(plain_loop, "AdamW", 1, is_waiting, ranks=2, ranks_per_host=1)
    assert all(map(any, zip(*(seen for *_, seen in by_rank))))


@pytest.mark.ranks(2, ranks_per_host=1)
def test_a_rank_without_samples_sends_nothing_early():
    model, rank = torch.nn.Linear(1, 1, bias=False), sp.world().rank
    torch.nn.init.zeros_(model.weight)
    optimizer = sp.optim.SGD(sp.from_torch(model), 1.0)
    for _ in range(3):
        model(torch.tensor([[1.0], [float("nan")]][rank])).backward()
        optimizer.step(weight=1 - rank)
    assert model.weight.item() == -3


@pytest.mark.ranks(2, ranks_per_host=1)
def test_the_wait_for_values_leaves_nothing_behind_and_the_programs_modes_alone():
    def modes_after_a_forward(model):
        model(torch.ones(512))
        return torch.overrides._get_current_function_mode_stack()

    unused = torch.nn.Linear(512, 512)  # nothing ever asks for its new values
    optimizer = sp.optim.SGD(sp.from_torch(unused), 0.1)
    unused(torch.ones(512)).sum().backward()
    torch.nn.utils.clip_grad_norm_(unused.parameters(), 0.01)
    optimizer.step()
    assert plain_loop("AdamW", 1, modes_after_a_forward)[2] == [[]] * 3
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert plain_loop("AdamW", 1, modes_after_a_forward)[2] == [[mode]] * 3
