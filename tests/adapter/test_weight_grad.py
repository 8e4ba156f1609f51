"""After `backward`, `weight.grad` is the mean over the replicas."""

import copy
import gc
import math
import pickle
import weakref

import jobs
import pytest
from expect import bytes_sent, close
from torch_models import PLANS, assert_same_weights, batch_for, build, loss_of, torch

import shardparam as sp

clip_norm, clip_value = torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_
SPLITS = ["replicated", "sharded", "hybrid", "tensor-parallel"]


class Pair:
    """A split model on six ranks or two, and its twin in one process."""

    def __init__(self, split="replicated"):
        mesh = sp.Mesh(x=-1, y=2)
        options = {
            "replicated": {},
            "sharded": {"shard": "dp"},
            "hybrid": {"mesh": mesh, "shard": "x"},
            "tensor-parallel": {"mesh": mesh, "tensor_parallel": "y", "plan": PLANS["plain"]},
        }[split]
        self.replicas = mesh["x"] if split == "tensor-parallel" else sp.world()
        self.model, self.twin = build("plain"), build("plain")
        self.params = sp.from_torch(self.model, **options)
        self.optimizer, self._twins_optimizer = (
            sp.optim.SGD(self.params, 0.5),
            torch.optim.SGD(self.twin.parameters(), 0.5),
        )

    def backward(self, seed=0):
        batch = torch.cat([batch_for("plain", seed), batch_for("plain", seed + 50)])[:6]
        loss_of(self.model, batch[self.replicas.rank :: self.replicas.size]).backward()
        loss_of(self.twin, batch).backward()

    def both(self, action):
        return action(self.model), action(self.twin)

    def step(self):
        self.optimizer.step()
        self._twins_optimizer.step()
        self._twins_optimizer.zero_grad()
        assert_same_weights(self.model, self.twin, 1e-12)


def grads(model):
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


@pytest.mark.ranks(2, 6)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("order", [2, 1, 3.5, math.inf])
def test_norms_and_edits_are_those_of_one_process(split, order):
    pair = Pair(split)
    pair.backward()
    close(*pair.both(lambda model: [grad.norm(order).item() for grad in grads(model)]))
    pair.both(lambda model: [grad.div_(-3) for grad in grads(model)])
    pair.both(lambda model: clip_value(model.parameters(), 0.002))
    close(*pair.both(lambda model: clip_norm(model.parameters(), 0.001, order)))
    pair.backward(1)
    pair.both(lambda model: model.blocks[0][2].weight.grad.zero_())
    close(*pair.both(lambda model: torch.nn.utils.get_total_norm(grads(model), order, foreach=None)))
    pair.step()


@pytest.mark.ranks(2)
def test_a_clip_sends_only_norms():
    model = torch.nn.Linear(300, 300)
    optimizer, sent = sp.optim.SGD(sp.from_torch(model), 0.1), []
    for order in None, 2, math.inf:
        model(torch.ones(300)).sum().backward()
        before = bytes_sent()
        if order:
            clip_norm(model.parameters(), 0.1, order)
        optimizer.step()
        sent.append(bytes_sent() - before)
    assert sent == [4 * 300 * 301] * 3


@pytest.mark.ranks(2, 6)
def test_any_other_use_sees_the_whole_mean():
    pair = Pair()
    pair.backward()
    for use in (torch.clone, lambda g: g.numpy(), lambda g: g.tolist(), copy.deepcopy, lambda g: torch.stack([g, -g])):
        close(*pair.both(lambda model, use=use: use(model.table.weight.grad)))
    assert repr(pair.model.gain.grad) == repr(pair.twin.gain.grad)
    for model in pair.model, pair.twin:
        model.table.weight.grad[0] = 1
        model.head.bias.grad += 0.5
        model.gain.grad = model.gain.grad * 2
        model.blocks[0][0].bias.grad.data = torch.ones(11).double()
        model.blocks[2][0].bias.grad = torch.ones(11).double()  # no rank has used this weight
    close(*pair.both(lambda model: clip_norm(model.parameters(), 0.1)))
    pair.step()


@pytest.mark.ranks(2, 6)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("clips", [False, True])
def test_a_rank_that_reads_alone_is_served(split, clips):
    pair = Pair(split)
    pair.backward()
    if sp.world().rank == 1:
        close(*pair.both(lambda model: model.table.weight.grad.norm(1)))
        close(*pair.both(lambda model: model.gain.grad.item()))
    if clips:
        pair.both(lambda model: clip_norm(model.parameters(), 0.01))
        pair.backward(1)
    pair.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", ["barrier", "next batch"])
def test_a_lone_read_that_nobody_can_serve_raises_everywhere(others):
    pair = Pair()
    pair.backward()
    with pytest.raises(sp.CollectiveError, match=r"weight\.grad"):
        if sp.world().rank == 0:
            assert pair.model.gain.grad is not None
        elif others == "barrier":
            sp.world().barrier()
        else:
            pair.optimizer.zero_grad()
            pair.backward()
            pair.optimizer.step()


