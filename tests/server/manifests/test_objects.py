import copy
import random

import msgspec
import pytest

from moorage_server.manifests import (
    KINDS,
    NAMESPACED,
    Skipped,
    kind_of,
    read_allocation,
    read_demand,
    read_expression,
    read_label_selector,
    read_object,
    read_taint,
    same_content,
    unpack_object,
)
from moorage_server.model.base import KubeObject
from moorage_server.model.claims import Alternative
from moorage_server.model.custom_resources import UntypedObject
from moorage_server.model.errors import InvalidInput
from moorage_server.model.selectors import Expression, NodeSelector, NodeSelectorTerm, Taint
from moorage_server.model.slices import Attribute, ResourceSlice
from moorage_server.model.storage import VolumeClaimRef
from tests.server.manifests.samples import SAMPLES, TAINT, WORKLOADS, changed
from tests.support.objects import a_claim, a_pod, a_request, a_slice, gpus, manifest

CONTAINER = "spec.containers.0"
REQUEST = "spec.devices.requests.0"
DEVICE = "spec.devices.0"
NODE_TERMS = "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms"
V1BETA1 = "resource.k8s.io/v1beta1"


def test_every_kind_has_a_reader_and_a_sample():
    models = {*KubeObject.__subclasses__(), *UntypedObject.__subclasses__()} - {UntypedObject}
    assert set(KINDS) == set(SAMPLES) == {model.kind for model in models}


@pytest.mark.parametrize("document", SAMPLES.values(), ids=SAMPLES)
def test_round_trip(document):
    before = copy.deepcopy(document)
    found = read_object(document)
    assert document == before
    assert type(found) is KINDS[kind_of(document)]
    assert found.meta.namespace == ("default" if found.kind in NAMESPACED else "")
    assert unpack_object(found.packed) == found == read_object(found.document())


FIELDS = {
    "Node": {"allocatable": {"cpu": 8000, "memory": 2**35, "pods": 110}, "ready": True, "taints": (Taint(**TAINT),)},
    "Pod": {
        "node": "node",
        "phase": "Running",
        "gates": ("wait",),
        "group": "group",
        "priority": None,
        "unsupported": (),
    },
    "DeviceClass": {"config": (b'{"driver":"gpu.example.com","parameters":{"mode":"fast"}}',)},
    "DeviceTaintRule": {"selects": True, "driver": None, "pool": "p", "selectors": ("true",)},
    "ResourceSlice": {"counter_sets": (("set", (("memory", 2 * 10**9),)),)},
    "PriorityClass": {"value": 9, "preempts": False, "global_default": False},
    "RuntimeClass": {"overhead": (("cpu", 250),), "selector": (("sandbox", "yes"),)},
    "PodGroup": {"min_count": 2, "topology_key": "rack"},
    "PodDisruptionBudget": {"min_available": "50%", "max_unavailable": None, "allowed": None},
    "PersistentVolume": {"size": 1024, "source": "csi", "handle": "h", "claim": VolumeClaimRef("default", "data")},
    "StorageClass": {"allowed_topologies": NodeSelector((NodeSelectorTerm((Expression("zone", "In", ("a",)),)),))},
    "CSINode": {"limits": {"disks": 3, "nfs": None}},
    "CSIDriver": {"tracks_capacity": True, "required_on_node": False},
    "CSIStorageCapacity": {"capacity": 0, "largest_volume": None},
    "VolumeAttachment": {"driver": "disks", "node": "node", "volume": "disk"},
}


@pytest.mark.parametrize(("kind", "fields"), FIELDS.items(), ids=FIELDS)
def test_typed_fields(kind, fields):
    found = read_object(SAMPLES[kind])
    assert {name: getattr(found, name) for name in fields} == fields


def test_a_slice_with_per_device_node_selection_selects_no_nodes_itself():
    resource_slice = read_object(SAMPLES["ResourceSlice"])
    assert isinstance(resource_slice, ResourceSlice)
    assert resource_slice.available_on is None


def test_defaults_of_the_api_server():
    assert read_object(changed(SAMPLES["Node"], "status.allocatable", None)).allocatable["cpu"] == 8000
    assert read_object(SAMPLES["Namespace"]).meta.labels == {"kubernetes.io/metadata.name": "team"}
    claim = read_object(a_claim("c", {"name": "r", "exactly": {"deviceClassName": "gpu"}}, a_request("s", None)))
    assert [each.alternatives for each in claim.spec.requests] == [
        (Alternative("r", "gpu", 1),),
        (Alternative("s", "gpu", None),),
    ]


