"""Zones under other labels, and storage that is local to a node."""

import pytest

from tests.server.planning.scale_up.plans import (
    carry_out,
    node_counts,
    node_template,
    objects_of,
    one_of,
    placements,
    requirements_of,
)
from tests.support.objects import HOSTNAME, ZONE, a_node, a_pod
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
)

OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
ZONE_ID = "topology.k8s.aws/zone-id"
ZONES = [one_of(ZONE, "a", "b")]


def a_full_node(name, labels, *topology_keys):
    csi_node = a_csi_node(name, None)
    csi_node["spec"]["drivers"][0]["topologyKeys"] = list(topology_keys)
    return [a_node(name, labels=labels), csi_node, a_pod(f"on-{name}", "8", nodeName=name)]


@pytest.mark.parametrize("offered", [ZONES, []], ids=["open", "not mentioned"])
@pytest.mark.parametrize(
    "volume",
    [
        {"nodeAffinity": node_affinity(OLD_ZONE, "b")},
        {"nodeAffinity": node_affinity("topology.gke.io/zone", "b")},
        {"labels": {OLD_ZONE: "b"}},
    ],
    ids=["old key", "driver's key", "volume's label"],
)
def test_a_volume_chooses_the_zone_under_any_key(client, volume, offered):
    client.apply(bound_pair("data", **volume))
    plan = client.scale_up(using("data"), templates=node_template("t", open=offered))
    assert [requirements_of(node) for node in plan.nodes] == [{(ZONE, "In", "b")}]
    carry_out(client, plan, [using("data")])


def test_a_drivers_own_key_is_learned_from_the_nodes(client):
    site = "example.com/site"
    client.apply(
        [*a_full_node("old", {ZONE: "a", site: "a"}, site), *bound_pair("d", nodeAffinity=node_affinity(site, "b"))]
    )
    for pod in (using("d"), a_pod("p", nodeSelector={site: "b"})):
        (node,) = client.scale_up(pod, templates={"copy": "old", "requirements": ZONES}).nodes
        assert (node.labels[site], requirements_of(node)) == ("b", {(ZONE, "In", "b")})
    assert not client.scale_up(using("d"), templates={"copy": "old"}).nodes


def test_a_label_that_only_happens_to_equal_the_zone_stays(client):
    client.apply(a_full_node("old", {ZONE: "a", "rack": "a"}))
    plan = client.scale_up(a_pod("p", nodeSelector={ZONE: "b"}), templates={"copy": "old", "requirements": ZONES})
    assert plan.nodes[0].labels["rack"] == "a"


def test_a_copy_without_a_driver_does_not_get_its_zone_label(client):
    client.apply(
        [*a_full_node("old", {ZONE: "a"}), *bound_pair("d", nodeAffinity=node_affinity("topology.gke.io/zone", "b"))]
    )
    assert not client.scale_up(using("d"), templates={"copy": "old", "requirements": ZONES}).nodes


def test_a_zone_id_follows_the_zone(client):
    client.apply([*a_full_node("old", {ZONE: "a", ZONE_ID: "az1"}), *a_full_node("other", {ZONE: "b", ZONE_ID: "az2"})])
    template = {"copy": "old", "requirements": [one_of(ZONE, *"abc")]}
    (node,) = client.scale_up(a_pod("p", nodeSelector={ZONE_ID: "az2"}), templates=template).nodes
    assert requirements_of(node) == {(ZONE, "In", "b")}
    (node,) = client.scale_up(a_pod("p", nodeSelector={ZONE: "c"}), templates=template).nodes
    assert ZONE_ID not in node.labels


@pytest.mark.parametrize(
    ("key", "value", "reached"),
    [("example.com/disks", "old", False), ("example.com/node", "4f1c", False), ("example.com/rack", "r1", True)],
)
def test_a_copy_reaches_a_volume_unless_it_is_local_to_the_original(client, key, value, reached):
    client.apply([*a_full_node("old", {key: value}, key), *bound_pair("d", nodeAffinity=node_affinity(key, value))])
    assert bool(client.scale_up(using("d"), templates={"copy": "old"}).nodes) == reached


def test_a_volume_shows_that_a_label_is_per_node_without_a_csi_node(client):
    client.apply(
        [
            *a_full_node("old", {"disks": "old", "pool": "old"}),
            *bound_pair("d", nodeAffinity=node_affinity("disks", "old")),
        ]
    )
    (node,) = client.scale_up(a_pod("p"), templates={"copy": "old"}).nodes
    assert node.labels == {HOSTNAME: "old-1", "disks": "old-1", "pool": "old"}


def local_storage(*sizes):
    claims = [a_volume_claim(f"c{index}", size, of="dynamic") for index, size in enumerate(sizes)]
    objects = [a_driver(storageCapacity=True), a_storage_class("dynamic", CSI_DRIVER), *claims]
    return objects, [using(f"c{index}", name=f"p{index}") for index in range(len(sizes))]


def test_each_copy_has_the_capacity_of_an_unused_node(client):
    key = "example.com/node"
    objects, pods = local_storage(100, 60, 101)
    client.apply([*objects, *a_full_node("old", {key: "old"}, key), a_capacity("old", 10, {key: "old"})])
    client.apply(bound_pair("used", size=90, of="dynamic", nodeAffinity=node_affinity(key, "old")))
    plan = client.scale_up(pods, templates={"copy": "old"})
    assert (node_counts(plan), sorted(placements(plan))) == ({"old": 2}, ["p0", "p1"])
    carry_out(client, plan, pods)


def test_the_capacity_of_a_zone_is_not_copied(client):
    objects, pods = local_storage(60, 60)
    client.apply([*objects, *a_full_node("old", {ZONE: "a"}, ZONE), a_capacity("zone", 100, {ZONE: "a"})])
    plan = client.scale_up(pods, templates={"copy": "old"})
    assert (len(placements(plan)), objects_of(plan.nodes[0], "CSIStorageCapacity")) == (1, [])


def test_a_description_may_have_local_capacity(client):
    objects, pods = local_storage(60, 60)
    client.apply(objects)
    plan = client.scale_up(pods, templates={"manifests": [a_node("t"), a_capacity("t", 100, {HOSTNAME: "t"})]})
    assert node_counts(plan) == {"t": 2}
    carry_out(client, plan, pods)
