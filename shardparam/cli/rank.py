"""What each process of `shardparam run` executes. It is run as a file, to share out the cores before NumPy loads."""

import ast
import os
import runpy
import sys
from pathlib import Path

# Each of torchrun's variables, with its names under MPICH's launcher and Open MPI's.
_SOURCES = {
    "RANK": ("PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK"),
    "LOCAL_RANK": ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "LOCAL_WORLD_SIZE": ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}


def _place_in_job() -> dict[str, str]:
    """This rank's numbers, under torchrun's names. Open MPI's come last and win: a scheduler may set `PMI_RANK` too."""
    return {
        name: os.environ[source] for name, sources in _SOURCES.items() for source in sources if source in os.environ
    }


def main() -> None:
    is_module, is_profiled, words, of_job, on_one_host = ast.literal_eval(sys.argv[1])
    place = _place_in_job()
    # Importing it would import the package, and so NumPy.
    choose_threads = runpy.run_path(str(Path(__file__).parents[1] / "base" / "environment.py"))["choose_threads"]
    choose_threads(int(place.get("LOCAL_WORLD_SIZE", 1)), os.getppid())
    from shardparam.base import environment
    from shardparam.base.activity import OBSERVERS
    from shardparam.cli import profile
    from shardparam.cli.script import load_script
    from shardparam.runtime import job

    if place.get("LOCAL_WORLD_SIZE") == of_job["WORLD_SIZE"]:
        of_job |= on_one_host
    environment.choose(of_job | place)
    for stream in (sys.stdout, sys.stderr):
        # Whole lines, at once: progress shows, and ranks' lines do not mix.
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    clock = OBSERVERS.start_clock() if is_profiled else None
    try:
        load_script(words, is_module)()
    except SystemExit as exit:
        code = exit.code
        if code and job.handles_exits():
            job.abort(f"exited with {code!r}", code if isinstance(code, int) and code % 256 else 1)
        if code:
            raise
    if clock:
        profile.report(clock)


if __name__ == "__main__":
    main()
