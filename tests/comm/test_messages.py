"""`send`, `recv` and `exchange`."""

import itertools
import threading
import weakref

import jobs
import numpy as np
import pytest
from expect import noise, same_bits

import shardparam as sp
from shardparam.base import allocation
from shardparam.comm import mail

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
    world.send(True, world.rank ^ 1)
    pair.send(2, 1 - pair.rank)
    pair.send(3, 1 - pair.rank)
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


@pytest.fixture
def break_at(monkeypatch):
    """Makes a function raise at one of its next calls, on the rank that asks."""
    plans = {}

    def wrap(holder, name):
        function = getattr(holder, name)

        def failing(*args):
            calls, fatal, error = plans.get((threading.get_ident(), name), (itertools.count(), None, None))
            if next(calls) == fatal:
                raise error
            return function(*args)

        monkeypatch.setattr(holder, name, failing)

    for holder, name in (allocation, "zeros"), (allocation, "empty"), (mail, "_span"):
        wrap(holder, name)

    def plan(name, call, error):
        plans[threading.get_ident(), name] = itertools.count(), call, error

    return plan


@pytest.mark.ranks(2)
def test_a_send_that_finds_no_memory_has_sent_nothing(break_at):
    world, message = sp.world(), np.arange(1 << 19)
    if world.rank == 0:
        break_at("zeros", 2, MemoryError)
        with pytest.raises(MemoryError):
            world.send(-message, 1)
        world.send(message, 1)
    else:
        same_bits(world.recv(0), message)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("call", "fault"),
    [
        ("send", ("_span", 2, TimeoutError)),
        ("recv", ("empty", 0, MemoryError)),
        ("broadcast", ("empty", 0, MemoryError)),
    ],
)
def test_no_call_follows_one_that_broke_off_half_way(call, fault, break_at):
    world, message = sp.world(), np.ones(1 << 19)
    calls = {
        "send": [lambda: world.send(message, 1), lambda: world.recv(0)],
        "recv": [lambda: world.recv(1), lambda: (world.send(message, 0), world.barrier())],
        "broadcast": [lambda: world.broadcast(message, 1)] * 2,
    }[call]
    if world.rank == 0:
        break_at(*fault)
        with pytest.raises(fault[2]):
            calls[0]()
    with pytest.raises(sp.CollectiveError, match="has finished" if world.rank else "interrupted on rank 0"):
        calls[world.rank]()


@pytest.mark.ranks(3)
def test_a_late_receiver_keeps_only_its_own_messages_alive(monkeypatch):
    world, copies, make_buffer = sp.world(), [], mail.Mail._buffer_for

    def noted(self, chunk):
        buffer = make_buffer(self, chunk)
        copies.append(weakref.ref(buffer))
        return buffer

    if world.rank == 0:
        world.send(np.ones(1 << 18), 2)
        monkeypatch.setattr(mail.Mail, "_buffer_for", noted)
        for _ in range(20):
            world.send(np.ones(1000), 1)
            world.recv(1)
        assert len(copies) >= 20 and sum(copy() is not None for copy in copies) <= 3
    for _ in range(20 if world.rank == 1 else 0):
        world.send(len(world.recv(0)), 0)
    world.barrier()
    if world.rank == 2:
        world.recv(0)


@pytest.mark.launches
def test_a_wait_behind_many_sends_does_not_sleep_for_each(tmp_path):
    count = 2000 if jobs.mpi().is_open_mpi else 20_000  # Open MPI itself retries every queued send at each poll
    code = """
        world, naps, sleep = sp.world(), [], time.sleep
        count = int(sys.argv[2])
        if world.rank == 0:
            for number in range(count):
                world.send(number, 1)
            open(sys.argv[1], "w").close()
        while not os.path.exists(sys.argv[1]):
            sleep(0.01)
        time.sleep = lambda seconds: naps.append(sleep(seconds))
        world.barrier()
        if world.rank == 1:
            assert len(naps) < 4000, len(naps)
            assert [world.recv(0) for _ in range(count)] == list(range(count))
        """
    jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, code), tmp_path / "sent", count))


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
