import pytest

from narrowgemm._cli import main
from tests.cli import stand_in


@pytest.fixture
def table(tmp_path):
    return tmp_path / "config" / "tuned.csv"


@pytest.fixture
def gpu(monkeypatch, table):
    with stand_in.installed(monkeypatch, table) as gpu:
        yield gpu


@pytest.fixture
def command(capsys):
    """Runs `narrowgemm` on words and paths. Gives its status, output and errors."""

    def run(words, *paths):
        status = main([*words.split(), *map(str, paths)])
        return status, *capsys.readouterr()

    return run
