"""The kernels' cache: it never gives stale code, and if it is broken that only costs time."""

import shutil
import sys

import jobs

CODE = """
    from shardparam.kernels.table import Table
    array = np.zeros(3)
    print(Table.of([array]).at[0] == array.ctypes.data)
    """


def test_a_damaged_or_full_cache_only_costs_time(tmp_path):
    command, env = [sys.executable, jobs.script(tmp_path, CODE)], {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert jobs.passes(command, env=env) == "True\n"
    for pattern in ("*.nbi", "*.nbc"):
        (file,) = (tmp_path / "cache").rglob(pattern)
        file.write_bytes(b"")
        assert jobs.passes(command, env=env) == "True\n" and file.stat().st_size
    shutil.rmtree(tmp_path / "cache")
    full = "    import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    full += "    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert jobs.passes([sys.executable, "-B", jobs.script(tmp_path, full + CODE)], env=env) == "True\n"


def test_a_change_to_a_module_that_is_compiled_in_gives_fresh_code(tmp_path):
    shutil.copytree(jobs.ROOT / "shardparam", tmp_path / "shardparam", ignore=shutil.ignore_patterns("__pycache__"))
    code = """
        from shardparam.optim.updaters import kernels
        counter, settings = np.zeros(1, np.int64), np.zeros((1, 8))
        kernels.advance(counter.dtype, np.zeros(1, np.int64), np.array([counter.ctypes.data]), settings, 1)
        print(settings.argmax())
        """
    command = [sys.executable, "-B", jobs.script(tmp_path, code)]
    columns = tmp_path / "shardparam/optim/updaters/columns.py"
    assert jobs.passes(command) == "7\n"
    columns.write_text(columns.read_text().replace("SCALE, STEP", "STEP, SCALE"))
    assert jobs.passes(command) == "6\n"
