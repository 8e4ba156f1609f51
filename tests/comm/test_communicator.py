import functools

import numpy as np
import pytest
from expect import FLOATS, noise, pairwise, same_bits, two_axes

import shardparam as sp


def in_tree_order(terms, divisor=1):
    total = pairwise([term.astype(np.result_type(term.dtype, np.float32)) for term in terms])
    return np.asarray(total / divisor).astype(terms[0].dtype)


@pytest.mark.ranks(1, 2, 3, 6)
@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_are_in_tree_order_and_rounded_once(dtype, chunking):
    world = sp.world()
    for shape in [(), (0, 3), (1,), (7, 9), (2501,)]:
        terms = [noise(rank, shape, dtype) for rank in range(world.size)]
        same_bits(world.all_reduce(terms[world.rank]), in_tree_order(terms))
        same_bits(world.all_reduce(terms[world.rank].T, "mean"), in_tree_order(terms, world.size).T)
        same_bits(world.all_reduce(terms[world.rank], "max"), functools.reduce(np.maximum, terms))


@pytest.mark.ranks(2, 3)
def test_large_arrays_take_several_rounds():
    world = sp.world()
    terms = [noise(rank, 1_500_001, np.float32) for rank in range(world.size)]
    same_bits(world.all_reduce(terms[world.rank]), in_tree_order(terms))
    same_bits(world.broadcast(terms[world.rank], 1), terms[1])
    same_bits(world.all_gather(terms[world.rank][::2]), np.concatenate([term[::2] for term in terms]))


@pytest.mark.ranks(3)
def test_numbers_integers_and_bools(chunking):
    world = sp.world()
    results = [world.all_reduce(world.rank + 1, op) for op in ("sum", "mean", "max", "min")]
    assert (results, [type(x) for x in results]) == ([6, 2.0, 3, 1], [int, float, int, int])
    assert world.all_reduce(world.rank > 0) == 2
    assert world.all_reduce(world.rank > 0, "min") is False
    assert world.all_reduce(2**60 + world.rank) == 3 * 2**60 + 3
    assert world.broadcast(world.rank / 2, root=1) == 0.5
    assert world.all_gather(world.rank).tolist() == [0, 1, 2]
    assert world.all_reduce(np.array([world.rank], ">i4")).tolist() == [3]


@pytest.mark.ranks(1, 2, 4, 6)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_uneven_and_strided_pieces(dim, chunking):
    world = sp.world()
    whole = np.arange(5 * 7 * 9).reshape(9, 7, 5).T

    def mine(array, along):
        return np.array_split(array, world.size, along)[world.rank]

    same_bits(world.all_gather(mine(whole, dim), dim), whole)
    same_bits(world.reduce_scatter(whole, dim), mine(whole * world.size, dim))
    same_bits(world.reduce_scatter(whole / 1, dim, "mean"), mine(whole / 1, dim))
    same_bits(world.all_to_all(mine(whole, dim), (dim + 1) % 3, dim), mine(whole, (dim + 1) % 3))
    expected = np.concatenate([mine(piece, dim) for piece in np.array_split(whole, world.size, dim)], dim)
    same_bits(world.all_to_all(mine(whole, dim), dim, dim), expected)
    for root in range(world.size):
        same_bits(world.broadcast(whole + world.rank, root), whole + root)


@pytest.mark.ranks(2, 4)
def test_float16_specials_move_bit_for_bit(chunking):
    world, odd = sp.world(), np.array([0x8000, 0x7C00, 0xFC00, 0x7E01, 0x7C01], np.uint16).view(np.float16)
    same_bits(world.broadcast(odd if world.rank == 0 else np.zeros_like(odd)), odd)
    same_bits(world.all_gather(odd), np.tile(odd, world.size))


@pytest.mark.ranks(1, 2)
def test_results_are_new_and_writable():
    world, x = sp.world(), np.ones(4)
    for result in (world.all_reduce(x), world.all_gather(x), world.broadcast(x), world.reduce_scatter(x)):
        assert result.flags.writeable and not np.shares_memory(result, x)


@pytest.mark.ranks(6)
def test_mesh_axes():
    mesh, rank = two_axes(), sp.world().rank
    assert mesh.dev_mat == (2, 3)
    assert mesh["dp"].all_gather(rank).tolist() == [rank % 3, rank % 3 + 3]
    assert mesh["tp"].all_gather(rank).tolist() == [rank // 3 * 3 + k for k in range(3)]
    assert mesh["tp", "dp"].all_gather(rank).tolist() == [0, 3, 1, 4, 2, 5]
    assert mesh["dp", "tp"] is sp.world() and sp.Mesh(a=2, b=3)["b"] is mesh["tp"]
    if rank < 3:  # the other ranks play no part
        assert sp.Mesh(a=2, b=1, c=3)["b", "c"].all_reduce(1) == 3


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sp.Mesh(dp=2, tp=4), r"needs 8 ranks, but the world has 4; run with -n 8 or use dev_mat \(1, 4\)"),
        (lambda: sp.Mesh(dp=-1, tp=3), "multiple of 3"),
        (lambda: sp.Mesh(dp=-1, tp=-1), "at most one"),
        (lambda: sp.Mesh(dp=0), "at least 1"),
        (lambda: sp.Mesh(dp=4)["tp"], "no axis 'tp'"),
        (lambda: sp.Mesh(dp=4).layout("dp", "dp"), "'dp' twice"),
        (lambda: sp.Mesh.abstract(dp=4)["dp"], "no ranks"),
        (lambda: sp.world().all_reduce(1, "prod"), "op must be"),
        (lambda: sp.world().all_reduce("text"), "not supported"),
        (lambda: sp.world().all_gather(np.ones(2), 1), "out of range"),
        (lambda: sp.world().broadcast(1, 4), "root 4"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
