"""Whole jobs: how they fail, and what they leave behind."""

import os
import signal
import sys

import jobs
import pytest

pytestmark = pytest.mark.launches
REAL = ["mpirun", "run"]

MISTAKES = {
    "raise": ("if rank == 1: raise KeyError('the cause')", "KeyError: 'the cause'"),
    "initializer": (
        "init = sp.init.PerShard(lambda rng, shape: np.ones(shape) * (1 // (rank - 1)))\n"
        "sp.ParameterTuple([sp.Parameter(sp.initializer(init, 3), 'w')]).init_data()",
        "while initializing 'w'",
    ),
    "exit 0": ("if rank == 1: sys.exit(0)", "rank 1 has finished"),
    "exit 3": ("if rank == 1: sys.exit(3)", "rank 1"),
    "fewer batches": ("for _ in range(3 if rank == 1 else 5): sp.world().all_reduce(1)\nsys.exit()", "has finished"),
}


def assert_ended(outcome, path):
    assert outcome.status != 0
    chained = outcome.err.count("During handling of the above") + outcome.err.count("was the direct cause")
    assert outcome.err.count("Traceback") - chained <= 1, outcome.err
    assert jobs.survivors(path) == []


@pytest.mark.parametrize("how", [*REAL, "simulate"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_one_ranks_mistake_ends_the_job(how, mistake, tmp_path):
    code, cause = MISTAKES[mistake]
    path = jobs.script(tmp_path, f"rank = sp.world().rank\n{code}\nsp.world().barrier()\nprint('went on')")
    outcome = jobs.run(jobs.launch(how, 3, path), timeout=60)
    assert_ended(outcome, path)
    assert cause in outcome.err and "rank 1" in outcome.err and "went on" not in outcome.out


@pytest.mark.parametrize("how", REAL)
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("if rank == 1: raise KeyError('early')", "KeyError: 'early'"),
        ("raise KeyError('early')", "KeyError: 'early'"),
        ("if rank == 1: sys.exit()", "rank 1 has finished"),
        ("sp.world(); raise KeyError('all')", "KeyError: 'all'"),
        ("sp.world().all_reduce(np.ones(rank))", "ranks disagree"),
        ("from mpi4py import MPI\nif rank == 1: sys.exit()", "rank 1 has finished"),
        ("from mpi4py import MPI\nsp.world()\nif rank == 1: MPI.Finalize(); sys.exit()", "rank 1 has finished"),
    ],
)
def test_failures_before_the_world_and_on_all_ranks_are_told_once(how, code, cause, tmp_path):
    rank = f"rank = {jobs.RANK}"
    path = jobs.script(tmp_path, f"{rank}\n{code}\nsp.world().barrier()")
    outcome = jobs.run(jobs.launch(how, 3, path), timeout=60)
    assert_ended(outcome, path)
    assert outcome.err.count(cause) == 1, outcome.err


def test_run_ends_a_job_that_waits_in_its_own_mpi_call(tmp_path):
    path = jobs.script(
        tmp_path, "from mpi4py import MPI\nif MPI.COMM_WORLD.rank: sys.exit(3)\nMPI.COMM_WORLD.Barrier()"
    )
    outcome = jobs.run(jobs.launch("run", 2, path), timeout=60)
    assert_ended(outcome, path)
    assert outcome.status == 3 and "rank 1 exited with 3" in outcome.err


@pytest.mark.parametrize(
    ("how", "victim", "sign"),
    [
        *((how, "rank", sign) for how in REAL for sign in (signal.SIGKILL, signal.SIGINT)),
        *((how, "launcher", signal.SIGINT) for how in (*REAL, "simulate")),
    ],
)
def test_a_kill_or_ctrl_c_ends_the_job(how, victim, sign, tmp_path):
    path = jobs.script(
        tmp_path,
        """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler) if '--real' in sys.argv else None
        sp.world().all_reduce(np.ones(100_000, int))  # so that the signal meets the loop, and not an import
        if sp.world().rank == 1:
            print(os.getpid(), flush=True)
        while True:
            sp.world().all_reduce(np.ones(100_000, int))
        """,
    )
    process = jobs.start(jobs.launch(how, 3, path, *["--real"] * (how != "simulate")))
    rank = int(process.stdout.readline())
    os.kill(rank if victim == "rank" else process.pid, sign)
    assert_ended(jobs.finish(process, 60), path)


