"""What clusters' launchers and files hand to a job."""

import os
import sys

import jobs
import pytest

from shardparam.base import environment
from shardparam.cli import hostfile

SIZE = "print(sp.world().size)"


@pytest.mark.parametrize(
    ("is_open_mpi", "expected"),
    [(True, "a slots=2\nb slots=3 max_slots=4\nc\n::1 slots=1\n"), (False, "a:2\nb:3\nc\n::1:1\n")],
)
def test_a_hostfile_may_be_in_either_format_as_editors_save_it(is_open_mpi, expected, tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes("\ufeff# ours\r\na:2  # head\r\n\r\n\tb slots = 3 max_slots=4\r\nc\r\n::1 slots=1".encode())
    with open(hostfile.write(hostfile.read(path), is_open_mpi)) as file:
        assert file.read() == expected
    for line in "a:two", "a slots=0", "a 4", "a:2 slots=3", "slots=2":
        path.write_text(f"fine\n{line}")
        with pytest.raises(ValueError, match="line 2"):
            hostfile.read(path)


@pytest.mark.launches
def test_a_job_starts_from_the_other_mpis_hostfile(tmp_path):
    (tmp_path / "hosts").write_text("localhost:2 # head\r\n" if jobs.mpi().is_open_mpi else "localhost slots=2\r\n")
    command = jobs.launch("run", 2, "--hostfile", tmp_path / "hosts", jobs.script(tmp_path, SIZE))
    assert jobs.passes(command) == "2\n2\n"


@pytest.mark.parametrize(
    ("mine", "launchers", "threads"), [(8, 64, 8), (64, 64, 8), (32, 64, 8), (4, 4, 1), (1, 64, 1)]
)
def test_ranks_that_are_pinned_use_their_cores(mine, launchers, threads, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(launchers if process else mine))
    environment.choose_threads(8, launcher=123)
    assert os.environ["OMP_NUM_THREADS"] == str(threads)


@pytest.mark.launches
def test_the_users_binding_wins(tmp_path):
    path = jobs.script(tmp_path, "print(len(os.sched_getaffinity(0)))")
    assert jobs.passes(jobs.launch("run", 1, "--mpi-arg=--bind-to", "--mpi-arg=hwthread", path)) == "1\n"


def on_hosts(lines, folder):
    """The words that start ranks on hosts which are all this one, through a shell that has no settings."""
    shell = folder / "ssh"
    shell.write_text(
        '#!/bin/sh\nuntil [ "${1#elsewhere}" != "$1" ]; do shift; done; shift\n'
        'exec env -i PATH="$PATH" HOME=. TMPDIR="$(mktemp -d -p "$PWD")" sh -c "$*"\n'
    )
    shell.chmod(0o755)
    (folder / "hosts").write_text(lines)
    words = ["-launcher", "ssh", "-launcher-exec", shell]
    if jobs.mpi().is_open_mpi:
        words = ["--mca", "plm_rsh_agent", shell]
    return ["--hostfile", folder / "hosts", *(f"--mpi-arg={word}" for word in words)]


@pytest.mark.launches
def test_settings_reach_a_host_whose_shell_has_none(tmp_path):
    names = ["OMP_NUM_THREADS", "PYTHONPATH", "NUMBA_CACHE_DIR", "SHARDPARAM_REPORT_SECONDS", "MASTER_PORT"]
    path = jobs.script(tmp_path, f"print(*map(os.environ.get, {names}))")
    command = jobs.launch("run", 1, *on_hosts("elsewhere:1", tmp_path), path)
    env = dict.fromkeys(names, "3") | {"PYTHONPATH": str(jobs.ROOT)}
    assert jobs.passes(command, env=env, cwd=tmp_path) == f"3 {jobs.ROOT} 3 3 3\n"


@pytest.mark.launches
@pytest.mark.parametrize(
    "inherited", [{}, {"TORCHELASTIC_RUN_ID": "x", "RANK": "5", "WORLD_SIZE": "8", "MASTER_PORT": "?"}]
)
def test_ranks_get_torchruns_variables(inherited, tmp_path):
    out = jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, jobs.MEETING)), env=inherited)
    assert jobs.met(out) == [[0, 2, 0, 2], [1, 2, 1, 2]]


