"""A pod that needs a declared feature goes only to a node that declares it."""

import pytest

from moorage_server.manifests import read_object, unpack_object
from tests.support.answers import fits, funnel, outcomes
from tests.support.objects import a_node, a_pod
from tests.support.plans import moves, running, victims

ISOLATED = {"podNetwork": "Isolated"}
OCI = {"seccompProfile": {"type": "OCI", "oci": {"ref": "example.com/profile"}}}


def in_container(key="containers", **fields):
    return {key: [{"name": "c", **fields}], "volumes": [{"name": "v", "emptyDir": {}}]}


def certificate(key_type):
    return {"volumes": [{"name": "v", "projected": {"sources": [{"podCertificate": {"keyType": key_type}}]}}]}


def declaring(name, *features, **more):
    node = a_node(name, **more)
    node["status"]["declaredFeatures"] = list(features)
    return node


NEEDS = [
    ("RestartAllContainersOnContainerExits", in_container(restartPolicyRules=[{"action": "RestartAllContainers"}])),
    (None, in_container(restartPolicyRules=[{"action": "Restart"}])),
    ("UserNamespacesHostNetworkSupport", {"hostNetwork": True, "hostUsers": False}),
    (None, {"hostUsers": False}),
    ("VolumeBindMountOptions", in_container(volumeMounts=[{"name": "v", "bindMountOptions": ["noexec"]}])),
    ("VolumeBindMountOptions", in_container("initContainers", volumeMounts=[{"bindMountOptions": ["nodev"]}])),
    (None, in_container(volumeMounts=[{"name": "v", "bindMountOptions": []}])),
    ("PodCertificateMLDSA", certificate("MLDSA87")),
    (None, certificate("ED25519")),
    ("SecurityProfileOCI", {"securityContext": OCI}),
    ("SecurityProfileOCI", in_container("ephemeralContainers", securityContext=OCI)),
    (None, {"securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}}),
    ("CgroupOptions", in_container(securityContext={"cgroupOptions": {"mountMode": "ReadOnly"}})),
    (None, in_container(securityContext={"cgroupOptions": {}})),
    ("CgroupNamespacesSupport", in_container(hostCgroupNamespace=False)),
    ("NetworkIsolatedPods", ISOLATED),
    (None, {"podNetwork": "Default"}),
    ("PerPodPIDLimit", {"resources": {"limits": {"pids": "2048"}}}),
    (None, {"resources": {"limits": {"swap": "1Gi"}}}),
    (None, {"evictionResponders": [{"name": "example.com/saver", "priority": 1}]}),
]


@pytest.mark.parametrize(("feature", "spec"), NEEDS)
def test_what_a_pod_needs(feature, spec):
    document = a_pod("web")
    document["spec"] |= spec
    pod = read_object(document)
    assert (pod.node_constraints.features, pod.unsupported) == ((feature,) if feature else (), ())
    assert unpack_object(pod.packed) == pod


def test_a_node_must_declare_every_feature(api):
    pod = a_pod("web", **ISOLATED, **certificate("MLDSA44"))
    api.apply([declaring("a", "NetworkIsolatedPods"), declaring("b", "PodCertificateMLDSA")])
    (refused,) = api.allocate(pod).decisions
    assert funnel(refused) == [("NODE_FEATURES", 1), ("NODE_FEATURES", 1)]
    assert "PodCertificateMLDSA" in refused.message
    api.apply(declaring("b", "NetworkIsolatedPods", "PodCertificateMLDSA"))
    assert api.allocate(pod).decisions[0].node == "b"
    api.apply(declaring("b"))
    assert not fits(api, pod)


@pytest.mark.parametrize("declares", ["a", "b"])
def test_gang_members_and_nodes_that_differ_only_in_features_are_not_alike(api, declares):
    api.apply([declaring(name, *["NetworkIsolatedPods"] * (name == declares), cpu="1") for name in "ab"])
    mixed = api.allocate([a_pod("plain"), a_pod("isolated", **ISOLATED)], gang=True)
    assert (outcomes(mixed), mixed.decisions[1].node) == (["PLACED"] * 2, declares)
    assert outcomes(api.allocate([a_pod(name, **ISOLATED) for name in "xy"], gang=True)) == ["UNSCHEDULABLE"] * 2


def test_plans_count_only_nodes_with_the_feature(api):
    api.apply([declaring("a", "NetworkIsolatedPods", cpu="2"), declaring("b"), running("low", "a", **ISOLATED)])
    assert moves(api.drain("a")).get("low", "") == ""
    assert api.headroom(a_pod("web", **ISOLATED)).pods[0].count == 1
    assert victims(api.preempt(a_pod("web", cpu="2", priority=10, **ISOLATED))) == ["low"]
    api.apply(declaring("b", "NetworkIsolatedPods"))
    assert moves(api.drain("a")) == {"low": "b"}


def test_scale_up_adds_a_node_with_the_feature_only_for_the_pod_that_needs_it(api):
    api.apply([declaring("a", "NetworkIsolatedPods", cpu="1"), declaring("b", cpu="1")])
    templates = [{"name": "plain", "copy": "b", "price": 1}, {"name": "isolating", "copy": "a", "price": 2}]
    plan = api.scale_up([a_pod("plain"), a_pod("isolated", **ISOLATED)], templates=templates, nodes=[])
    assert [decision.node for decision in plan.decisions] == ["plain-1", "isolating-1"]
