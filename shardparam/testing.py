"""A pytest plugin for multi-rank tests. pytest loads it by itself.

A test marked `@pytest.mark.ranks(2, 6)` runs once per count: on simulated ranks under plain `pytest`, and on the
first so many real ranks under `mpirun -n 6 pytest --with-mpi`. Inside it, `sp.world()` is those ranks.
"""

import contextlib
import inspect
import io
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import pytest

from shardparam.base import ambient
from shardparam.base.errors import CollectiveError
from shardparam.base.text import name_ranks
from shardparam.comm.communicator import Communicator
from shardparam.runtime import jax_threads, launcher, watch, workers
from shardparam.runtime.simulated import simulate
from shardparam.runtime.world import world

if TYPE_CHECKING:
    from shardparam.runtime.mpi import MpiTransport

_JOB = pytest.StashKey[Communicator]()
_SUBTESTS = pytest.StashKey[list[Any]]()  # while a test runs, the troubles of its subtests
_FAILED_SUBTEST = pytest.StashKey[Any]()


def _real_ranks(config: pytest.Config) -> Communicator | None:
    return config.stash.get(_JOB, None)


def _count(item: pytest.Item) -> int | None:
    return item.callspec.params.get("rank_count") if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(*counts, ranks_per_host=None): run on so many ranks")
    if config.getoption("--with-mpi", False) or config.getoption("--only-mpi", False):
        config.stash[_JOB] = world()
        if world().rank:  # rank 0 reports for all
            config.option.xmlpath = None


@pytest.hookimpl(trylast=True, specname="pytest_configure")
def pytest_silence_other_ranks(config: pytest.Config) -> None:
    real, plugins = _real_ranks(config), config.pluginmanager
    if real and real.rank and (reporter := plugins.get_plugin("terminalreporter")):
        plugins.unregister(reporter)
        plugins.register(type(reporter)(config, io.StringIO()), "terminalreporter")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        if not marker.args or not all(type(count) is int and count > 0 for count in marker.args):
            pytest.fail(f"{metafunc.definition.name}: give the rank counts, as in @pytest.mark.ranks(2, 6)", False)
        if "rank_count" not in metafunc.fixturenames:
            metafunc.fixturenames.append("rank_count")
        metafunc.parametrize("rank_count", marker.args, ids=lambda count: f"{count}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if real := _real_ranks(config):
        config.hook.pytest_deselected(items=[item for item in items if (_count(item) or 0) > real.size])
        items[:] = [item for item in items if (_count(item) or 0) <= real.size]
        for item in filter(_count, items):
            if config.getoption("--only-mpi", False):
                item.add_marker("mpi")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("ranks") and _count(item) is None:
        pytest.fail(f"{item.name} would run on one rank: `ranks` cannot mark a unittest.TestCase", False)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if launcher.launch() and _real_ranks(config) is None:
        terminalreporter.write_line("shardparam: multi-rank tests were simulated; pass --with-mpi for real ranks")


def pytest_unconfigure(config: pytest.Config) -> None:
    """No rank exits, which may end the job, before rank 0 has printed the report."""
    if real := _real_ranks(config):
        sys.stdout.flush()
        with contextlib.suppress(CollectiveError):
            real.agree("the end of pytest")


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Iterator[Path]:
    """A temporary folder that is the same on every rank. Across hosts, point TMPDIR at a shared file system."""
    real = _real_ranks(request.config)
    if real is None:
        yield request.getfixturevalue("tmp_path")
        return
    path = real.agree("shared_tmp_path", tempfile.mkdtemp(prefix="shardparam-") if real.rank == 0 else None)
    yield Path(path)
    real.barrier()
    if real.rank == 0:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _world_of(transport: Any) -> Iterator[None]:
    """Makes a transport the world of one test. Leaving it releases any rank that waits for this one."""
    here = transport.home
    here.join(Communicator.over(transport))
    token = ambient.CURRENT.set(here)
    try:
        with workers.passing_on_ranks(), jax_threads.own_traces():
            yield
        here.owner.catch_up()
        for saving in list(here.saves.values()):
            saving.wait()
    finally:
        here.at_end.close()
        ambient.CURRENT.reset(token)
        watch.serve_until(transport.finish())
        transport.close()
    if transport.undelivered:
        raise CollectiveError(transport.undelivered)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    count, real, test = _count(pyfuncitem), _real_ranks(pyfuncitem.config), pyfuncitem.obj
    if count is None or not (marker := pyfuncitem.get_closest_marker("ranks")):
        return None
    per_host = marker.kwargs.get("ranks_per_host")
    arguments = {
        name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters if name in pyfuncitem.funcargs
    }
    if real is None:
        simulate(lambda: test(**arguments), ranks=count, ranks_per_host=per_host)
        return True
    real.agree(f"the test {pyfuncitem.nodeid}")
    first_ranks = cast("MpiTransport", real.transport).first_ranks
    if transport := ambient.run_as(ambient.current().child(), first_ranks, count, per_host):
        with _world_of(transport):
            test(**arguments)
    return True


# With this kind of wrapper, loading the plugin does no harm to an older pytest in the same environment.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    troubles: list[_Trouble] = []
    item.stash[_SUBTESTS] = troubles
    yield
    del item.stash[_SUBTESTS]
    item.stash[_FAILED_SUBTEST] = next((trouble for trouble in troubles if trouble.outcome == "failed"), None)


class _Trouble(NamedTuple):
    """A rank's report of a test that has not passed. The first cause sorts first."""

    has_passed: bool  # against a strict xfail, as does a rank that sits the test out
    is_secondary: bool  # it only waited in vain
    is_skip: bool
    rank: int
    outcome: str
    text: Any
    sections: Any
    wasxfail: str | None


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any]:
    """On real ranks, give every rank the same report: that of the first cause."""
    report, real, mine = (yield).get_result(), _real_ranks(item.config), None
    if real is None or real.size == 1:
        return
    if not report.passed:
        is_secondary = call.excinfo is not None and isinstance(call.excinfo.value, CollectiveError)
        text, wasxfail = report.longrepr if report.skipped else report.longreprtext, getattr(report, "wasxfail", None)
        order = (call.excinfo is None, is_secondary, report.skipped, real.rank)
        mine = _Trouble(*order, report.outcome, text, report.sections, wasxfail)
    if _SUBTESTS in item.stash:  # ranks need not have the same ones
        if mine:
            item.stash[_SUBTESTS].append(mine)
        return
    mine = mine or (item.stash.get(_FAILED_SUBTEST, None) if call.when == "call" else None)
    if troubles := sorted(filter(None, real.collect(f"the {call.when} of {item.nodeid}", mine))):
        first = troubles[0]
        report.outcome, report.longrepr, report.sections = first.outcome, first.text, first.sections
        if first.wasxfail is not None:
            report.wasxfail = first.wasxfail
        if report.failed:
            failed = name_ranks(trouble.rank for trouble in troubles if trouble[:3] == first[:3])
            report.longrepr = f"failed on {failed}; this is rank {first.rank}:\n\n{report.longrepr}"
