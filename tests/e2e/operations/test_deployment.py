"""docker-compose.yml and its nginx configuration, run as real processes with only addresses and paths changed."""

import grp
import json
import os
import pwd
import re
import shlex
import socketserver
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from moorage import Client
from moorage.v1 import snapshot_pb2
from moorage_cli.commands.serve import serve
from moorage_server.commit.clusters import Clusters
from moorage_server.rpc.middleware.calls import AccessRole
from moorage_server.worker.server import services
from moorage_store import open_store
from tests.e2e.operations.helpers import Api, Scraper, logged, manifests, refusal, status
from tests.support.objects import a_node, a_pod
from tests.support.paths import ROOT
from tests.support.servers import HOST, Process, free_port, program, wait_until

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
NGINX = (ROOT / "deploy/nginx.conf").read_text()
WORKERS = [name for name, service in COMPOSE.items() if "build" in service]
PUBLISHED = "127.0.0.1:50051"


class NameServer(socketserver.BaseRequestHandler):
    """Stands in for Docker's: every name is loopback."""

    def handle(self):
        query, reply_socket = self.request
        question = query[12 : query.index(0, 12) + 5]
        counts, answer = (
            bytes.fromhex("8180 0001 0001 0000 0000"),
            bytes.fromhex("c00c 0001 0001 0000003c 0004 7f000001"),
        )
        reply_socket.sendto(query[:2] + counts + question + answer, self.client_address)


# In one process, so that the deployment is started once.
pytestmark = pytest.mark.xdist_group("deployment")


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


def start_worker(name, redis_port):
    port, metrics = free_port(), f"{HOST}:{free_port()}"
    changes = {"redis:6379": f"{HOST}:{redis_port}", "0.0.0.0:50051": f"{HOST}:{port}", "0.0.0.0:9464": metrics}
    worker = Process(sys.executable, "-m", "moorage", *replaced(shlex.join(COMPOSE[name]["command"]), changes).split())
    worker.port, worker.scrape = port, Scraper(metrics)
    return worker


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder, redis_port, port = tmp_path_factory.mktemp("stack"), free_port(), free_port()
    with ExitStack() as running:
        name, *flags = COMPOSE["redis"]["command"]
        flags += ["--bind", HOST, "--port", redis_port, "--dir", folder]
        running.enter_context(Process(program(name), *flags, port=redis_port))
        workers = {name: running.enter_context(start_worker(name, redis_port)) for name in WORKERS}
        names = running.enter_context(socketserver.UDPServer((HOST, 0), NameServer))
        threading.Thread(target=names.serve_forever, args=(0.05,), daemon=True).start()
        running.callback(names.shutdown)

        changes = {"/tmp/": f"{folder}/", "0.0.0.0:50051": f"{HOST}:{port}"}
        changes |= {"127.0.0.11:53": f"{HOST}:{names.server_address[1]}"}
        changes |= {f"{name}:50051": f"{name}:{worker.port}" for name, worker in workers.items()}
        (configuration := folder / "nginx.conf").write_text(replaced(NGINX, changes))
        for worker in workers.values():
            worker.wait_until(lambda worker=worker: logged(worker, "listening"))
        # Its built-in group does not exist on every system.
        main = f"daemon off; user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};"
        command = [program("nginx"), "-p", folder, "-c", configuration, "-e", "stderr", "-g", main]
        nginx = running.enter_context(Process(*command, port=port))
        # Killing it would leave its own worker process behind.
        running.callback(nginx.stop)
        address = f"{HOST}:{port}"
        api = running.enter_context(Api(address))
        nginx.wait_until(lambda: status(api.describe) == "OK")
        yield SimpleNamespace(address=address, api=api, workers=list(workers.values()))


def test_compose_runs_three_workers_with_flags_that_serve_takes_behind_one_loopback_port():
    assert {name: each["ports"] for name, each in COMPOSE.items() if "ports" in each} == {
        "balancer": [f"{PUBLISHED}:50051"]
    }
    assert COMPOSE["balancer"]["volumes"] == ["./deploy/nginx.conf:/etc/nginx/nginx.conf:ro"]
    assert re.findall(r"server ([\w-]+):50051", NGINX) == WORKERS == ["worker-1", "worker-2", "worker-3"]
    for name in WORKERS:
        command, *flags = COMPOSE[name]["command"]
        settings = serve.make_context(command, flags).params
        assert settings["grace_seconds"] < int(COMPOSE[name]["stop_grace_period"].removesuffix("s"))


