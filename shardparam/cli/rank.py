"""What each process of `shardparam run` executes. It is run as a file, to share out the cores before NumPy loads."""

import ast
import os
import runpy
import sys
from pathlib import Path


def main() -> None:
    neighbours = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    # Importing it would import the package, and so NumPy.
    environment = runpy.run_path(str(Path(__file__).parents[1] / "base" / "environment.py"))
    environment["choose_threads"](int(neighbours), os.getppid())
    from shardparam.cli.script import load_script
    from shardparam.runtime import job

    is_module, *words = ast.literal_eval(sys.argv[1])
    for stream in (sys.stdout, sys.stderr):
        # Whole lines, at once: progress shows, and ranks' lines do not mix.
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    try:
        load_script(words, is_module)()
    except SystemExit as exit:
        code = exit.code
        if code and job.is_guarded():
            job.abort(f"exited with {code!r}", code if isinstance(code, int) and code % 256 else 1)
        raise


if __name__ == "__main__":
    main()
