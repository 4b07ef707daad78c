"""The rules for writes, against a stand-in for an API server that never answers."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from moorage import Client, FailedPrecondition
from moorage_kube.api.client import Kubernetes, KubernetesError
from moorage_kube.api.kinds import APIResource
from moorage_kube.scheduler.binding import BindingCycle
from moorage_kube.scheduler.extended_resources import request_mappings
from moorage_kube.scheduler.pending import _unit_key
from moorage_kube.scheduler.writer import AttemptAborted, LeasedWriter
from tests.support.objects import DRA, a_node, a_pod
from tests.support.servers import HOST
from tests.support.workers import running_worker


@pytest.fixture
def silent(tmp_path):
    """A listener, and a client of it."""
    with socket.create_server((HOST, 0)) as listener:
        listener.setblocking(False)
        cluster = {"name": "k", "cluster": {"server": f"http://{HOST}:{listener.getsockname()[1]}"}}
        settings = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "k"}}]}
        (tmp_path / "config").write_text(json.dumps({**settings, "clusters": [cluster]}))
        yield listener, Kubernetes(tmp_path / "config")


@contextmanager
def leased(kube, ttl, margin):
    with running_worker() as worker, Client(worker.address) as client:
        client.apply(a_node("n", cpu="1"))
        with client.lease(a_pod("p", uid="u"), ttl=ttl) as lease:
            yield client, LeasedWriter(kube, lease, margin, threading.Event())


def requests_to(listener):
    lines = []
    while True:
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            return lines
        with connection:
            lines.append(connection.recv(2**16).decode().partition("\r\n")[0])


def test_a_write_is_sent_once_and_both_ends_give_up_a_margin_before_the_lease_ends(silent):
    listener, kube = silent
    with leased(kube, ttl=100, margin=94) as (_, writer), pytest.raises(KubernetesError) as raised:
        writer.write("POST", "/binding", {})
    (request,) = requests_to(listener)
    (timeout,) = parse_qs(urlsplit(request.split()[1]).query)["timeout"]
    assert 0 < int(timeout.removesuffix("ms")) < 1000
    assert raised.value.may_have_applied


def test_nothing_is_written_inside_the_margin(silent):
    listener, kube = silent
    with leased(kube, ttl=100, margin=96) as (_, writer), pytest.raises(AttemptAborted):
        writer.write("POST", "/binding", {})
    assert requests_to(listener) == []


def test_nothing_is_written_for_a_displaced_hold(silent):
    listener, kube = silent
    with leased(kube, ttl=100, margin=1) as (client, writer):
        client.apply(a_pod("competitor", nodeName="n"))
        binding = BindingCycle(
            client, writer, APIResource("ResourceClaim", DRA, ""), [(a_pod("p"), *writer.lease.decisions)]
        )
        with pytest.raises(FailedPrecondition, match="displaced"):
            binding.run()
    assert requests_to(listener) == []


def test_a_hold_is_kept_for_the_mirror_when_kubernetes_cannot_say_whether_the_pod_was_bound(silent, monkeypatch):
    listener, kube = silent
    listener.close()
    with leased(kube, ttl=100, margin=30) as (client, writer):
        pod = a_pod("p", uid="u")
        binding = BindingCycle(client, writer, APIResource("ResourceClaim", DRA, ""), [(pod, *writer.lease.decisions)])
        with pytest.raises(KubernetesError):
            binding.run()
        pauses = []
        monkeypatch.setattr(
            "moorage_kube.scheduler.binding.time", SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic)
        )
        binding.undo()
    until_the_write_is_dead, for_the_mirror = pauses
    assert (0 < until_the_write_is_dead <= 10, for_the_mirror) == (True, 30)


def test_a_pod_group_comes_before_the_gang_label():
    pod = a_pod("p", labels={"moorage/gang": "g"})
    assert _unit_key(pod) == "gang default/g"
    pod["spec"]["schedulingGroup"] = {"podGroupName": "team"}
    assert _unit_key(pod) == "PodGroup default/team"


def container(name, count, **fields):
    return {"name": name, "resources": {"requests": {"cpu": "1", "example.com/gpu": str(count)}}, **fields}


MAPPINGS = {
    "an init container borrows from one that has enough": (
        [container("init", 2)],
        [container("a", 1), container("b", 2)],
        {1: 1, 2: 2},
        [("init", 2), ("a", 1), ("b", 2)],
    ),
    "and gets what it lacks from a request of its own": (
        [container("init", 3)],
        [container("a", 2)],
        {1: 2, 0: 1},
        [("init", 1), ("init", 0), ("a", 1)],
    ),
    "but never from a sidecar that is running already": (
        [container("side", 1, restartPolicy="Always"), container("init", 1)],
        [container("a", 0)],
        {0: 1, 1: 1},
        [("side", 0), ("init", 1)],
    ),
}


@pytest.mark.parametrize(("starting", "running", "counts", "want"), MAPPINGS.values(), ids=MAPPINGS.keys())
def test_containers_are_mapped_to_the_requests_for_their_extended_resources(starting, running, counts, want):
    requests = [
        {"name": f"container-{index}-request-0", "exactly": {"count": count}} for index, count in counts.items()
    ]
    found = request_mappings(
        {"spec": {"initContainers": starting, "containers": running}}, {"spec": {"devices": {"requests": requests}}}
    )
    assert [(each["containerName"], int(each["requestName"].split("-")[1])) for each in found] == want
