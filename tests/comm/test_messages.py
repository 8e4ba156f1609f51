"""`send`, `recv` and `exchange`."""

import jobs
import numpy as np
import pytest
from expect import noise, same_bits

import shardparam as sp

MESSAGES = [noise(0, (700, 900)).T, np.zeros((0, 3), bool), noise(1, (), sp.bfloat16), np.int8(3), 2.5, np.arange(9)]


@pytest.mark.ranks(1, 2, 3, ranks_per_host=2)
def test_a_send_copies_and_does_not_wait():
    world = sp.world()
    for message in MESSAGES:
        given = message.copy() if isinstance(message, np.ndarray) else message
        world.send(given, (world.rank + 1) % world.size)
        if isinstance(given, np.ndarray):
            given[...] = 1
    world.barrier()
    for message in MESSAGES:
        arrived = world.recv((world.rank - 1) % world.size)
        assert type(arrived) is type(message)
        same_bits(arrived, message)


@pytest.mark.ranks(4)
def test_each_communicator_has_its_own_order():
    world, pair = sp.world(), sp.Mesh(a=2, b=2)["b"]
    world.send(True, world.rank ^ 1), pair.send(2, 1 - pair.rank), pair.send(3, 1 - pair.rank)
    assert [pair.recv(1 - pair.rank), world.recv(world.rank ^ 1), pair.recv(1 - pair.rank)] == [2, True, 3]


@pytest.mark.ranks(1, 2, 3)
def test_exchange_takes_pieces_of_any_lengths(chunking):
    def piece(source, target):
        return noise((source, target), ([0, 5, 3001][(source + 2 * target) % 3], 4), np.float32)[:, ::2]

    world = sp.world()
    arrived = world.exchange([piece(world.rank, j) for j in range(world.size)])
    for j, array in enumerate(arrived):
        same_bits(array, piece(j, world.rank))
    with pytest.raises(ValueError, match=f"each of its {world.size} ranks, not 7"):
        world.exchange(np.ones((7, 2)))


@pytest.mark.parametrize("how", [pytest.param("run", marks=pytest.mark.launches), "simulate"])
@pytest.mark.parametrize(
    ("code", "causes"),
    [
        ("world.recv(1 - rank)", ["cycle", "rank 0 waits in recv(1)", "rank 1 waits in recv(0)"]),
        ("rank or world.recv(1)", ["rank 1 has finished", "rank 0 waits in recv(1)"]),
        ("rank or world.send(np.ones(10**6), 1)", ["rank 1 has finished without receiving 1 message from rank 0"]),
        ("world.send(1, 1 - rank); world.barrier() if rank else world.recv(world.recv(1))", ["barrier()", "recv(1)"]),
    ],
)
def test_a_message_that_never_comes_or_is_never_taken_ends_the_job(how, code, causes, tmp_path):
    path = jobs.script(tmp_path, f"world = sp.world(); rank = world.rank\n{code}")
    outcome = jobs.run(jobs.launch(how, 2, path), timeout=60)
    assert outcome.status and all(cause in outcome.err for cause in [*causes, "job.py:5"]), outcome.err
