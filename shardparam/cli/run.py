"""`shardparam run`: start a script on real or simulated ranks."""

import argparse
import functools
import importlib.util
import os
import random
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn
lazy import multiprocessing

import numpy as np
lazy import threadpoolctl

from shardparam.base import ambient, environment
from shardparam.base.progress import HAS_TERMINAL
from shardparam.cli import hostfile, installation, relay, rendezvous, restarts
from shardparam.cli.script import load_script
from shardparam.runtime import launcher
from shardparam.runtime.process_state import ProcessState
from shardparam.runtime.simulated import run_ranks
from shardparam.runtime.world import world

_RANK = str(Path(__file__).with_name("rank.py"))


class _Exit(Exception):
    """A simulated rank's `sys.exit` with a failing status."""


def _is_the_users(folder: str, module: ModuleType) -> bool:
    """Whether a module comes from the script's folder. Each rank runs those for itself, as it does the script."""
    spec = getattr(module, "__spec__", None)
    if spec is None or (top := spec.name.partition(".")[0]) == "shardparam":
        return False
    places = [spec.origin] if str(spec.origin).endswith(".py") else spec.submodule_search_locations or ()
    return any(
        f"{place}{os.sep}".startswith(os.path.join(folder, top + end)) for place in places for end in (os.sep, ".py")
    )


def _simulated(ranks: int, per_host: int | None, words: list[str], module: bool) -> int:
    # BLAS rounds differently on another number of threads, so each rank gets what it would get under MPI. The
    # variables reach the libraries that the script loads, and threadpoolctl the one that NumPy has loaded.
    environment.choose_threads(min(ranks, per_host or ranks))
    wanted = os.environ["OPENBLAS_NUM_THREADS"].partition(",")[0]
    limit = min(int(wanted), len(environment.cores())) if wanted.isdecimal() and int(wanted) else None
    execute, process, leave = load_script(words, module), os.getpid(), os._exit

    def exit_rank(status: int) -> NoReturn:
        (sys.exit if os.getpid() == process and ambient.current().sealed else leave)(status)

    os._exit = exit_rank
    multiprocessing.set_forkserver_preload([])  # the ranks share one server, so each worker imports the script itself

    def rank() -> None:
        # Processes that nobody seeds draw different numbers. These do too, but the same ones in every run.
        np.random.seed([0x5EED, world().rank])
        random.seed(f"rank {world().rank}")
        try:
            execute()
        except SystemExit as exit:
            if exit.code:
                raise _Exit(exit.code) from None

    try:
        with threadpoolctl.threadpool_limits(limit):
            run_ranks(rank, ranks, per_host, ProcessState(ranks, functools.partial(_is_the_users, sys.path[0])))
    except _Exit as exit:
        (code,) = exit.args
        print(f"shardparam: exit status {code!r}, {exit.__notes__[0]}", file=sys.stderr)
        return code if isinstance(code, int) else 1
    return 0


def _check_file(path: str) -> None:
    if os.path.isfile(path):
        return
    hint = "; name the script alone, without python" if Path(path).name.startswith("python") else ""
    if path.isidentifier() and importlib.util.find_spec(path):
        hint = f"; to run the module, write -m {path}"
    sys.exit(f"shardparam: there is no file {path!r}{hint}")


def _become_mpiexec(args: argparse.Namespace, words: list[str]) -> NoReturn:
    try:
        mpi = installation.find()
    except installation.NotInstalled as error:
        sys.exit(f"shardparam: {error}")
    try:
        hosts = hostfile.read(args.hostfile) if args.hostfile else []
    except (ValueError, OSError) as error:
        sys.exit(f"shardparam: cannot use the hostfile {args.hostfile}: {error}")

    def launching(ranks: int) -> list[str]:
        path = hostfile.write(hosts, mpi.is_open_mpi) if hosts else None
        return installation.launch_command(mpi, ranks, path, args.mpi_arg)

    # The variables that torchrun gives all ranks alike. The ranks add their own, and see whether they share a host.
    variables = launcher.environment_for_new_job()
    given = {name: variables[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in variables}
    of_job = {"WORLD_SIZE": str(args.ranks), "MASTER_PORT": str(rendezvous.free_port())}
    if len(given) < 2 and (hosts or args.mpi_arg or rendezvous.has_host_list(variables)):
        of_job |= rendezvous.ask_rank_0(launching(1), [host.name for host in hosts], variables)
    of_job[HAS_TERMINAL] = "1" if sys.stderr.isatty() else ""
    on_one_host = {"MASTER_ADDR": rendezvous.LOOPBACK}
    # mpiexec splits its command line at a lone colon, so all this travels in one argument.
    orders = repr([args.module, args.profile, words, of_job | given, on_one_host | given])
    command = [*launching(args.ranks), sys.executable, "-P", _RANK, orders]
    if mpi.is_open_mpi:
        relay.start(args.ranks)
    os.execve(command[0], command, variables)


def _once(args: argparse.Namespace, words: list[str]) -> list[str]:
    """The same command, without `--restarts`."""
    values = [("--ranks", args.ranks), ("--hostfile", args.hostfile), ("--ranks-per-host", args.ranks_per_host)]
    options = [f"{name}={value}" for name, value in values if value] + [f"--mpi-arg={word}" for word in args.mpi_arg]
    flags = {"--simulate": args.simulate, "--profile": args.profile, "-m": args.module}
    options += [name for name, is_given in flags.items() if is_given]
    return [sys.executable, "-P", "-m", "shardparam", "run", *options, "--", *words]


def run(args: argparse.Namespace) -> int:
    words = args.script[1:] if args.script[0] == "--" else args.script
    if not args.module:
        _check_file(words[0])
    if args.hostfile:
        _check_file(args.hostfile)
    if (launch := launcher.launch()) and (launch.size or 1) > 1:
        sys.exit("shardparam: `run` starts the ranks itself; under mpirun or srun, start `python script.py`")
    if args.restarts:
        return restarts.supervise(_once(args, words), args.restarts)
    if args.simulate:
        return _simulated(args.ranks, args.ranks_per_host, words, args.module)
    _become_mpiexec(args, words)
