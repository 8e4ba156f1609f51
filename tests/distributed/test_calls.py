"""Each call of torch.distributed on our back end, against arithmetic."""

import functools
import os
import warnings

import numpy as np
import pytest
from expect import noise, pairwise, same_bits

import shardparam as sp
from shardparam.runtime.watch import WatchedTransport

torch = pytest.importorskip("torch")
dist = torch.distributed
Op = dist.ReduceOp
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
ORDERED = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
BITWISE = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
SHAPES = [(), (0, 3), (7,), (5, 1, 11)]
# Two hosts, so that calls with async_op go to the background.
everywhere = pytest.mark.ranks(1, 2, 3, ranks_per_host=2)


def start():
    sp.torch.init_process_group()
    return dist.get_rank(), dist.get_world_size()


def values(seed, shape, dtype=torch.float32):
    """Small integers, whose sums and products are exact in any dtype."""
    drawn = torch.tensor(np.random.default_rng(seed).integers(-3, 4, shape))
    return (drawn + 1j * drawn.flip(()) if dtype.is_complex else drawn).to(dtype)


def strided(tensor):
    """The same values, with gaps between them and the dims in reverse order in memory."""
    room = torch.zeros((*tensor.shape[::-1], 2), dtype=tensor.dtype)
    return room[..., 1].permute(tuple(reversed(range(tensor.ndim)))).copy_(tensor)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(params=[False, True], ids=["waiting", "async"])
def run(request):
    def call(collective, *args, **options):
        if work := collective(*args, async_op=request.param, **options):
            work.wait()

    return call


@pytest.fixture(params=[torch.clone, strided], ids=["contiguous", "strided"])
def laid(request):
    return request.param


@everywhere
def test_every_reduction_of_every_dtype(chunking, run):
    rank, size = start()
    for dtype in FLOATS + INTEGERS:
        for op, combine in (ORDERED | (BITWISE if dtype in INTEGERS else {})).items():
            terms = [values(r, (size, 13), dtype) for r in range(size)]
            expected = functools.reduce(combine, terms)
            run(dist.all_reduce, whole := terms[rank].clone(), op)
            same(whole, expected)
            run(dist.reduce, whole := terms[rank].clone(), size - 1, op)
            same(whole, expected if rank == size - 1 else terms[rank])
            run(dist.reduce_scatter_single, row := torch.empty(1, 13, dtype=dtype), terms[rank], op)
            same(row[0], expected[rank])


@everywhere
def test_sums_and_means_of_any_shape_and_strides(chunking, run, laid):
    rank, size = start()
    for shape in SHAPES:
        for dtype in (torch.float64, torch.bfloat16, torch.complex64, torch.int32):
            terms = [values(r, shape, dtype) * size for r in range(size)]
            run(dist.all_reduce, total := laid(terms[rank]))
            same(total, sum(terms))
            if dtype != torch.int32:
                run(dist.all_reduce, mean := laid(terms[rank]), Op.AVG)
                same(mean, sum(terms) / size)
            stacked = values(rank, (size, *shape), dtype)
            run(dist.reduce_scatter_tensor, mine := laid(torch.empty(shape, dtype=dtype)), laid(stacked))
            same(mine, sum(values(r, (size, *shape), dtype) for r in range(size))[rank])


@pytest.mark.ranks(6, ranks_per_host=2)
def test_sums_follow_the_tree_and_a_nan_wins(chunking, run):
    rank, size = start()
    terms = [noise(r, 50, np.float32) for r in range(size)]
    run(dist.all_reduce, total := torch.tensor(terms[rank]))
    same_bits(total, pairwise(terms))
    for op in (Op.MIN, Op.MAX):
        run(dist.all_reduce, x := torch.ones(size).index_fill(0, torch.tensor(rank), torch.nan), op)
        assert x.isnan().all()


@everywhere
def test_calls_that_only_move_data(chunking, run, laid):
    rank, size = start()
    root = size // 2
    for shape in SHAPES:
        for dtype in (torch.bfloat16, torch.bool, torch.complex128, torch.int64):
            own = [values(r, shape, dtype) for r in range(size)]
            blank = functools.partial(torch.zeros, dtype=dtype)

            run(dist.broadcast, x := laid(own[rank]), root)
            same(x, own[root])
            run(dist.all_gather, places := [laid(blank(shape)) for _ in own], laid(own[rank]))
            same(places, own)
            run(dist.all_gather_into_tensor, joined := laid(blank((size, *shape))), laid(own[rank]))
            same(joined, torch.stack(own))
            places = [laid(blank(shape)) for _ in own]
            run(dist.gather, laid(own[rank]), places if rank == root else None, root)
            same(places, own if rank == root else [blank(shape)] * size)
            run(dist.gather_single, laid(own[rank]), joined := laid(blank((size, *shape))), root)
            same(joined, torch.stack(own) if rank == root else blank((size, *shape)))
            run(dist.scatter, x := laid(blank(shape)), list(map(laid, own)) if rank == root else None, root)
            same(x, own[rank])
            mail = [values(r, (size, *shape), dtype) for r in range(size)]
            run(dist.all_to_all_single, arrived := laid(blank((size, *shape))), laid(mail[rank]))
            same(arrived, torch.stack([sent[rank] for sent in mail]))


