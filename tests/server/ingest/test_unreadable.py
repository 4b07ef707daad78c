"""Objects of a real cluster that cannot be read, and what is fenced off because of them."""

import copy
import io
import json
import random

import pytest

from moorage import Client, InvalidArgument
from moorage_server.admin.audit import audit
from moorage_server.admin.export_file import read_export, write_export
from moorage_server.admin.transfer import import_clusters, records_of
from moorage_store import open_store
from tests.support.answers import fits, funnel, outcomes, phases
from tests.support.objects import (
    DRA,
    DRIVER,
    HOSTNAME,
    ZONE,
    a_claim,
    a_class,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    allocated,
    gpus,
    manifest,
)
from tests.support.workers import running_worker

STORAGE = "storage.k8s.io/v1"
NIC = "nic.example.com"
ANTI_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"


def with_field(obj, path, value):
    obj = parent = copy.deepcopy(obj)
    *parents, last = path.split(".")
    for name in parents:
        parent = parent.setdefault(name, {})
    parent[last] = value
    return obj


def broken(obj):
    return with_field(obj, "metadata.ownerReferences", "nobody")


def avoiding(app, **term):
    term = {"topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": app}}, **term}
    return {"podAntiAffinity": {ANTI_AFFINITY: [term]}}


def a_volume_claim(name, **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, **spec}
    annotations = {"pv.kubernetes.io/bind-completed": "yes"} if "volumeName" in spec else None
    return manifest("v1", "PersistentVolumeClaim", name, "default", annotations=annotations, spec=spec)


def mounting(claim):
    return [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]


VOLUME = {
    "accessModes": ["ReadWriteOnce"],
    "capacity": {"storage": "1Gi"},
    "csi": {"driver": "disk.example.com", "volumeHandle": "h"},
    "claimRef": {"namespace": "default", "name": "bound"},
}
OBJECTS = {
    "node": a_node("a", labels={ZONE: "z1"}),
    "node b": a_node("b", labels={ZONE: "z1"}),
    "node c": a_node("c", labels={ZONE: "z2"}),
    "pod": a_pod("running", nodeName="a", labels={"app": "db"}),
    "finished pod": a_pod("finished", nodeName="a", phase="Succeeded"),
    "pending pod": a_pod("plain"),
    "slice": a_slice("a", gpus(2)),
    "slice b": a_slice("b", gpus(2)),
    "fabric": a_slice(None, gpus(2), driver=NIC),
    "class": a_class(extendedResourceName="example.com/gpu"),
    "class nic": a_class("nic", NIC),
    "allocated claim": a_claim("taken", status=allocated("a", "gpu-0")),
    "claim": a_claim("gpu"),
    "claim nic": a_claim("nic", a_request(device_class="nic")),
    "template": a_template("template"),
    "rule": manifest(
        "resource.k8s.io/v1alpha3",
        "DeviceTaintRule",
        "rule",
        spec={
            "deviceSelector": {"driver": DRIVER, "pool": "b", "device": "x"},
            "taint": {"key": "k", "effect": "NoSchedule"},
        },
    ),
    "csi node": manifest(STORAGE, "CSINode", "a", spec={"drivers": []}),
    "attachment": manifest(STORAGE, "VolumeAttachment", "v", spec={"attacher": "x.io", "nodeName": "a", "source": {}}),
    "driver": manifest(STORAGE, "CSIDriver", "disk.example.com", spec={}),
    "storage class": manifest(
        STORAGE, "StorageClass", "s", provisioner="new.io", volumeBindingMode="WaitForFirstConsumer"
    ),
    "volume": manifest("v1", "PersistentVolume", "pv", spec=VOLUME),
    "volume claim": a_volume_claim("bound", volumeName="pv"),
    "unbound claim": a_volume_claim("unbound", storageClassName="s"),
    "priority": manifest("scheduling.k8s.io/v1", "PriorityClass", "high", value=5),
    "runtime": manifest("node.k8s.io/v1", "RuntimeClass", "vm", handler="vm"),
    "group": manifest(
        "scheduling.k8s.io/v1alpha2", "PodGroup", "g", "default", spec={"schedulingPolicy": {"basic": {}}}
    ),
    "namespace": manifest("v1", "Namespace", "team"),
    "budget": manifest("policy/v1", "PodDisruptionBudget", "pdb", "default", spec={"minAvailable": 0}),
}
PODS = [
    a_pod("plain"),
    a_pod("gpu", claims=["gpu"]),
    a_pod("nic", claims=["nic"]),
    a_pod("sharing", claims=["taken"]),
    a_pod("template", resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "template"}]),
    a_pod("extended", resources={"example.com/gpu": "1"}),
    a_pod("bound", volumes=mounting("bound")),
    a_pod("unbound", volumes=mounting("unbound")),
    a_pod("priority", priorityClassName="high"),
    a_pod("runtime", runtimeClassName="vm"),
    a_pod("member", schedulingGroup={"podGroupName": "g"}),
    a_pod("team", namespace="team"),
    a_pod("avoiding", affinity=avoiding("db")),
]
NEW_GPUS = ("gpu", "template", "extended")
EVERYONE = [pod["metadata"]["name"] for pod in PODS]
# For each unreadable object, the pods that lose nodes, and the nodes that they lose.
FENCES = {
    "node": (EVERYONE, "a"),
    "pod": (EVERYONE, "a"),
    "csi node": (EVERYONE, "a"),
    "attachment": (EVERYONE, "a"),
    "finished pod": ((), ""),
    "budget": ((), ""),
    "pending pod": (["plain"], "abc"),
    "slice": ([*NEW_GPUS, "sharing"], "a"),
    "fabric": (["nic"], "abc"),
    "rule": (NEW_GPUS, "b"),
    "allocated claim": ([*NEW_GPUS, "sharing"], "a"),
    "class": (NEW_GPUS, "abc"),
    "claim": (["gpu"], "abc"),
    "template": (["template"], "abc"),
    "driver": (["bound"], "abc"),
    "volume": (["bound"], "abc"),
    "volume claim": (["bound"], "abc"),
    "storage class": (["unbound"], "abc"),
    "priority": (["priority"], "abc"),
    "runtime": (["runtime"], "abc"),
    "group": (["member"], "abc"),
    "namespace": (["team"], "abc"),
}


