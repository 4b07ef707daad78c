"""Makes random unusual objects, by combining rarely used fields and then changing a few values to odd ones.

Nothing here knows which values are valid. That is left to the API server.
"""

import copy
import json

from tests.support.objects import manifest

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

NAMES = ["", "a", "0", "A_b.C", "a b", "-", "a.b/c", "x" * 63, "x" * 64, "x." * 126 + "x", "é", "a:b", "-1", "007", "*"]
NUMBERS = [0, 1, -1, 2, 80, 100, 101, 8080, 65535, 2**31 - 1, -(2**31)]
QUANTITIES = [
    0, 1, 0.5, 1e3, "0", "-0", "+1", "1.", ".5", "1n", "1u", "0.9999", "1e3", "1E-3", "1e+2", "1E", "1Ei", "8Ei", "9Ei",
    "1e30", "1.5Gi", "0.1Ki", "2000m", "001", " 1", "m", "Mi", ".", "+", "1e0", "-1", "4Mi", "9223372036854775808",
]  # fmt: skip
PERCENTAGES = ["0%", "100%", "007%", "0100%", "101%", 0, 3]
RESOURCES = [
    "cpu", "memory", "ephemeral-storage", "hugepages-2Mi", "hugepages-1Gi", "example.com/gpu", "kubernetes.io/batch",
    "a.kubernetes.io/B", "deviceclass.resource.kubernetes.io/gpu", "storage", "pods", "attachable-volumes-x", "a b",
]  # fmt: skip
CHOICES = [
    ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Equal"],
    ["NoSchedule", "PreferNoSchedule", "NoExecute"],
    ["TCP", "UDP", "SCTP"],
    ["Always", "OnFailure", "Never"],
    ["DoNotSchedule", "ScheduleAnyway"],
    ["Honor", "Ignore"],
    ["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"],
    ["Filesystem", "Block"],
    ["Running", "Succeeded", "Unknown", "Later"],
    PERCENTAGES,
]
AMOUNT_LISTS = {"requests", "limits", "capacity", "allocatable", "podFixed", "allocatedResources"}
AMOUNTS = {"maximumVolumeSize", "capacity", "sizeLimit"}

