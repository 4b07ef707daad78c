"""Snapshot, ListObjects, Watch and Recheck."""

import json

import pytest

from moorage import Client, NotFound, OutOfRange
from moorage.v1.common_pb2 import Position
from moorage_server.scheduler.hints import reading
from tests.support.objects import DRIVER, a_claim, a_class, a_device, a_node, a_pod, a_slice, allocated, gpus


@pytest.fixture(autouse=True)
def _small_cluster(api):
    nodes = [a_node("n", cpu="4", labels={"pool": "gpu"}), a_node("m", cpu="4")]
    pods = [a_pod("web", nodeName="m", labels={"app": "web"}), a_pod("waiting", "9", namespace="team")]
    api.apply([*nodes, *pods, a_class(), a_slice("n", gpus(4))])


def test_a_snapshot_gives_amounts_claims_holds_and_statistics(api):
    reserved = api.reserve([a_claim("c"), a_pod("train", "1500m", claims=["c"])], owner="me")
    snapshot = api.snapshot()
    m, n = snapshot.nodes
    assert [amounts["cpu"] for amounts in (n.allocatable, n.requested, n.free)] == [4000, 1500, 2500]
    assert (dict(n.occupied), m.occupied["cpu"]) == ({}, 1000)
    assert (n.busiest_pool, n.device_utilisation) == (f"{DRIVER}/n", 0.25)
    assert [(pod.name, pod.node) for pod in snapshot.pods] == [("train", "n"), ("web", "m"), ("waiting", "")]
    (claim,) = snapshot.claims
    assert (claim.devices, claim.held, claim.node, claim.consumers[0].name) == (
        [f"{DRIVER}/n/gpu-0"],
        True,
        "n",
        "train",
    )
    assert (snapshot.holds[0].reservation_id, snapshot.reservations[0].owner) == (reserved.reservation_id, "me")
    counts = snapshot.statistics
    assert (counts.pending_pods, counts.leased_holds, counts.devices, counts.allocated_devices) == (1, 1, 4, 1)


FILTERS = {
    "node": ({"nodes": "m"}, ["m"], ["web"], 0),
    "node label": ({"node_selector": "pool=gpu"}, ["n"], [], 1),
    "namespace": ({"namespace": "team"}, ["m", "n"], ["waiting"], 1),
    "pod label": ({"pod_selector": "app in (web,db)"}, ["m", "n"], ["web"], 1),
    "section": ({"sections": "pools"}, [], [], 1),
}


@pytest.mark.parametrize(("filters", "nodes", "pods", "pools"), FILTERS.values(), ids=FILTERS.keys())
def test_a_snapshot_can_be_filtered_by(api, filters, nodes, pods, pools):
    snapshot = api.snapshot(**filters)
    assert [each.name for each in snapshot.nodes] == nodes
    assert ([each.name for each in snapshot.pods], len(snapshot.pools)) == (pods, pools)


def test_a_snapshot_larger_than_one_message_comes_whole(api):
    labels = {f"label-{index}": "x" * 60 for index in range(100)}
    api.apply([a_node(f"node-{index:03}", labels=labels) for index in range(700)])
    snapshot = api.snapshot()
    assert (len(snapshot.nodes), snapshot.ByteSize() > 4 << 20) == (702, True)


def test_a_snapshot_shows_shares_and_binding_conditions(api):
    fields = {"allowMultipleAllocations": True, "bindingConditions": ["Up"], "bindingFailureConditions": ["Broken"]}
    api.apply(a_slice("n", [a_device("gpu-0", {"memory": "80Gi"}, fields)], generation=2))
    status = allocated("n", "gpu-0")
    share = {"shareID": "0cd751aa-1d6a-4cb5-b4de-2d1e6f0a9c11"}
    result = status["allocation"]["devices"]["results"][0]
    result |= {**share, "consumedCapacity": {"memory": "20Gi"}, "bindingConditions": ["Up"]}
    result["bindingFailureConditions"] = ["Broken"]

    def state(condition):
        reported = {"driver": DRIVER, "pool": "n", "device": "gpu-0", **share}
        reported["conditions"] = [{"type": condition, "status": "True"}]
        api.apply(a_claim("c", status={**status, "devices": [reported]}))
        claim = api.snapshot().claims[0]
        return claim.ready_to_bind, claim.binding_failure

    assert [state(each) for each in ("Other", "Up", "Broken")] == [(False, ""), (True, ""), (False, "Broken")]
    (device,) = api.snapshot(sections="devices").pools[0].devices
    assert (device.used, dict(device.consumed), device.claims) == (0.25, {"memory": "20Gi"}, ["default/c"])


