import os
import uuid

import pytest
from click.testing import CliRunner

import moorage
from moorage_cli import main
from tests.support.workers import running_worker


@pytest.fixture(scope="module")
def worker():
    with running_worker() as running:
        yield running


@pytest.fixture
def client(worker, monkeypatch):
    """A client of a new cluster for this test. The commands that the test runs use that cluster too."""
    for name in [*filter(lambda name: name.startswith("MOORAGE_"), os.environ), "FORCE_COLOR", "COLUMNS", "LINES"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MOORAGE_SERVER", worker.address)
    monkeypatch.setenv("MOORAGE_CLUSTER", uuid.uuid4().hex)
    with moorage.Client(worker.address, cluster=os.environ["MOORAGE_CLUSTER"]) as made:
        yield made


@pytest.fixture
def run(client):
    def invoke(*words, code=0):
        result = CliRunner().invoke(main, list(map(str, words)), prog_name="moorage", catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke
