"""Runs the manual's code.

A `python` block's first line may be a comment with its command, or with only a file's name, for others to import. A
`text` block after it is its output.
"""

import importlib.util
import inspect
import re
import shlex
import sys

import jobs
import pytest

import shardparam as sp

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```(\w+)\n(.*?)```\n(?:```text\n(.*?)```)?", re.S)


def commands(code, how):
    """The file's name, and how to run it."""
    if module := re.match(r"# (\w+\.py)\n", code):
        return module[1], None
    if ranks := re.match(r"#.*shardparam run -n (\d+)", code):
        return "test_block.py", jobs.launch(how, ranks[1], "test_block.py")
    return "test_block.py", [
        sys.executable,
        *["-m", "pytest", "-q"] * code.split("\n")[0].endswith("pytest"),
        "test_block.py",
    ]


@pytest.mark.parametrize("how", [pytest.param("run", marks=pytest.mark.launches), "simulate"])
@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name)
def test_code_blocks(page, how, tmp_path):
    lacks_peers = False
    for language, code, output in BLOCK.findall(page.read_text()):
        if language == "python" and "import torch" in code and not importlib.util.find_spec("peft"):
            lacks_peers = True
        elif language == "python":
            name, command = commands(code, how)
            (tmp_path / name).write_text(code)
            assert command is None or jobs.passes(command, cwd=tmp_path) == output or "pytest" in command
        elif language == "console":
            for command, expected in re.findall(r"^\$ shardparam (.*)\n((?:[^$].*\n)*)", code, re.M):
                assert jobs.passes(jobs.cli(*shlex.split(command)), cwd=tmp_path) == expected
        elif language != "diff":  # test_examples.py applies that
            targets = re.findall(r"^([\w-]+):", (jobs.ROOT / "Makefile").read_text(), re.M)
            assert all(line.split()[:2] in [["make", target] for target in targets] for line in code.splitlines())
    if lacks_peers:
        pytest.skip("its PyTorch programs need `make peers`")


def test_every_program_of_the_tutorial_has_the_same_loss():
    losses = re.findall(r"^loss .*", (jobs.ROOT / "docs" / "tutorial.md").read_text(), re.M)
    assert len(losses) == 5 and len(set(losses)) == 1


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / file).exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_in_the_api_page():
    text = (jobs.ROOT / "docs" / "api.md").read_text()
    assert [name for name in sp.__all__ if f"sp.{name}" not in text] == []


def test_help_names_the_arguments_of_everything_public():
    made_for_you = (
        sp.Communicator,
        sp.VarType,
        sp.WeightNorm,
        sp.WeightNormParamAttr,
        sp.CheckpointError,
        sp.CollectiveError,
    )
    public = [getattr(module, name) for module in (sp, sp.optim) for name in module.__all__]
    for item in filter(callable, public):
        names = () if item in made_for_you else inspect.signature(item).parameters
        assert item.__doc__ and [name for name in names if name not in item.__doc__] == [], item