def test_objects_are_got_by_name_and_listed_by_label_in_pages(api):
    def names(kind, **filters):
        return [json.loads(each.text)["metadata"]["name"] for each in api.list_objects(kind, page_size=1, **filters)]

    assert names("Node") == ["m", "n"]
    assert names("Pod") == ["web", "waiting"]
    assert names("Pod", name="web") == names("Pod", label_selector="app=web") == ["web"]
    assert names("Pod", name="waiting") == []
    assert names("Pod", namespace="team") == ["waiting"]


def test_environment_and_commands_are_never_stored(api, redis_url, cluster_name):
    from moorage_store import open_store

    def secretive(name, **spec):
        pod = a_pod(name, **spec)
        pod["spec"]["containers"][0] |= {"env": [{"name": "KEY", "value": "hunter2"}], "command": ["hunter2"]}
        return pod

    api.apply(secretive("bound", nodeName="n"))
    api.reserve(secretive("held"))
    store = open_store(redis_url)
    records = store.load(cluster_name).records
    store.close()
    assert {"Pod/default/bound", "Hold/default/held/"} <= records.keys()
    assert not [key for key, (_, value) in records.items() if b"hunter2" in value]


def test_a_watch_resumes_from_a_position_and_misses_nothing(api):
    start = api.snapshot()
    reserved = api.reserve(a_pod("a"))
    api.release(reserved.reservation_id)
    last = api.delete("Node/m")
    watch = api.watch(start)
    commits = [next(watch) for _ in range(3)]
    assert [commit.revision for commit in commits] == list(range(start.revision + 1, last.revision + 1))
    assert [sorted(event.WhichOneof("change") for event in commit.events) for commit in commits] == [
        ["hold", "reservation"],
        ["hold_ended", "reservation"],
        ["deleted"],
    ]
    assert next(api.watch(commits[1])) == commits[2]


def test_a_watch_hears_of_expiry_though_nobody_asks(api):
    watch = api.watch(api.reserve(a_pod("a"), ttl=0.1))
    assert "its lease expired" in [event.reservation.ended for event in next(watch).events]


def test_a_watch_from_another_history_is_refused(api):
    with pytest.raises(OutOfRange):
        next(api.watch(Position(revision=1, history="another")))


def test_recheck_says_no_until_room_may_have_been_freed(api):
    held = api.reserve([a_pod("a", "4"), a_pod("b", "2")])
    refused = api.reserve(a_pod("c", "2"))
    codes = [reason.code for reason in refused.decisions[0].reasons]
    api.confirm(api.reserve(a_pod("small")).reservation_id)
    api.renew(held.reservation_id)
    assert not api.recheck(refused, codes).may_fit
    api.release(held.reservation_id, "b")
    assert api.recheck(refused, codes).may_fit


@pytest.mark.parametrize("limit", ["MAX_COMMITS", "MAX_BYTES"])
def test_recheck_says_maybe_rather_than_read_a_long_log(api, limit, monkeypatch):
    refused = api.reserve(a_pod("c", "5"))
    codes = [reason.code for reason in refused.decisions[0].reasons]
    api.confirm(api.reserve(a_pod("small")).reservation_id)
    assert not api.recheck(refused, codes).may_fit
    monkeypatch.setattr(reading, limit, 1)
    answer = api.recheck(refused, codes)
    assert (answer.may_fit, answer.nodes) == (True, ["m", "n"])


def test_clusters_are_independent_and_only_default_always_exists(api, addresses, cluster_name):
    with Client(addresses, cluster=f"{cluster_name}}}{{*:other") as other, Client(addresses) as default:
        with pytest.raises(NotFound, match="there is no cluster"):
            other.allocate(a_pod("a"))
        other.apply(a_node("own"))
        assert [node.name for node in other.snapshot().nodes] == ["own"]
        assert {cluster_name, "default"} <= set(default.list_clusters().clusters)
        assert default.describe().feature_gates["DRAAdminAccess"]
