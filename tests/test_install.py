"""The package as users install it: in a clean venv, away from the checkout."""

import os
import shutil
import sys
import tomllib

import jobs
import pytest
from expect import DATA

pytestmark = pytest.mark.installs


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_read_only_install(source, tmp_path):
    def passes(*command, **options):
        return jobs.passes(command, cwd=tmp_path, timeout=900, **options)

    if source == "wheel":
        passes(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, jobs.ROOT)
    url = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+{jobs.ROOT.as_uri()}"
    venv, train = tmp_path / "venv", shutil.copy(jobs.ROOT / "examples" / "train_lm.py", tmp_path)
    passes(sys.executable, "-m", "venv", venv)
    passes(venv / "bin/pip", "install", "-q", url)
    no_mpi = {"MPI4PY_LIBMPI": str(venv / "lib")}  # even if the machine has one
    simulated = passes(venv / "bin/shardparam", "run", "-n", 2, "--simulate", train, "--steps", 20, env=no_mpi)
    assert "bfloat16" in passes(venv / "bin/shardparam", "inspect", DATA / "checkpoint_v1", env=no_mpi)

    passes(venv / "bin/pip", "install", "-q", f"shardparam[mpich] @ {url}" if source == "wheel" else "mpich")
    # Permissions do not stop root, but files in the place of the cache folders do.
    for cache in list(next(venv.glob("lib/*/site-packages/shardparam")).rglob("__pycache__")):
        shutil.rmtree(cache)
        cache.touch()
    # With a home, the ranks fill a cold kernel cache together and the second job reads it.
    for home in [tmp_path / "home"] * 2 if source == "wheel" else [os.devnull]:
        env = {"HOME": str(home), "XDG_CACHE_HOME": f"{home}/.cache", "OMP_NUM_THREADS": "1"}
        real = passes(venv / "bin/mpirun", "-n", 2, venv / "bin/python", train, "--steps", 20, env=env)
        assert real.splitlines()[-1] == simulated.splitlines()[-1]
    assert any(tmp_path.glob("home/**/*.nbi")) == (source == "wheel")


def test_the_lowest_versions_on_the_systems_own_mpi(tmp_path):
    """As on a cluster: no MPI wheel, but Debian's Open MPI 4."""
    project = tomllib.loads((jobs.ROOT / "pyproject.toml").read_text())["project"]
    lowest = [need.replace(">=", "==") for need in project["dependencies"] + project["optional-dependencies"]["test"]]
    bin, env = tmp_path / "venv" / "bin", {"NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}

    def passes(*command):
        return jobs.passes(command, cwd=jobs.ROOT, env=env, timeout=900)

    passes(sys.executable, "-m", "venv", bin.parent)
    passes(bin / "pip", "install", "-q", *lowest, jobs.ROOT)
    assert "Open MPI 4" in passes(bin / "shardparam", "doctor")
    chosen = [
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/test_model.py",
        "tests/comm",
        "tests/checkpoint/reading/test_load.py",
    ]
    passes(bin / "shardparam", "run", "-n", 2, "-m", "pytest", "--with-mpi", "-m", "ranks", *chosen)
    passes(
        bin / "pytest", *chosen[:3], "tests/init/test_generator.py", "tests/checkpoint/test_round_trip.py", "tests/cli"
    )
