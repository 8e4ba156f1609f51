"""Finding the MPI that mpi4py loads, and the `mpiexec` that belongs to it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from shardparam.runtime import launcher

# A process of its own loads the library without starting it, and asks the dynamic linker which file that was.
_PROBE = """
import ctypes, json, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
info = (ctypes.c_char_p * 4)()
ctypes.CDLL(None).dladdr(ctypes.CDLL(MPI.__file__).MPI_Init, info)
name, version = MPI.get_vendor()
print(json.dumps([name, ".".join(map(str, version)), info[0].decode()]))
"""


class Installation(NamedTuple):
    vendor: str
    version: str
    library: str
    mpiexec: str

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"


class NotInstalled(RuntimeError):
    pass


def _is_open_mpi(mpiexec: str) -> bool:
    answer = subprocess.run([mpiexec, "--version"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return any(word in answer.stdout + answer.stderr for word in ("Open MPI", "OpenRTE", "open-mpi"))


def find() -> Installation:
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if probe.returncode:
        raise NotInstalled(launcher.NO_LIBRARY)
    vendor, version, library = json.loads(probe.stdout.splitlines()[-1])
    # The launcher lies in the `bin` beside the library's `lib`. Under /usr several MPIs may share that.
    for prefix in Path(library).resolve().parents[1:4]:
        if str(prefix) not in ("/", "/usr") and (found := shutil.which("mpiexec", path=prefix / "bin")):
            return Installation(vendor, version, library, found)
    for name in ("mpiexec.openmpi" if vendor == "Open MPI" else "mpiexec.mpich", "mpiexec", "mpirun"):
        if (found := shutil.which(name)) and _is_open_mpi(found) == (vendor == "Open MPI"):
            return Installation(vendor, version, library, found)
    raise NotInstalled(
        f"mpi4py loads {vendor} from {library}, but that MPI's mpiexec is neither beside it nor on PATH; add it to PATH"
    )


def launch_command(mpi: Installation, ranks: int, hostfile: str | None = None) -> list[str]:
    command = [mpi.mpiexec, "-n", str(ranks)]
    if mpi.is_open_mpi:
        command += ["--oversubscribe", "--bind-to", "none", *["--allow-run-as-root"] * (os.geteuid() == 0)]
    return command + (["--hostfile" if mpi.is_open_mpi else "-f", hostfile] if hostfile else [])
