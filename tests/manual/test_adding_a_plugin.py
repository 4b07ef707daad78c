"""Follows docs/internals/adding-a-plugin.md on a copy of the server, and checks that every call obeys the new rule."""

import re
import shutil
import uuid
from collections import Counter

import pytest

from moorage import Client
from moorage.v1.headroom_pb2 import COUNT_BOUND_EXACT
from tests.support.answers import outcomes, phases
from tests.support.objects import ZONE, a_node, a_pod
from tests.support.paths import ROOT
from tests.support.plans import running, verdict
from tests.support.workers import WorkerProcess

PAGE = (ROOT / "docs/internals/adding-a-plugin.md").read_text()
HEAVY = {"example.com/io-heavy": "true"}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "server", checkout / "server")
    for path, code in re.findall(r"^`(server/\S+)`:\n\n```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        (checkout / path).parent.mkdir(exist_ok=True)
        (checkout / path).write_text(code)
    import_line, neighbour, entry = re.search(r"```diff\n\+(.*\n) (.*\n)\+(.*\n)```", PAGE).groups()
    registry = checkout / "server/moorage_server/plugins/registry.py"
    source = registry.read_text().replace(neighbour, neighbour + entry)
    registry.write_text(source.replace("from moorage_server.", import_line + "from moorage_server.", 1))
    with WorkerProcess("memory", env={"PYTHONPATH": str(checkout / "server")}) as process:
        yield process


@pytest.fixture
def client(worker):
    with Client(worker.address, cluster=uuid.uuid4().hex) as client:
        client.apply([a_node(name, "16", labels={ZONE: "a"}) for name in ("n1", "n2")])
        yield client


def heavy_pods(count, cpu="1", **spec):
    return [a_pod(f"heavy-{number}", cpu, labels=HEAVY, **spec) for number in range(count)]


def heavy_per_node(answer):
    return Counter(each.node for each in answer.decisions if each.node and each.pod.name.startswith("heavy"))


def test_reserve_stops_at_the_limit_and_says_why(client):
    answer = client.reserve([*heavy_pods(5), a_pod("plain")])
    assert outcomes(answer) == ["PLACED"] * 4 + ["UNSCHEDULABLE", "PLACED"]
    assert answer.decisions[4].message.startswith(re.search(r"```text\n(.*)\n```", PAGE)[1])
    assert "it has 2 I/O-heavy pods, and the limit is 2" in answer.decisions[4].message
    client.release(answer.reservation_id)
    assert outcomes(client.allocate(heavy_pods(4))) == ["PLACED"] * 4


def test_a_pod_that_another_scheduler_binds_displaces_a_hold(client):
    client.reserve(heavy_pods(2), nodes="n1")
    client.apply(running("other", "n1", labels=HEAVY))
    assert sorted(phases(client).values()) == ["LEASED", "node n1 has too many I/O-heavy pods"]


def test_a_gang_is_refused_only_if_it_cannot_fit(client):
    assert set(outcomes(client.allocate(heavy_pods(5), gang=True))) == {"UNSCHEDULABLE"}
    # Only this rule tells the members apart, and the nodes too. Each node has room for two members.
    client.apply([running("h1", "n1", labels=HEAVY), running("h2", "n1", labels=HEAVY)])
    client.apply([running("p1", "n2"), running("p2", "n2")])
    plain = [a_pod(f"plain-{number}", "6") for number in range(2)]
    for members in (plain + heavy_pods(2, "6"), heavy_pods(2, "6") + plain):
        answer = client.allocate(members, gang=True)
        assert (outcomes(answer), heavy_per_node(answer)) == (["PLACED"] * 4, {"n2": 2})


def test_headroom_counts_up_to_the_limit(client):
    client.apply(running("h1", "n1", labels=HEAVY))
    (pod,) = client.headroom(heavy_pods(1)).pods
    assert (pod.count, pod.bound) == (3, COUNT_BOUND_EXACT)


def test_preempt_evicts_a_pod_that_the_rule_counts(client):
    for node in ("n1", "n2"):
        client.apply([running(f"{node}-{number}", node, labels=HEAVY, priority=5) for number in range(2)])
        client.apply(running(f"{node}-plain", node, priority=0))
    answer = client.preempt(heavy_pods(1, priority=10))
    assert (verdict(answer), [victim.priority for victim in answer.victims]) == ("POSSIBLE", [5])


def test_drain_moves_no_more_than_the_limit(client):
    client.apply([running("h1", "n1", labels=HEAVY), running("h2", "n2", labels=HEAVY)])
    assert verdict(client.drain("n1")) == "POSSIBLE"
    client.apply(running("h3", "n2", labels=HEAVY))
    assert verdict(client.drain("n1")) == "BLOCKED"


def test_make_room_moves_a_pod_that_the_rule_counts(client):
    client.apply([running("a-plain", "n1"), *(running(f"h{number}", "n1", labels=HEAVY) for number in range(2))])
    plan = client.make_room(heavy_pods(1), nodes="n1")
    assert [(move.decision.pod.name[0], move.decision.node) for move in plan.moves] == [("h", "n2")]


def test_scale_up_adds_a_node_for_every_two_pods(client):
    answer = client.scale_up([a_pod("plain"), *heavy_pods(9)], templates={"manifests": [a_node("new", "16")]})
    assert outcomes(answer) == ["PLACED"] * 10
    assert (len(answer.nodes), max(heavy_per_node(answer).values())) == (3, 2)
