"""PyTorch's own parallel training on our back end, against one process."""

import copy

import pytest

import shardparam as sp

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn

# Simulated ranks share modules, and cannot switch during an import.
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed import pipelining  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks  # noqa: E402
from torch.distributed.checkpoint import state_dict as states  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.optim import ZeroRedundancyOptimizer  # noqa: E402
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, parallel  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

close = torch.testing.assert_close


def start():
    sp.torch.init_process_group()
    return dist.get_rank(), dist.get_world_size()


def network(seed=0):
    """Sizes that no rank count divides, with weights on either side of what rides on the call check."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 67), nn.Tanh(), nn.Linear(67, 53), nn.Tanh(), nn.Linear(53, 5)).double()


def batch(step):
    return torch.randn(12, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def train(model, optimizer, steps, rank=0, size=1):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step).chunk(size)[rank]).square().mean().backward()
        optimizer.step()


def trained_alone(steps):
    model = network()
    train(model, torch.optim.AdamW(model.parameters(), 0.01), range(steps))
    return model.state_dict()


def whole_state(model):
    return states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))


@pytest.mark.parametrize(
    "options",
    [{}, {"static_graph": True, "gradient_as_bucket_view": True}, {"find_unused_parameters": True}, "hook", "zero"],
    ids=["plain", "static", "unused", "hook", "zero"],
)
@pytest.mark.ranks(2, 3, ranks_per_host=1)
def test_ddp(options):
    rank, size = start()
    model = network(seed=rank)
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.01, **(options if isinstance(options, dict) else {}))
    if options == "hook":
        ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    if options == "zero":
        optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(ddp.parameters(), 0.01)
    train(ddp, optimizer, range(3), rank, size)
    close(model.state_dict(), trained_alone(3))


@pytest.mark.ranks(2, 3)
def test_ddp_with_sparse_gradients_and_uneven_inputs():
    rank, size = start()
    ddp = DistributedDataParallel(nn.Embedding(5, 2, sparse=True))
    ddp(torch.tensor([rank, 4])).sum().backward()
    close(ddp.module.weight.grad.to_dense()[:, 0], torch.tensor([1 / size] * size + [0] * (4 - size) + [1]))
    ddp = DistributedDataParallel(model := network(), find_unused_parameters=True)
    with ddp.join():
        train(ddp, torch.optim.SGD(ddp.parameters(), 0.1), range(rank + 1))
    dist.all_gather_object(everyones := [None] * size, model.state_dict())
    close(everyones, [everyones[-1]] * size)


@pytest.mark.ranks(2, 3)
def test_ddp_raises_when_the_ranks_models_differ():
    rank, _ = start()
    ddp = DistributedDataParallel(nn.Linear(3, 3 + rank), init_sync=False)
    with pytest.raises(sp.CollectiveError, match=r"all_reduce\(float32 \(12,\).*\(16,\)"):
        ddp(torch.ones(3)).sum().backward()


def sharded(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


@pytest.mark.filterwarnings("ignore:.*view tensor")
@pytest.mark.parametrize("is_async", [False, True], ids=["save", "async_save"])
@pytest.mark.ranks(2, 6, ranks_per_host=1)
def test_fsdp_resumes_from_a_checkpoint_under_another_mesh(is_async, shared_tmp_path):
    rank, size = start()
    model, optimizer = sharded(network(), dist.init_device_mesh("cpu", (size,)))
    for step in range(2):
        train(model, optimizer, [step], rank, size)
        state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer)))
        if is_async:
            saving = dcp.async_save(state, checkpoint_id=shared_tmp_path / str(step))
            for _ in range(5):
                whole_state(model)  # collectives on the same group, while the save makes its own
            saving.result()
        else:
            dcp.save(state, checkpoint_id=shared_tmp_path / str(step))
    mesh = dist.init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicas", "shards"))
    model, optimizer = sharded(network(seed=1), mesh)
    state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=shared_tmp_path / "1")
    states.set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(model, optimizer, range(2, 4), rank, size)
    close(whole_state(model), trained_alone(4))


@pytest.mark.ranks(2, 3)
def test_fsdp_loads_what_only_rank_0_holds():
    rank, size = start()
    model, _ = sharded(network(seed=1), dist.init_device_mesh("cpu", (size,)))
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, {} if rank else network().state_dict(), options=options)
    close(whole_state(model), network().state_dict())


@pytest.mark.ranks(2, 6)
def test_dtensor_moves_between_all_placements():
    _, size = start()
    mesh, whole = dist.init_device_mesh("cpu", (2, size // 2)), torch.arange(77.0).view(7, 11)
    choices = [[Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Replicate()]]
    for before in choices:
        for after in choices:
            moved = distribute_tensor(whole, mesh, before).redistribute(mesh, after)
            close(moved.to_local(), distribute_tensor(whole, mesh, after, src_data_rank=None).to_local())
            close(moved.full_tensor(), whole)
    product = distribute_tensor(whole, mesh, choices[1]) @ distribute_tensor(whole.T, mesh, [Shard(0), Shard(0)])
    assert product.placements[0] == Partial()
    close(product.redistribute(mesh, choices[0]).full_tensor(), whole @ whole.T)


@pytest.mark.ranks(2, 3)
def test_tensor_parallelism():
    _, size = start()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5)).double()
    alone, plan = copy.deepcopy(model), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, dist.init_device_mesh("cpu", (size,)), plan)
    for each in (model, alone):
        train(each, torch.optim.SGD(each.parameters(), 0.1), range(2))
    close(whole_state(model), alone.state_dict())


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"])
@pytest.mark.ranks(2, 3)
def test_pipelining(schedule):
    rank, size = start()
    is_looped = "Interleaved" in schedule
    count = size * (1 + is_looped)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(count))).double()
    alone = copy.deepcopy(model)
    stages = [pipelining.PipelineStage(model[k], k, count, torch.device("cpu")) for k in range(rank, count, size)]
    runner = getattr(pipelining, schedule)(stages if is_looped else stages[0], 6, loss_fn=nn.MSELoss())
    for step in range(2):
        runner.step(*[batch(step)] * (rank == 0), target=batch(9) if rank == size - 1 else None)
        nn.MSELoss()(alone(batch(step)), batch(9)).backward()
        for ours, expected in zip(model[rank::size].parameters(), alone[rank::size].parameters()):
            close(ours.grad, expected.grad)
        model.zero_grad()
        alone.zero_grad()


@pytest.mark.ranks(2, 3)
def test_a_sampler_and_metrics_beside_our_own_training():
    rank, size = start()
    model, data = network(), torch.cat([batch(step) for step in range(3)])
    optimizer = sp.optim.AdamW(sp.from_torch(model, shard="dp"), 0.01)
    sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    assert list(sampler)[:2] == [rank, rank + size]
    for x in torch.utils.data.DataLoader(data, 12 // size, sampler=sampler):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        expected = sp.world().all_reduce(loss.item())
        dist.all_reduce(loss.detach())
        assert loss.item() == expected
    with sp.torch.gathered(model):
        close(model.state_dict(), trained_alone(3))


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.ranks(2, ranks_per_host=1)
def test_calls_inside_a_compiled_function():
    rank, _ = start()

    def work(x):
        total = x * 2
        dist.all_reduce(total, async_op=True).wait()
        dist.barrier()
        dist.send(x + 1, 1 - rank)
        dist.recv(theirs := torch.empty_like(x), 1 - rank)
        return total + theirs

    def record(graph, _):
        traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    traced = []
    found = torch.compile(work, backend=record)(torch.full((5000,), float(rank)))
    close(found, torch.full((5000,), 2.0 + (1 - rank) + 1))
    assert not any(sp.__path__[0] in lines for lines in traced)