SELECTOR = {"matchLabels": {"app": "web"}, "matchExpressions": [{"key": "tier", "operator": "In", "values": ["a"]}]}
NODE_TERM = {
    "matchExpressions": [{"key": "size", "operator": "Gt", "values": ["1"]}, {"key": "a", "operator": "Exists"}],
    "matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["n"]}],
}
POD_TERM = {
    "topologyKey": "zone", "labelSelector": SELECTOR, "namespaces": ["other"], "namespaceSelector": {},
    "matchLabelKeys": ["hash"], "mismatchLabelKeys": ["team"],
}  # fmt: skip
SPREAD = {
    "topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": SELECTOR,
    "minDomains": 2, "nodeAffinityPolicy": "Honor", "nodeTaintsPolicy": "Ignore", "matchLabelKeys": ["hash"],
}  # fmt: skip
SOFT_SPREAD = {"topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": "ScheduleAnyway"}
TOLERATIONS = [
    {"key": "a", "operator": "Equal", "value": "b", "effect": "NoExecute", "tolerationSeconds": 1},
    {"operator": "Exists"},
]
CLAIM = {
    "accessModes": ["ReadWriteOnce", "ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}},
    "selector": SELECTOR, "storageClassName": "fast", "volumeMode": "Block", "volumeName": "v",
}  # fmt: skip
FILES = [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]
SOURCES = [
    {},
    {"emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
    {"persistentVolumeClaim": {"claimName": "data", "readOnly": True}},
    {"ephemeral": {"volumeClaimTemplate": {"metadata": {"annotations": {"a": "b"}}, "spec": CLAIM}}},
    {"gcePersistentDisk": {"pdName": "disk", "partition": 1, "readOnly": True}},
    {"iscsi": {"targetPortal": "portal", "iqn": "iqn.2001-04.com.example:disk", "lun": 0}},
    {"rbd": {"monitors": ["monitor"], "image": "disk"}},
    {"csi": {"driver": "Disk.example.com", "volumeAttributes": {"a": "b"}}},
    {"hostPath": {"path": "/data", "type": "Directory"}},
    {"secret": {"secretName": "key", "items": [{"key": "a", "path": "a", "mode": 256}]}},
    {"projected": {"sources": [{"downwardAPI": {"items": FILES}}, {"configMap": {"name": "c", "optional": True}}]}},
]
SPEC_PARTS = [
    {"hostNetwork": True},
    {"hostUsers": False},
    {"nodeName": "node.example.com"},
    {"nodeSelector": {"a": "b", "example.com/c": ""}},
    {"tolerations": TOLERATIONS},
    {"topologySpreadConstraints": [SPREAD, SOFT_SPREAD]},
    {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [NODE_TERM, {}]}}}},
    {"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": NODE_TERM}]}}},
    {"affinity": {"podAffinity": {REQUIRED: [POD_TERM]}}},
    {"affinity": {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": POD_TERM}]}}},
    {"resources": {"requests": {"cpu": "8"}, "limits": {"cpu": "9", "memory": "9Gi"}}},
    {"resources": {"limits": {"memory": "9Gi", "hugepages-2Mi": "64Mi"}}},
    {"schedulingGates": [{"name": "example.com/wait"}], "schedulerName": "other"},
    {"priorityClassName": "system-node-critical", "preemptionPolicy": "PreemptLowerPriority"},
    {"securityContext": {"fsGroup": 1, "seccompProfile": {"type": "RuntimeDefault"}}, "os": {"name": "linux"}},
    {"hostname": "host", "dnsConfig": {"options": [{"name": "ndots"}]}, "readinessGates": [{"conditionType": "a"}]},
]  # fmt: skip


def _container(rng, name, port):
    parts = [
        {"resources": {"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"cpu": "2"}}},
        {"resources": {"limits": {"memory": "1Gi", "hugepages-2Mi": "4Mi", "example.com/gpu": "1"}}},
        {"resources": {"requests": {"example.com/gpu": "1"}, "limits": {"example.com/gpu": "1"}}},
        {"resources": {"claims": [{"name": "gpu", "request": "first"}]}},
        {"ports": [{"containerPort": port, "hostPort": rng.choice([port, port + 8000]), "hostIP": "::"}]},
        {"ports": [{"containerPort": port, "protocol": "UDP", "name": "dns"}]},
        {"volumeMounts": [{"name": "v0", "mountPath": "/data", "subPath": "a"}]},
        {"securityContext": {"capabilities": {"drop": ["ALL"]}, "runAsUser": 1}},
        {"restartPolicy": "Always"},
        {"restartPolicy": "Never", "restartPolicyRules": [{"action": "Restart", "exitCodes": {"operator": "In"}}]},
    ]
    return _merged({"name": name, "image": "app"}, rng.sample(parts, rng.randrange(4)))


def _pod_spec(rng):
    spec = {
        "containers": [_container(rng, f"main-{index}", 80 + index) for index in range(rng.randint(1, 2))],
        "initContainers": [_container(rng, f"init-{index}", 90 + index) for index in range(rng.randrange(3))],
        "volumes": [{"name": f"v{index}", **rng.choice(SOURCES)} for index in range(rng.randint(1, 2))],
        "resourceClaims": [{"name": "gpu", rng.choice(["resourceClaimName", "resourceClaimTemplateName"]): "a.b"}],
    }
    return _merged(spec, rng.sample(SPEC_PARTS, rng.randrange(5)))


def unusual_pod(rng):
    pod = manifest("v1", "Pod", "odd", "default", labels={"app": "web", "hash": "1"}, annotations={"a": "b"})
    return _changed(rng, {**pod, "spec": _pod_spec(rng)}, ("spec", "spec", "spec", "metadata"))


def unusual_status(rng):
    """A status for a bound pod whose only container is `main`."""
    amounts = {"allocatedResources": {"cpu": "1"}, "resources": {"requests": {"cpu": "2"}, "limits": {"cpu": "2"}}}
    status = {
        "phase": "Running",
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}],
        "containerStatuses": [{"name": "main", "state": {"running": {}}, **amounts}],
    }
    return _changed(rng, {"status": status}, ("status",)).get("status")


def unusual_other_object(rng):
    """An object of one of the other kinds that Moorage reads, apart from those of DRA."""
    storage, amounts = "storage.k8s.io/v1", {"cpu": "8", "example.com/gpu": "1"}
    volume = {
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "claimRef": {"name": "c"},
        "csi": {"driver": "d", "volumeHandle": "h"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [NODE_TERM]}},
    }  # fmt: skip
    drivers = [{"name": "d", "nodeID": "n", "allocatable": {"count": 1}}]
    budget = {"selector": SELECTOR, "minAvailable": "0%"}
    topologies = [{"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}]
    template = {"metadata": {"labels": {"app": "web"}}, "spec": _pod_spec(rng)}
    document = rng.choice([
        manifest(
            "v1", "Node", "odd", spec={"taints": [{"key": "a", "value": "b", "effect": "NoSchedule"}]},
            status={"capacity": amounts, "allocatable": amounts, "conditions": [{"type": "Ready", "status": "True"}]},
        ),
        manifest("v1", "PersistentVolume", "odd", spec=volume),
        manifest("v1", "PersistentVolumeClaim", "odd", "default", spec=CLAIM),
        manifest(storage, "StorageClass", "odd", provisioner="d", allowedTopologies=topologies),
        manifest(storage, "CSINode", "odd", spec={"drivers": drivers}),
        manifest(storage, "CSIDriver", "odd", spec={"storageCapacity": True}),
        manifest(
            storage, "CSIStorageCapacity", "odd", "default", storageClassName="fast", nodeTopology=SELECTOR,
            capacity="1Gi", maximumVolumeSize="1Gi",
        ),
        manifest(
            storage, "VolumeAttachment", "odd",
            spec={"attacher": "d", "nodeName": "n", "source": {"persistentVolumeName": "v"}},
        ),
        manifest("scheduling.k8s.io/v1", "PriorityClass", "odd", value=1, preemptionPolicy="Never"),
        manifest(
            "node.k8s.io/v1", "RuntimeClass", "odd", handler="h", overhead={"podFixed": amounts},
            scheduling={"nodeSelector": {"a": "b"}, "tolerations": TOLERATIONS},
        ),
        manifest("policy/v1", "PodDisruptionBudget", "odd", "default", spec=budget),
        manifest(
            "apps/v1", "DaemonSet", "odd", "default",
            spec={"selector": {"matchLabels": {"app": "web"}}, "template": template},
        ),
    ])  # fmt: skip
    return _changed(rng, document, sorted(document.keys() - {"apiVersion", "kind"}))


def _merged(base, parts):
    for part in parts:
        base |= part
    return base


def _changed(rng, document, parts):
    """A copy of the document with up to three changes, each somewhere inside one of its top-level `parts`."""
    document = json.loads(json.dumps(document))
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        part = rng.choice(parts)
        places = list(_places(document, part, "")) if part in document else []
        if places:
            _change(rng, *rng.choice(places))
    return document


def _places(holder, key, holder_name):
    """Yields the mapping or list, the key in it, and that holder's own name, for a value and all that is inside it."""
    value = holder[key]
    if key not in ("metadata", "namespace"):
        yield holder, key, holder_name
    for inner in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from _places(value, inner, key)


def _change(rng, holder, key, holder_name):
    value, action = holder[key], rng.random()
    if action < 0.1:
        del holder[key]
    elif action < 0.2:
        holder[key] = None
    elif key in AMOUNT_LISTS and isinstance(value, dict):
        value[rng.choice(RESOURCES)] = rng.choice(QUANTITIES)
    elif isinstance(value, dict):
        holder[key] = {}
    elif isinstance(value, list):
        holder[key] = rng.choice([[], copy.deepcopy(value + value[:1]), [*value, None]])
    elif holder_name in AMOUNT_LISTS or key in AMOUNTS:
        holder[key] = rng.choice(QUANTITIES)
    elif isinstance(value, bool):
        holder[key] = not value
    elif isinstance(value, int):
        holder[key] = rng.choice(NUMBERS)
    else:
        holder[key] = rng.choice(next(([*each, ""] for each in CHOICES if value in each), NAMES))