def test_a_daemon_pod_tolerates_what_its_controller_adds():
    pod = read_object(SAMPLES["DaemonSet"]).pod
    assert "node.kubernetes.io/unschedulable" in {each.key for each in pod.node_constraints.tolerations}
    assert {each.seconds for each in pod.node_constraints.tolerations} == {None}
    assert unpack_object(pod.packed) == pod


def test_v1beta1_reads_like_v1():
    claim, (device,) = SAMPLES["ResourceClaim"], SAMPLES["ResourceSlice"]["spec"]["devices"]
    flat = changed(claim, REQUEST, {"name": "gpu", **claim["spec"]["devices"]["requests"][0]["exactly"]})
    assert read_object({**flat, "apiVersion": V1BETA1}).spec == read_object(claim).spec
    nested = changed(SAMPLES["ResourceSlice"], DEVICE, {"name": "gpu", "basic": {**device, "name": None}})
    (found,) = read_object({**nested, "apiVersion": V1BETA1}).devices
    assert (found,) == read_object(SAMPLES["ResourceSlice"]).devices
    assert dict(found.attributes) == {
        "a": Attribute("int", (1, 2), True),
        "b": Attribute("version", ("1.0.0",)),
        "c": Attribute("string", ("",)),
        "d": Attribute("bool", (False,)),
    }


def test_unknown_fields_of_claims_devices_and_groups_are_listed():
    claim = read_object(changed(SAMPLES["ResourceClaim"], f"{REQUEST}.exactly.selector", []))
    assert claim.spec.unsupported == ("spec.devices.requests[0].exactly.selector",)
    pool = read_object(changed(changed(SAMPLES["ResourceSlice"], f"{DEVICE}.taint", []), "spec.future", 1))
    assert (pool.devices[0].unsupported, pool.unsupported) == (("taint",), ("spec.future",))
    assert read_object(changed(SAMPLES["PodGroup"], "spec.future", 1)).unsupported == ("spec.future",)


def test_a_newer_clusters_node_is_accepted():
    assert read_object(changed(SAMPLES["Node"], "status.weather", "fine")).ready


