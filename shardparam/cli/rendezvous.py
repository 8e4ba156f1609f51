"""Where `torch.distributed`'s ranks meet: `MASTER_ADDR` is rank 0's host, and `MASTER_PORT` a free port there.

Only `mpiexec` knows where rank 0 will run. If that may be another host, it first runs this file there, as a job of one.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

LOOPBACK = "127.0.0.1"
# With any of these, `mpiexec` takes its hosts from a scheduler or a file.
_OF_HOST_LISTS = re.compile(r"SLURM_JOB_?ID|PBS_NODEFILE|LSB_\w*HOSTS|PE_HOSTFILE|HYDRA_HOST_FILE|\w+_MCA_\w+_hostfile")
_ANSWER = re.compile(r"rendezvous at (\S+) port (\d+)")
_ANSWER_SECONDS = 60


def has_host_list(environment: Mapping[str, str]) -> bool:
    return any(map(_OF_HOST_LISTS.fullmatch, environment))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def ask_rank_0(launch_one: Sequence[str], hosts: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The two variables, from a process that `launch_one` starts. A failure is left to the job to report."""
    command = [*launch_one, sys.executable, "-P", __file__, *hosts]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, env=environment, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, text=True, close_fds=False
    ) as process:
        try:
            answer = _ANSWER.search(process.communicate(timeout=_ANSWER_SECONDS)[0])
        except subprocess.TimeoutExpired:
            process.terminate()
            return {}
    return {"MASTER_ADDR": answer[1], "MASTER_PORT": answer[2]} if answer else {}


def _own_name(hosts: Sequence[str]) -> str:
    """This host as the user's list names it, since its own name may mean nothing to the others."""
    for host in hosts:
        with contextlib.suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            with socket.socket(family, kind) as probe:
                probe.bind(address)  # which only an address of this host allows
            if host not in ("localhost", LOOPBACK, "::1"):
                return host
    return os.uname().nodename


if __name__ == "__main__":
    print(f"rendezvous at {_own_name(sys.argv[1:])} port {free_port()}")
