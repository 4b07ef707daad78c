"""A device's nodeAllocatableResources take room on its node."""

import json

import pytest

from moorage_server.plugins.dra.node_allocatable import NodeAllocatableDevices
from moorage_server.state import codec, keys
from moorage_server.state.records import Hold
from tests.support.answers import devices, fits, free, funnel, outcomes
from tests.support.device_cluster import typed
from tests.support.nominated import nominated
from tests.support.objects import a_claim, a_class, a_node, a_pod, a_request, a_slice, a_template, allocated
from tests.support.plans import from_template, running, used_by, victims
from tests.support.queues import a_flavor, a_queue, group, queued

FEATURE = "DRAExtraNodeAllocatableResources"
PER_POD = {"overhead": {"perPod": "2"}}


def host(name="n1", cpu="8", features=(FEATURE,)):
    node = a_node(name, cpu)
    node["status"] |= {"declaredFeatures": list(features), "nodeInfo": {"kubeletVersion": "v1.38.0"}}
    return node


def taking(cpu, node="n1", count=4, **fields):
    return a_slice(
        node, [{"name": f"gpu-{n}", "nodeAllocatableResources": {"cpu": cpu}, **fields} for n in range(count)]
    )


def claiming(name="p", request=None, **spec):
    return [a_claim(name, request or a_request()), a_pod(name, claims=[name], **spec)]


def cpu_taken(api, demand):
    before = free(api, "n1")
    assert outcomes(api.reserve(demand)) == ["PLACED"]
    return before, free(api, "n1")


@pytest.mark.parametrize(
    ("cpu", "exactly", "left"),
    [
        (PER_POD, {"count": 2}, 3000),
        ({"mapping": {"deviceMultiplier": "1500m"}, **PER_POD}, {}, 3500),
        (
            {"mapping": {"capacityKey": "cores", "capacityMultiplier": "2"}},
            {"capacity": {"requests": {"gpu.example.com/cores": "3"}}},
            1000,
        ),
    ],
)
def test_a_hold_takes_the_room(api, cpu, exactly, left):
    api.apply([host(), a_class(), taking(cpu, allowMultipleAllocations=True, capacity={"cores": {"value": "4"}})])
    assert cpu_taken(api, claiming(request=a_request(**exactly))) == (8000, left)


def test_each_container_that_refers_to_the_request_counts_while_it_runs(api):
    api.apply([host(), a_class(), taking({"overhead": {"perPod": "1", "perContainer": "2"}})])
    claim, pod = a_claim("p", a_request("a")), a_pod("p", claims=["p"])
    user = {"resources": {"claims": [{"name": "p", "request": "a"}]}}
    pod["spec"]["containers"] += [{"name": "one", **user}, {"name": "two", **user}]
    pod["spec"]["initContainers"] = [{"name": "init", **user}]
    (decision,) = api.reserve([claim, pod]).decisions
    each = {"requests": {"cpu": "2"}, "limits": {"cpu": "3"}}
    assert json.loads(decision.extra_node_allocatable_resources_json) == [
        {"requests": {"cpu": "5"}, "limits": {"cpu": "5"}},
        *({"containerName": name, **each} for name in ("init", "one", "two")),
    ]
    assert free(api, "n1") == 2000


def test_a_node_needs_the_room_and_the_feature(api):
    api.apply([host(cpu="2"), host("n2", features=["DRANodeAllocatableResources"]), a_class()])
    api.apply([taking(PER_POD), taking(PER_POD, "n2")])
    (refused,) = api.allocate(claiming()).decisions
    assert sorted(funnel(refused)) == [("INSUFFICIENT_RESOURCE", 1), ("NODE_FEATURES", 1)]
    assert "cpu: wants 3, of which 2 is for its devices, and 2 is free" in str(refused.near_misses)
    api.apply(host("n2"))
    assert api.allocate(claiming()).decisions[0].node == "n2"


@pytest.mark.parametrize(("cpu", "placed"), [(PER_POD, True), ({"mapping": {"deviceMultiplier": "2"}}, False)])
def test_a_pod_that_joins_a_claim_pays_its_overhead_and_cannot_share_a_mapping(api, cpu, placed):
    api.apply([host(), a_class(), taking(cpu), a_claim("c", status=allocated("n1", "gpu-0"))])
    assert cpu_taken(api, [a_pod("first", claims=["c"])]) == (8000, 5000)
    assert fits(api, a_pod("second", claims=["c"])) == placed
    assert not fits(api, a_pod("large", cpu="4", claims=["c"]))
    api.apply(a_claim("used", status=used_by(allocated("n1", "gpu-1"), "other")))
    assert fits(api, a_pod("third", claims=["used"])) == placed


