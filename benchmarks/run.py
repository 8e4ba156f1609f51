"""Run the benchmarks. Exits with 1 if a target is missed. Run nothing else on the machine meanwhile."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import hosts
import processes
import report

from shardparam.cli import installation

HERE = Path(__file__).parent


def job(command, suite, pattern, threads=1, label="", env=None):
    with tempfile.TemporaryDirectory() as folder:
        settings = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
        command = [*command, sys.executable, HERE / "worker.py", suite, folder, pattern]
        subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | settings | (env or {}))
        rows = Path(folder, "rows.jsonl")
        found = map(json.loads, rows.read_text().splitlines() if rows.exists() else [])
        return [row | {"name": row["name"] + label} for row in found]


def local(ranks):
    return installation.launch_command(installation.find(), ranks)


def shapes(pattern):
    """The five shapes, and the geometric means of their times."""
    rows = job(local(2), "shapes", pattern)
    if len(rows) > 1:
        means = {who: statistics.geometric_mean(row["seconds"][who] for row in rows) for who in rows[0]["seconds"]}
        rows.append({"name": "their geometric mean", "seconds": means, "targets": {"FSDP2": 2}})
        print(report.line(rows[-1]))
    return rows


def over_tcp(pattern):
    with hosts.two_hosts() as pair:
        return job(pair.launch_command(1), "tcp", pattern)


def over_limited_links(pattern):
    rows = []
    for gigabits in (1, 2.5):
        with hosts.two_hosts(gigabits) as pair:
            for ranks in (1, 2, 3, 4):
                rows += job(pair.launch_command(ranks), f"link-{gigabits}-{ranks}", pattern)
    return rows


def over_one_gigabit(pattern):
    """A user's own loop under each split. Without root there are no test hosts."""
    if os.geteuid():
        print("  skipped: the test hosts need root")
        return []
    with hosts.two_hosts(1) as pair:
        return job(pair.launch_command(1), "gigabit", pattern)


def on_open_mpi(pattern):
    venv = HERE.parent / ".venv-openmpi"
    mpi = installation.Installation("Open MPI", "", "", str(venv / "bin" / "mpiexec"))
    return job(
        installation.launch_command(mpi, 2),
        "openmpi",
        pattern,
        env={"MPI4PY_LIBMPI": str(venv / "lib" / "libmpi.so.40")},
    )


SECTIONS = {
    "targets": lambda pattern: job(local(2), "targets", pattern) + job(local(2), "trainer", pattern),
    "shapes": shapes,
    "threads": lambda pattern: job(local(1), "threads", pattern, threads=2),
    "startup": processes.startup,
    "memory": processes.memory,
    "gigabit": over_one_gigabit,
    "sweep": lambda pattern: job(local(2), "sweep", pattern),
    "ranks": lambda pattern: [row for n in (1, 2, 3, 4) for row in job(local(n), "ranks", pattern, label=f", -n {n}")],
    "openmpi": on_open_mpi,
    "links": over_limited_links,
    "tcp": over_tcp,
    "sizing": processes.sizing,
    "commands": processes.commands,
    "simulated": processes.simulated,
    "growth": processes.growth,
    "traffic": processes.traffic,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} or all (default: the first six)")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the cases whose names match")
    parser.add_argument("--write-docs", action="store_true", help="put the results in docs/performance.md")
    args = parser.parse_args()
    compileall.compile_dir(HERE.parent / "shardparam", quiet=1)  # as installing does, and did for the peers
    results = {}
    for name in SECTIONS if args.sections == ["all"] else args.sections or list(SECTIONS)[:6]:
        print(name, flush=True)
        results[name] = SECTIONS[name](args.only)
    if args.write_docs:
        report.write_docs(results)
    misses = [row["name"] for rows in results.values() for row in rows if report.missed(row)]
    sys.exit(f"missed: {'; '.join(misses)}" if misses else 0)


if __name__ == "__main__":
    main()
