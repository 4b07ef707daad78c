import os
from contextlib import closing

import pytest
from click.testing import CliRunner

from moorage_cli import main
from moorage_store import open_store
from tests.format import fixture
from tests.support.servers import RedisServer


@pytest.fixture
def run(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MOORAGE_")]:
        monkeypatch.delenv(name)

    def invoke(*words, code=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, words)), input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.output
        return result

    return invoke


@pytest.fixture
def url(tmp_path):
    """A copy of the stored fixture."""
    return fixture.sqlite_copy(tmp_path)


@pytest.fixture
def store(url):
    with closing(open_store(url)) as store:
        yield store


@pytest.fixture
def new_url(tmp_path):
    return f"sqlite:///{tmp_path}/new.db"


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server
