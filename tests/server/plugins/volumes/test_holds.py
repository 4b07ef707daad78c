"""What a hold takes, what displaces it, and which commits conflict."""

import pytest
from msgspec.structs import replace

from moorage_server.manifests import read_object
from moorage_server.plugins.volumes import conflict_keys
from moorage_server.state.records import Phase, Victim, VolumeBinding
from tests.support.objects import HOSTNAME, ZONE, a_node
from tests.support.volumes import (
    CSI_DRIVER,
    READ_WRITE_ONCE_POD,
    StorageCluster,
    a_capacity,
    a_csi_node,
    a_driver,
    a_storage_class,
    a_volume,
    a_volume_claim,
    an_attachment,
    bound_pair,
    deleting,
    ephemeral,
    three_nodes,
    using,
)

ALL = ["n1", "n2", "n3"]
GCE = {"gcePersistentDisk": {"pdName": "disk"}}
TRACKED = a_driver(storageCapacity=True)


def a_cluster(*objects):
    """Claims c and d wait for local volumes, e and f to be provisioned; `shared` and `solo` are bound."""
    claims = [a_volume_claim(name, of="local" if name in "cd" else "dynamic") for name in "cdef"]
    classes = [a_storage_class(), a_storage_class("dynamic", CSI_DRIVER)]
    return StorageCluster(
        *three_nodes(), *classes, *claims, *bound_pair("shared"), *bound_pair("solo", READ_WRITE_ONCE_POD), *objects
    )


def test_a_hold_takes_the_smallest_volume_until_it_is_released():
    cluster = a_cluster(a_volume("large", 30, on="n1"), a_volume("small", 20, on="n1"))
    first, second = cluster.hold(using("c", name="a"), "n1"), cluster.hold(using("d", name="b"), "n1")
    assert first.bindings + second.bindings == (
        VolumeBinding("default/c", "small"),
        VolumeBinding("default/d", "large"),
    )
    assert cluster.feasible(using(ephemeral())) == []
    assert cluster.reasons(using(ephemeral(size=25)), "n1")[0].holders == ("default/b",)
    cluster.release(first)
    assert cluster.feasible(using(ephemeral())) == ["n1"]


def test_pods_that_share_a_claim_share_its_binding_and_the_last_frees_it():
    cluster = a_cluster(a_volume("x", on="n1"), a_volume("y", on="n2"))
    first = cluster.hold(using("new", name="a"), "n1", [a_volume_claim("new")])
    assert cluster.feasible(using("new")) == ["n1"]
    second = cluster.hold(using("new", name="b"), "n1")
    assert (second.bindings, second.volume_claims) == (first.bindings, first.volume_claims)
    cluster.release(first)
    assert (cluster.feasible(using("d")), cluster.hold_problem(second)) == (["n2"], None)
    cluster.release(second)
    assert (cluster.feasible(using("d")), cluster.index.claim("default/new")) == (["n1", "n2"], None)


def test_a_claim_with_a_held_volume_is_not_provisioned_elsewhere():
    cluster = a_cluster(a_volume("x", on="n1", of="dynamic"))
    cluster.hold(using("e", name="a"), "n1")
    assert cluster.feasible(using("e")) == ["n1"]


def test_a_hold_selects_the_node_of_its_claim_until_the_claim_is_observed_as_bound():
    cluster = a_cluster()
    hold = cluster.hold(using("e", name="a"), "n2")
    assert hold.bindings == (VolumeBinding("default/e", node="n2"),)
    assert cluster.feasible(using("e")) == ["n2"]
    assert cluster.reasons(using("e"), "n1")[0].holders == ("default/a",)
    assert not cluster.index.all_bound(hold.pod)
    cluster.apply(*bound_pair("e"))
    assert (cluster.feasible(using("e")), cluster.index.all_bound(hold.pod)) == (ALL, True)


def test_a_hold_keeps_its_volume_after_its_pod_is_bound():
    cluster = a_cluster(a_volume("x", on="n1"))
    cluster.add(replace(cluster.hold(using("c", name="a"), "n1"), phase=Phase.BOUND))
    assert cluster.feasible(using("d")) == []


def test_a_volume_comes_free_when_its_claim_is_observed_with_another():
    cluster = a_cluster(a_volume("x", on="n1"))
    cluster.hold(using("c", name="a"), "n1")
    cluster.apply(*bound_pair("c"))
    assert cluster.feasible(using("d")) == ["n1"]