REFUSALS = [
    ("Pod", "metadata.name", "Web", "Pod default/Web: metadata.name: 'Web' is not a valid name; use up to 253"),
    ("Pod", "metadata.name", None, "Pod without a name: metadata.name: is missing"),
    ("Pod", "metadata.name", "a\x1b[2J", r"Pod default/'a\x1b[2J': metadata.name"),
    ("Pod", "metadata.namespace", "a/b", "metadata.namespace: 'a/b' is not a valid name"),
    ("Pod", "metadata.labels.tier", 1, "metadata.labels.tier: 1 is not a string; put it in quotes"),
    ("Pod", "metadata.labels.a b", "c", "metadata.labels['a b']: 'a b' is not a valid key"),
    ("Pod", "metadata.lables", {}, "did you mean labels?"),
    ("Pod", "nodeSelector", {}, "nodeSelector: is not a field"),
    ("Pod", "kind", "pod", "did you mean Pod?"),
    ("Pod", "apiVersion", "v2", "apiVersion: 'v2' is not a version that Moorage reads; use v1"),
    ("Pod", "spec.containers", [], "spec.containers: is missing or empty"),
    ("Pod", "spec.priority", 2**31, "spec.priority: 2147483648 is out of range"),
    ("Pod", "spec.priority", 2**70, "does not fit in 64 bits"),
    ("Pod", f"{CONTAINER}.resources.requests.memory", "512MB", "resources.requests.memory: '512MB' is not a quantity"),
    ("Pod", f"{CONTAINER}.resources.requests.cpu", "-1", "'-1' is negative"),
    ("Pod", f"{CONTAINER}.resources.limits.cpu", "500m", "requests.cpu: '1' is above its limit of 500m"),
    ("Pod", f"{CONTAINER}.resources.limits.gpu", 1, "'gpu' is not a resource"),
    ("Pod", f"{CONTAINER}.resources.limits", {"a.b/gpu": 0.5}, "0.5 is not a whole number"),
    ("Pod", f"{CONTAINER}.resources.requests", {"example.com/gpu": 0}, "differs from its limit of 1"),
    ("Pod", f"{CONTAINER}.ports.0.hostPort", 70000, "hostPort: 70000 is out of range"),
    ("Pod", "spec.resourceClaims", None, "lacks 'gpu', which a container uses"),
    ("Pod", "spec.resourceClaims.0.resourceClaimTemplateName", "t", "set exactly one of"),
    ("Pod", "spec.tolerations.0.operator", "Exists", "is 'yes' with operator Exists"),
    ("Pod", "spec.tolerations.0.key", "", "is Equal without a key"),
    ("Pod", NODE_TERMS, [], "nodeSelectorTerms: is missing or empty"),
    ("Pod", f"{NODE_TERMS}.0.matchExpressions.0.operator", "in", "'in' is not allowed; use one of In, NotIn"),
    ("Pod", "spec.topologySpreadConstraints.0.maxSkew", 0, "maxSkew: 0 is out of range"),
    ("Node", "spec.taint", [], "Node node: spec.taint: is not a field; did you mean taints?"),
    ("Node", "spec.taints", [TAINT, TAINT], "has 'broken:NoSchedule' twice"),
    ("Node", "spec.unschedulable", "true", "'true' is not a boolean"),
    ("DeviceClass", "spec.selector", [], "did you mean selectors?"),
    ("ResourceClaim", "apiVersion", "resource.k8s.io/v1alpha3", "is not a version"),
    ("ResourceClaim", "apiVersion", V1BETA1, "requests[0]: is written for another apiVersion"),
    ("ResourceClaim", f"{REQUEST}.exactly.allocationMode", "All", "count: is 2 with allocationMode All"),
    ("ResourceClaim", f"{REQUEST}.exactly.count", -1, "count: -1 is out of range"),
    ("ResourceClaim", f"{REQUEST}.exactly.selectors.0.cel.expression", "x" * 10241, "has 10,241 bytes"),
    ("ResourceClaim", f"{REQUEST}.name", "nic", "has 'nic' twice"),
    ("ResourceClaim", "spec.devices.requests", [a_request(f"r{n}") for n in range(33)], "Kubernetes allows 32"),
    ("ResourceClaim", "spec.devices.constraints.0.matchAttribute", "numa", "give its domain"),
    ("ResourceClaim", "spec.devices.constraints.0.requests", ["gpus"], "'gpus' is not a request"),
    ("ResourceSlice", "spec.nodeName", "n", "sets nodeName and perDeviceNodeSelection"),
    ("ResourceSlice", f"{DEVICE}.attributes.b.version", "1.0", "'1.0' is not a valid semantic version"),
    ("ResourceSlice", f"{DEVICE}.attributes.d.int", 1, "sets int and bool"),
    ("ResourceSlice", f"{DEVICE}.attributes.c.int", 1, "sets int and string"),
    ("ResourceSlice", f"{DEVICE}.capacity.x", "8", "'8' is not a mapping"),
    ("ResourceSlice", f"{DEVICE}.capacity.x.requestPolicy.validRange.step", 0, "step: is 0"),
    ("ResourceSlice", f"{DEVICE}.capacity.x.requestPolicy.default", None, "x.requestPolicy.default: is missing"),
    ("ResourceSlice", f"{DEVICE}.capacity.y.requestPolicy.default", None, "y.requestPolicy.default: is missing"),
    ("ResourceSlice", f"{DEVICE}.capacity.x.requestPolicy.default", 9, "default: 9 is above the capacity of 8"),
    ("ResourceSlice", f"{DEVICE}.capacity.x.value", 0, "validRange: 1 is above the capacity of 0"),
    ("ResourceSlice", f"{DEVICE}.capacity.y.value", 1, "validValues: 2 is above the capacity of 1"),
    ("ResourceSlice", f"{DEVICE}.attributes.a.ints", list(range(62)), "attributes: has 65 values"),
    ("PersistentVolumeClaim", "spec.accessModes", ["RWO"], "'RWO' is not allowed"),
    ("PodDisruptionBudget", "spec.minAvailable", "101%", "is not a percentage"),
    ("DaemonSet", "spec.template.spec.nodeName", 1, "spec.template.spec.nodeName: 1 is not a string"),
]


@pytest.mark.parametrize(("kind", "path", "value", "message"), REFUSALS, ids=[row[3] for row in REFUSALS])
def test_refusals(kind, path, value, message):
    with pytest.raises(InvalidInput) as caught:
        read_object(changed(SAMPLES[kind], path, value))
    assert message in str(caught.value)


def test_a_slice_holds_128_devices():
    assert len(read_object(a_slice("n", gpus(128))).devices) == 128
    with pytest.raises(InvalidInput, match="has 129 entries"):
        read_object(a_slice("n", gpus(129)))


def test_an_invalid_stored_object_loads_but_the_same_new_input_is_refused():
    document = a_pod("Web", labels={"bad key": "x"}, tolerations=[{"key": "a", "effect": "Later"}])
    pod = unpack_object(
        msgspec.msgpack.encode(document | {"metadata": {**document["metadata"], "namespace": "default"}})
    )
    assert (pod.meta.key, pod.node_constraints.tolerations[0].effect) == ("default/Web", "Later")
    with pytest.raises(InvalidInput, match="'Later' is not allowed"):
        read_object(a_pod("web", tolerations=document["spec"]["tolerations"]))


