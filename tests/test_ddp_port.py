"""examples/ddp_port.py, beside the DDP script that the manual's diff turns into it."""

import re

import jobs
import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.launches
PORT = (jobs.ROOT / "examples" / "ddp_port.py").read_text()
SHARDED = 'sp.from_torch(model, shard="dp")'
SPLITS = {
    "replicated": {SHARDED: "sp.from_torch(model)"},
    "sharded": {},
    "tensor-parallel": {
        SHARDED: 'sp.from_torch(model, mesh=mesh, shard="dp", tensor_parallel="tp", plan=PLAN)',
        "blocks = [": 'PLAN = {"?.1": "column", "?.3": "row"}\nblocks = [',
        "sampler = DistributedSampler(data)": "mesh = sp.Mesh(dp=-1, tp=2)\n"
        'sampler = DistributedSampler(data, mesh["dp"].size, mesh["dp"].rank)',
    },
}


def replaced(text, changes):
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def ddp_script():
    """The example, with each hunk of the diff undone."""
    diff = re.search(r"```diff\n(.*?)```", (jobs.ROOT / "docs" / "migrating.md").read_text(), re.S)[1]
    hunks = [hunk.splitlines(keepends=True) for hunk in diff.split("@@\n")]

    def side(hunk, sign):
        return "".join(line[1:] for line in hunk if line[0] in (" ", sign))

    return replaced(PORT, {side(hunk, "+"): side(hunk, "-") for hunk in hunks})


def figures(output):
    return [float(number) for line in re.findall(r"loss (\S+)  norm (\S+)", output) for number in line]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """DDP on Gloo, with a resume of its own."""
    folder = tmp_path_factory.mktemp("ddp")
    (folder / "ddp.py").write_text(ddp_script())
    assert "sp." not in ddp_script()
    command = [*jobs.launch("run", 1, folder / "ddp.py"), "--checkpoint", folder / "c.pt"]
    found = figures(
        "".join(jobs.passes([*command, "--epochs", epochs], env={"GLOO_SOCKET_IFNAME": "lo"}) for epochs in (2, 4))
    )
    assert len(found) == 8 and min(found[1::2]) > 0.25 and found[-2] < found[0] / 2
    return found


@pytest.mark.parametrize("split", SPLITS)
def test_it_trains_and_resumes_as_one_pytorch_process(split, one_process, tmp_path):
    (tmp_path / "port.py").write_text(replaced(PORT, SPLITS[split]))
    runs = [("run", 2, 1), ("simulate", 6, 3), ("mpirun", 4 if split == "tensor-parallel" else 3, 4)]
    outputs = [
        jobs.passes(jobs.launch(how, ranks, tmp_path / "port.py", "--checkpoint", tmp_path / "c", "--epochs", epochs))
        for how, ranks, epochs in runs
    ]
    assert figures("".join(outputs)) == pytest.approx(one_process, abs=1e-4)
