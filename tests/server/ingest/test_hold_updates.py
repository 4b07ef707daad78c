"""Holds that lose their room to a slice, an unreadable object or a change of the cluster's release."""

import pytest

from moorage.v1.cluster_pb2 import MirrorSettings
from tests.server.ingest.test_unreadable import STORAGE, VOLUME, a_volume_claim, broken, mounting, with_field
from tests.server.plugins.dra.test_node_allocatable import PER_POD, claiming, host, taking
from tests.support.answers import outcomes, phases
from tests.support.objects import HOSTNAME, a_claim, a_class, a_node, a_pod, a_slice, allocated, gpus, manifest


def an_allocated_claim():
    return a_claim("c", status=allocated("n1", "gpu-0"))


def test_an_unreadable_slice_keeps_pods_from_the_allocated_claims_of_its_pool(api):
    api.apply([host(), a_class(), taking(PER_POD), an_allocated_claim()])
    assert outcomes(api.reserve(a_pod("p", claims=["c"]))) == ["PLACED"]
    api.apply(broken(taking(PER_POD)), fence_unreadable=True)
    assert "ResourceSlice" in phases(api)["p"]
    (decision,) = api.reserve(a_pod("q", claims=["c"])).decisions
    assert not decision.node
    assert "ResourceSlice" in decision.message


def test_an_unreadable_volume_of_a_bound_pod_displaces_the_holds_of_its_claim(api):
    modes = ["ReadWriteOncePod"]
    volume = manifest("v1", "PersistentVolume", "pv", spec={**VOLUME, "accessModes": modes})
    api.apply([a_node("a"), a_node("b"), volume, a_volume_claim("data", volumeName="pv", accessModes=modes)])
    api.reserve(a_pod("user", volumes=mounting("data"), nodeSelector={HOSTNAME: "b"}))
    api.reserve(a_pod("bystander", nodeSelector={HOSTNAME: "b"}))
    api.apply(a_pod("other", nodeName="a", volumes=[{**mounting("data")[0], "name": ["x"]}]), fence_unreadable=True)
    assert "default/other" in phases(api)["user"]
    assert phases(api)["bystander"] == "LEASED"


@pytest.mark.parametrize(
    ("before", "demand", "reserved"),
    [
        (a_slice("n1", gpus(4)), claiming(), "0"),
        (taking({"overhead": {"perPod": "1"}}), claiming(), "1"),
        (an_allocated_claim(), a_pod("p", claims=["c"]), "0"),
    ],
)
def test_a_slice_that_takes_more_than_was_reserved_displaces_the_hold(api, before, demand, reserved):
    api.apply([host(), a_class(), before])
    assert outcomes(api.reserve(demand)) == ["PLACED"]
    api.apply(taking(PER_POD))
    assert phases(api) == {"p": f"cpu: its devices' nodeAllocatableResources take 2, and {reserved} was reserved"}


def test_a_slice_that_takes_no_more_leaves_the_hold(api):
    api.apply([host(), a_class(), taking(PER_POD)])
    api.reserve(claiming())
    api.apply(taking(PER_POD, count=5))
    assert phases(api) == {"p": "LEASED"}


@pytest.mark.parametrize("by_kubelet", [False, True])
def test_a_change_of_release_displaces_the_holds_that_lose_their_room(api, by_kubelet):
    # This pod counts as 2 CPUs in Kubernetes 1.38, and as 3 in 1.37.
    resized = a_pod("resized", cpu="1", nodeName="a", overhead={"cpu": "1"})
    resized["status"] = {"allocatedResources": {"cpu": "2"}, "resources": {"requests": {"cpu": "2"}}}
    api.apply([a_node("a", "4"), host(cpu="1"), resized])
    assert outcomes(api.reserve(a_pod("p", cpu="2"))) == ["PLACED"]
    if by_kubelet:
        api.apply(with_field(host(cpu="1"), "status.nodeInfo.kubeletVersion", "v1.37.0"))
    else:
        api.configure(kubernetes_version="1.37")
    assert "cpu" in phases(api)["p"]


@pytest.mark.parametrize("prefix", ["storageclass.kubernetes.io", "storageclass.beta.kubernetes.io"])
def test_an_unreadable_default_class_is_known_by_either_annotation(api, prefix):
    default = manifest(STORAGE, "StorageClass", "new", annotations={f"{prefix}/is-default-class": "true"})
    api.apply([a_node("a"), broken(default)], fence_unreadable=True)
    (decision,) = api.allocate([a_volume_claim("v"), a_pod("p", volumes=mounting("v"))]).decisions
    assert "StorageClass new" in decision.message


@pytest.mark.parametrize("allocation_seen", [False, True])
def test_a_deleted_pod_s_devices_are_kept_while_a_mirror_may_still_report_their_allocation(api, allocation_seen):
    api.configure(mirror=MirrorSettings(enabled=True, kinds=["Namespace"]))
    with api.sync("Namespace"):
        pass
    pod = a_pod("p", uid="u", claims=["c"])
    api.apply([a_node("n1"), a_class(), a_slice("n1", gpus(1)), a_claim("c"), a_claim("other"), pod])
    reservation = api.reserve(pod).reservation_id
    if allocation_seen:
        api.apply(an_allocated_claim())
    api.delete("Pod/default/p")
    assert phases(api) == ({} if allocation_seen else {"p": "its pod was deleted"})
    assert outcomes(api.reserve(a_pod("q", claims=["other"]))) == ["UNSCHEDULABLE"]
    api.release(reservation)
    api.apply(a_claim("c"))
    assert outcomes(api.reserve(a_pod("q", claims=["other"]))) == ["PLACED"]