def test_the_image_has_what_the_wheel_is_built_from_and_serves_as_a_plain_user():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = [path for line in re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.M) for path in line.split()]
    needed = [project["project"]["readme"], *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    assert [path for path in needed if not any(map(Path(path).is_relative_to, copied))] == []
    assert {f"!{path}" for path in copied} <= set((ROOT / ".dockerignore").read_text().split())
    assert int(re.search(r"^USER (\d+)", DOCKERFILE, re.M)[1]) > 0
    command, *flags = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.M)[1])
    assert serve.make_context(command, flags).params["listen"] == "0.0.0.0:50051"


def test_the_balancer_sends_again_only_calls_that_write_nothing():
    (pattern,) = re.findall(r"location ~ (\S+) \{[^}]*non_idempotent", NGINX)
    resent = [
        getattr(servicer, re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower()).role
        for service, servicer in services(Clusters(open_store("memory"))).items()
        for method in service.methods
        if re.search(pattern, f"/{service.full_name}/{method.name}")
    ]
    assert NGINX.count("non_idempotent") == 1
    assert resent == [AccessRole.READ] * (pattern.count("|") + 1)


def test_the_workers_pass_their_health_check_and_find_nothing_wrong_with_redis(stack):
    _, name, *flags = COMPOSE[WORKERS[0]]["healthcheck"]["test"]
    flags = [flag.replace(PUBLISHED, f"{HOST}:{stack.workers[0].port}") for flag in flags]
    assert subprocess.run([sys.executable, "-m", name, *flags], capture_output=True).returncode == 0
    assert [logged(worker, "Redis") for worker in stack.workers] == [[], [], []]


def test_the_readmes_grpcurl_examples_work_through_the_balancer(stack):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    path = os.pathsep.join([os.path.dirname(program("grpcurl")), os.path.dirname(sys.executable), os.environ["PATH"]])
    printed = {}
    for block in (block for block in blocks if "grpcurl" in block):
        command = ["sh", "-ec", replaced(block, {PUBLISHED: stack.address})]
        result = subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        assert result.returncode == 0, f"{block}\n{result.stderr}"
        for method in re.findall(r"\.v1\.\w+/(\w+)", block):
            printed.setdefault(method, result.stdout)

    assert "moorage.v1.PlacementService\n" in printed["Check"]
    assert '"status": "SERVING"' in printed["Check"]
    assert json.loads(printed["Apply"])["written"] == 3
    reserved = json.loads(printed["Reserve"])
    assert [(each["outcome"], each["node"]) for each in reserved["decisions"]] == [("OUTCOME_PLACED", "gpu-1")]
    assert '"device": "gpu-0"' in printed["Reserve"]
    assert f'"{reserved["reservation_id"]}"' in printed["Snapshot"]


def test_large_messages_long_streams_and_long_errors_pass_the_balancer(stack):
    api, padding = stack.api, " " * (3 << 20)
    assert api.apply(json.dumps(a_node("n")) + " " * (20 << 20), cluster="large").written == 1
    watch, (sync, send) = api.watch("large"), api.sync("large")
    for number in range(3):
        send(page={"manifests": manifests(json.dumps(a_node(f"n{number}")) + padding)})
        assert next(sync).revision == next(watch).revision
    send(finish={})
    assert [reply.deleted for reply in sync] == [1]
    watch.cancel()
    ships = "\U0001f6a2" * 5000
    assert status(api.apply, a_node(ships, resources={ships: ships})) == "INVALID_ARGUMENT"


def test_calls_on_one_connection_spread_and_survive_the_loss_of_workers(stack):
    api, (first, second, third) = stack.api, stack.workers
    api.apply(a_node("n", cpu="100", memory="100Gi"), cluster="spread")
    for _ in range(30):
        api.allocate(a_pod("p"), cluster="spread")
    assert all(worker.scrape("moorage_requests_total", method="Allocate") for worker in stack.workers)

    def reserve(number):
        if number == 30:
            first.kill()
        return client.reserve(a_pod(f"p{number}")).reservation_id

    with Client(stack.address, cluster="spread") as client, ThreadPoolExecutor(4) as callers:
        acknowledged = set(callers.map(reserve, range(60)))
    parts = api.clusters.Snapshot(snapshot_pb2.SnapshotRequest(cluster="spread"))
    assert sorted(hold.reservation_id for part in parts for hold in part.holds) == sorted(acknowledged)
    assert len(acknowledged) == 60

    # A stock client retries nothing, so these reach the last worker only if the balancer takes them there.
    assert second.stop() == 0
    assert all(api.reserve(a_pod(f"q{number}"), cluster="spread").reservation_id for number in range(10))
    third.kill()
    assert refusal(api.describe)[0] == "UNAVAILABLE"

    first.start()
    wait_until(lambda: status(api.describe, "spread") == "OK", "the balancer to find the restarted worker")
