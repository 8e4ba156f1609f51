"""Benchmarks of whole processes: start-up, memory, commands, simulation and growth."""

import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import report

from shardparam.cli import installation

HERE = Path(__file__).parent
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
CLI = [sys.executable, "-m", "shardparam"]


def output(command, threads=ONE_THREAD):
    env = os.environ | threads | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


def program(*words, ranks=None, script="programs.py"):
    launch = installation.launch_command(installation.find(), ranks) if ranks else []
    return [*launch, sys.executable, HERE / script, *map(str, words)]


def operations(way, *sizes):
    """One process has all the cores, and real ranks have one each."""
    command = program(way, *sizes, ranks=2 if way == "real" else None, script="operations.py")
    return json.loads(output(command, ONE_THREAD if way == "real" else {}))


def wall_time(command, before=lambda: None, all_cores=False):
    times = []
    for _ in range(6):
        before()
        start = time.perf_counter()
        output(command, {} if all_cores else ONE_THREAD)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def section(rows):
    def run(pattern):
        kept = []
        for row in rows():
            if re.search(pattern, row["name"]):
                print(report.line(row), flush=True)
                kept.append(row)
        return kept

    return run


def limited(name, value, limit, text):
    return {"name": name, "found": text(value), "limit": text(limit), "met": value <= limit}


def ratio(value):
    return f"{value:.2f}"


@section
def startup():
    checkpoint = HERE.parent / "tests" / "data" / "checkpoint_v1"
    with tempfile.TemporaryDirectory() as folder:
        output(program("write_model", f"{folder}/c", 1))
        for name, command in {
            "`import shardparam`": [sys.executable, "-c", "import shardparam"],
            "`shardparam --help`": [*CLI, "--help"],
            "`shardparam layout`": [*CLI, "layout", "--shape", "8,12", "--dev-mat", "2,3", "--tensor-map", "1,0"],
            "`shardparam inspect`, GPT-2": [*CLI, "inspect", f"{folder}/c"],
            "`shardparam inspect`, with bfloat16": [*CLI, "inspect", checkpoint],
        }.items():
            yield limited(name, wall_time(command), 0.3, report.duration)
        store = Path(folder, "store")
        ours = wall_time(program("tiny_job", ranks=2))
        theirs = wall_time(program("tiny_torch_job", store, ranks=2), lambda: store.unlink(missing_ok=True))
    name = f"a tiny 2-rank job, {report.duration(ours)}, over its PyTorch twin, {report.duration(theirs)}"
    yield limited(name, ours / theirs, 0.5, ratio)
    yield limited("`summary()` of 70 B values on 1,024 ranks", float(output(program("summary"))), 1, report.duration)


def mib(amount):
    return f"{amount:,.0f} MiB"


@section
def memory():
    for scale in (1, 10):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            found = json.loads(output(program("memory", folder, scale, ranks=2)))
        for name, peak in found.items():
            yield limited(f"{name}, GPT-2 x {scale}", peak, 64, mib)
    for layers, width in (6, 512), (20, 2048):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            size, peak, limit = json.loads(output(program("sharded_memory", folder, layers, width, ranks=2)))
        yield limited(f"a sharded transformer of {size / 1e6:,.0f} M, all its memory", peak, limit, mib)
    peak = float(output(program("linears_memory", ranks=4)))
    yield limited("48 `Linear(2048, 2048)` sharded over 4 ranks", peak, 896, mib)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for width in 64, 1024:
            output(program("write_mixtral", f"{folder}/{width}", width))
        peaks, limit = json.loads(output(program("pretrained_memory", f"{folder}/64", f"{folder}/1024", ranks=2)))
    for name, peak in zip(("opening a Mixtral of 220 M", "training it", "exporting it"), peaks):
        yield limited(name, peak, limit, mib)
    for ranks in (2, 4):
        share = float(output(program("state_share", ranks=ranks)))
        yield limited(f"AdamW state per rank over one process's, {ranks} ranks", share, 1.001 / ranks, ratio)


@section
def sizing():
    for number, split in itertools.product(range(5), ("sharded", "replicated")):
        name, *figures = json.loads(output(program(number, split, ranks=2, script="sizing.py")))
        for what, (said, found) in ("peak", figures[:2]), ("sent", figures[2:]):
            shown = f"{mib(found / 2**20)}; `summary` says {mib(said / 2**20)}"
            is_close = abs(said / found - 1) <= 0.15
            yield {"name": f"{name}, {split}: {what}", "found": shown, "limit": "15%", "met": is_close}


@section
def commands():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for name in "cd":
            output(program("write_model", f"{folder}/{name}", 1, ranks=2))
        out = Path(folder, "out.safetensors")
        clear = functools.partial(out.unlink, missing_ok=True)
        for name, words, peer, twin in [
            ("merge GPT-2 from 2 files", ["merge", f"{folder}/c", out], "safetensors", "library_merge"),
            (
                "the same, to bfloat16",
                ["merge", "--dtype", "bfloat16", f"{folder}/c", out],
                "safetensors",
                "library_cast",
            ),
            ("diff of two GPT-2", ["diff", f"{folder}/c", f"{folder}/d"], "safetensors", "library_diff"),
            ("verify GPT-2", ["verify", f"{folder}/c"], "read and hash", "plain_verify"),
        ]:
            contenders = {"ours": [*CLI, *words], peer: program(twin, f"{folder}/c", out)}
            seconds = {who: wall_time(line, clear, all_cores=True) for who, line in contenders.items()}
            yield {"name": name, "seconds": seconds, "targets": {}}


@section
def simulated():
    found = {"ours": operations("simulated"), "PyTorch": operations("threaded"), "2 real ranks": operations("real")}
    for name in found["ours"]:
        yield {"name": name, "seconds": {who: seconds[name] for who, seconds in found.items()}, "targets": {}}


@section
def growth():
    for what, small, large in [("size", (20, 500_000), (20, 5_000_000)), ("number", (2000, 64), (20_000, 64))]:
        before, after = operations("real", *small), operations("real", *large)
        for name in list(before)[:5]:
            text = f"{name.split(',')[0]}: time at ten times the {what} of tensors, over the time before"
            yield limited(text, after[name] / before[name], 20, lambda value: f"{value:.1f}")


@section
def traffic():
    for hosts, each in (2, 1), (2, 3), (2, 4), (2, 16), (4, 6), (8, 8), (16, 16), (64, 16):
        messages, notes, sent = json.loads(output(program("traffic", hosts, each)))
        least = 2 * (hosts - 1) / hosts
        found = f"{sent:.2f} S in {messages:,.0f} messages and {notes:.0f} notes"
        yield {
            "name": f"{hosts} hosts of {each}",
            "found": found,
            "limit": f"{1.05 * least:.2f} S",
            "met": sent <= 1.05 * least,
        }
