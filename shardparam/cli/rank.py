"""What each process of `shardparam run` executes. It is run as a file, to share out the cores before NumPy loads."""

import ast
import os
import sys

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def _cores_of(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def divide_cores(neighbours: int, launcher: int = 0) -> None:
    """Give each of so many ranks on this host an equal number of threads, unless the user has set any.

    They share the cores of the process that launched them, which may have pinned each to a few.
    """
    count = max(1, min(_cores_of(0), max(_cores_of(0), _cores_of(launcher)) // neighbours))
    given = [os.environ[name] for name in THREAD_VARIABLES if name in os.environ]
    for name in THREAD_VARIABLES:
        os.environ.setdefault(name, given[0] if given else str(count))


def main() -> None:
    neighbours = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    divide_cores(int(neighbours), os.getppid())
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
