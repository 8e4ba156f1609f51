"""Real work on a Python that lacks some calls, and with older versions of PyTorch and JAX."""

import sys

import jobs
import pytest

# The first are missing from conda-forge's and uv's Python for Linux, and the others on macOS.
LACKING = {
    "conda": {
        "os": ["memfd_create", "copy_file_range", "pidfd_open", "RWF_NOWAIT"],
        "signal": ["pidfd_send_signal"],
        "mmap": ["MADV_FREE"],
        "fcntl": ["F_ADD_SEALS", "F_GET_SEALS"],
    },
    "macos": {
        "os": ["memfd_create", "sched_getaffinity", "sched_setaffinity", "pipe2", "eventfd", "O_TMPFILE", "O_DIRECT"],
        "mmap": ["MADV_HUGEPAGE", "MAP_POPULATE"],
    },
}


def python_without(names, folder):
    """The environment of a job in which every Python lacks these names."""
    removal = f"for module, names in {names}.items():\n    for name in names: vars(__import__(module)).pop(name, None)"
    (folder / "sitecustomize.py").write_text(removal)
    return {"PYTHONPATH": f"{folder}:{jobs.ROOT}"}


@pytest.mark.launches
@pytest.mark.parametrize("build", LACKING)
def test_training_and_saving_without_the_calls_that_some_builds_lack(build, tmp_path):
    env = python_without(LACKING[build], tmp_path)
    assert jobs.passes([sys.executable, "-c", "import os; print(hasattr(os, 'memfd_create'))"], env=env) == "False\n"
    (tmp_path / "hosts").write_text("localhost:2")
    train = [jobs.ROOT / "examples" / "train_lm.py", "--checkpoint", tmp_path / "run", "--steps"]
    command = jobs.launch("run", 2, "--hostfile", tmp_path / "hosts", *train)
    jobs.passes([*command, 3], env=env)
    assert "resumed at step 3" in jobs.passes([*command, 5], env=env)


SHARDED = """
    import torch
    with sp.torch.lazy():
        model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 2))
        torch.nn.init.orthogonal_(model[0].weight)
    opt = sp.optim.SGD(sp.from_torch(model, shard="dp").init_data(), 0.001)
    losses = []
    for _ in range(2):
        loss = (model(torch.ones(3, 200)) - 1).square().mean()
        loss.backward()
        opt.step()
        losses.append(loss.item())
    assert losses[1] < losses[0]
"""


@pytest.mark.launches
def test_a_sharded_module_without_those_calls(tmp_path):
    pytest.importorskip("torch")
    names = LACKING["conda"] | {"os": [*LACKING["conda"]["os"], *LACKING["macos"]["os"], "preadv", "pwritev"]}
    jobs.passes(jobs.launch("run", 2, jobs.script(tmp_path, SHARDED)), env=python_without(names, tmp_path))


@pytest.mark.parametrize(("name", "found", "needed"), [("torch", "2.15.0", "2.16"), ("jax", "0.9.1", "0.12")])
def test_a_version_that_cannot_work_is_refused_before_anything_of_it_is_used(name, found, needed, tmp_path):
    (tmp_path / f"{name}.py").write_text(f"__version__ = {found!r}")
    outcome = jobs.run([sys.executable, jobs.script(tmp_path, f"sp.{name}")])
    assert f"sp.{name} needs {name} {needed} or newer, but this is {name} {found}" in outcome.err