def test_a_killed_job_leaves_no_shared_memory(tmp_path):
    code = """
        assert sp.world().all_reduce(np.ones(1 << 20))[0] == 3
        print(*{line.split()[5] for line in open("/proc/self/maps") if " /dev/shm/" in line}, flush=True)
        sp.world().barrier()
        time.sleep(0.3)  # for the launcher to pass the lines on
        os.kill(os.getpid(), 9)
        """
    outcome = jobs.run(jobs.launch("run", 3, jobs.script(tmp_path, code)))
    mapped = [word for word in outcome.out.split() if word.startswith("/dev/shm/")]
    assert outcome.status != 0 and mapped
    assert [path for path in mapped if os.path.exists(path)] == []


LINGERING = "import threading\nthreading.Thread(target=threading.Event().wait).start()"
POOLED = "import concurrent.futures as f\nf.ThreadPoolExecutor().submit(time.sleep, 600)"
RANK = f"rank = {jobs.RANK}"


@pytest.mark.parametrize(("thread", "joined"), [(LINGERING, True), (LINGERING, False), (POOLED, True)])
def test_a_rank_that_leaves_a_thread_behind_ends_the_job(thread, joined, tmp_path):
    code = f"{RANK}\n{'sp.world()' * joined}\n{thread}\nif rank == 1: sys.exit('no data')\nsp.world().barrier()"
    outcome = jobs.run(jobs.launch("mpirun", 2, path := jobs.script(tmp_path, code)), timeout=60)
    assert_ended(outcome, path)
    assert "no data" in outcome.err and "rank 1 has finished" in outcome.err


def test_a_thread_may_go_on_with_collectives_after_the_script_ends(tmp_path):
    code = """
        import threading
        world = sp.world()
        threading.Thread(target=lambda: (time.sleep(2 * world.rank), print(world.all_reduce(1)))).start()
        """
    assert jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, code))).split() == ["2", "2"]


@pytest.mark.parametrize("how", [*REAL, "simulate"])
def test_os_exit_is_a_success_only_if_all_have_finished(how, tmp_path):
    path = jobs.script(
        tmp_path, "if sp.world().rank == int(sys.argv[1]): os._exit(0)\nsp.world().barrier()\nos._exit(0)"
    )
    assert jobs.passes(jobs.launch(how, 2, path, -1)) == ""
    outcome = jobs.run(jobs.launch(how, 2, path, 1), timeout=60)
    assert_ended(outcome, path)
    assert "rank 1 has finished" in outcome.err


def test_a_long_wait_is_reported_and_the_job_goes_on(tmp_path):
    path = jobs.script(tmp_path, "time.sleep(2 * sp.world().rank)\nprint(sp.world().all_reduce(1))")
    outcome = jobs.run(jobs.launch("run", 2, path), env={"SHARDPARAM_REPORT_SECONDS": "0.5"})
    assert (outcome.status, outcome.out.split()) == (0, ["2", "2"])
    assert f"rank 0 waits in all_reduce(int64 (), op='sum') at {path}:5 for rank 1" in outcome.err


def test_a_launcher_of_another_mpi_is_an_error(tmp_path):
    theirs = {"PMI_RANK": "0", "PMI_SIZE": "2"}
    if not jobs.mpi().is_open_mpi:
        theirs = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    outcome = jobs.run([sys.executable, jobs.script(tmp_path, "print(sp.world().size)")], env=theirs)
    assert outcome.status != 0 and not outcome.out
    assert "started 2 ranks" in outcome.err and jobs.mpi().vendor in outcome.err and "shardparam run" in outcome.err


def test_a_missing_library_is_an_error_only_where_mpi_is_needed(tmp_path):
    path, missing = jobs.script(tmp_path, "print(sp.world().size)"), {"MPI4PY_LIBMPI": str(tmp_path / "none.so")}
    for outcome in (
        jobs.run(jobs.launch("run", 2, path), env=missing),
        jobs.run(jobs.launch("mpirun", 2, path), env=missing),
    ):
        assert outcome.status != 0 and "pip install mpich" in outcome.err
    assert jobs.passes(jobs.launch("simulate", 2, path), env=missing).split() == ["2", "2"]


def test_a_lone_process_in_a_slurm_allocation_is_a_world_of_one(tmp_path):
    path = jobs.script(tmp_path, "print(sp.world().size, 'mpi4py.MPI' in sys.modules)")
    allocation = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}
    assert jobs.passes([sys.executable, path], env=allocation) == "1 False\n"


def test_a_process_that_simulates_can_start_a_job_and_a_rank_can_have_children(tmp_path):
    child = jobs.script(tmp_path, "print('child', sp.world().size)", "child.py")
    rank = jobs.script(
        tmp_path,
        f"""
        import subprocess
        if sp.world().rank == 0:
            subprocess.run([sys.executable, {str(child)!r}], check=True)
        assert sp.world().all_reduce(1) == 2
        """,
        "rank.py",
    )
    command = list(map(str, jobs.launch("mpirun", 2, rank)))
    parent = (
        f"import subprocess\nsp.simulate(lambda: sp.world().barrier(), ranks=2)\nsubprocess.run({command}, check=True)"
    )
    assert jobs.passes([sys.executable, jobs.script(tmp_path, parent)]) == "child 1\n"


