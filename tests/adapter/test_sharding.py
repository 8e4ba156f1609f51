import copy

import numpy as np
import pytest
from expect import close
from torch_models import (
    BUILDERS,
    assert_same_weights,
    assert_trains_as_one_process,
    batch_for,
    build,
    loss_of,
    torch,
    train,
    train_alone,
)  # fmt: skip

import shardparam as sp


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("name", BUILDERS)
def test_a_sharded_model_trains_as_one_process(name):
    assert_trains_as_one_process(name, sp.world(), shard="dp")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options", [{"regather": False}, {"units": torch.nn.Linear}, {"units": []}, {"autocast": True}], ids=str
)
def test_the_options_change_nothing(options):
    assert_trains_as_one_process("plain", sp.world(), shard="dp", **options)


@pytest.mark.ranks(4)
def test_sharding_along_one_axis_of_replicas():
    assert_trains_as_one_process("plain", sp.world(), mesh=sp.Mesh(copies=2, dp=2), shard="dp")


@pytest.mark.ranks(2)
def test_the_plain_loop_with_two_backwards_and_an_evaluation():
    model, reference, rank = build("plain"), build("plain"), sp.world().rank
    ours, theirs = sp.optim.SGD(sp.from_torch(model, shard="dp"), 0.1), torch.optim.SGD(reference.parameters(), 0.1)
    for step in range(2):
        model.zero_grad(), theirs.zero_grad()
        for batch in batch_for("plain", step)[:4], batch_for("plain", 9)[:4]:
            loss_of(model, batch[rank::2]).backward(), loss_of(reference, batch).backward()
            with torch.no_grad():
                close(loss_of(model, batch), loss_of(reference, batch))
        ours.step(), theirs.step()
    assert_same_weights(model, reference, 1e-12)
    assert sum(p.data.size for p in ours.params) < 0.6 * sum(p.numel() for p in reference.parameters())


def test_training_resumes_on_another_number_of_ranks(tmp_path):
    def run(steps):
        model, reference = build("plain"), build("plain")
        optimizer = sp.optim.AdamW(sp.from_torch(model, shard="dp"), 0.01)
        if steps[0]:
            sp.load(tmp_path / "c", optimizer.params, optimizer)
        train("plain", model, optimizer, sp.world(), steps)
        sp.save(tmp_path / "c", optimizer.params, optimizer)
        train_alone("plain", reference, torch.optim.AdamW(reference.parameters(), 0.01), range(steps[-1] + 1))
        assert_same_weights(model, reference, 1e-9)

    sp.simulate(run, [0, 1], ranks=3)
    sp.simulate(run, [2, 3], ranks=2)


@pytest.mark.ranks(2)
def test_misuse_is_refused_by_name():
    model = build("plain")
    optimizer, batch = sp.optim.SGD(sp.from_torch(model, shard="dp"), 0.1), batch_for("plain", 0)
    with pytest.raises(RuntimeError, match=r"table\.weight.*sp\.torch\.gathered"):
        model.state_dict()
    with pytest.raises(ValueError, match="already"):
        sp.from_torch(model)
    with pytest.raises(RuntimeError, match="was changed inside"), sp.torch.gathered(model):
        model.head.bias.data += 1
    with pytest.raises(RuntimeError, match="backward inside"), sp.torch.gathered(model):
        loss_of(model, batch).backward()
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    with pytest.raises(RuntimeError, match=r"'table\.weight'.*split over the ranks.*shard_optimizer"):
        model.table.weight.grad.sum()
    with pytest.raises(ValueError, match="accumulate"):
        optimizer.step(weight=1 + sp.world().rank)


@pytest.mark.ranks(2)
def test_a_rank_that_runs_the_module_while_another_does_something_else_is_told():
    model = build("plain")
    sp.from_torch(model, shard="dp")
    with pytest.raises(sp.CollectiveError, match=r"(?s)forward of.*barrier"):
        sp.world().barrier() if sp.world().rank else loss_of(model, batch_for("plain", 0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [None, "dp"])
def test_a_graph_from_before_a_step_cannot_run(shard):
    model, batch = build("plain"), batch_for("plain", 0)
    optimizer = sp.optim.SGD(sp.from_torch(model, shard=shard), 0.1)
    old = loss_of(model, batch)
    loss_of(model, batch).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        old.backward()


class Leaky(torch.nn.Linear):
    """Hands out its weights in every way but as a plain output."""

    def forward(self, x):
        out = torch.distributions.Normal(self.bias, super().forward(x).exp())
        self.penalty, self.transposed, self.hidden = self.weight.square().sum(), self.weight.T, [self.weight[0]]
        return out


@pytest.mark.ranks(2)
def test_what_a_unit_hands_out_is_right():
    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(Leaky(3, 3).double())

    model, reference = make(), make()
    optimizers = sp.optim.SGD(sp.from_torch(model, shard="dp"), 0.01), torch.optim.SGD(reference.parameters(), 0.01)
    for _ in range(2):
        for module, optimizer in zip((model, reference), optimizers):
            optimizer.zero_grad()
            likelihood = module(torch.ones(3).double()).log_prob(torch.ones(3)).sum()
            (module[0].penalty + module[0].transposed.exp().sum() - likelihood).backward()
            optimizer.step()
    assert_same_weights(model, reference, 1e-12)
    with torch.no_grad():
        model(torch.ones(3).double())
        close(model[0].hidden[0].clone(), reference[0].weight[0])


@pytest.mark.ranks(2)
def test_no_edit_of_a_temporary_copy_is_lost():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    sp.from_torch(model, shard="dp")
    with pytest.raises(RuntimeError, match="was changed inside"), sp.torch.gathered(model):
        model[0].weight.data = model[0].weight.data * 0.5
    with pytest.raises(TypeError, match="cannot be copied"), sp.torch.gathered(model):
        copy.deepcopy(model)

    def decay(module, _):
        np.from_dlpack(module.weight.detach())[:] *= 0.9

    model[0].register_forward_pre_hook(decay)
    with pytest.raises(RuntimeError, match=r"'0\.weight' was changed in place"):
        model(torch.ones(4))
