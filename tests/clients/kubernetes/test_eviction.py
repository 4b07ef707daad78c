"""When `make-room --evict` refuses, waits and stops. It has a real worker, and a stand-in for Kubernetes."""

import asyncio

import pytest

from moorage import Client, FailedPrecondition
from moorage_kube.api.client import KubernetesError
from moorage_kube.eviction.checks import Checks
from moorage_kube.eviction.moves import Evictor
from moorage_kube.webhook.writes import PROBE_STATUS
from tests.support.held_plans import a_plan, at, move, replacement
from tests.support.objects import a_node, manifest
from tests.support.plans import bind, remove, running
from tests.support.workers import running_worker

BIG = running("big", None, "4", owner=None)
PLAN = a_plan(move("one", "a", "b"), move("two", "a", "b"), at("big", "a"))
for each in PLAN.moves:
    each.pod.namespace = "default"
BUDGET = KubernetesError(429, "Kubernetes says: it would violate the budget")


class Cluster:
    """An evicted pod goes at once, and is replaced if `replaces` is set. `errors` are raised first, by subresource."""

    def __init__(self, client):
        self.client, self.evicted, self.lines, self.replaces = client, [], [], True
        self.on_error = lambda cluster: None
        self.errors = {"eviction": [], "binding": [KubernetesError(409, "it is bound already")] * 2}
        pods = [running(name, "a", "2", schedulerName="moorage") for name in ("one", "two")]
        objects = [a_node("a", "4"), a_node("b", "4"), *pods]
        client.apply([*objects, BIG])
        self.template = {"schedulerName": "default-scheduler"}
        objects.append(manifest("apps/v1", "ReplicaSet", "owner", spec={"template": {"spec": self.template}}))
        self.objects = {each["metadata"]["name"]: each for each in objects}
        self.reservation = client.reserve(BIG, plan=PLAN).reservation_id

    async def find(self, path):
        return self.objects.get(path.rpartition("/")[2])

    async def pages(self, path, **query):
        yield {"items": [each for each in self.objects.values() if each["kind"] == "Pod"]}

    async def send(self, method, path, body, seconds=None, **query):
        *_, name, subresource = path.split("/")
        if self.errors[subresource]:
            self.on_error(self)
            raise self.errors[subresource].pop(0)
        if not query:
            self.evicted.append(name)
            new = replacement(self.objects.pop(name), f"new-{name}")
            remove(self.client, [name])
            if self.replaces:
                new["spec"]["nodeName"] = bind(self.client, new)
                self.objects[f"new-{name}"] = new

    def obstacles(self, moves=PLAN.moves[:1]):
        return asyncio.run(Checks(self, self.reservation, "moorage").obstacles(moves))

    def carry_out(self, ttl=60):
        asyncio.run(Evictor(self, self.client, self.reservation, ttl, self.lines.append).run(PLAN.moves, []))


@pytest.fixture(scope="module")
def worker():
    with running_worker() as running_one:
        yield running_one


@pytest.fixture
def cluster(worker, tmp_path):
    with Client(worker.address, cluster=f"c{abs(hash(tmp_path))}") as client:
        yield Cluster(client)


def another_scheduler(cluster, *probe_answers):
    cluster.objects["one"]["spec"]["schedulerName"] = "volcano"
    cluster.errors["binding"][:0] = [KubernetesError(code, "no") for code in probe_answers]


OBSTACLES = {
    "another scheduler": (another_scheduler, "volcano may put its replacement straight back"),
    "a webhook that is down": (lambda c: another_scheduler(c, 500), "to look for `moorage webhook`, failed"),
    "a changed template": (lambda c: c.template.update(schedulerName="kai"), "kai may put its replacement"),
    "a fixed node": (lambda c: c.template.update(nodeName="a"), "would go through no scheduler"),
    "a deleted controller": (lambda c: c.objects.pop("owner"), "nothing would replace it"),
    "another cluster": (lambda c: c.objects["one"]["metadata"].update(uid="x"), "is for another cluster"),
    "a budget": (lambda c: c.errors["eviction"].append(BUDGET), "it would violate the budget"),
}


