"""Runs the manual's code. A `text` block after a `python` block is its output, and a first-line comment its command."""

import re
import shlex
import sys

import jobs
import pytest

import shardparam as sp

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```(\w+)\n(.*?)```\n(?:```text\n(.*?)```)?", re.S)


def commands(code, path):
    if ranks := re.match(r"#.*shardparam run -n (\d+)", code):
        return [jobs.launch(how, ranks[1], path) for how in ("run", "simulate")]
    return [[sys.executable, *["-m", "pytest", "-q"] * code.split("\n")[0].endswith("pytest"), path]]


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name)
def test_code_blocks(page, tmp_path):
    for language, code, output in BLOCK.findall(page.read_text()):
        if language == "python":
            if "import torch" in code:
                pytest.importorskip("torch")
            (tmp_path / "test_block.py").write_text(code)
            for command in commands(code, "test_block.py"):
                printed = jobs.passes(command, cwd=tmp_path)
                assert printed == output or "pytest" in command
        elif language == "console":
            for command, expected in re.findall(r"^\$ shardparam (.*)\n((?:[^$].*\n)*)", code, re.M):
                assert jobs.passes(jobs.cli(*shlex.split(command)), cwd=tmp_path) == expected
        else:
            targets = re.findall(r"^([\w-]+):", (jobs.ROOT / "Makefile").read_text(), re.M)
            assert all(line.split()[:2] in [["make", target] for target in targets] for line in code.splitlines())


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / file).exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_in_the_api_page():
    text = (jobs.ROOT / "docs" / "api.md").read_text()
    assert [name for name in sp.__all__ if f"sp.{name}" not in text] == []
