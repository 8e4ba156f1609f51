"""`shardparam run`: start a script on real or simulated ranks."""

import argparse
import os
import sys
from pathlib import Path

from shardparam.base import threads
from shardparam.cli import installation
from shardparam.cli.script import load_script
from shardparam.comm import launcher
from shardparam.comm.simulated import simulate

_RANK = str(Path(__file__).with_name("rank.py"))


class _Exit(Exception):
    """A simulated rank's `sys.exit` with a failing status."""


def _simulated(ranks: int, words: list[str], module: bool) -> int:
    import threadpoolctl

    from shardparam.cli.rank import THREAD_VARIABLES

    execute = load_script(words, module)

    def rank() -> None:
        try:
            execute()
        except SystemExit as exit:
            if exit.code:
                raise _Exit(exit.code) from None

    # BLAS rounds differently on another number of threads, so each rank gets what it would get under MPI.
    limit = None if any(name in os.environ for name in THREAD_VARIABLES) else max(1, len(threads.cores()) // ranks)
    try:
        with threadpoolctl.threadpool_limits(limit):
            simulate(rank, ranks=ranks)
    except _Exit as exit:
        (code,) = exit.args
        print(f"shardparam: exit status {code!r}, {exit.__notes__[0]}", file=sys.stderr)
        return code if isinstance(code, int) else 1
    return 0


def run(args: argparse.Namespace) -> int:
    words = args.script[1:] if args.script[0] == "--" else args.script
    for path in (None if args.module else words[0], args.hostfile):
        if path and not os.path.isfile(path):
            sys.exit(f"shardparam: there is no file {path!r}")
    if args.simulate:
        return _simulated(args.ranks, words, args.module)
    try:
        mpi = installation.find()
    except installation.NotInstalled as error:
        sys.exit(f"shardparam: {error}")
    command = [*installation.launch_command(mpi, args.ranks, args.hostfile), *args.mpi_arg]
    # mpiexec splits its command line at a lone colon, so the script's words travel in one argument.
    command += [sys.executable, "-P", _RANK, repr([args.module, *words])]
    os.execve(command[0], command, launcher.environment_for_new_job())
