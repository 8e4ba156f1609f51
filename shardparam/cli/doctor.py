"""`shardparam doctor`: what this machine offers, and whether two ranks can talk."""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

import shardparam
from shardparam.base import environment
from shardparam.base.text import size_text
from shardparam.cli import installation
from shardparam.runtime import launcher

_SHARED_MEMORY = "/dev/shm"
_LEAST_FREE = 256 << 20
_CHECK_SECONDS = 60
_CHECK = """
import numpy as np, shardparam as sp
world = sp.world()
assert world.size == 2 and (world.all_reduce(np.full(1 << 20, world.rank + 1)) == 3).all()
"""

Finding = tuple[str, str, str]  # a topic, what was found, and the fix if one is needed


def shared_memory(folder: str = _SHARED_MEMORY) -> Finding:
    if not os.path.isdir(folder):
        return "shared memory", f"no {folder} on this system", ""
    usage, leftovers = shutil.disk_usage(folder), glob.glob(os.path.join(glob.escape(folder), "mpich_shm_*"))
    found, fix = f"{size_text(usage.free)} free of {size_text(usage.total)} in {folder}", ""
    if leftovers:
        found += f"; {len(leftovers)} mpich_shm_* files, of running or aborted jobs"
    if usage.total < _LEAST_FREE:
        fix = "MPI may crash with a bus error; enlarge it, in Docker with --shm-size=1g"
    elif usage.free < _LEAST_FREE:
        fix = "it is nearly full; when no job is running, free it"
        if leftovers:
            fix += f" with rm {folder}/mpich_shm_*"
    return "shared memory", found, fix


def _two_ranks(mpi: installation.Installation) -> Finding:
    command = [*installation.launch_command(mpi, 2), sys.executable, "-c", _CHECK]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=launcher.environment_for_new_job(),
    ) as process:
        try:
            output = process.communicate(timeout=_CHECK_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.terminate()
            return "2-rank check", f"no answer in {_CHECK_SECONDS} s", "check that this host's own name resolves"
    if process.returncode:
        return "2-rank check", f"failed with status {process.returncode}", f"see its output:\n{output}"
    return "2-rank check", "passed", ""


def _findings() -> Iterator[Finding]:
    yield "shardparam", f"{shardparam.__version__} on Python {sys.version.split()[0]}", ""
    cores = len(environment.cores())
    yield "cores", f"{cores} usable of {os.cpu_count()}", ""
    settings = [f"{name}={os.environ[name]}" for name in environment.THREAD_VARIABLES if name in os.environ]
    yield "threads", ", ".join(settings) or f"not set; `shardparam run -n 2` gives each rank {max(1, cores // 2)}", ""
    yield shared_memory()
    try:
        mpi = installation.find()
    except installation.NotInstalled as error:
        yield "MPI", "not usable", str(error)
        return
    yield "MPI", f"{mpi.vendor} {mpi.version}, {mpi.library}", ""
    yield "launcher", mpi.mpiexec, ""
    on_path = shutil.which("mpirun")
    if on_path and not os.path.samefile(os.path.dirname(on_path), os.path.dirname(mpi.mpiexec)):
        yield (
            "mpirun on PATH",
            f"{on_path} is another installation's; prefer `shardparam run` or the launcher above",
            "",
        )
    yield _two_ranks(mpi)


def doctor() -> int:
    healthy = True
    for topic, found, fix in _findings():
        print(f"{'PROBLEM' if fix else 'ok':8}{topic:16}{found}", flush=True)
        if fix:
            print(f"{'':24}{fix}", flush=True)
            healthy = False
    return 0 if healthy else 1