@pytest.mark.launches
def test_ranks_on_several_hosts_get_their_local_numbers_and_one_meeting_place(tmp_path):
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    code = f"print(*map(os.environ.get, {names}))\nsp.runtime.job.release()"
    command = jobs.launch("run", 3, *on_hosts("elsewhere:2\nelsewhere2:1", tmp_path), jobs.script(tmp_path, code))
    lines = sorted(line.split() for line in jobs.passes(command, cwd=tmp_path).splitlines())
    assert [line[:3] for line in lines] == [list("030"), list("131"), list("230")]
    if not jobs.mpi().is_open_mpi:  # which counts a host's ranks by its name, and these hosts have one
        assert [line[3] for line in lines] == list("221")
    assert {(address, port) for *_, address, port in lines} == {(os.uname().nodename, lines[0][5])}


@pytest.mark.launches
def test_a_script_for_torchrun_runs_unchanged(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "ddp.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))\n"
        "print(total.item())\n"
        "dist.destroy_process_group()\n"
    )
    assert jobs.passes(jobs.launch("run", 2, tmp_path / "ddp.py")) == "3\n3\n"


@pytest.mark.launches
def test_what_a_rank_starts_is_not_taken_for_torchruns_and_gets_variables_of_its_own(tmp_path):
    inner = jobs.script(tmp_path, jobs.MEETING, "inner.py")
    alone = jobs.script(tmp_path, "print('alone', sp.world().size)", "alone.py")
    code = f"""
    import subprocess
    if world.rank == 0:  # it holds its job's port
        for command in {[list(map(str, jobs.launch("run", 3, inner))), [sys.executable, str(alone)]]}:
            subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    world.barrier()
    """
    out = jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, jobs.MEETING + code)))
    assert jobs.met(out) == sorted([rank, size, rank, size] for size in (2, 3) for rank in range(size))
    assert "alone 1" in out


@pytest.mark.launches
@pytest.mark.parametrize(("first", "status"), [("pass", 0), (f"sys.exit({jobs.RANK} == 1)", 1)])
def test_a_command_that_only_imports_leaves_mpi_to_the_next(first, status, tmp_path):
    prepare, train = jobs.script(tmp_path, first, "prepare.py"), jobs.script(tmp_path, SIZE)
    command = jobs.launch("mpirun", 2)[:-1]
    outcome = jobs.run([*command, "sh", "-c", '"$0" "$1" && "$0" "$2"', sys.executable, prepare, train], timeout=60)
    assert (bool(outcome.status), outcome.out.count("2")) == (status, 0 if status else 2), outcome.err


@pytest.mark.launches
def test_a_rank_whose_launcher_gives_no_size_is_no_world_of_one(tmp_path):
    outcome = jobs.run([sys.executable, jobs.script(tmp_path, SIZE)], env={"PMI_RANK": "1", "PALS_RANKID": "1"})
    assert outcome.status and not outcome.out


@pytest.mark.launches
def test_the_loaders_own_message_is_shown(tmp_path):
    (tmp_path / "libmpi.so").write_text("not a library" * 9)
    path, broken = jobs.script(tmp_path, SIZE), {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    for how in "run", "mpirun":
        assert "invalid ELF header" in jobs.run(jobs.launch(how, 2, path), env=broken).err


def test_the_example_runs_in_an_ascii_locale(tmp_path):
    (tmp_path / "text").write_text("Grüße", encoding="utf-8")
    command = [sys.executable, jobs.ROOT / "examples" / "train_lm.py", "--steps", 2, "--text", tmp_path / "text"]
    assert "sample" in jobs.passes(command, env={"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"})


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": "1", "WORLD_SIZE": "4"}


@pytest.mark.parametrize(
    "variables",
    [TORCHRUN, TORCHRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, {"RANK": "0", "WORLD_SIZE": "4"}],
    ids=["torchrun", "srun torchrun", "another"],
)
def test_a_process_of_pytorchs_launchers_is_no_world_of_one(variables, tmp_path):
    outcome = jobs.run([sys.executable, jobs.script(tmp_path, SIZE)], env=variables)
    assert outcome.status == 1 and not outcome.out and "`shardparam run -n 4 job.py`" in outcome.err


def test_torchruns_variables_do_not_matter_to_one_process_or_a_simulation(tmp_path):
    path = jobs.script(tmp_path, SIZE)
    assert jobs.passes([sys.executable, path], env=TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}) == "1\n"
    assert jobs.passes(jobs.launch("simulate", 2, path), env=TORCHRUN) == "2\n2\n"


@pytest.mark.launches
def test_the_real_torchrun_is_refused(tmp_path):
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    outcome = jobs.run([*torchrun, jobs.script(tmp_path, SIZE)])
    assert outcome.status and not outcome.out and "torchrun has started 2 processes" in outcome.err
