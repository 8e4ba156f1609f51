"""`sp.torch.backward`, and the loops that must point to it."""

import math

import pytest
from expect import close
from torch_models import assert_same_weights, batch_for, build, loss_of, torch

import shardparam as sp


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("name", "shard"), [("plain", None), ("plain", "dp")])
@pytest.mark.parametrize("optimizer", ["ours", "taken over"])
def test_unequally_many_micro_batches_give_the_step_of_one_process(name, shard, optimizer):
    model, twin, batch = build(name), build(name), batch_for(name, 0)
    params, theirs = sp.from_torch(model, shard=shard), torch.optim.SGD(twin.parameters(), 0.5)
    ours = (
        sp.optim.SGD(params, 0.5)
        if optimizer == "ours"
        else sp.torch.shard_optimizer(torch.optim.SGD(model.parameters(), 0.5))
    )
    mine = [[batch[:1], batch[:0], batch[1:3]], [batch[3:4]], [batch[4:]]][sp.world().rank]
    loss = sp.torch.backward(ours, lambda rows: loss_of(model, rows), iter(mine), weight=len)
    (expected := loss_of(twin, batch)).backward()
    close(loss, expected.item())
    close(*(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.01) for module in (model, twin)))
    ours.step(), theirs.step()
    assert_same_weights(model, twin, 1e-12)


@pytest.mark.ranks(2)
def test_padding_leaves_buffers_alone_and_stays_out_of_shared_statistics():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1, momentum=1.0), torch.nn.SyncBatchNorm(1, momentum=1.0))
    torch.nn.init.ones_(model[0].bias)
    optimizer = sp.optim.SGD(sp.from_torch(model), 0.0)
    batches = [torch.tensor([[1.0], [3.0]]), torch.arange(4.0)[:, None]][: 1 + sp.world().rank]
    sp.torch.backward(optimizer, lambda x: model(x).square().mean(), batches, weight=len)
    assert (model[0].num_batches_tracked, model[1].num_batches_tracked) == (len(batches), 2)
    close(model[1].running_var, [4 / 3], 1e-4)  # of rank 1's four samples alone


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [None, "dp"])
def test_a_rank_without_micro_batches(shard):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer, batches = sp.optim.SGD(sp.from_torch(model, shard=shard), 1.0), [torch.ones(1)] * sp.world().rank
    assert math.isnan(sp.torch.backward(optimizer, model, []))
    if shard:
        with pytest.raises(ValueError, match="rank 0 has no micro-batch"):
            sp.torch.backward(optimizer, model, batches)
    else:
        sp.torch.backward(optimizer, model, batches)
        assert model.weight.grad.item() == 1
        with pytest.raises(ValueError, match=r"weights of ranks \[0, 1\] differ"):
            optimizer.step(weight=len(batches))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loop", ["backward", "accumulate", "step"])
def test_unequal_weights_where_the_ranks_gradients_mix(loop):
    """A rank's loss is the mean of one column, whose rows come from both ranks."""
    world, model, rows = sp.world(), torch.nn.Linear(1, 1, bias=False), torch.tensor([[1.0, 2.0], [30.0, 40.0]])
    torch.nn.init.zeros_(model.weight)
    optimizer, weights = sp.optim.SGD(sp.from_torch(model), 1.0), [[1], [1, 2]][world.rank]

    def column_loss(_):
        return sp.torch.all_to_all(model(rows[world.rank][:, None]), world, 0, 1).mean()

    if loop == "backward":
        sp.torch.backward(optimizer, column_loss, weights, weight=float)
        optimizer.step()
        close(model.weight.item(), -(15.5 + 3 * 21) / 4)
        return
    for count in optimizer.accumulate([sum(weights)], weight=float) if loop == "accumulate" else [0]:
        column_loss(count).backward()
    with pytest.raises(ValueError, match=r"all_to_all has mixed.*sp\.torch\.backward"):
        optimizer.step(sum(weights) if loop == "step" else None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [None, "dp"])
def test_a_rank_whose_only_batch_has_a_loss_of_nan_and_no_weight_is_ignored(shard):
    model, mask = torch.nn.Linear(1, 1, bias=False), torch.tensor([1.0 - sp.world().rank])
    torch.nn.init.ones_(model.weight)
    optimizer = sp.optim.SGD(sp.from_torch(model, shard=shard), 1.0)
    loss = sp.torch.backward(optimizer, lambda mask: (3 * model(mask)).sum() / mask.sum(), [mask], weight=torch.sum)
    optimizer.step()
    assert (loss, optimizer.params[0].gather().item()) == (3, -2)


@pytest.mark.ranks(2)
def test_a_skipped_batch_leaves_the_next_step_free_to_weigh():
    model, rank = torch.nn.Linear(1, 1, bias=False), sp.world().rank
    torch.nn.init.zeros_(model.weight)
    optimizer = sp.optim.SGD(sp.from_torch(model), 1.0)
    sp.torch.backward(optimizer, model, [torch.ones(1)])
    optimizer.zero_grad()
    model(torch.tensor([4.0 * rank])).backward()
    optimizer.step(weight=1 + 2 * rank)
    assert model.weight.item() == -3
