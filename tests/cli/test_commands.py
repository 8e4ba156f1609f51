import json
import shutil
import sys
from collections import namedtuple

import jobs
import pytest
from expect import DATA
from safetensors.numpy import load_file

from shardparam.base.environment import THREAD_VARIABLES, cores
from shardparam.cli import doctor, main

CHECKPOINT = str(DATA / "checkpoint_v1")


def test_inspect(capsys):
    assert main(["inspect", CHECKPOINT, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["version"], found["ranks"], found["extra"]) == (1, 3, {"note": "version 1"})
    assert found["tensors"]["w"] == {"dtype": "float32", "shape": [5, 4], "bytes": 80, "pieces": 3, "optimizer": False}
    main(["inspect", CHECKPOINT])
    assert ["w", "float32", "(5,", "4)", "3", "80", "B"] in [
        line.split() for line in capsys.readouterr().out.splitlines()
    ]


def test_merge_leaves_out_optimizer_state_and_replaces_nothing(tmp_path, capsys):
    out = str(tmp_path / "m.safetensors")
    assert main(["merge", CHECKPOINT, out]) == 0
    assert load_file(out).keys() == {"w", "half", "count"} and "--with-optimizer" in capsys.readouterr().out
    for target in (out, str(tmp_path), str(shutil.copytree(CHECKPOINT, tmp_path / "c"))):
        with pytest.raises(SystemExit, match=r"exists|checkpoint's folder"):
            main(["merge", CHECKPOINT, target])
    main(["merge", CHECKPOINT, out := str(tmp_path / "all.safetensors"), "--with-optimizer"])
    assert (load_file(out)["optimizer/sgd/velocity.w"] == 1).all()


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["verify", CHECKPOINT], 0, "checksums match"),
        (["inspect", "no [such] file"], 1, "no [such] file"),
        (["merge", CHECKPOINT], 2, "out"),
        (["run", "-n", "0", "x.py"], 2, "number of ranks"),
        (["run", "-n", "2", "missing.py"], 1, "no file 'missing.py'"),
        (["layout", "--shape", "8,12", "--dev-mat", "2,3", "--tensor-map", "1,0"], 0, "[4:8, 8:12]"),
        (["layout", "--shape", "8,12", "--dev-mat", "2,3", "--tensor-map", "-1,0+1"], 0, "[0:8, 10:12]"),
        (["layout", "--shape", "8,12", "--dev-mat", "2,3", "--tensor-map", "0,0"], 2, "twice"),
    ],
)
def test_exit_codes_without_mpi(words, status, text):
    outcome = jobs.run(jobs.cli(*words), env={"MPI4PY_LIBMPI": "none"})
    assert outcome.status == status and text in outcome.out + outcome.err and "Traceback" not in outcome.err


@pytest.mark.launches
@pytest.mark.parametrize("how", ["run", "simulate"])
def test_run_passes_words_untouched_and_shares_the_cores(how, tmp_path, monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "beside.py").write_text("")
    code = """
        import beside, json, threadpoolctl
        own = sp.world().rank
        sp.world().barrier()
        assert own == sp.world().rank == sys.modules["__main__"].own and __name__ == "__main__"
        print(json.dumps([threadpoolctl.threadpool_info()[0]["num_threads"], sys.argv[1:]]))
        """
    words, usable = ["-n", "a b", ":", "$HOME", "--simulate", "'\"é", ""], len(cores())
    command = jobs.launch(how, 2, jobs.script(tmp_path, code, "my job.py"), *words)
    for env, threads in [({}, max(1, usable // 2)), ({"OMP_NUM_THREADS": str(usable)}, usable)]:
        assert list(map(json.loads, jobs.passes(command, env=env).splitlines())) == [[threads, words]] * 2


@pytest.mark.launches
def test_doctor():
    out = jobs.run(jobs.cli("doctor")).out
    assert jobs.mpi().vendor in out and jobs.mpi().mpiexec in out and "2-rank check    passed" in out
    broken = jobs.run(jobs.cli("doctor"), env={"MPI4PY_LIBMPI": "none"})
    assert broken.status == 1 and "pip install mpich" in broken.out


@pytest.mark.parametrize(("total", "free", "fix"), [(64, 64, "--shm-size"), (4096, 1, "mpich_shm_*"), (4096, 4000, "")])
def test_doctor_on_shared_memory(total, free, fix, tmp_path, monkeypatch):
    (tmp_path / "mpich_shm_1_0").touch()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(total << 20, free << 20))
    advice = doctor.shared_memory(str(tmp_path))[2]
    assert fix in advice and bool(fix) == bool(advice)


@pytest.mark.launches
def test_the_local_launch_script(tmp_path):
    command = [jobs.ROOT / "launch" / "local.sh", 2, jobs.script(tmp_path, "print(sp.world().size)")]
    assert jobs.passes(command, env={"PYTHON": sys.executable}).split() == ["2", "2"]
    (tmp_path / "hosts").write_text("localhost slots=2\n" if jobs.mpi().is_open_mpi else "localhost:2\n")
    command[:1] = [jobs.ROOT / "launch" / "hostfile.sh", tmp_path / "hosts"]
    assert jobs.passes(command, env={"PYTHON": sys.executable}).split() == ["2", "2"]


@pytest.mark.launches
@pytest.mark.parametrize("how", ["run", "simulate"])
def test_each_rank_runs_the_scripts_own_modules(how, tmp_path):
    (tmp_path / "package").mkdir()
    jobs.script(tmp_path / "package", "np.random.seed(0)\nmesh = sp.Mesh(x=-1)", "model.py")
    code = """
        unseeded = sp.world().all_gather(np.random.rand())
        from package.model import mesh
        mesh["x"].barrier()
        import package.model
        print(len(set(unseeded)), f"{np.random.rand():.4f}", package.model.mesh is mesh)
        """
    assert jobs.passes(jobs.launch(how, 2, jobs.script(tmp_path, code))) == "2 0.5488 True\n" * 2