def nodes_for(api, pod):
    return {each.node for each in api.allocate(pod, candidates=5).decisions[0].candidates}


def places(api):
    return {pod["metadata"]["name"]: nodes_for(api, pod) for pod in PODS}


def unreadable(api):
    return [each.object.name for each in api.describe().unreadable]


@pytest.fixture
def full(api):
    api.apply(list(OBJECTS.values()))
    return api


@pytest.mark.parametrize("name", FENCES)
def test_an_unreadable_object_fences_off_only_what_it_may_affect_until_it_is_fixed(cluster, name):
    api, obj, (losers, lost) = cluster(*OBJECTS.values()), OBJECTS[name], FENCES[name]
    before = places(api)
    assert all(before.values())
    (reported,) = api.apply(broken(obj), fence_unreadable=True).unreadable
    assert (reported.object.kind, reported.object.name) == (obj["kind"], obj["metadata"]["name"])
    assert list(api.describe().unreadable) == [reported]
    assert places(api) == {pod: nodes - set(lost if pod in losers else "") for pod, nodes in before.items()}
    if losers:
        pod = PODS[EVERYONE.index(losers[0])]
        (refusal,) = api.allocate(pod, nodes=lost[0]).decisions
        assert "UNREADABLE_OBJECT" in dict(funnel(refusal))
        assert obj["metadata"]["name"] in refusal.message
        assert "metadata.ownerReferences" in refusal.message
    api.apply(obj)
    assert (places(api), unreadable(api)) == (before, [])


def test_a_plain_apply_or_sync_of_a_malformed_object_writes_nothing(api):
    objects = [a_node("a"), broken(a_node("b"))]
    with pytest.raises(InvalidArgument, match=r"Node b: metadata\.ownerReferences"):
        api.apply(objects)
    with pytest.raises(InvalidArgument), api.sync("Node") as sync:
        sync.add(objects)
    assert (list(api.snapshot().nodes), unreadable(api)) == ([], [])


@pytest.mark.parametrize(
    ("path", "value"), [("metadata.name", None), ("kind", "pod"), ("spec.nodeName", 5), ("spec", [])]
)
def test_an_object_that_does_not_say_what_or_where_it_is_cannot_be_fenced(api, path, value):
    with pytest.raises(InvalidArgument):
        api.apply(with_field(OBJECTS["pod"], path, value), fence_unreadable=True)


def test_an_unknown_api_version_is_fenced(full):
    full.apply(with_field(OBJECTS["slice"], "apiVersion", f"{DRA}alpha9"), fence_unreadable=True)
    assert nodes_for(full, PODS[1]) == {"b"}


@pytest.mark.parametrize("name", ["pod", "csi node"])
@pytest.mark.parametrize("how", ["delete", "sync"])
def test_the_fence_lifts_when_the_object_is_gone(full, name, how):
    obj = OBJECTS[name]
    with full.sync(obj["kind"], fence_unreadable=True) as sync:
        sync.add(broken(obj))
    assert (len(sync.total.unreadable), nodes_for(full, a_pod("p"))) == (1, {"b", "c"})
    if how == "delete":
        assert full.delete(f"{obj['kind']}/{obj['metadata']['name']}").deleted == 1
    else:
        with full.sync(obj["kind"]):
            pass
    assert (unreadable(full), nodes_for(full, a_pod("p"))) == ([], {"a", "b", "c"})