@pytest.mark.ranks(2)
def test_reads_inside_backward_and_through_the_parameters_are_this_ranks_own():
    model, rank, seen = torch.nn.Linear(1, 1, bias=False), sp.world().rank, []
    params = sp.from_torch(model)
    if rank:
        model.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.item()))
    model(torch.tensor([1.0 + 2 * rank])).backward()
    if rank:
        assert seen == [3] == [params["weight"].grad.item()]
    assert model.weight.grad.item() == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda grad, rank: grad.mul_(1 + rank), r"'gain' got mul_\(1.0\) on rank 0, but mul_\(2.0\) on rank 1"),
        (lambda grad, rank: rank and grad.clamp_(max=1), "no edit on rank 0"),
        (lambda grad, rank: grad.add_(rank), "'gain' differs between ranks 0 and 1"),
    ],
)
def test_edits_that_differ_between_replicas_raise(edit, message):
    pair = Pair()
    pair.backward()
    edit(pair.model.gain.grad, sp.world().rank)
    with pytest.raises(sp.CollectiveError, match=message):
        pair.optimizer.step()
    assert_same_weights(pair.model, pair.twin, 0)


@pytest.mark.ranks(2)
def test_what_a_read_rules_out_raises():
    pair = Pair()
    pair.backward()
    kept, copied = pair.model.gain.grad, pair.model.table.weight.grad
    with pytest.raises(ValueError, match=r"reading weight\.grad.*accumulate"):
        pair.optimizer.step(weight=1 + sp.world().rank)
    expected = copied.clone()
    pair.optimizer.step(weight=3)
    assert copied.equal(expected)
    with pytest.raises(RuntimeError, match=r"'gain'.*clone"):
        kept.item()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradients_graph_is_not_lost_in_silence():
    model = torch.nn.Linear(2, 1)
    sp.from_torch(model)
    model(torch.ones(2)).square().backward(create_graph=True)
    with pytest.raises(RuntimeError, match=r"autograd\.grad"):
        model.weight.grad.square()
    assert model.weight.grad.detach().norm() > 0


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fused", [False, True])
def test_pytorchs_own_optimizer_trains_a_replicated_module(fused):
    rank, twin = sp.world().rank, build("plain")
    model = copy.deepcopy(twin)
    model.gain.data += rank
    sp.from_torch(model)
    optimizers = [torch.optim.AdamW(module.parameters(), 0.01, fused=fused) for module in (model, twin)]
    for step in range(3):
        batch = batch_for("plain", step)[:3]
        for module, optimizer, rows in zip((model, twin), optimizers, (batch[rank::3], batch)):
            optimizer.zero_grad(set_to_none=step != 1)
            loss_of(module, rows).backward()
            if rank == 0:
                assert module.gain.grad.item()
            clip_norm(module.parameters(), 0.01)
            optimizer.step()
    assert_same_weights(model, twin, 1e-9)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [None, "dp"])
def test_a_sparse_gradient_is_clipped_by_its_whole_norm(shard):
    model, rank = torch.nn.Embedding(5, 1, sparse=True), sp.world().rank
    torch.nn.init.zeros_(model.weight)
    optimizer = sp.optim.SGD(sp.from_torch(model, shard=shard), 1.0)
    ((6 + 2 * rank) * model(torch.tensor([4 * rank]))).sum().backward()
    assert model.weight.grad.is_sparse == (not shard)
    assert clip_norm(model.parameters(), 1.0) == 5
    optimizer.step()
    close(optimizer.params[0].gather().ravel(), [-0.6, 0, 0, 0, -0.8], 1e-6)


@pytest.mark.ranks(2)
def test_buffers_follow_at_a_read_and_a_retained_graph_can_still_run():
    model = torch.nn.BatchNorm1d(1)
    sp.from_torch(model)
    loss = model(torch.tensor([[1.0], [3.0]]) + 10 * sp.world().rank).square().sum()
    loss.backward(retain_graph=True)
    first = model.weight.grad.item()
    loss.backward()
    close([model.running_mean.item(), model.weight.grad.item()], [0.2, 2 * first], 1e-6)


@pytest.mark.ranks(2)
def test_a_copy_of_a_replicated_module_is_an_ordinary_one():
    model = torch.nn.Linear(1, 1)
    sp.from_torch(model)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        other(torch.tensor([1.0 + sp.world().rank])).backward()
        assert type(other.weight) is torch.nn.Parameter and other.weight.grad.item() == 1 + sp.world().rank
    assert repr(model.weight) == repr(other.weight)


