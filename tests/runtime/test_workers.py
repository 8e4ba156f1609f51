"""A rank's threads and worker processes know who it is, and cannot speak for it by accident."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest

import shardparam as sp


def identity():
    return sp.world().rank, sp.world().size


def in_a_thread(function, *args):
    found = []

    def run():
        try:
            found.append(function(*args))
        except Exception as error:
            found.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    return lambda: (thread.join(), found[0])[1]


@pytest.mark.ranks(3)
def test_threads_see_their_rank():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(identity).result() == identity()
    assert in_a_thread(lambda: in_a_thread(identity)())() == identity()


def test_a_pool_that_ranks_share_serves_each_as_itself():
    with ThreadPoolExecutor(1) as pool:
        assert sp.simulate(lambda: pool.submit(identity).result(), ranks=3) == [(0, 3), (1, 3), (2, 3)]
        assert pool.submit(identity).result() == (0, 1)


@pytest.mark.ranks(2)
def test_one_helper_thread_may_make_collective_calls():
    world = sp.world()
    assert in_a_thread(world.all_reduce, 1)() == 2
    with ThreadPoolExecutor(1) as pool:
        assert [pool.submit(world.all_reduce, n).result() + world.all_reduce(1) for n in (1, 2)] == [4, 6]


@pytest.mark.ranks(2)
def test_a_threads_call_is_never_paired_with_the_main_threads():
    world = sp.world()
    with pytest.raises(sp.CollectiveError, match="from the thread"):
        raise in_a_thread(world.all_reduce, 1)() if world.rank else world.all_reduce(1)


@pytest.mark.ranks(2)
def test_two_threads_that_call_in_different_orders_are_refused():
    world = sp.world()

    def call(value):
        time.sleep(0.1 + 0.2 * (value != world.rank))
        return world.all_reduce(value)

    results = [join() for join in [in_a_thread(call, value) for value in (0, 1)]]
    assert [type(result) for result in results] == [sp.CollectiveError] * 2


WORKERS = """
    import multiprocessing

    at_import = sp.world().rank, sp.world().size

    def work(queue):
        try:
            sp.world().barrier()
        except sp.CollectiveError as error:
            own = sp.simulate(lambda: sp.world().all_reduce(5), ranks=1)
            queue.put((at_import, (sp.world().rank, sp.world().size), "worker process" in str(error), own))

    if __name__ == "__main__":
        for method in ("fork", "spawn", "forkserver"):
            context = multiprocessing.get_context(method)
            worker = context.Process(target=work, args=(queue := context.SimpleQueue(),))
            worker.start()
            worker.join()
            assert not queue.empty() and queue.get() == (at_import, at_import, True, [5]), method
            assert sp.world().all_reduce(1) == 2
        print("right")
    """


@pytest.mark.launches
@pytest.mark.parametrize("how", ["mpirun", "run", "simulate"])
def test_worker_processes_see_their_rank_and_make_no_collective_call(how, tmp_path):
    assert jobs.passes(jobs.launch(how, 2, jobs.script(tmp_path, WORKERS))).count("right") == 2