def test_an_ephemeral_claim_is_held_for_its_pod_alone():
    cluster = a_cluster(a_csi_node("n1", 1))
    hold = cluster.hold(using(ephemeral(of="dynamic"), name="a", uid="u1"), "n1")
    (copy,) = hold.volume_claims
    assert (copy.meta.key, copy.meta.owners[0].uid, read_object(copy.document())) == ("default/a-v0", "u1", copy)
    assert cluster.feasible(using("shared")) == ["n2", "n3"]


@pytest.mark.parametrize("labels", [{ZONE: "a"}, {HOSTNAME: "n1"}], ids=["of a zone", "of a node"])
def test_holds_draw_on_storage_capacity(labels):
    cluster = a_cluster(TRACKED, a_capacity("a", 15, labels), a_capacity("b", 15, {ZONE: "b"}))
    hold = cluster.hold(using("e", name="a"), "n1")
    assert (cluster.feasible(using("f")), cluster.feasible(using("e"))) == (["n3"], ["n1"])
    (reason,) = cluster.reasons(using("f"), "n1")
    assert (reason.wanted, reason.available, reason.holders) == (10, 5, ("default/a",))
    cluster.release(hold)
    assert "n1" in cluster.feasible(using("f"))


def test_a_volume_used_by_two_pods_on_a_node_counts_once_and_is_freed_by_the_last():
    cluster = a_cluster(a_csi_node("n1", 1), using("shared", name="a", on="n1"))
    row = cluster.state.nodes.find("n1").row
    hold = cluster.hold(using("shared", name="b"), "n1")
    assert cluster.index.claims_in_use() == {"default/shared": ["default/a", "default/b"]}
    assert cluster.index.attached(row) == {CSI_DRIVER: (1, 1)}
    cluster.delete("Pod", "default/a")
    assert (cluster.index.attached(row), cluster.feasible(using("solo"))) == ({CSI_DRIVER: (1, 1)}, ["n2", "n3"])
    cluster.release(hold)
    assert (cluster.index.attached(row), cluster.feasible(using("solo"))) == ({CSI_DRIVER: (0, 1)}, ALL)


# What the held pod uses, what is then applied or deleted, and words of the conflict.
OBSERVATIONS = {
    "its volume is deleted": ("c", ("PersistentVolume", "x"), "volume x, which is gone"),
    "its volume is being deleted": ("c", deleting(a_volume("x", on="n1")), "which is being deleted"),
    "its volume names another claim": ("c", a_volume("x", on="n1", claim="d"), "bound to claim default/d"),
    "its volume moves out of reach": ("c", a_volume("x", on="n2"), "node n1 cannot reach"),
    "another claim names its volume": ("c", a_volume_claim("d", volume="x"), "bound to claim default/d"),
    "its claim is deleted": ("c", ("PersistentVolumeClaim", "default/c"), "default/c is gone"),
    "its claim is being deleted": ("c", deleting(a_volume_claim("c")), "is being deleted"),
    "its claim is bound to another volume": ("c", a_volume_claim("c", volume="y"), "bound to volume y, not to x"),
    "its claim is pinned elsewhere": ("e", a_volume_claim("e", of="dynamic", selected_node="n2"), "for node n2"),
    "its claim is bound out of reach": ("e", a_volume_claim("e", volume="y"), "node n1 cannot reach"),
    "its bound volume is deleted": ("shared", ("PersistentVolume", "shared"), "volume shared, which is gone"),
    "its bound claim is made anew": ("shared", a_volume_claim("shared"), "no longer bound"),
    "its exclusive claim is used": ("solo", using("solo", name="other-pod", on="n2"), "used by pod default/other-pod"),
    "a pod of its name uses its exclusive claim": ("solo", using("solo", on="n2", uid="u0"), "by pod default/pod"),
    "its inline disk is used": (GCE, using(GCE, name="other-pod", on="n1"), "used by pod default/other-pod"),
    "its ephemeral claim is another's": (ephemeral(), a_volume_claim("pod-v0"), "not created for this pod"),
    "its node's limit falls": ("shared", a_csi_node("n1", 0), "over its limit of 0"),
    "a pod fills its node": ("shared", using("solo", name="other-pod", on="n1"), "over its limit of 1"),
    "an attachment fills its node": ("shared", an_attachment("solo", "n1"), "over its limit of 1"),
    "its volume names its claim": ("c", a_volume("x", on="n1", claim="c"), None),
    "its claim is bound as promised": ("c", a_volume_claim("c", volume="x"), None),
    "its claim is pinned as promised": ("e", a_volume_claim("e", of="dynamic", selected_node="n1"), None),
    "its claim names a new volume that is not seen yet": ("e", a_volume_claim("e", of="dynamic", volume="new"), None),
    "its inline disk is used on another node": (GCE, using(GCE, name="other-pod", on="n2"), None),
    "a pod shares its volume": ("shared", using("shared", name="other-pod", on="n1"), None),
}


