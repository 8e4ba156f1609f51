"""Two test hosts on this machine: network namespaces joined by a veth pair. Needs root and iproute2."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from shardparam.cli import installation

ADDRESSES = ("10.213.0.1", "10.213.0.2")
LINK = "sp0"
_OWN_MEMORY = "mount -t tmpfs tmpfs /dev/shm"  # `ip netns exec` keeps mounts private


class Hosts(NamedTuple):
    prefix: str
    shell: Path  # stands in for ssh

    def launch_command(self, ranks_per_host: int) -> list[str]:
        """An MPICH `mpiexec` on the first host, whose ranks reach the other host by TCP only."""
        mpiexec, slots = installation.find().mpiexec, ",".join(f"{a}:{ranks_per_host}" for a in ADDRESSES)
        settings = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": LINK, "FI_PROVIDER": "tcp", "GLOO_SOCKET_IFNAME": LINK}
        return [
            *("ip", "netns", "exec", self.prefix + ADDRESSES[0], "sh", "-c", f'{_OWN_MEMORY}; exec "$@"', "sh"),
            *("env", *(f"{k}={v}" for k, v in settings.items())),
            *(mpiexec, "-launcher", "rsh", "-launcher-exec", str(self.shell), "-localhost", ADDRESSES[0]),
            *("-hosts", slots, "-n", str(2 * ranks_per_host)),
        ]

    def bytes_received(self) -> int:
        """By the second host."""
        link = _ip("-j", "-s", "-n", self.prefix + ADDRESSES[1], "link", "show", LINK)
        return json.loads(link)[0]["stats64"]["rx"]["bytes"]

    def processes(self, host: int) -> list[int]:
        return [int(pid) for pid in _ip("netns", "pids", self.prefix + ADDRESSES[host]).split()]


def bytes_sent_by_this_host() -> int:
    return int(Path("/sys/class/net", LINK, "statistics", "tx_bytes").read_text())


def _ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def two_hosts(gigabits: float | None = None):
    """The link carries so many a second each way, or all that the cores can copy."""
    prefix = f"shardparam{os.getpid()}-"
    first, second = names = [prefix + address for address in ADDRESSES]
    with contextlib.ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("link", "add", LINK, "netns", first, "type", "veth", "peer", "name", LINK, "netns", second)
        for name, address in zip(names, ADDRESSES):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                _ip("-n", name, "link", "set", link, "up")
            if gigabits:
                limit = ["root", "tbf", "rate", f"{gigabits}gbit", "burst", "256kb", "latency", "50ms"]
                _ip("netns", "exec", name, "tc", "qdisc", "add", "dev", LINK, *limit)
        for name in names:  # a link takes up to a second to come up, and UCX ignores it until then
            while "state UP" not in _ip("-n", name, "link", "show", LINK):
                time.sleep(0.05)
        shell = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "shell"
        shell.write_text(f'#!/bin/sh\nhost=$1; shift\nexec ip netns exec "{prefix}$host" sh -c "{_OWN_MEMORY}; $*"\n')
        shell.chmod(0o755)
        yield Hosts(prefix, shell)
