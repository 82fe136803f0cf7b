import json
import shlex

import pytest
from typer.testing import CliRunner

from spcore.cli import app
from spcore.host import registry


@pytest.fixture
def cli():
    """Runs `spcore` in this process. Any exception that would have been a traceback is raised."""

    def run(*arguments):
        words = shlex.split(arguments[0]) if len(arguments) == 1 else list(map(str, arguments))
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return run


@pytest.fixture
def report(cli):
    """The JSON that a successful command prints."""

    def run(line):
        result = cli(f"{line} --json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


@pytest.fixture
def refusal(cli):
    """The message with which a command refuses."""

    def run(line):
        result = cli(line)
        assert (result.exit_code, result.stdout) == (2, ""), result.output
        assert "Traceback" not in result.stderr
        return result.stderr

    return run


@pytest.fixture
def only_plugins(monkeypatch):
    """Start again with just the named plugins, until the test ends."""

    def load(*names):
        monkeypatch.setenv(registry.ALLOW_LIST, ",".join(names))
        monkeypatch.setattr(registry, "_registry", None)

    return load