@pytest.mark.parametrize(("change", "message"), OBSTACLES.values(), ids=OBSTACLES.keys())
def test_an_obstacle_is_found_before_anything_is_evicted(cluster, change, message):
    assert cluster.obstacles() == []
    change(cluster)
    (obstacle,) = cluster.obstacles()
    assert (obstacle.startswith("default/one: "), message in obstacle, cluster.evicted) == (True, True, [])


def on_eviction(action):
    rule = {"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    return {"podFailurePolicy": {"rules": [rule]}}


JOBS = {
    "no retries": ({"backoffLimit": 0}, 0, ["one", "two"]),
    "one retry for two moves": ({"backoffLimit": 6}, 5, ["two"]),
    "enough retries": ({"backoffLimit": 6}, 4, []),
    "no retries for an index": ({"backoffLimit": 2**31 - 1, "backoffLimitPerIndex": 0}, 0, ["one", "two"]),
    "a retry for each index": ({"backoffLimit": 2**31 - 1, "backoffLimitPerIndex": 1}, 0, []),
    "evictions are ignored": ({"backoffLimit": 0, **on_eviction("Ignore")}, 0, []),
    "an eviction fails it": ({"backoffLimit": 6, **on_eviction("FailJob")}, 0, ["one", "two"]),
}


@pytest.mark.parametrize(("spec", "failed", "refused"), JOBS.values(), ids=JOBS.keys())
def test_no_pod_is_evicted_if_its_job_would_fail(cluster, spec, failed, refused):
    job = cluster.objects["owner"]
    job |= {"spec": job["spec"] | spec, "status": {"failed": failed}}
    for name in ("one", "two"):
        cluster.objects[name]["metadata"]["ownerReferences"][0].update(apiVersion="batch/v1", kind="Job")
    obstacles = cluster.obstacles(PLAN.moves)
    assert [each.partition(": Job owner would not replace it")[0] for each in obstacles] == [
        f"default/{name}" for name in refused
    ]
    job["metadata"]["ownerReferences"] = [{"kind": "JobSet", "name": "restarts-it", "controller": True}]
    assert cluster.obstacles(PLAN.moves) == []


def test_another_scheduler_will_do_if_the_webhook_answers(cluster):
    another_scheduler(cluster, PROBE_STATUS)
    assert cluster.obstacles() == []


def test_a_budget_and_an_outage_are_waited_for(cluster):
    cluster.errors["eviction"] += [BUDGET, KubernetesError(0, "no answer")]
    cluster.carry_out()
    assert cluster.lines == [
        "Evicted default/one from a.",
        "default/new-one replaces it on b.",
        "Evicted default/two from a.",
        "default/new-two replaces it on b.",
    ]


def test_no_further_pod_is_evicted_while_a_replacement_is_missing(cluster):
    cluster.replaces = False
    with pytest.raises(FailedPrecondition, match="time is up, and no replacement of default/one has taken its place"):
        cluster.carry_out(ttl=0.3)
    assert cluster.evicted == ["one"]


def test_a_pod_that_has_finished_is_passed_over(cluster):
    cluster.objects["one"]["status"] = {"phase": "Succeeded"}
    cluster.carry_out()
    assert (cluster.lines[0], cluster.evicted) == ("default/one has ended already.", ["two"])


NOT_READY = {"type": "Ready", "status": "Unknown"}
BROKEN = {
    "released": (lambda c: c.client.release(c.reservation), "has ended: it was released"),
    "no longer wanted": (lambda c: c.client.delete("Pod/default/big"), "that the room was for have been deleted"),
    "cordoned": (lambda c: c.objects["b"]["spec"].update(unschedulable=True), "b, has been cordoned"),
    "not ready": (lambda c: c.objects["b"]["status"].update(conditions=[NOT_READY]), "b, is not ready"),
    "taken behind Moorage's back": (lambda c: c.client.apply(running("static", "b", "3")), "is displaced"),
}


@pytest.mark.parametrize(("change", "message"), BROKEN.values(), ids=BROKEN.keys())
@pytest.mark.parametrize("when", ["before", "while it waits for a budget"])
def test_nothing_is_evicted_for_a_plan_that_no_longer_stands(cluster, change, message, when):
    if when == "before":
        change(cluster)
    else:
        cluster.errors["eviction"], cluster.on_error = [BUDGET], change
    with pytest.raises(FailedPrecondition, match=message):
        cluster.carry_out()
    assert cluster.evicted == []
