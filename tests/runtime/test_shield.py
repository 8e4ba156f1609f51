"""A stop signal that reaches every process of a job leaves the workers to their ranks."""

import os
import signal
import sys

import jobs
import preemption
import pytest

pytestmark = [pytest.mark.launches, pytest.mark.skipif(sys.platform != "linux", reason="the shield needs Linux")]


@pytest.mark.parametrize("how", ["run", "mpirun"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["TERM", "USR1"])
@pytest.mark.parametrize("workers", ["pool", "loader"])
def test_a_job_with_workers_saves_and_ends(workers, number, how, tmp_path):
    if workers == "loader":
        pytest.importorskip("torch")
    process = jobs.start(jobs.launch(how, 2, preemption.__file__, tmp_path, workers))
    jobs.until(lambda: (tmp_path / "ready").exists() or process.poll() is not None)
    family = jobs.descendants(process.pid)
    if jobs.mpi().is_open_mpi and (how, number) == ("mpirun", signal.SIGTERM):
        for member in family:  # that launcher would kill its ranks, so do as a scheduler does
            os.kill(member, number)
    else:
        process.send_signal(number)
    outcome = jobs.finish(process, 60)
    assert outcome.status == 0 and "Error" not in outcome.err and "died" not in outcome.err, outcome.err
    assert preemption.has_saved(tmp_path)
    jobs.until(lambda: not any(map(jobs.is_alive, family)), 10)


WORKER = """
    import multiprocessing, signal, subprocess

    def work(ready, has_handler):
        if has_handler:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        helper = subprocess.Popen(["sleep", "600"])
        helper.terminate()
        helper.wait()
        ready.set()
        time.sleep(600)

    def started(method, has_handler=False):
        context = multiprocessing.get_context(method)
        ready = context.Event()
        worker = context.Process(target=work, args=(ready, has_handler))
        worker.start()
        signal_from_outside(worker.pid, "USR1")  # as a spawned one starts up
        assert ready.wait(60)
        return worker

    def signal_from_outside(process, name):
        subprocess.run(["sh", "-c", f"kill -{name} {process}"], check=True)

    if __name__ == "__main__":
        stop = sp.StopSignal()
"""


def test_a_worker_outlives_the_signals_of_all_but_its_starter_unless_it_handles_them(tmp_path):
    code = """
        for method, has_handler in ("fork", False), ("fork", True), ("spawn", False), ("forkserver", True):
            worker = started(method, has_handler)
            signal_from_outside(worker.pid, "TERM")
            if not has_handler:
                worker.join(0.2)
                assert worker.is_alive()
                worker.terminate()
            worker.join()
            print(worker.exitcode)
        worker = started("fork")
        worker.join(0.2)
        stop.close()
        signal_from_outside(worker.pid, "TERM")
        worker.join()
        print(worker.exitcode)
        """
    out = jobs.passes([sys.executable, jobs.script(tmp_path, WORKER + code)], timeout=90)
    assert out.split() == ["-15", "7", "-15", "7", "-15"]


@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_daemon_or_a_worker_that_was_told_to_stop_ends_after_its_killed_rank(is_daemon, tmp_path):
    code = f"""
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon={is_daemon})
        worker.start()
        if not worker.daemon:
            signal_from_outside(worker.pid, "TERM")
        time.sleep(0.2)
        print(worker.pid, worker.is_alive(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
        """
    worker, was_alive = jobs.run([sys.executable, jobs.script(tmp_path, WORKER + code)], timeout=60).out.split()
    assert was_alive == "True"
    jobs.until(lambda: not jobs.is_alive(int(worker)), 10)


def test_sigterm_to_the_launcher_ends_a_job_that_does_not_handle_it(tmp_path):
    code = """
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)).start()
        sp.world().barrier()
        print("ready")
        time.sleep(600)
        """
    process = jobs.start(jobs.launch("run", 2, path := jobs.script(tmp_path, code)))
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    jobs.finish(process, 30)
    assert jobs.survivors(path) == []
