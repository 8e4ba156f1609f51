"""`launch/slurm.sbatch` and `srun --pty`, on a Slurm cluster of this one machine that the tests start."""

import importlib.util
import os
import pty
import re
import shlex
import socket
import subprocess
import sys

import jobs
import preemption
import pytest
from jobs import until

import shardparam as sp

pytestmark = pytest.mark.slurm
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge,cred_expire=5
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes={host} Default=YES State=UP
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment in which Slurm's commands find it."""
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host, ports=[free_port(), free_port()]))
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": sys.executable}
    munge = [
        "munged",
        "-F",
        "-f",
        *(f"--{n}-file={folder}/{n}" for n in ("key", "pid", "seed")),
        "-S",
        folder / "munge",
    ]
    daemons = []
    try:
        for command in munge, ["slurmctld", "-D"], ["slurmd", "-D"]:
            daemons.append(subprocess.Popen(command, env=os.environ | env))
            until((folder / "munge").exists)
        until(lambda: "idle" in jobs.run(["sinfo", "-h"], env=env).out)
        yield env
    finally:
        jobs.run(["scancel", "--me"], env=env)
        until(lambda: not jobs.run(["squeue", "-h"], env=env).out)
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def submitting(out):
    return [
        "sbatch",
        "--parsable",
        "--nodes=1",
        "--ntasks-per-node=2",
        "-o",
        out,
        jobs.ROOT / "launch" / "slurm.sbatch",
    ]


def test_the_batch_script_saves_before_its_time_limit_and_is_queued_again(cluster, tmp_path):
    out, train = tmp_path / "out", [jobs.ROOT / "examples" / "train_lm.py", "--checkpoint", tmp_path / "run", "--steps"]
    submit = submitting(out)
    job = jobs.passes([*submit, *train, 10**7], env=cluster).strip()
    until(lambda: out.exists() and ("step  100" in out.read_text() or "error" in out.read_text()))
    assert "Mesh(dp=2, tp=1)" in out.read_text(), out.read_text()
    jobs.passes(["scancel", "--batch", "--signal=USR1", job], env=cluster)  # as Slurm does before the limit
    until(lambda: "PENDING" in jobs.passes(["squeue", "-h", "-o", "%T"], env=cluster))
    stopped = sp.Checkpoints(tmp_path / "run").latest().name[5:].lstrip("0")
    jobs.passes(
        ["scontrol", "update", f"JobId={job}", "StartTime=now+2"], env=cluster
    )  # after its credential is revoked
    until(lambda: f"resumed at step {stopped}" in out.read_text())
    jobs.passes(["scancel", job], env=cluster)
    assert f"stopped at step {stopped}" in out.read_text()
    failing = jobs.script(tmp_path, "sys.exit(3 * sp.world().rank)")
    assert jobs.run([submit[0], "--wait", *submit[1:], failing], env=cluster).status == 3


@pytest.mark.parametrize("words", [["--batch", "--signal=USR1"], []], ids=["USR1", "TERM"])
def test_a_job_with_workers_saves_when_it_is_warned_or_cancelled(words, cluster, tmp_path):
    """Cancelling is like preempting: every process gets SIGTERM, and SIGKILL half a minute later."""
    out, workers = tmp_path / "out", "loader" if importlib.util.find_spec("torch") else "pool"
    job = jobs.passes([*submitting(out), preemption.__file__, tmp_path, workers], env=cluster).strip()
    until((tmp_path / "ready").exists)
    jobs.passes(["scancel", *words, job], env=cluster)
    until(lambda: not jobs.passes(["squeue", "-h", "-j", job, "-t", "RUNNING,COMPLETING"], env=cluster))
    jobs.run(["scancel", job], env=cluster)  # after the warning it was queued again
    assert "Error" not in out.read_text() and preemption.has_saved(tmp_path), out.read_text()
    assert jobs.survivors(tmp_path) == []


@pytest.mark.parametrize("how", ["batch script", "run"])
def test_ranks_get_torchruns_variables(how, cluster, tmp_path):
    path, out = jobs.script(tmp_path, jobs.MEETING), tmp_path / "out"
    *sbatch, script = submitting(out)
    words = [script, path] if how == "batch script" else ["--wrap", shlex.join(map(str, jobs.launch("run", 2, path)))]
    jobs.run([*sbatch, "--wait", *words], env=cluster)
    assert jobs.met(out.read_text()) == [[0, 2, 0, 2], [1, 2, 1, 2]], out.read_text()


def test_commands_work_in_an_interactive_shell(cluster, tmp_path):
    path = jobs.script(tmp_path, "size = sp.world().all_reduce(1)\nsp.world().rank or print(f'{sys.argv[1]}={size}')")
    lines = [[sys.executable, path, "alone"], *(jobs.launch(how, 2, path, how) for how in ("run", "simulate"))]
    ours, theirs = pty.openpty()
    command = ["srun", "-n", "2", "--mpi=pmi2", "--pty", "bash", "--norc"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | cluster) as shell:
        os.write(
            ours, "".join(f"{' '.join(map(str, line))} >>{tmp_path}/out 2>&1 </dev/null; " for line in lines).encode()
        )
        os.write(ours, b"exit\n")
        try:
            shell.wait(60)
        finally:
            shell.kill()
    printed = (tmp_path / "out").read_text()
    assert re.findall(r"^\w+=\d$", printed, re.M) == ["alone=1", "run=2", "simulate=2"], printed