@pytest.mark.parametrize("name", ["pod", "csi node"])
def test_readable_and_unreadable_versions_are_ordered_together(full, name):
    def send(version, obj):
        return full.apply(with_field(obj, "metadata.resourceVersion", str(version)), fence_unreadable=True)

    good, bad = OBJECTS[name], broken(OBJECTS[name])
    assert (send(5, bad).written, send(7, bad).unchanged) == (1, 1)
    assert send(6, good).skipped
    assert send(9, good).written == 1
    assert send(8, bad).skipped
    assert unreadable(full) == []


def test_holds_that_an_unreadable_object_may_overlap_are_displaced(full):
    full.reserve(a_pod("on-c"), nodes="c")
    full.reserve(a_pod("gpu", claims=["gpu"]), nodes="b")
    full.reserve(a_pod("on-b"), nodes="b")
    intruders = [a_pod("intruder", nodeName="c"), a_claim("other", status=allocated("b", "gpu-0"))]
    full.apply(list(map(broken, intruders)), fence_unreadable=True)
    assert {pod: phase.partition(" cannot be read")[0] for pod, phase in phases(full).items()} == {
        "on-c": "Pod default/intruder",
        "gpu": "ResourceClaim default/other",
        "on-b": "LEASED",
    }


def test_the_rules_of_an_unreadable_pod_still_reach_other_nodes(full):
    web = a_pod("web", labels={"app": "web"})
    full.apply(broken(a_pod("odd", nodeName="a", affinity=avoiding("web"))), fence_unreadable=True)
    assert (nodes_for(full, web), nodes_for(full, a_pod("p"))) == ({"c"}, {"b", "c"})
    # If the term itself cannot be read, it may select any pod of its namespace.
    full.apply(a_pod("odd", nodeName="a", affinity=avoiding("web", matchLabelKeys=5)), fence_unreadable=True)
    assert (nodes_for(full, a_pod("p")), nodes_for(full, a_pod("p", namespace="team"))) == ({"c"}, {"b", "c"})


def test_a_claim_in_an_unreadable_volume_of_a_bound_pod_is_not_given_to_another(full):
    volumes = [{**mounting("bound")[0], "name": 5}]
    full.apply(a_pod("odd", nodeName="a", volumes=volumes), fence_unreadable=True)
    assert not fits(full, a_pod("p", volumes=mounting("bound")))


def test_gangs_and_plans_keep_off_a_fenced_node(cluster):
    api = cluster(*(a_node(name, "2") for name in "abc"), a_pod("victim", "2", nodeName="c", priority=0))
    api.apply(broken(a_pod("odd", "0", nodeName="b", priority=0)), fence_unreadable=True)
    gang = [a_pod(f"member-{index}") for index in range(3)]
    assert set(outcomes(api.reserve(gang, gang=True))) == {"UNSCHEDULABLE"}
    assert {each.node for each in api.allocate(gang[:2], gang=True).decisions} == {"a"}
    assert [each.node for each in api.preempt(a_pod("urgent", "2", priority=9), nodes=["b", "c"]).decisions] == ["c"]
    assert api.headroom(a_pod("p", nodeSelector={HOSTNAME: "b"})).pods[0].count == 0


@pytest.mark.slow
def test_no_damage_to_a_manifest_breaks_the_cluster_or_its_check_and_export(tmp_path):
    chance, url = random.Random(5), f"sqlite:///{tmp_path}/store.db"

    def damage(value):
        if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
            return chance.choice([5, -1, "?", [], [5], {"odd": {}}, True])
        value = copy.copy(value)
        at = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[at] = damage(value[at])
        return value

    with running_worker(url) as worker, Client([worker.address]) as api:
        for obj in chance.choices(list(OBJECTS.values()), k=150):
            damaged = {**obj, **{part: damage(obj[part]) for part in ("spec", "status") if part in obj}}
            try:
                api.apply(damaged, fence_unreadable=True)
            except InvalidArgument:
                assert obj["kind"] == "Pod" or "nodeName" in obj["spec"], json.dumps(damaged)
            api.allocate(chance.choice(PODS))
        expected = list(api.describe().unreadable), places(api)
    assert len(expected[0]) > 5
    source, target, file = open_store(url), open_store(f"sqlite:///{tmp_path}/copy.db"), io.BytesIO()
    assert audit(source, "default").faults == []
    write_export(file, {"default": records_of(source, "default")}.items())
    list(import_clusters(target, read_export(io.BytesIO(file.getvalue()))))
    source.close()
    target.close()
    with running_worker(f"sqlite:///{tmp_path}/copy.db") as worker, Client([worker.address]) as api:
        assert (list(api.describe().unreadable), places(api)) == expected