@everywhere
def test_pieces_of_unequal_sizes(chunking, run):
    rank, size = start()

    def parcel(sender, receiver):
        return values(10 * sender + receiver, (9 * ((2 * sender + receiver) % 4), 3))

    sent, expected = [parcel(rank, r) for r in range(size)], [parcel(r, rank) for r in range(size)]
    run(dist.all_to_all, places := list(map(torch.empty_like, expected)), sent)
    same(places, expected)
    out = torch.empty_like(torch.cat(expected))
    run(dist.all_to_all_single, out, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
    same(out, torch.cat(expected))
    run(dist.all_gather, places := [torch.empty_like(parcel(0, r)) for r in range(size)], parcel(0, rank))
    same(places, [parcel(0, r) for r in range(size)])
    run(dist.reduce_scatter, out := torch.empty_like(parcel(0, rank)), [parcel(0, r) + rank for r in range(size)])
    same(out, size * parcel(0, rank) + sum(range(size)))


@everywhere
def test_an_output_may_share_its_inputs_memory(chunking, run):
    rank, size = start()
    own = [values(r, (size, 40)) for r in range(size)]
    x = own[rank].clone()
    run(dist.all_gather_single, x, x[rank])
    same(x, torch.stack([own[r][r] for r in range(size)]))
    x = own[rank].clone()
    run(dist.reduce_scatter_single, x[0], x)
    same(x[0], sum(own)[rank])
    x = own[rank].clone()
    run(dist.all_to_all_single, x, x)
    same(x, torch.stack([sent[rank] for sent in own]))


@everywhere
def test_coalesced_calls(chunking, run):
    rank, size = start()
    own = [[values(r + k, shape) for k, shape in enumerate(SHAPES)] for r in range(size)]
    run(dist.all_reduce_coalesced, totals := list(map(strided, own[rank])))
    same(totals, list(map(sum, zip(*own))))
    run(dist.all_gather_coalesced, places := [list(map(torch.empty_like, x)) for x in own], own[rank])
    same(places, own)
    wholes, pieces = [torch.empty(size, *shape) for shape in SHAPES], list(map(torch.empty, SHAPES))
    with dist._coalescing_manager():
        for whole, x in zip(wholes, own[rank]):
            dist.all_gather_single(whole, x)
    same(wholes, [torch.stack(x) for x in zip(*own)])
    with dist._coalescing_manager(async_ops=True) as manager:
        for piece, whole in zip(pieces, wholes):
            dist.reduce_scatter_single(piece, whole)
    manager.wait()
    same(pieces, [size * x for x in own[rank]])


@everywhere
def test_sparse_tensors_float8_and_parameters():
    rank, size = start()
    dense = [values(r, (5, 3)).relu() * (r != 1) for r in range(size)]
    for sparse_dims in (1, 2):
        dist.all_reduce(x := dense[rank].to_sparse(sparse_dims))
        same(x.to_dense(), sum(dense))
    dist.all_gather_single(out := torch.empty(size, 5, 3, dtype=torch.float8_e5m2), dense[rank].to(out.dtype))
    same(out.float(), torch.stack(dense))
    dist.broadcast(weight := torch.nn.Parameter(dense[rank].clone()), 0)
    same(weight.data, dense[0])
    weight.untyped_storage().resize_(0)  # as FSDP does


@everywhere
def test_object_collectives():
    rank, size = start()
    own = [{"rank": r, "text": "é" * 9000 * r} for r in range(size)]
    dist.all_gather_object(found := [None] * size, own[rank])
    assert found == own
    dist.broadcast_object_list(found := [own[rank], rank], size - 1)
    assert found == [own[-1], size - 1]
    dist.gather_object(own[rank], found := None if rank else [None] * size)
    assert found == (None if rank else own)
    dist.scatter_object_list(found := [None], None if rank else own)
    assert found == [own[rank]]
    if size > 1:
        dist.send_object_list([own[rank]], (rank + 1) % size)
        assert dist.recv_object_list(found, (rank - 1) % size) == (rank - 1) % size and found == [own[rank - 1]]


@pytest.mark.ranks(2, 3, ranks_per_host=1)
def test_futures_and_their_callbacks(chunking):
    rank, size = start()
    tensors = [torch.full((50 + k,), float(rank + k)) for k in range(4)]
    works = [dist.all_reduce(x, async_op=True) for x in tensors]

    def sum_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    chained = works[3].get_future().then(sum_again).then(lambda future: future.value() + 1)
    failed = works[0].get_future().then(lambda _: 1 / 0)
    assert sp.world().all_reduce(1) == size
    while not works[2].is_completed():
        pass
    assert works[1].get_future().wait()[0] is tensors[1] and works[0].result()[0] is tensors[0]
    total = sum(range(size))
    same(chained.wait(), torch.full((53,), size * (total + 3.0 * size) + 1))
    same(tensors[:3], [torch.full((50 + k,), total + float(k * size)) for k in range(3)])
    with pytest.raises(Exception, match="division by zero"):
        failed.wait()
    dist.all_reduce(x := torch.ones(5000), async_op=True)
    dist.barrier()
    same(x, torch.full((5000,), float(size)))


@pytest.mark.ranks(2, 3)
def test_messages_meet_by_group_tag_and_order():
    rank, size = start()
    after, before, other = (rank + 1) % size, (rank - 1) % size, dist.new_group()
    big = values(rank, (300, 1001))
    for k, (tag, group) in enumerate([(0, None), (7, None), (7, None), (7, other)]):
        dist.send(strided(big + k), after, group, tag)
    sp.world().send(rank, after)
    x = torch.empty_like(big)
    assert dist.recv(x, before, other, tag=7) == before
    same(x, values(before, big.shape) + 3)
    assert sp.world().recv(before) == before
    places = [strided(x) for _ in range(3)]
    first, second, third = (dist.irecv(place, before, tag=tag) for place, tag in zip(places, (0, 7, 7)))
    third.wait()
    assert second.is_completed()
    while not first.is_completed():
        pass
    same(places, [values(before, big.shape) + k for k in range(3)])
    ring = [
        dist.P2POp(dist.irecv, x := torch.empty(1), before),
        dist.P2POp(dist.isend, torch.tensor(1.0 * rank), after),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert x.item() == before
    pair = dist.new_group([0, size - 1])
    if rank == 0:
        assert dist.recv(x, group=pair) == size - 1 and x.item() == 5
    elif rank == size - 1:
        dist.isend(torch.tensor([5.0]), 0, pair).wait()


@pytest.mark.ranks(2, 6)
def test_groups_and_meshes():
    rank, size = start()
    odd = dist.new_group(range(1, size, 2), backend="gloo")
    backwards = dist.new_group(list(reversed(range(size))), sort_ranks=False)
    if rank % 2:
        dist.all_reduce(x := torch.tensor(rank), group=odd)
        assert (x.item(), dist.get_rank(odd)) == (sum(range(1, size, 2)), rank // 2)
        dist.destroy_process_group(odd)
    dist.all_gather_single(x := torch.empty(size), torch.tensor(1.0 * rank), backwards)
    assert x.tolist() == list(reversed(range(size)))
    dist.broadcast(x := torch.tensor(rank), 0, backwards)
    assert x.item() == 0
    mesh = dist.init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("dp", "tp"))
    ours = sp.Mesh(dp=2, tp=-1)
    for axis in ("dp", "tp"):
        dist.all_reduce(x := torch.tensor(2**rank), group=mesh.get_group(axis))
        assert x.item() == sum(2**r for r in ours[axis].ranks)
    dist.monitored_barrier()


@everywhere
def test_functional_collectives(chunking):
    from torch.distributed import _functional_collectives as functional

    rank, size = start()
    own, group = [values(r, (2 * size, 20)) for r in range(size)], dist.new_group()
    x = own[rank]
    same(functional.all_reduce(x, "max", group) + 0, torch.stack(own).amax(0))
    same(functional.broadcast(x, size - 1, group) + 0, own[-1])
    same(functional.all_gather_tensor(x, 1, group) + 0, torch.cat(own, 1))
    same(functional.reduce_scatter_tensor(x, "sum", 0, group) + 0, sum(own).chunk(size)[rank])
    same(functional.all_to_all_single(x, None, None, group) + 0, torch.cat([y.chunk(size)[rank] for y in own]))
    same([y + 0 for y in functional.all_reduce_coalesced([x, x[0]], "sum", group)], [sum(own), sum(own)[0]])
    dist.all_reduce(twice := functional.all_reduce(x, "sum", group))
    same(twice + 0, size * sum(own))


@pytest.mark.ranks(1, 3, ranks_per_host=2)
def test_it_can_be_ended_and_started_again():
    world = sp.world()
    assert not dist.is_initialized()
    for _ in range(2):
        assert start() == (world.rank, world.size) and dist.get_backend() == "shardparam"
        with pytest.raises(RuntimeError, match="has been called already"):
            start()
        dist.all_reduce(x := torch.ones(9000), group=dist.new_group(), async_op=True)
        dist.destroy_process_group()
        assert not dist.is_initialized() and x[-1] == world.size
    found = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if isinstance(world.transport, WatchedTransport):
        assert found == [str(n) for n in (world.rank, world.size, world.rank % 2, min(world.size, 2 - world.rank // 2))]


def test_a_simulation_leaves_the_process_as_it_was():
    from torch.distributed import distributed_c10d

    before = distributed_c10d._world, dist.DeviceMesh.__init__, dict(os.environ)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sp.simulate(start, ranks=2) == [(0, 2), (1, 2)]
    assert (distributed_c10d._world, dist.DeviceMesh.__init__, dict(os.environ)) == before
    assert not dist.is_initialized()
