import json
import os
import uuid

import pytest
from click.testing import CliRunner

from moorage_cli import main
from tests.cli.helpers import NODES
from tests.support.paths import ROOT
from tests.support.workers import running_worker


@pytest.fixture(scope="module")
def worker():
    with running_worker() as running:
        yield running


@pytest.fixture
def settings(worker, monkeypatch):
    """Points every command at the test's own worker and cluster, from the checkout's root."""
    for name in [*filter(lambda name: name.startswith("MOORAGE_"), os.environ), "FORCE_COLOR", "NO_COLOR"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MOORAGE_SERVER", worker.address)
    monkeypatch.setenv("MOORAGE_CLUSTER", uuid.uuid4().hex)
    monkeypatch.chdir(ROOT)


@pytest.fixture
def run(settings):
    """Runs a command against the example cluster, and checks its exit code. `objects` go to standard input."""

    def invoke(*words, code=0, objects=None, stdin=None):
        arguments = [*words[0].split(), *map(str, words[1:])]
        given = stdin if objects is None else json.dumps(objects)
        result = CliRunner().invoke(main, arguments, input=given, prog_name="moorage", catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.output
        return result

    invoke("apply -f examples/cluster.yaml")
    return invoke


@pytest.fixture
def data(run):
    return lambda *words, **options: json.loads(run(*words, "-o", "json", **options).stdout)


@pytest.fixture
def two_nodes(run, monkeypatch):
    """Runs commands against a cluster of two nodes, each with 8 CPUs."""
    monkeypatch.setenv("MOORAGE_CLUSTER", uuid.uuid4().hex)
    run("apply -f -", objects=NODES)
    return run