@pytest.mark.ranks(2)
def test_a_second_from_torch_shares_the_gradients_of_the_first(shared_tmp_path):
    pair = Pair()
    for seed in range(2):
        sp.save(shared_tmp_path / "c", sp.from_torch(pair.model))
        pair.backward(seed)
        pair.both(lambda model: clip_norm(model.parameters(), 0.01))
        pair.step()


@pytest.mark.ranks(2)
def test_a_forward_that_edits_a_few_rows_on_one_rank_is_found():
    model = torch.nn.Embedding(5000, 4, max_norm=3.0)
    torch.nn.init.constant_(model.weight, 1.0)
    optimizer = sp.optim.SGD(sp.from_torch(model), 10.0)
    model(torch.tensor([1234, 777])).sum().backward()
    optimizer.step()
    model(torch.tensor([[1234], [777]][sp.world().rank])).sum().backward()
    with pytest.raises(sp.CollectiveError, match="replicas of 'weight' differ"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", SPLITS)
def test_a_dropped_module_is_freed(split):
    pair = Pair(split)
    pair.backward()
    clip_norm(pair.model.parameters(), 1.0)
    pair.optimizer.step()
    references = [weakref.ref(pair.model), *map(weakref.ref, pair.model.parameters())]
    del pair
    gc.collect(), gc.collect()
    assert not any(reference() is not None for reference in references)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_ddp_first", [False, True])
def test_a_module_in_both_ddp_and_from_torch_is_refused(is_ddp_first):
    sp.torch.init_process_group()
    model, wrappers = torch.nn.Linear(2, 2), [sp.from_torch, torch.nn.parallel.DistributedDataParallel]
    kept = wrappers[is_ddp_first](model)
    with pytest.raises(ValueError, match="both DistributedDataParallel and"):
        wrappers[not is_ddp_first](model)
    del kept
    torch.distributed.destroy_process_group()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("clears", ["a new optimizer", "the module"])
def test_an_abandoned_loop_does_not_leave_later_gradients_unreduced(clears):
    pair = Pair()
    for _ in pair.optimizer.accumulate([0, 1]):
        break
    if clears == "the module":
        pair.model.zero_grad()
        pair.backward()
        with pytest.raises(RuntimeError, match="has not run to its end"):
            clip_norm(pair.model.parameters(), 0.01)
        return
    pair.optimizer = sp.optim.SGD(pair.params, 0.5)
    pair.optimizer.zero_grad()
    pair.backward()
    close(*pair.both(lambda model: clip_norm(model.parameters(), 0.01)))
    pair.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kept", ["a view of the mean", "a flat buffer"])
def test_a_view_that_cannot_follow_the_mean_is_refused(kept):
    model = torch.nn.Linear(2, 1, bias=False)
    sp.from_torch(model)
    if kept == "a flat buffer":
        flat = torch.zeros(2)
        model.weight.grad = flat.view(1, 2)
    else:
        model(torch.ones(2)).backward()
        flat = model.weight.grad.view(-1)
    model(torch.ones(2)).backward()
    with pytest.raises(RuntimeError, match="keeps a view of the gradient of 'weight'"):
        clip_norm(model.parameters(), 1.0)
    assert flat.shape == (2,)  # the view has been kept all along


@pytest.mark.ranks(2)
def test_one_rank_may_read_between_two_clips():
    model = torch.nn.Linear(4, 4)
    sp.from_torch(model)
    model(torch.ones(2, 4)).sum().backward()
    clip_norm(model.parameters(), 1.0)
    if sp.world().rank == 0:
        model.bias.grad.clone()
    clip_norm(model.parameters(), 0.05)
    sp.world().barrier()
    assert float(clip_norm(model.parameters(), 1.0)) == pytest.approx(0.05, rel=1e-4)


@pytest.mark.ranks(2)
def test_a_step_inside_backward_is_refused():
    model = torch.nn.Linear(2, 1, bias=False)
    sp.from_torch(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    with pytest.raises(RuntimeError, match="'weight' was updated inside backward"):
        model(torch.ones(2)).backward()


@pytest.mark.ranks(2)
def test_a_lone_read_between_two_backward_passes_raises():
    pair = Pair()
    with pytest.raises(sp.CollectiveError, match=r"may read weight\.grad alone only"):
        pair.backward()
        if sp.world().rank == 0:
            pair.model.gain.grad.norm()
        pair.backward()
        pair.model.gain.grad.norm()
        pair.optimizer.step()


@pytest.mark.launches
def test_compiled_code_sees_the_mean(tmp_path):
    program = """
        import torch
        model = torch.nn.Linear(1, 1, bias=False)
        sp.from_torch(model)
        for _ in range(2):
            torch.compile(model, backend="eager", fullgraph=True)(torch.tensor([1.0 + sp.world().rank])).backward()
        assert torch.compile(lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), backend="eager")() == 3
        assert abs(model.weight.grad.item() - 1) < 1e-5
    """
    jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, program)))