def test_pod_level_requests_must_cover_the_devices(api):
    api.apply([host(), a_class(), taking(PER_POD)])

    def with_pod_level(cpu):
        claim, pod = claiming()
        pod["spec"]["resources"] = {"requests": {"cpu": cpu}}
        return [claim, pod]

    assert "spec.resources.requests.cpu" in api.allocate(with_pod_level("2")).decisions[0].message
    assert cpu_taken(api, with_pod_level("4")) == (8000, 4000)


def test_admin_access_takes_nothing(api):
    labels = {"resource.kubernetes.io/admin-access": "true"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default", "labels": labels}}
    api.apply([host(), a_class(), taking(PER_POD), namespace])
    assert cpu_taken(api, claiming(request=a_request(adminAccess=True))) == (8000, 7000)


def test_the_room_of_a_nominated_pod_is_kept(api):
    api.apply([host(), a_class(), taking(PER_POD), nominated("waiting", "n1", "6")])
    assert fits(api, a_pod("plain", cpu="2"))
    assert not fits(api, *claiming())


def test_the_status_keeps_the_room_once_the_pod_is_bound(api):
    api.apply([host(), a_class(), taking(PER_POD)])
    claim, pod = claiming()
    (decision,) = api.reserve([claim, pod]).decisions
    pod["spec"]["nodeName"] = "n1"
    pod["status"] = {"extraNodeAllocatableResources": json.loads(decision.extra_node_allocatable_resources_json)}
    api.apply([pod, claim | {"status": used_by(allocated("n1", "gpu-0"), "p")}])
    assert free(api, "n1") == 5000


def test_an_older_release_is_refused_by_name(api):
    api.apply([host(), a_class(), taking(PER_POD)])
    api.configure(kubernetes_version="1.37")
    (decision,) = api.allocate(claiming()).decisions
    assert "sets nodeAllocatableResources" in decision.message


def test_gangs_and_plans_count_the_room(api):
    api.apply([host(), a_class(), taking(PER_POD), a_template("one")])
    pods = [a_pod(name, **from_template("one")) for name in "abc"]
    assert [len(devices(each)) for each in api.allocate(pods[:2], gang=True).decisions] == [1, 1]
    assert "PLACED" not in outcomes(api.allocate(pods, gang=True))
    assert api.headroom(pods[0]).pods[0].count == 2
    api.apply(running("low", "n1", cpu="6"))
    assert victims(api.preempt(a_pod("high", priority=10, **from_template("one")))) == ["low"]


def test_the_room_is_stored_with_the_hold():
    hold = Hold(typed(a_pod("p")), "n1", "r", device_requests=(("cpu", 2000),), extra_resources=b"[]")
    assert codec.decode(keys.hold_key(hold), codec.encode(hold)) == hold
    assert dict(hold.requests)["cpu"] == 3000


def test_a_gang_never_overcommits_with_devices_that_differ_or_a_shared_mapping(api):
    unequal = taking(PER_POD, count=2)
    unequal["spec"]["devices"][1]["nodeAllocatableResources"] = {"cpu": {"mapping": {"deviceMultiplier": "5"}}}
    api.apply([host(), a_class(), unequal, a_template("one")])
    assert "PLACED" not in outcomes(api.reserve([a_pod(name, **from_template("one")) for name in "ab"], gang=True))
    api.apply(taking({"mapping": {"deviceMultiplier": "1"}}))
    sharing = [a_claim("c"), *(a_pod(name, claims=["c"]) for name in "ab")]
    assert "PLACED" not in outcomes(api.reserve(sharing, gang=True))
    assert free(api, "n1") == 8000


def test_devices_without_room_are_refused_when_no_others_are_found(api, monkeypatch):
    monkeypatch.setattr(NodeAllocatableDevices, "_trial", lambda self, node: None)
    api.apply([host(cpu="2"), a_class(), taking(PER_POD)])
    assert outcomes(api.reserve(claiming())) == ["UNSCHEDULABLE"]


@pytest.mark.parametrize("gang", [False, True])
@pytest.mark.parametrize(("quota", "placed"), [(3, 1), (4, 2)])
def test_it_counts_against_the_quota_of_pods_that_request_none_themselves(cluster, gang, quota, placed):
    queue = a_queue("team", group(any=quota), group("deviceclass.resource.kubernetes.io/gpu", gpus=9))
    flavors = [a_flavor(name, nodeLabels={}) for name in ("any", "gpus")]
    client = cluster(host(), taking(PER_POD), a_class(), a_claim("p"), a_claim("q"), *flavors, *queue)
    pods = [queued(name, "0", claims=[name]) for name in "pq"]
    response = client.reserve(pods, **({"gang": True, "min_count": 1} if gang else {}))
    assert outcomes(response).count("PLACED") == placed
