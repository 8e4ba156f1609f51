"""The example across two hosts, which are network namespaces of this machine."""

import os
import runpy
import signal
import sys

import jobs
import pytest

import shardparam as sp

pytestmark = pytest.mark.hosts
TRAIN = jobs.ROOT / "examples" / "train_lm.py"


def test_training_over_tcp_survives_a_lost_host(tmp_path):
    def final_loss(command, *words):
        return jobs.passes([*command, "--tp", 2, "--steps", 400, *words], env=one_thread).splitlines()[-1]

    one_thread = {"OMP_NUM_THREADS": "1"}
    expected = final_loss(jobs.launch("simulate", 4, TRAIN))
    with runpy.run_path(jobs.ROOT / "benchmarks" / "hosts.py")["two_hosts"]() as hosts:
        command = [*hosts.launch_command(2), sys.executable, TRAIN]
        assert final_loss(command) == expected
        assert hosts.bytes_received() > 50e6

        process = jobs.start([*command, "--tp", 2, "--steps", 100_000, "--checkpoint", tmp_path / "c"], env=one_thread)
        assert any(line.startswith("step  100") for line in process.stdout)
        for pid in hosts.processes(1):
            os.kill(pid, signal.SIGKILL)
        assert jobs.finish(process, 60).status != 0
        assert jobs.survivors(tmp_path / "c") == []
        assert 50 <= sp.open_checkpoint(sp.Checkpoints(tmp_path / "c").latest())["optimizer/adam/steps"].read() < 400
        assert final_loss(command, "--checkpoint", tmp_path / "c") == expected