def test_a_callers_communicator_becomes_the_world(tmp_path):
    code = """
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        half = MPI.COMM_WORLD.Split(rank % 2)
        with sp.use_communicator(half):
            params = sp.ParameterTuple([sp.Parameter(np.full(3, float(rank)), "w")])
        assert params.init_data()[0].data.tolist() == [rank % 2] * 3
        assert sp.world().size == 4
        for _ in range(2500):
            copy = half.Dup()
            with sp.use_communicator(copy) as world:
                assert world.all_reduce(1) == 2
            copy.Free()
        """
    assert jobs.passes(jobs.launch("run", 4, jobs.script(tmp_path, code))) == ""


def test_a_message_above_2_gib(tmp_path):
    code = """
        n = (1 << 31) + 12345
        x = np.zeros(n, np.uint8)
        x[::1 << 20], x[-1] = 1 + sp.world().rank, 7
        total = sp.world().all_reduce(x)
        assert total[-1] == 14 and (total[::1 << 20] == 3).all() and np.count_nonzero(total) == 2050
        del total
        copy = sp.world().broadcast(x, 1)
        assert copy[-1] == 7 and (copy[::1 << 20] == 2).all() and np.count_nonzero(copy) == 2050
        """
    assert jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, code))) == ""


def test_many_steps_and_meshes_leak_nothing(tmp_path):
    code = """
        import gc, resource
        from mpi4py import MPI
        w = sp.Parameter(sp.initializer("normal", (64, 8)), "w")
        table = sp.Parameter(sp.initializer("normal", (64, 8)), "table")
        opt = sp.optim.AdamW([w, table], grad_clip=sp.ClipGradByGlobalNorm(1), lazy_mode=True)

        def work(steps):
            for step in range(steps):
                w.grad, table.grad = np.ones((64, 8)), sp.SelectedRows([step % 64], np.ones((1, 8)))
                opt.step(weight=1 + step)
                if step % 10 == 0:
                    sp.Mesh(**{f"a{step}": 2, "b": 1})[f"a{step}"].barrier()
                if step % 1000 == 0:
                    sp.save(sys.argv[1], opt.params, opt), sp.load(sys.argv[1], opt.params, opt)
            gc.collect()
            probe = MPI.COMM_WORLD.Dup()
            handle = probe.py2f()
            probe.Free()
            return len(os.listdir("/dev/fd")), handle, sys.getallocatedblocks(), resource.getrusage(0).ru_maxrss

        before, after = work(1100), work(10_000)
        assert before[:2] == after[:2] and after[2] - before[2] < 1000 and after[3] - before[3] < 4096, (before, after)
        """
    assert jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, code), tmp_path / "ckpt")) == ""


_IN_THE_BACKGROUND = """
from mpi4py import MPI
world = sp.world()
world.transport.hosts, rank = (0, 1, 2), world.rank
layout = sp.Mesh(dp=-1).layout("dp")
layers = [sp.ParameterTuple([sp.Parameter(np.zeros(3_000_000), f"w{k}", layout=layout)]).init_data() for k in range(3)]
for turn in range(3):
    for k, layer in enumerate(layers):
        with layer.gathered("dp"):
            layer[0].grad = layer[0].data + rank
        if (turn, k, rank) == (2, 0, 1):
            %s
print(layers[2][0].grad[0], MPI.Query_thread() == MPI.THREAD_MULTIPLE)
"""


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("raise KeyError('the cause')", "KeyError: 'the cause'"),
        ("world.barrier()", "rank 1 calls barrier()"),
        ("sys.exit()", "rank 1 has finished"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
    ],
)
def test_a_mistake_while_data_moves_in_the_background_ends_the_job(mistake, cause, tmp_path):
    path = jobs.script(tmp_path, _IN_THE_BACKGROUND % mistake)
    outcome = jobs.run(jobs.launch("run", 3, path), timeout=60)
    assert_ended(outcome, path)
    assert cause in outcome.err + outcome.out


@pytest.mark.parametrize("level", ["multiple", "single"])
def test_work_across_hosts_is_right_whether_or_not_mpi_allows_threads(level, tmp_path):
    path = jobs.script(tmp_path, _IN_THE_BACKGROUND % "pass")
    out = jobs.passes(jobs.launch("run", 3, path), env={"MPI4PY_RC_THREAD_LEVEL": level})
    assert out == f"3.0 {level == 'multiple'}\n" * 3
