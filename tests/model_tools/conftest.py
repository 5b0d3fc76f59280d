import pytest
from click.testing import CliRunner

from sessions.cli import main


@pytest.fixture
def run():
    """Runs a command, and gives its output if it ended as expected."""

    def run(*words, fails=False):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return result.output

    return run