@pytest.mark.parametrize(
    ("api_version", "kind"), [("v1", "Secret"), ("longhorn.io/v1", "Node"), ("apps/v1", "Deployment")]
)
def test_other_kinds_are_skipped(api_version, kind):
    assert read_object(manifest(api_version, kind, "a", "b")) == Skipped(api_version, kind, "b", "a")


def test_secrets_are_not_stored():
    fields = ("env", "envFrom", "command", "args", "livenessProbe", "readinessProbe", "startupProbe", "lifecycle")
    spec = {
        key: [{"name": key.lower(), "image": "kept", **dict.fromkeys(fields, "hunter2")}]
        for key in ("containers", "initContainers", "ephemeralContainers")
    }
    applied = {"kubectl.kubernetes.io/last-applied-configuration": "hunter2", "note": "kept"}
    metadata = {"name": "a", "managedFields": ["hunter2"], "annotations": applied}
    ended = {"terminated": {"message": "hunter2"}}
    status = {"containerStatuses": [{"state": {"waiting": {"message": "hunter2"}}, "lastState": ended}]}
    pod = {**a_pod("a"), "metadata": metadata, "spec": spec, "status": status}
    template = {"metadata": metadata, "spec": spec}
    owners = [
        {**manifest("apps/v1", kind, "a", spec={"template": template}), "metadata": metadata}
        for kind in ("DaemonSet", "Deployment")
    ]
    found = read_demand([pod, *owners])
    for each in [*found, found[1].pod]:
        assert b"hunter2" not in each.packed
        assert each.packed.count(b"kept") >= 4


def test_same_content_ignores_only_versions_heartbeats_and_key_order():
    node = changed(SAMPLES["Node"], "metadata.resourceVersion", "1")
    later = changed(changed(node, "metadata.resourceVersion", "2"), "status.conditions.0.lastHeartbeatTime", "later")
    old, new = read_object(node), read_object(dict(reversed(later.items())))
    assert (old.meta.resource_version, new.meta.resource_version) == (1, 2)
    assert same_content(old, new)
    assert not same_content(old, read_object(changed(later, "status.conditions.0.status", "False")))


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths_in(member, (*path, step))


def test_mutated_manifests_are_read_or_refused_cleanly():
    rng = random.Random(4)
    junk = [
        None,
        True,
        False,
        0,
        -1,
        1.5,
        2.0,
        2**63,
        1e300,
        "",
        "x",
        "1e99",
        "é/\n",
        [],
        [None],
        [[]],
        ["x"],
        [{}],
        {},
        {"x": {}},
    ]
    outcomes = set()
    for document in [*SAMPLES.values(), *WORKLOADS.values()]:
        for path in paths_in(document):
            for value in rng.sample(junk, 8):
                try:
                    objects = read_demand([changed(document, path, value)])
                except InvalidInput as error:
                    outcomes.add("refused" if error.subject and error.fix else f"unclear: {error}")
                    continue
                outcomes.add("read")
                assert all(unpack_object(each.packed) == each for each in objects if not isinstance(each, Skipped))
    assert outcomes == {"read", "refused"}


def test_parts_can_be_read_alone():
    claim = SAMPLES["ResourceClaim"]
    allocation = read_allocation(claim["status"]["allocation"])
    assert allocation == read_object(claim).allocation == read_allocation(msgspec.json.decode(allocation.text))
    assert read_taint(TAINT) == Taint(**TAINT)
    with pytest.raises(InvalidInput, match=r"requirements\[2\]\.values: is missing"):
        read_expression({"key": "a", "operator": "In"}, "requirements[2]")


@pytest.mark.parametrize(
    ("text", "expressions"),
    [
        (" ", []),
        ("a=1,b==2, c != 3", [("a", "In", ("1",)), ("b", "In", ("2",)), ("c", "NotIn", ("3",))]),
        ("a in (2, 1),b notin(3)", [("a", "In", ("1", "2")), ("b", "NotIn", ("3",))]),
        ("x.io/a, !b,c=", [("b", "DoesNotExist", ()), ("c", "In", ("",)), ("x.io/a", "Exists", ())]),
    ],
)
def test_label_selector_text(text, expressions):
    assert read_label_selector(text).expressions == tuple(Expression(*each) for each in expressions)


@pytest.mark.parametrize(
    "text",
    ["a,", ",", "a b", "a in 1", "a in (1", "!a=1", "a=b=c", "a>1", "a=-", "-=a", "a" * 20_000],
    ids=lambda text: text[:9],
)
def test_bad_label_selector_text(text):
    with pytest.raises(InvalidInput, match=r"^selector: "):
        read_label_selector(text)
