"""Runs the Go client's own checks, and starts the workers that its tests need."""

import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.servers import Certificates, program
from tests.support.workers import WorkerProcess, running_worker

MODULE = ROOT / "clients" / "go"

# In one process, so that a cold cache is filled once. The first test may have to download and build everything.
pytestmark = [pytest.mark.xdist_group("go"), pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def run():
    """Runs a command with Go's programs on the PATH, and gives its output."""
    go = Path(shutil.which("go") or program("go"))
    path = os.pathsep.join([str(go.parent), str(go.resolve().parent), os.environ["PATH"]])

    def run(*command, cwd=MODULE, **settings):
        env = {**os.environ, "PATH": path, "CGO_ENABLED": "0", "GOWORK": "off", **settings}
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_code_is_formatted(run):
    assert run("gofmt", "-l", ".") == ""


@pytest.mark.slow
def test_the_stubs_are_current(run, tmp_path):
    def stubs(folder):
        return {path.name: path.read_text() for path in (folder / "v1").iterdir()}

    run(program("buf"), "generate", "--timeout=0", "--output", tmp_path)
    fresh, committed = stubs(tmp_path), stubs(MODULE)
    stale = sorted(name for name in fresh | committed if fresh.get(name) != committed.get(name))
    assert not stale, "run `go generate` in clients/go"


@pytest.mark.slow
def test_vet_finds_nothing(run):
    assert run("go", "vet", "./...") == ""


@pytest.mark.slow
def test_the_go_tests_pass(run, redis_url, tmp_path):
    files, token = Certificates(tmp_path), secrets.token_hex(32)
    access = tmp_path / "access.json"
    access.write_text(json.dumps({"callers": [{"name": "go", "token": token, "roles": {"*": "admin"}}]}))
    guards = ["--tls-cert", files.server_cert, "--tls-key", files.server_key, "--tls-client-ca", files.ca]
    with ExitStack() as stack:
        # A socket's path must be short, and tmp_path is not.
        socket = f"unix:{stack.enter_context(tempfile.TemporaryDirectory())}/worker"
        stack.enter_context(running_worker(listen=socket))
        doomed = stack.enter_context(WorkerProcess(redis_url))
        settings = {
            "WORKER": stack.enter_context(running_worker(redis_url)).address,
            "SOCKET_WORKER": socket,
            "DOOMED_WORKER": doomed.address,
            "DOOMED_PID": str(doomed.popen.pid),
            "TLS_WORKER": stack.enter_context(WorkerProcess("memory", *guards, "--access-file", access)).address,
            "TOKEN": token,
            "CA": files.ca,
            "CERT": files.client_cert,
            "KEY": files.client_key,
        }
        environment = {f"MOORAGE_TEST_{name}": value for name, value in settings.items()}
        run("go", "test", "-count=1", "-vet=off", "./...", **environment)
        assert doomed.popen.wait(10) == -9


@pytest.mark.slow
def test_the_example_runs_in_a_module_set_up_as_the_manual_says(run, tmp_path):
    manual = (ROOT / "docs/reference/go-client.md").read_text()
    (edit,) = re.findall(r"^go mod edit .*", manual, re.MULTILINE)
    shutil.copy(MODULE / "example" / "main.go", tmp_path)
    shutil.copy(MODULE / "go.sum", tmp_path)
    run("go", "mod", "init", "example.com/scheduler", cwd=tmp_path)
    run(*(word.replace("../moorage", str(ROOT)) for word in edit.split()), cwd=tmp_path)
    with running_worker() as worker:
        lines = run("go", "run", "-mod=mod", ".", "-address", worker.address, cwd=tmp_path).splitlines()
    assert lines[:2] == ["first: gpu-0 on node-1", "second: gpu-1 on node-1"]
    assert lines[2].startswith("third: OUTCOME_UNSCHEDULABLE: ")
