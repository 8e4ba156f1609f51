import pytest

from shardparam.cli import main


@pytest.fixture
def run(capsys):
    """Runs a command, and gives its exit status, or its message of failure, and what it has printed."""

    def command(*words):
        try:
            return main([str(word) for word in words]), capsys.readouterr().out
        except SystemExit as exit:
            return exit.code, capsys.readouterr().err

    return command
