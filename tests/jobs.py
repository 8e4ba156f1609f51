"""Starting real jobs from tests."""

import ast
import functools
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from shardparam.cli import installation

ROOT = Path(__file__).parent.parent
RANK = "int(os.environ.get('PMI_RANK') or os.environ['OMPI_COMM_WORLD_RANK'])"  # for a script that has not joined
# For a script: rank 0 listens where torchrun's variables say, and each rank prints its numbers once they have all met.
MEETING = """
    import socket
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    numbers, world = [int(os.environ[name]) for name in names], sp.world()
    assert numbers[:2] == [world.rank, world.size]
    place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if world.rank == 0:
        server = socket.create_server(place)
    world.barrier()
    socket.create_connection(place, 10).close()
    world.barrier()
    sys.stdout.write(f"met {numbers}\\n")
    """
mpi = functools.cache(installation.find)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str
    seconds: float


def start(command, env=None, cwd=None):
    return subprocess.Popen(
        [str(word) for word in command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        text=True, env=os.environ | (env or {}), cwd=cwd, start_new_session=True,
    )  # fmt: skip


def finish(process, timeout=180):
    began = time.monotonic()
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise AssertionError(f"{process.args} hung: {process.communicate(timeout=10)}") from None
    return Outcome(process.returncode, out, err, time.monotonic() - began)


def run(command, timeout=180, **options):
    return finish(start(command, **options), timeout)


def passes(command, **options):
    outcome = run(command, **options)
    assert outcome.status == 0, outcome.out + outcome.err
    return outcome.out


def cli(*words):
    return [sys.executable, "-m", "shardparam", *words]


def met(out):
    """The numbers that the ranks of `MEETING` have printed, by rank."""
    return sorted(ast.literal_eval(line[4:]) for line in out.splitlines() if line.startswith("met "))


def launch(how, ranks, *words):
    """The command that runs a script under plain `mpirun`, `shardparam run`, or its simulation."""
    if how == "mpirun":
        return [*installation.launch_command(mpi(), ranks), sys.executable, *words]
    return cli("run", "-n", ranks, *["--simulate"] * (how == "simulate"), *words)


def script(folder, text, name="job.py"):
    path = folder / name
    path.write_text("import os, sys, time\nimport numpy as np\nimport shardparam as sp\n" + textwrap.dedent(text))
    return path


def in_new_process(function, *args):
    """The result of a test file's function that forks, which is safe only in a process without threads."""
    code = f"import runpy; print(runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}](*{args}))"
    paths = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return ast.literal_eval(passes([sys.executable, "-c", code], env={"PYTHONPATH": paths}))


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def descendants(process):
    listing = subprocess.run(["ps", "-eo", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
    pairs = [tuple(map(int, line.split())) for line in listing.splitlines()]
    family = [process]
    for member in family:
        family += [child for child, parent in pairs if parent == member]
    return family[1:]


def is_alive(process):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(process)], capture_output=True, text=True).stdout.strip()
    return state != "" and not state.startswith("Z")


def processes(path):
    """Those that have `path` on their command line, each as a line that starts with its id."""
    listing = subprocess.run(["ps", "-ww", "-eo", "pid,args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if str(path) in line]


def survivors(path):
    """The same, after a moment's grace."""
    for _ in range(50):
        if not (left := processes(path)):
            break
        time.sleep(0.1)
    return left
