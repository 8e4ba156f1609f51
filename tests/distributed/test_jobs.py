"""Whole jobs on our back end: beside Gloo, under accelerate, and when they fail."""

import jobs
import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.launches

BESIDE_GLOO = """
import itertools, warnings
import torch, torch.distributed as dist
from shardparam.torch.distributed import backend

warnings.simplefilter("ignore")
rank, size = sp.world().rank, sp.world().size
dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=size)
try:
    sp.torch.init_process_group()
except RuntimeError as error:
    assert "already runs on 'gloo'" in str(error)
else:
    sys.exit("two back ends are up")
backend.register()
ours, root = dist.new_group(backend="shardparam"), size - 1
REDUCING = {
    "all_reduce": lambda x, out, **how: (dist.all_reduce(x, **how), x),
    "all_reduce_coalesced": lambda x, out, **how: (dist.all_reduce_coalesced(list(x), **how), x),
    "reduce": lambda x, out, **how: (dist.reduce(x, root, **how), x if rank == root else out),
    "reduce_scatter": lambda x, out, **how: (dist.reduce_scatter(out[0], list(x), **how), out),
    "reduce_scatter_single": lambda x, out, **how: (dist.reduce_scatter_single(out[:1], x, **how), out),
}
MOVING = {
    "broadcast": lambda x, out, **how: (dist.broadcast(x, root, **how), x),
    "all_gather": lambda x, out, **how: (dist.all_gather(list(out), x[0], **how), out),
    "all_gather_single": lambda x, out, **how: (dist.all_gather_single(out, x[:1], **how), out),
    "gather": lambda x, out, **how: (dist.gather(x[0], list(out) * (rank == root), root, **how), out),
    "scatter": lambda x, out, **how: (dist.scatter(out[0], list(x) * (rank == root), root, **how), out),
    "all_to_all": lambda x, out, **how: (dist.all_to_all(list(out), list(x), **how), out),
    "all_to_all_single": lambda x, out, **how: (dist.all_to_all_single(out, x, **how), out),
}
OPS = [{"op": getattr(dist.ReduceOp, name)} for name in "SUM AVG PRODUCT MIN MAX BAND BOR BXOR".split()]
DTYPES = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()
calls = [*itertools.product(REDUCING.items(), OPS), *itertools.product(MOVING.items(), [{}])]
compared = 0
for ((name, call), how), dtype, width in itertools.product(calls, DTYPES, (5, 6001)):
    dtype = getattr(torch, dtype)
    # Two ranks round alike. More add in another order, so their floats are small integers.
    drawn = torch.tensor(np.random.default_rng(rank).uniform(-1, 1, (size, width)))
    drawn = (drawn * 4).round() if dtype.is_floating_point and size > 2 else drawn * 100
    x = drawn > 0 if dtype == torch.bool else drawn.to(dtype) if dtype.is_floating_point else drawn.long().to(dtype)
    x = x + 1j * x.flip(1) if dtype.is_complex else x
    try:
        expected = call(x.clone(), torch.zeros_like(x), **how)[1]
    except (RuntimeError, ValueError):  # Gloo does not have it
        continue
    found = call(x.clone(), torch.zeros_like(x), group=ours, **how)[1]
    if dtype == torch.bool:  # Gloo's sums leave bytes above 1
        expected = expected.view(torch.uint8) != 0
    tolerance = 2 * torch.finfo(dtype).eps if how.get("op") == dist.ReduceOp.AVG and size > 2 else 0
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, msg=lambda text: f"{name} {how} {dtype} {text}")
    compared += 1
if rank == 0:
    print(compared)
"""

ACCELERATE = """
import torch
from accelerate import Accelerator

sp.torch.init_process_group()
accelerator = Accelerator(cpu=True)


def train(prepare, backward, batch_size):
    torch.manual_seed(0)
    model, data = torch.nn.Linear(3, 2), torch.randn(24, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    trained, optimizer, loader = prepare(model, optimizer, torch.utils.data.DataLoader(data, batch_size))
    for x in loader:
        optimizer.zero_grad()
        backward(trained(x).square().mean())
        optimizer.step()
    return model, data, loader


model, data, loader = train(accelerator.prepare, accelerator.backward, 4)
torch.testing.assert_close(model.state_dict(), train(lambda *same: same, torch.Tensor.backward, 8)[0].state_dict())
assert torch.equal(torch.cat([accelerator.gather_for_metrics(x) for x in loader]), data)
accelerator.wait_for_everyone()
accelerator.print(accelerator.num_processes, torch.distributed.get_backend())
accelerator.end_training()
"""


@pytest.mark.parametrize("ranks", [2, 3])
def test_results_are_gloos(ranks, tmp_path):
    command = jobs.launch("run", ranks, jobs.script(tmp_path, BESIDE_GLOO), tmp_path / "store")
    assert int(jobs.passes(command, env={"GLOO_SOCKET_IFNAME": "lo"})) > 700


def test_an_accelerate_script(tmp_path):
    pytest.importorskip("accelerate")
    assert jobs.passes(jobs.launch("mpirun", 2, jobs.script(tmp_path, ACCELERATE))) == "2 shardparam\n"


@pytest.mark.parametrize(("how", "backend"), [("run", "shardparam"), ("simulate", "shardparam"), ("run", "gloo")])
def test_an_exception_is_shown_and_ends_the_job(how, backend, tmp_path):
    text = """
    import torch.distributed as dist
    if sys.argv[1] == "gloo":
        dist.init_process_group("gloo", "file://" + sys.argv[2], rank=sp.world().rank, world_size=2)
    else:
        sp.torch.init_process_group()
    if dist.get_rank():
        raise KeyError("the first cause")
    sp.world().barrier()
    """
    command = jobs.launch(how, 2, jobs.script(tmp_path, text), backend, tmp_path / "store")
    outcome = jobs.run(command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert outcome.status != 0 and outcome.err.count("KeyError: 'the first cause'") == 1
