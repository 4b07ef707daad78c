"""A new claim that several nodes may mount is provisioned for one node, and is not limited to that node."""

import pytest

from moorage import FailedPrecondition
from tests.support.answers import outcomes, phases
from tests.support.objects import HOSTNAME, ZONE
from tests.support.volumes import (
    CSI_DRIVER,
    StorageCluster,
    a_capacity,
    a_csi_node,
    a_driver,
    a_storage_class,
    a_volume,
    a_volume_claim,
    node_affinity,
    three_nodes,
    using,
)

DYNAMIC = a_storage_class("dynamic", CSI_DRIVER)


def shared(access="ReadWriteMany", **fields):
    return a_volume_claim("c", of="dynamic", access=access, **fields)


def with_topology_keys(node, *keys):
    csi_node = a_csi_node(node, None)
    csi_node["spec"]["drivers"][0]["topologyKeys"] = list(keys)
    return csi_node


CASES = {
    "no topology": ([DYNAMIC, shared()], ["n1", "n2", "n3"]),
    "read only": ([DYNAMIC, shared("ReadOnlyMany")], ["n1", "n2", "n3"]),
    "one node at a time": ([DYNAMIC, shared("ReadWriteOnce")], ["n1"]),
    "a zonal driver": ([DYNAMIC, shared(), with_topology_keys("n1", ZONE)], ["n1", "n2"]),
    "a node-local driver": ([DYNAMIC, shared(), with_topology_keys("n1", HOSTNAME)], ["n1"]),
    "a class with zones": ([a_storage_class("dynamic", CSI_DRIVER, zones="ab"), shared()], ["n1", "n2"]),
    "an in-tree disk": ([a_storage_class("dynamic", "kubernetes.io/gce-pd"), shared("ReadOnlyMany")], ["n1", "n2"]),
    "capacity for just this volume": (
        [DYNAMIC, shared(), a_driver(storageCapacity=True), a_capacity("all", 10, {})],
        ["n1", "n2", "n3"],
    ),
}


@pytest.mark.parametrize(("objects", "nodes"), CASES.values(), ids=CASES)
def test_where_a_second_pod_may_go(objects, nodes):
    cluster = StorageCluster(*three_nodes(), *objects)
    cluster.hold(using("c", name="first"), "n1")
    assert cluster.feasible(using("c")) == nodes
    second = cluster.hold(using("c"), nodes[-1])
    assert [binding.node for binding in second.bindings] == ["n1"]
    assert cluster.hold_problem(second) is None


def test_a_node_that_another_scheduler_selected_is_the_only_one_until_the_claim_is_bound():
    cluster = StorageCluster(*three_nodes(), DYNAMIC, shared(selected_node="n1"))
    assert cluster.feasible(using("c")) == ["n1"]


def worker(name):
    pod = using("c", name=name)
    pod["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "6"}}
    return pod


def test_a_gang_spans_nodes_and_keeps_its_holds_only_where_the_volume_turns_out_to_be(api):
    api.apply([*three_nodes(), DYNAMIC, shared()])
    gang = api.reserve([worker("a"), worker("b"), worker("c")], gang=True)
    assert outcomes(gang) == ["PLACED"] * 3
    (selected,) = {volume.selected_node for decision in gang.decisions for volume in decision.volumes}
    api.apply(shared(selected_node=selected))
    assert set(phases(api).values()) == {"LEASED"}

    volume = a_volume("v", of="dynamic", claim="c", phase="Bound", nodeAffinity=node_affinity(ZONE, "a"))
    api.apply([volume, shared(volume="v")])
    displaced = {each.node for each in gang.decisions if phases(api)[each.pod.name] != "LEASED"}
    assert displaced == {"n3"}
    with pytest.raises(FailedPrecondition, match="which node n3 cannot reach"):
        api.confirm(gang.reservation_id)


@pytest.mark.parametrize(("members", "outcome"), [(2, "PLACED"), (3, "UNDECIDED"), (4, "UNSCHEDULABLE")])
def test_a_gang_that_needs_two_zones_of_a_driver_with_zones_is_not_proven_unschedulable(api, members, outcome):
    api.apply([*three_nodes(), DYNAMIC, shared(), *(with_topology_keys(node, ZONE) for node in ("n1", "n2", "n3"))])
    assert outcomes(api.allocate([worker(f"w{n}") for n in range(members)], gang=True)) == [outcome] * members
