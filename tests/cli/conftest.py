import pytest
from typer.testing import CliRunner

from joiner_cli.main import app


@pytest.fixture
def joiner(tmp_path, monkeypatch):
    """Runs the command in an empty folder. An exception that escapes it fails the test."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, stdin=None: CliRunner().invoke(
        app, list(map(str, arguments)), stdin, catch_exceptions=False
    )
