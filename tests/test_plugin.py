"""The pytest plugin, as a user's suite meets it."""

import sys

import jobs
import pytest

SUITE = """
    import pytest

    @pytest.fixture
    def broken_on_one_real_rank():
        assert sp.world().rank != 1, "the fixture"

    @pytest.mark.ranks(3)
    def test_only_rank_2_fails():
        assert sp.world().rank != 2
        sp.world().barrier()

    @pytest.mark.ranks(3)
    def test_a_rank_leaves_early():
        for _ in range(3 if sp.world().rank == 1 else 5):
            sp.world().barrier()

    @pytest.mark.ranks(3)
    def test_fixture(broken_on_one_real_rank):
        sp.world().barrier()

    @pytest.mark.ranks(3)
    def test_one_rank_skips():
        if sp.world().rank == 1:
            pytest.skip("not here")
        sp.world().barrier()

    @pytest.mark.ranks(2, 3, 4)
    def test_later_tests_still_pass(shared_tmp_path, rank_count):
        (shared_tmp_path / str(sp.world().rank)).touch()
        assert sp.world().all_reduce(1) == len(os.listdir(shared_tmp_path)) == rank_count

    @pytest.fixture
    def mesh():
        return sp.Mesh(x=-1)

    @pytest.mark.ranks(2)
    def test_a_mesh_from_a_fixture_is_refused(mesh):
        with pytest.raises(RuntimeError, match="fixture"):
            mesh["x"]

    @pytest.mark.mpi(min_size=2)
    def test_pytest_mpis_own(mpi_tmp_path):
        assert mpi_tmp_path.exists()
    """


@pytest.mark.launches
@pytest.mark.parametrize(
    ("real", "summary"),
    [(False, "2 failed, 5 passed, 2 skipped"), (True, "2 failed, 4 passed, 1 skipped, 1 deselected, 1 error")],
)
def test_one_ranks_failure_gives_one_report_and_no_hang(real, summary, tmp_path):
    path = jobs.script(tmp_path, SUITE, "test_suite.py")
    words = ["-m", "pytest", "-q", "-rN", "--color=no", "-p", "no:cacheprovider", "-p", "no:warnings", path]
    command = jobs.launch("mpirun", 3, *words, "--with-mpi") if real else [sys.executable, *words]
    outcome = jobs.run(command, cwd=tmp_path, timeout=90)
    assert outcome.status != 0 and outcome.out.count(summary) == 1, outcome.out + outcome.err
    assert outcome.out.count("assert 2 != 2") == 1 and "on rank 2" in outcome.out
    assert "rank 1 has finished" in outcome.out
    assert jobs.survivors(path) == []


PARTS = """
    import unittest, pytest

    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("wrong", [None, 1])
    def test_subtests(subtests, wrong):
        for k in range(2 + sp.world().rank):
            with subtests.test(k=k):
                assert sp.world().rank != wrong or k
        sp.world().barrier()

    class Old(unittest.TestCase):
        @pytest.mark.ranks(2)
        def test_marked(self):
            assert sp.world().size
    """


@pytest.mark.launches
def test_subtests_unittest_classes_and_junit_on_real_ranks(tmp_path):
    path = jobs.script(tmp_path, PARTS, "test_parts.py")
    start = "import pytest, sys, shardparam as sp; pytest.main([*sys.argv[1:], f'--junitxml={sp.world().rank}.xml'])"
    words = ["-c", start, "-q", "--color=no", "-p", "no:cacheprovider", "--with-mpi", path]
    outcome = jobs.run(jobs.launch("mpirun", 3, *words), cwd=tmp_path, timeout=90)
    assert "1 failed, 1 passed, 1 error" in outcome.out, outcome.out + outcome.err
    assert "failed on rank 1" in outcome.out and "cannot mark a unittest.TestCase" in outcome.out
    assert [file.name for file in tmp_path.glob("*.xml")] == ["0.xml"]
