"""Mistakes in calls of torch.distributed raise, on every rank that they concern."""

import datetime
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardparam as sp
from shardparam.runtime import watch

torch = pytest.importorskip("torch")
dist, ones = torch.distributed, torch.ones
Op = dist.ReduceOp

# Each takes whether this is the odd rank out, and the number of ranks.
MISMATCHES = {
    "dist.all_reduce.*dist.broadcast": lambda odd, n: dist.broadcast(ones(2), 0) if odd else dist.all_reduce(ones(2)),
    r"\(2, 3\).*\(3, 2\)": lambda odd, n: dist.all_reduce(ones((3, 2) if odd else (2, 3))),
    r"\(9000,\).*\(9001,\)": lambda odd, n: dist.all_reduce(ones(9000 + odd), async_op=True),
    "float32.*int32": lambda odd, n: dist.broadcast(ones(2, dtype=torch.int32 if odd else None), 0),
    "op='sum'.*op='max'": lambda odd, n: dist.all_reduce(ones(2), Op.MAX if odd else Op.SUM),
    "src=0.*src=1": lambda odd, n: dist.broadcast(ones(2), int(odd)),
    "dst=0.*dst=1": lambda odd, n: dist.reduce(ones(2), int(odd)),
    r"dist.barrier\(\).*all_reduce": lambda odd, n: sp.world().all_reduce(1) if odd else dist.barrier(),
    r"gather\(float32 \(2,\).*\(3,\)": lambda odd, n: dist.all_gather(list(ones(n, 2 + odd)), ones(2 + odd)),
    r"cannot put float32 \(3,\) into": lambda odd, n: dist.all_gather(list(ones(n, 2)), ones(2 + odd)),
    "sends 1 float32 values to rank ., which expects 2": lambda odd, n: dist.all_to_all_single(
        ones(n * (1 + odd)), ones(n)
    ),
    "count=1.*count=2": lambda odd, n: dist.all_reduce_coalesced(list(ones(1 + odd, 2))),
    "in group 1": lambda odd, n: dist.barrier([dist.new_group(), None][odd]),
}
REFUSED = {
    "'mean' of int64": lambda: dist.all_reduce(ones(2, dtype=torch.int64), Op.AVG),
    "'xor' of float32": lambda: dist.all_reduce(ones(2), Op.BXOR),
    "'sum' of float8_e5m2": lambda: dist.all_reduce(ones(2, dtype=torch.float8_e5m2)),
    "PREMUL_SUM": lambda: dist.all_reduce(ones(2), dist._make_nccl_premul_sum(2.0)),
    "on meta": lambda: dist.broadcast(ones(2, device="meta"), 0),
    "sparse_coo": lambda: dist.broadcast(ones(2).to_sparse(), 0),
    "sparse tensors": lambda: dist.all_reduce(ones(2).to_sparse(), Op.MAX),
    "recv needs a src": lambda: dist.recv(ones(2)),
    "have no store": lambda: dist.distributed_c10d._get_default_store().get("key"),
    "split_group": lambda: dist.group.WORLD.split_group([0]),
    "not a DTensor": lambda: dist.all_reduce(dist.tensor.ones(2, device_mesh=dist.init_device_mesh("cpu", (3,)))),
}
WRONG = {
    "for each of its 2 ranks, not 3": lambda: dist.all_gather(list(ones(3, 2)), ones(2)),
    r"\(5,\) does not hold one float32 \(2,\)": lambda: dist.all_gather_single(ones(5), ones(2)),
    r"cannot cut shape \(3,\)": lambda: dist.all_to_all_single(ones(3), ones(3)),
    "2 is not a rank": lambda: dist.broadcast(ones(2), 2),
    "has been freed": lambda: (x := ones(2), x.untyped_storage().resize_(0), dist.all_reduce(x)),
}


def assert_in_step():
    dist.all_reduce(x := ones(()))
    assert x == sp.world().size


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.ranks(2, 3)
def test_ranks_that_differ_all_raise_and_stay_in_step():
    sp.torch.init_process_group()
    world = sp.world()
    for message, call in MISMATCHES.items():
        with pytest.raises(sp.CollectiveError, match=message):
            call(world.rank == world.size - 1, world.size)
        assert_in_step()


@pytest.mark.parametrize(("error", "calls", "size"), [(NotImplementedError, REFUSED, 3), (ValueError, WRONG, 2)])
def test_what_cannot_be_done_is_named(error, calls, size):
    import torch.distributed.tensor  # noqa: F401

    def rank():
        sp.torch.init_process_group()
        for message, call in calls.items():
            with pytest.raises(error, match=message):
                call()
            assert_in_step()

    sp.simulate(rank, ranks=size)


@pytest.mark.ranks(2)
def test_a_message_that_does_not_fit_is_refused():
    sp.torch.init_process_group()
    for wrong in (ones(3, 2), ones(5), ones(2, 3, dtype=torch.int32)):
        dist.send(ones(2, 3), 1 - dist.get_rank())
        with pytest.raises(sp.CollectiveError, match=r"recv expects .* has sent float32 \(2, 3\)"):
            dist.recv(wrong, 1 - dist.get_rank())


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ((dist.barrier, int), "has finished"),
        ((lambda: dist.recv(ones(1), 1), lambda: dist.recv(ones(1), 0)), "cycle"),
        ((lambda: dist.recv(ones(1), 1, tag=1), lambda: dist.send(ones(1), 0, tag=2)), "has finished"),
        ((lambda: in_thread(dist.barrier), dist.barrier), "cycle|has finished|from the thread"),
        ((lambda: in_thread(dist.barrier), int), "has finished"),
    ],
    ids=["exit", "cycle", "tag", "thread and main", "thread and exit"],
)
@pytest.mark.ranks(2)
def test_a_wait_that_cannot_end_raises(calls, message):
    sp.torch.init_process_group()
    call = calls[dist.get_rank()]
    if dist.get_rank() and ("cycle" not in message):
        call()
    else:
        with pytest.raises(sp.CollectiveError, match=message):
            call()


@pytest.mark.ranks(2, 3)
def test_a_second_thread_calls_beside_the_main_one():
    sp.torch.init_process_group()
    world, totals = sp.world(), []
    is_simulated = not isinstance(world.transport, watch.WatchedTransport)

    def count():
        for k in range(20):
            dist.all_reduce(x := torch.full((3000,), k))
            totals.append(x[0].item())

    for _ in range(2):
        thread = threading.Thread(target=count)
        thread.start()
        if is_simulated or world.rank == 0:  # so the others' threads must get on while their main threads wait
            thread.join()
        for _ in range(20):
            assert_in_step()
        thread.join()
    assert totals == [k * world.size for k in range(20)] * 2


@pytest.mark.ranks(2, 3)
def test_a_monitored_barrier_names_a_rank_that_is_late():
    sp.torch.init_process_group()
    world = sp.world()
    dist.monitored_barrier(timeout=datetime.timedelta(seconds=60))
    if not isinstance(world.transport, watch.WatchedTransport):  # where a rank has no turn, it cannot be late
        return
    if world.rank == world.size - 1:
        assert watch.serve_until(lambda: world.transport.failure, 60)
    else:
        with pytest.raises(sp.CollectiveError, match=f"for rank {world.size - 1}, past its timeout"):
            dist.monitored_barrier(timeout=0.1 if world.rank == 0 else 60.0)
