"""What a copy leaves behind, what a starting node is still to get, and pods that already have a node."""

from datetime import UTC, datetime

import pytest

from moorage import InvalidArgument, MoorageError
from moorage.v1.decision_pb2 import OUTCOME_ALREADY_PLACED
from tests.server.planning.scale_up.plans import (
    a_daemon_set,
    gpu_pod,
    node_counts,
    node_template,
    objects_of,
    owned_by_daemon_set,
    placements,
    some_pods,
)
from tests.support.objects import HOSTNAME, ZONE, a_device, a_node, a_pod, a_slice, manifest
from tests.support.volumes import (
    CSI_DRIVER,
    a_capacity,
    a_csi_node,
    a_driver,
    a_storage_class,
    a_volume_claim,
    bound_pair,
    node_affinity,
    using,
    with_metadata,
)

TYPE = {"node.kubernetes.io/instance-type": "m"}
NOT_READY = "node.kubernetes.io/not-ready"
COPY = {"copy": "old"}


def taints(*keys):
    return [{"key": key, "effect": "NoSchedule"} for key in keys]


def old_node(labels=None, **node):
    return a_node("old", labels=TYPE | (labels or {}), unschedulable=True, **node)


def young_node(*taint_keys, labels=None):
    node = a_node("young", labels=TYPE | (labels or {}), taints=taints(*taint_keys))
    return with_metadata(node, creationTimestamp=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")


def test_a_copy_drops_the_state_of_one_machine_and_keeps_its_features(client):
    keys = ["status-taint.cluster-autoscaler.kubernetes.io/x", "NodeWithImpairedVolumes", "a.io/agent-not-ready", "own"]
    node = old_node(
        taints=taints(*keys), annotations={"karpenter.sh/do-not-disrupt": "true"}, resources={"a.io/gpu": "4"}
    )
    node["status"] |= {"allocatable": node["status"]["capacity"] | {"a.io/gpu": "3"}, "declaredFeatures": ["Feature"]}
    client.apply(node)
    pod = a_pod("p", resources={"a.io/gpu": "4"})
    assert not client.scale_up(pod, templates=COPY).nodes
    copy = objects_of(client.scale_up(pod, templates=COPY | {"statusTaints": ["own"]}).nodes[0])[0]
    assert (copy["spec"], copy["status"]["declaredFeatures"]) == ({}, ["Feature"])
    assert copy["metadata"]["annotations"].keys() == {"moorage/template", "moorage/planned-pods"}


@pytest.mark.parametrize(("elsewhere", "expected"), [([], {"old": 1}), (["sick"], {})])
def test_a_copy_keeps_a_device_taint_only_if_every_device_has_it(client, elsewhere, expected):
    client.apply([old_node(), a_slice("old", [a_device("gpu-0", fields={"taints": taints("sick")})])])
    client.apply(a_slice("other", [a_device("gpu-0", fields={"taints": taints(*elsewhere)})]))
    assert node_counts(client.scale_up(gpu_pod("p"), templates=COPY)) == expected


@pytest.mark.parametrize(
    ("key", "declared", "is_starting"),
    [
        ("ebs.csi.aws.com/agent-not-ready", [], True),
        ("readiness.k8s.io/network", [], True),
        ("startup-taint.cluster-autoscaler.kubernetes.io/driver", [], True),
        ("setup", ["setup"], True),
        ("setup", [], False),
        ("status-taint.cluster-autoscaler.kubernetes.io/repair", [], False),
        ("status-taint.cluster-autoscaler.kubernetes.io/gpu-not-ready", [], False),
    ],
)
def test_only_a_startup_taint_is_expected_to_go(client, key, declared, is_starting):
    client.apply([old_node(), young_node(key)])
    plan = client.scale_up(a_pod("p"), templates=COPY | {"startupTaints": declared})
    assert placements(plan) == {"p": "young" if is_starting else "old-1"}


def test_a_declared_taint_is_a_key(client):
    with pytest.raises(InvalidArgument, match=r"startup_taints\[0\]: 'a:NoSchedule' is not a taint's key"):
        client.scale_up(a_pod("p"), templates=node_template("t") | {"startupTaints": ["a:NoSchedule"]})


POOL = {"karpenter.sh/nodepool": "a"}


@pytest.mark.parametrize(
    ("key", "own", "expected"),
    [("nvidia.com/gpu.product", {}, "young"), ("team", {}, "old-1"), ("team", POOL, "young")],
)
def test_a_starting_node_gets_late_labels_but_not_those_of_another_pool(client, key, own, expected):
    client.apply([old_node({key: "x"} | POOL), young_node(NOT_READY, labels=own)])
    assert placements(client.scale_up(a_pod("p", nodeSelector={key: "x"}), templates=COPY)) == {"p": expected}


@pytest.mark.parametrize(("zone", "expected"), [("a", "young"), ("b", "old-1")])
def test_a_drivers_zone_label_comes_from_the_nodes_own_zone(client, zone, expected):
    key = "topology.ebs.csi.aws.com/zone"
    client.apply([old_node({ZONE: "a", key: "a"}), young_node(labels={ZONE: zone})])
    client.apply(bound_pair("d", nodeAffinity=node_affinity(key, "a")))
    assert placements(client.scale_up(using("d"), templates=COPY)) == {"pod": expected}


@pytest.mark.parametrize("own", [[], [a_csi_node("young", 9, "other.example.com")]], ids=["no CSINode", "no driver"])
def test_a_starting_node_gets_its_templates_attach_limit_and_capacity(client, own):
    client.apply([old_node(), a_csi_node("old", 1), a_capacity("old", 100, {HOSTNAME: "old"}), young_node(), *own])
    client.apply([a_driver(storageCapacity=True), a_storage_class("dynamic", CSI_DRIVER)])
    client.apply([a_volume_claim(name, of="dynamic") for name in "ab"])
    plan = client.scale_up([using(name, name=name) for name in "ab"], templates=COPY)
    assert sorted(placements(plan).values()) == ["old-1", "young"]
    assert plan.upcoming_nodes[0].waits_for == [f"CSI driver {CSI_DRIVER}", "storage capacity of dynamic"]


def pending_daemon_pod(node, cpu, **pod):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return owned_by_daemon_set(a_pod("agent-x", cpu, affinity={"nodeAffinity": required}, **pod), "agent")


@pytest.mark.parametrize(
    ("cpu", "priority", "expected"), [("3", 0, "t-1"), ("5", 0, "n"), ("5", 9, "t-1"), ("9", 9, "n")]
)
def test_a_pending_daemon_pod_takes_room_if_it_fits_or_can_preempt(client, cpu, priority, expected):
    client.apply([a_node("n"), a_pod("tenant", "4", nodeName="n"), pending_daemon_pod("n", cpu, priority=priority)])
    assert placements(client.scale_up(a_pod("p", "2"), templates=node_template("t"))) == {"p": expected}


@pytest.mark.parametrize("created", [[], [pending_daemon_pod("young", "3")]], ids=["not created", "pending"])
def test_a_young_node_keeps_room_for_a_daemon_set_once(client, created):
    client.apply([young_node(), a_daemon_set("agent", "3"), *created])
    plan = client.scale_up(some_pods(2, "4"), templates=node_template("t"))
    assert sorted(placements(plan).values()) == ["t-1", "young"]


@pytest.mark.parametrize(
    ("template", "running", "generation", "taken"),
    [(1, 3, None, 3), (3, 1, None, 3), (3, 1, "2", 1), (1, 3, "1", 1)],
    ids=["raised on admission", "perhaps outdated", "lowered on admission", "outdated"],
)
def test_a_daemon_set_requests_what_its_current_pod_does(client, template, running, generation, taken):
    daemon_set = a_daemon_set("agent", str(template))
    labels = {"pod-template-generation": generation} if generation else None
    client.apply(with_metadata(daemon_set, annotations={"deprecated.daemonset.template.generation": "2"}))
    client.apply(owned_by_daemon_set(a_pod("agent-x", str(running), nodeName="old", labels=labels), "agent"))
    plan = client.scale_up(some_pods(8), templates=node_template("t", max_count=1))
    assert len(placements(plan)) == 8 - taken


def test_an_injected_sidecar_and_overhead_take_room_on_every_new_node(client):
    running = owned_by_daemon_set(a_pod("agent-x", nodeName="old"), "agent")
    running["spec"]["containers"].append({**running["spec"]["containers"][0], "name": "proxy"})
    runtime = manifest("node.k8s.io/v1", "RuntimeClass", "vm", handler="vm", overhead={"podFixed": {"cpu": "2"}})
    client.apply([runtime, running, a_daemon_set("agent", runtimeClassName="vm")])
    assert len(placements(client.scale_up(some_pods(9), templates=node_template("t", max_count=2)))) == 8


def test_a_copy_gets_the_larger_pod_of_a_rollout(client):
    client.apply([old_node(), a_daemon_set("agent", "3"), owned_by_daemon_set(a_pod("x", nodeName="old"), "agent")])
    assert len(placements(client.scale_up(some_pods(8), templates=COPY | {"maxCount": 1}))) == 5


def test_an_unreadable_daemon_set_is_named_and_an_unreadable_node_is_not_copied(client):
    client.apply(
        [a_daemon_set("agent", "much"), old_node(taints=[{"key": "k", "effect": "New"}])], fence_unreadable=True
    )
    (skipped,) = client.scale_up(a_pod("p"), templates=node_template("t")).skipped
    assert (skipped.object.kind, skipped.object.name) == ("DaemonSet", "agent")
    with pytest.raises(MoorageError, match="template old: Node old cannot be read"):
        client.scale_up(a_pod("p"), templates=COPY)


def nominated(name, cpu, node="n", **pod):
    return a_pod(name, cpu, priority=5, **pod) | {"status": {"phase": "Pending", "nominatedNodeName": node}}


@pytest.mark.parametrize("priority", [5, 6])
def test_a_nominated_pod_buys_no_node_and_keeps_its_room(client, priority):
    client.apply([a_node("n"), a_pod("victim", "4", nodeName="n"), nominated("a", "8"), a_pod("b", priority=priority)])
    plan = client.scale_up(templates=node_template("t"))
    last = plan.decisions[-1]
    assert placements(plan) == {"b": "t-1"}
    assert (last.outcome, last.node, last.message) == (OUTCOME_ALREADY_PLACED, "n", "the pod is nominated to n")


@pytest.mark.parametrize("node", [a_node("other", "1"), a_node("n", unschedulable=True)], ids=["gone", "cordoned"])
def test_a_nomination_to_a_node_that_takes_no_pods_does_not_count(client, node):
    client.apply([node, nominated("a", "8")])
    assert placements(client.scale_up(templates=node_template("t"))) == {"a": "t-1"}


def test_only_one_of_two_nominations_to_the_same_room_counts(client):
    client.apply([a_node("n"), nominated("a", "6"), nominated("b", "6")])
    assert placements(client.scale_up(templates=node_template("t"))) == {"b": "t-1"}


@pytest.mark.parametrize(("terminating", "expected"), [(False, {"a": "t-1"}), (True, {})])
def test_a_nomination_does_not_count_if_a_pod_of_higher_priority_stays_in_its_room(client, terminating, expected):
    other = a_pod("other", "8", nodeName="n", priority=100)
    if terminating:
        other = with_metadata(other, deletionTimestamp="2025-01-01T00:00:00Z")
    client.apply([a_node("n"), other, nominated("a", "6")])
    assert placements(client.scale_up(templates=node_template("t"))) == expected


def test_a_nominated_member_counts_towards_its_gang(client):
    pods = [nominated("a", "8"), a_pod("b", "8", priority=5)]
    client.apply([a_node("n"), a_pod("victim", "4", nodeName="n"), *pods])
    assert placements(client.scale_up(pods, templates=node_template("t"), gang=True)) == {"b": "t-1"}
