import re
import signal

import pytest
from hypothesis import settings

from shardparam.base import ambient
from shardparam.comm import plan

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, which the jobs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def fresh_settings():
    token = ambient.CURRENT.set(ambient.Ambient())
    yield
    ambient.CURRENT.reset(token)


@pytest.fixture(params=["whole", "chunked"])
def chunking(request, monkeypatch):
    """Runs a test a second time with messages so small that its arrays need many rounds."""
    if request.param == "chunked":
        monkeypatch.setattr(plan, "MOST_ROUND_BYTES", 64)
        monkeypatch.setattr("shardparam.comm.communicator._CARRIED_BYTES", 0)
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Locate a file's skip in that file. pytest-xdist reports only one of those that a shared helper has skipped."""
    report = yield
    if report.skipped:
        report.longrepr = (str(collector.path), 1, report.longrepr[2])
    return report


def pytest_terminal_summary(terminalreporter):
    """Name the tests that were skipped for want of the `peers` extra."""
    skipped = {}
    for report in terminalreporter.stats.get("skipped", []):
        if re.search(r"import '(torch|jax|transformers|peft|accelerate|trl)\b|make peers", str(report.longrepr)):
            path, _, test = report.nodeid.partition("::")
            skipped.setdefault(path, set()).add(test.partition("[")[0] or "all its tests")
    if skipped:
        terminalreporter.section("skipped for want of PyTorch or JAX")
        for path, tests in sorted(skipped.items()):
            terminalreporter.line(f"{path}: {', '.join(sorted(tests))}")
        terminalreporter.line("To install them and run these tests too: make peers test")
