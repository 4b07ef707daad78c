"""One full manifest of every kind."""

from moorage_server.manifests import kind_of
from tests.support.objects import (
    DRA,
    a_claim,
    a_class,
    a_device,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    allocated,
    cel,
    manifest,
)

SELECTOR = {"matchLabels": {"app": "web"}, "matchExpressions": [{"key": "tier", "operator": "Exists"}]}
NODE_TERM = {"matchExpressions": [{"key": "rack", "operator": "Gt", "values": ["3"]}]}
NODES = {"nodeSelectorTerms": [NODE_TERM]}
TAINT = {"key": "broken", "value": "yes", "effect": "NoSchedule"}
OPAQUE = {"opaque": {"driver": "gpu.example.com", "parameters": {"mode": "fast"}}}
VOLUME_CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "selector": SELECTOR}
TEMPLATE = {"metadata": {"labels": {"app": "web"}}, "spec": a_pod("web")["spec"]}
STORAGE = "storage.k8s.io/v1"


def _pod():
    term = {"topologyKey": "zone", "labelSelector": SELECTOR, "namespaces": ["a"], "matchLabelKeys": ["hash"]}
    required, preferred = (f"{word}DuringSchedulingIgnoredDuringExecution" for word in ("required", "preferred"))
    pod = a_pod(
        "web",
        ports=[80],
        claims=["gpu"],
        labels={"hash": "1"},
        annotations={"note": "x"},
        uid="u",
        resources={"example.com/gpu": 1},
        nodeName="node",
        nodeSelector={"pool": "gpu"},
        overhead={"cpu": "1"},
        priorityClassName="high",
        initContainers=[
            {"name": "side", "restartPolicy": "Always", "env": [], "resources": {"claims": [{"name": "gpu"}]}}
        ],
        tolerations=[TAINT],
        schedulingGates=[{"name": "wait"}],
        schedulingGroup={"podGroupName": "group"},
        affinity={
            "nodeAffinity": {required: NODES, preferred: [{"weight": 1, "preference": NODE_TERM}]},
            "podAffinity": {required: [term], preferred: [{"weight": 1, "podAffinityTerm": term}]},
        },
        topologySpreadConstraints=[{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
        volumes=[
            {"name": "a", "ephemeral": {"volumeClaimTemplate": {"spec": VOLUME_CLAIM}}},
            {"name": "b", "rbd": {"image": "i"}},
        ],
    )
    pod["spec"]["resources"] = {"limits": {"cpu": 4}}
    pod["metadata"] |= {"resourceVersion": "7", "ownerReferences": [{"kind": "Job", "name": "j", "controller": True}]}
    container = {"name": "main", "resources": {"requests": {"cpu": 2}}, "state": {"waiting": {"message": "m"}}}
    return {**pod, "status": {"phase": "Running", "containerStatuses": [container], "conditions": [{"type": "Ready"}]}}


def _slice():
    policy = {"default": 1, "validRange": {"min": 1, "max": 8, "step": 1}}
    fields = {
        "attributes": {"a": {"ints": [1, 2]}, "b": {"version": "1.0.0"}, "c": {"string": ""}, "d": {"bool": False}},
        "capacity": {
            "x": {"value": 8, "requestPolicy": policy},
            "y": {"value": 8, "requestPolicy": {"default": 1, "validValues": [1, 2]}},
        },
        "consumesCounters": [{"counterSet": "set", "counters": {"memory": {"value": 1}}}],
        "allowMultipleAllocations": True,
        "nodeSelector": NODES,
        "taints": [TAINT],
        "bindingConditions": ["Attached"],
    }
    counters = [{"name": "set", "counters": {"memory": {"value": 2}}}]
    return a_slice(None, [a_device("gpu", fields=fields)], perDeviceNodeSelection=True, sharedCounters=counters)


def _claim():
    first = {"name": "nic", "firstAvailable": [{"name": "fast", "deviceClassName": "nic", "tolerations": [TAINT]}]}
    status = {
        **allocated("node", "gpu-0"),
        "reservedFor": [{"resource": "pods", "name": "web"}],
        "devices": [{"device": "gpu-0", "conditions": [{"type": "Attached", "status": "True"}]}],
    }
    exact = a_request("gpu", 2, "true", capacity={"requests": {"memory": "1Gi"}})
    constraint = {"matchAttribute": "example.com/numa", "requests": ["gpu", "nic/fast"]}
    return a_claim("gpu", exact, first, constraints=[constraint], config=[OPAQUE], status=status)


def _samples():
    node = a_node("node", taints=[TAINT])
    node["status"]["conditions"] = [{"type": "Ready", "status": "True", "lastHeartbeatTime": "now"}]
    volume = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Ki"},
        "csi": {"driver": "disks", "volumeHandle": "h"},
        "claimRef": {"namespace": "default", "name": "data"},
        "nodeAffinity": {"required": NODES},
    }
    group = {"schedulingPolicy": {"gang": {"minCount": 2}}, "schedulingConstraints": {"topology": [{"key": "rack"}]}}
    zones = [{"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}]
    scheduling = {"nodeSelector": {"sandbox": "yes"}, "tolerations": [TAINT]}
    return [
        node,
        _pod(),
        _slice(),
        _claim(),
        a_template("template"),
        a_class(config=[OPAQUE], extendedResourceName="example.com/gpu"),
        manifest(
            DRA,
            "DeviceTaintRule",
            "rule",
            spec={"taint": TAINT, "deviceSelector": {"pool": "p", "selectors": cel("true")}},
        ),
        manifest("v1", "Namespace", "team"),
        manifest("scheduling.k8s.io/v1", "PriorityClass", "high", value=9, preemptionPolicy="Never"),
        manifest(
            "node.k8s.io/v1", "RuntimeClass", "kata", overhead={"podFixed": {"cpu": "250m"}}, scheduling=scheduling
        ),
        manifest("scheduling.k8s.io/v1alpha2", "PodGroup", "group", spec=group),
        manifest("policy/v1", "PodDisruptionBudget", "web", spec={"selector": SELECTOR, "minAvailable": "50%"}),
        manifest("apps/v1", "DaemonSet", "agent", spec={"template": TEMPLATE}),
        manifest("v1", "PersistentVolume", "disk", spec=volume),
        manifest("v1", "PersistentVolumeClaim", "data", spec=VOLUME_CLAIM),
        manifest(STORAGE, "StorageClass", "fast", provisioner="disks", allowedTopologies=zones),
        manifest(
            STORAGE,
            "CSINode",
            "node",
            spec={"drivers": [{"name": "disks", "allocatable": {"count": 3}}, {"name": "nfs"}]},
        ),
        manifest(STORAGE, "CSIDriver", "disks", spec={"storageCapacity": True}),
        manifest(STORAGE, "CSIStorageCapacity", "a", storageClassName="fast", capacity="0", nodeTopology=SELECTOR),
        manifest(
            STORAGE,
            "VolumeAttachment",
            "a",
            spec={"attacher": "disks", "nodeName": "node", "source": {"persistentVolumeName": "disk"}},
        ),
    ]


def _untyped_samples():
    levels = {"levels": [{"nodeLabel": "block"}, {"nodeLabel": "rack"}]}
    members = [{"type": "Node", "selector": {"exactMatch": {"name": "node"}}}]
    flavors = {"resourceGroups": [{"flavors": [{"name": "a"}]}]}
    templates = {"size": 2, "leaderTemplate": TEMPLATE, "workerTemplate": TEMPLATE}
    return [
        manifest(api_version, kind, "a", spec=spec)
        for api_version, kind, spec in [
            ("scheduling.k8s.io/v1alpha3", "CompositePodGroup", {"schedulingPolicy": {"gang": {"minGroupCount": 2}}}),
            ("scheduling.k8s.io/v1alpha1", "Workload", {"podGroups": [{"name": "a", "policy": {"basic": {}}}]}),
            ("scheduling.x-k8s.io/v1alpha1", "PodGroup", {"minMember": 2}),
            ("scheduling.volcano.sh/v1beta1", "PodGroup", {"minMember": 3}),
            ("scheduling.run.ai/v2alpha2", "PodGroup", {"minMember": 4}),
            ("topology.volcano.sh/v1alpha1", "HyperNode", {"tier": 1, "members": members}),
            ("kai.scheduler/v1alpha1", "Topology", levels),
            ("kueue.x-k8s.io/v1beta2", "Topology", levels),
            ("kueue.x-k8s.io/v1beta2", "ResourceFlavor", {"nodeLabels": {"pool": "a"}, "topologyName": "a"}),
            ("kueue.x-k8s.io/v1beta2", "ClusterQueue", flavors),
            ("kueue.x-k8s.io/v1beta2", "LocalQueue", {"clusterQueue": "a"}),
            ("kueue.x-k8s.io/v1beta2", "Cohort", {"parentName": "b", **flavors}),
            ("kueue.x-k8s.io/v1beta2", "Workload", {"podSets": [{"name": "main", "count": 2, "template": TEMPLATE}]}),
            ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"leaderWorkerTemplate": templates}),
        ]
    ]


_WORKLOAD_PRIORITY = manifest("kueue.x-k8s.io/v1beta2", "WorkloadPriorityClass", "a", value=5)
SAMPLES = {kind_of(sample): sample for sample in (*_samples(), *_untyped_samples(), _WORKLOAD_PRIORITY)}
_CLAIM_TEMPLATES = [{"metadata": {"name": "data"}, "spec": VOLUME_CLAIM}]
WORKLOADS = {
    kind: manifest(api_version, kind, "web", spec=spec)
    for api_version, kind, spec in [
        ("apps/v1", "Deployment", {"replicas": 2, "template": TEMPLATE}),
        ("apps/v1", "ReplicaSet", {"template": TEMPLATE}),
        ("v1", "ReplicationController", {"template": TEMPLATE}),
        (
            "apps/v1",
            "StatefulSet",
            {"replicas": 2, "ordinals": {"start": 5}, "template": TEMPLATE, "volumeClaimTemplates": _CLAIM_TEMPLATES},
        ),
        ("batch/v1", "Job", {"parallelism": 3, "completions": 2, "completionMode": "Indexed", "template": TEMPLATE}),
        ("batch/v1", "CronJob", {"jobTemplate": {"spec": {"template": TEMPLATE}}}),
    ]
}


def changed(document, path, value):
    """A copy with the value at a path such as "spec.containers.0.name", or a sequence of steps, replaced."""
    if isinstance(path, str):
        path = [int(step) if step.isdigit() else step for step in path.split(".")]
    if not path:
        return value
    copy = document.copy()
    step = path[0]
    copy[step] = changed(copy[step] if isinstance(copy, list) else copy.get(step, {}), path[1:], value)
    return copy
