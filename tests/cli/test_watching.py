"""`shardparam run --restarts` and `--profile`, the allocator's setting, and progress bars."""

import os
import re
import signal
import sys

import jobs
import numpy as np
import pytest

import shardparam as sp
from shardparam.base import progress

COUNTING = """
    world = sp.world()
    if world.rank == 0:
        with open(sys.argv[1], "a") as file:
            file.write("x")
    world.barrier()
    """


@pytest.mark.launches
@pytest.mark.parametrize("how", ["run", "simulate"])
@pytest.mark.parametrize(("restarts", "starts", "is_well"), [(1, 2, False), (5, 3, True)])
def test_a_failed_job_starts_again_until_it_ends_well(how, restarts, starts, is_well, tmp_path):
    script = jobs.script(tmp_path, COUNTING + "assert world.rank == 0 or os.path.getsize(sys.argv[1]) == 3\n")
    outcome = jobs.run(jobs.launch(how, 2, "--restarts", restarts, script, tmp_path / "a count", "--", ":"))
    assert ((tmp_path / "a count").stat().st_size, outcome.status == 0) == (starts, is_well)
    assert outcome.err.count("; restart") == starts - 1


@pytest.mark.launches
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_that_was_stopped_does_not_start_again(number, tmp_path):
    script = jobs.script(tmp_path, COUNTING + "print('up')\n    time.sleep(100)\n")
    process = jobs.start(jobs.launch("run", 2, "--restarts", 3, script, tmp_path / "count"))
    assert process.stdout.readline() == "up\n"
    os.kill(process.pid, number)
    assert "restart" not in jobs.finish(process, 60).err
    assert (tmp_path / "count").read_text() == "x"
    assert not jobs.survivors(tmp_path / "count")


@pytest.mark.launches
def test_the_profile_shows_the_slow_rank_and_the_traffic(tmp_path):
    code = """
        world = sp.world()
        world.barrier()
        time.sleep(2 * world.rank)
        world.all_reduce(np.ones(2**20))
        sys.exit(0)
        """
    outcome = jobs.run(jobs.launch("run", 2, "--profile", jobs.script(tmp_path, code)))
    header, fast, slow = (re.split(r"\s{2,}", line) for line in outcome.err.splitlines()[-3:])
    fast, slow = dict(zip(header, fast)), dict(zip(header, slow))
    assert outcome.status == 0
    assert float(slow["computing"].split()[0]) >= 2
    assert float(fast["waiting"].split()[0]) > float(slow["waiting"].split()[0])
    assert (fast["sent on host"], fast["between hosts"]) == ("8.0 MiB", "0 B")


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_importing_chooses_huge_pages_unless_the_user_has_chosen(given, expected, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    code = "import os, shardparam; print(os.environ['THP_MEM_ALLOC_ENABLE'], end='')"
    assert jobs.passes([sys.executable, "-c", code], env=given and {"THP_MEM_ALLOC_ENABLE": given}) == expected


@pytest.mark.parametrize(("terminal", "patience", "is_shown"), [("1", 0, True), ("1", 1e9, False), ("", 0, False)])
def test_only_long_work_on_a_terminal_shows_progress(terminal, patience, is_shown, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(progress.HAS_TERMINAL, terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", patience)
    params = [sp.Parameter(np.ones(1000), "w")]
    sp.save(tmp_path / "c", params)
    sp.load(tmp_path / "c", params)
    shown = capsys.readouterr().err
    assert ("saving" in shown, "loading" in shown) == (is_shown, is_shown)
