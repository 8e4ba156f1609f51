"""Finding the MPI that mpi4py loads, and the `mpiexec` that belongs to it."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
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
_FORWARDED = re.compile(r"\w+_(NUM|MAXIMUM)_THREADS|PYTHON\w+|(NUMBA|SHARDPARAM|MPI4PY)_\w+")


class Installation(NamedTuple):
    """The MPI that mpi4py loads: its library's file, and the launcher that belongs to it."""

    vendor: str
    version: str
    library: str
    mpiexec: str

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"


class NotInstalled(RuntimeError):
    """mpi4py finds no MPI library, or the library has no launcher."""


def _is_open_mpi(mpiexec: str) -> bool:
    answer = subprocess.run([mpiexec, "--version"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return any(word in answer.stdout + answer.stderr for word in ("Open MPI", "OpenRTE", "open-mpi"))


def find() -> Installation:
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if probe.returncode:
        raise NotInstalled(launcher.no_library(re.split(r"(?m)^(?=\w+Error)", probe.stderr)[-1].strip()))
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


def _chooses_binding(words: Sequence[str]) -> bool:
    given = " ".join([*words, *(name for name in os.environ if "_MCA_" in name)])
    return re.search(r"bind-?(to|ing)|(?i:\bpe(-list)?=)|cpu-?(set|list)|rankfile|cpus-per", given) is not None


def _open_mpi_flags(words: Sequence[str]) -> list[str]:
    """Those that make it behave as MPICH does by default, unless the user's `words` choose otherwise."""
    flags = []
    if os.geteuid() == 0:
        flags.append("--allow-run-as-root")
    if "oversubscribe" not in " ".join(words).lower():
        flags.append("--oversubscribe")
    if not _chooses_binding(words):
        flags += ["--bind-to", "none"]
    named = {word.partition("=")[0] for word in words}
    for name in sorted(launcher.environment_for_new_job().keys() - named):
        if _FORWARDED.fullmatch(name):
            flags += ["-x", name]
    return flags


def launch_command(mpi: Installation, ranks: int, hostfile: str | None = None, words: Sequence[str] = ()) -> list[str]:
    """`words` are the user's for `mpiexec`, which win over ours."""
    command = [mpi.mpiexec, "-n", str(ranks)]
    if mpi.is_open_mpi:
        command += _open_mpi_flags(words)
    if hostfile:
        command += ["--hostfile" if mpi.is_open_mpi else "-f", hostfile]
    return [*command, *words]