@pytest.mark.parametrize(("source", "change", "words"), OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_an_observed_change_displaces_the_hold(source, change, words):
    cluster = a_cluster(a_volume("x", on="n1"), a_volume("y", on="n2"), a_csi_node("n1", 1))
    hold = cluster.hold(using(source, uid="u1"), "n1")
    assert cluster.hold_problem(hold) is None
    new = None if isinstance(change, tuple) else read_object(change)
    key = "/".join(change) if new is None else f"{new.kind}/{new.meta.key}"
    old = cluster.state.records.get(key)
    cluster.state.put(key, new)
    if words is None:
        assert cluster.hold_problem(hold) is None
    else:
        assert words in cluster.hold_problem(hold)
        assert cluster.index.holds_affected_by(old, new) == ["default/pod"]


def test_a_node_that_arrives_late_brings_its_pods_claims_into_use():
    cluster = a_cluster(using("solo", name="other-pod", on="late"))
    hold = cluster.hold(using("solo"), "n1")
    cluster.apply(a_node("late"))
    assert cluster.index.holds_affected_by(None, read_object(a_node("late"))) == ["default/pod"]
    assert "default/other-pod" in cluster.hold_problem(hold)


def test_a_nominated_hold_does_not_conflict_with_its_victims():
    cluster = a_cluster(a_csi_node("n1", 1))
    hold = cluster.hold(using("solo", GCE), "n1")
    cluster.apply(using("solo", "shared", GCE, name="victim", on="n1"))
    assert cluster.hold_problem(hold) is not None
    assert cluster.hold_problem(cluster.add(replace(hold, victims=(Victim("default/victim", ""),)))) is None


def capacities(key, *values):
    return [TRACKED, *(a_capacity(value, 15, {key: value}) for value in values)]


# Further objects, what the pods on n1 and n2 use, and whether their commits conflict.
RACES = {
    "one volume for two claims": ([a_volume("x")], "c", "d", True),
    "two volumes for one claim": ([a_volume("x", on="n1"), a_volume("y", on="n2")], "c", "c", True),
    "one claim pinned to two nodes": ([], "e", "e", True),
    "one exclusive claim": ([], "solo", "solo", True),
    "one zone's capacity": (capacities(ZONE, "a"), "e", "f", True),
    "each node's own capacity": (capacities(HOSTNAME, "n1", "n2"), "e", "f", False),
    "two claims to provision": ([], "e", "f", False),
    "two volumes for two claims": ([a_volume("x", on="n1"), a_volume("y", on="n2")], "c", "d", False),
    "one claim that may be shared": ([], "shared", "shared", False),
}


@pytest.mark.parametrize(("objects", "first", "second", "conflict"), RACES.values(), ids=RACES)
def test_concurrent_commits(objects, first, second, conflict):
    cluster = a_cluster(*objects)
    hold, _ = cluster.decide(using(first, name="a"), "n1")
    _, read = cluster.decide(using(second, name="b"), "n2")
    written = {*conflict_keys.written_by_hold(hold), *conflict_keys.written_by_pod(hold.pod)}
    assert bool(read & written) is conflict


def test_a_decision_under_a_limit_reads_the_claims_that_its_neighbours_still_lack():
    cluster = a_cluster(a_csi_node("n1", 1), using("late", name="neighbour", on="n1"))
    _, read = cluster.decide(using("shared"), "n1")
    assert read.intersection(conflict_keys.written_by_object(None, read_object(a_volume_claim("late"))))
    assert read.isdisjoint(conflict_keys.written_by_object(None, read_object(a_volume_claim("unrelated"))))
