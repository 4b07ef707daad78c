"""Pods that differ from one another in a few parts, for the readers that share work among similar pods."""

import copy

from tests.support.objects import a_pod

THREE_CPUS = {"cpu": "3"}
SPREAD = {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {}}
BIG = {"requests": THREE_CPUS}
SIDECAR = {"name": "sidecar", "image": "app", "restartPolicy": "Always"}
PEERS = {"topologyKey": "zone", "labelSelector": {}, "mismatchLabelKeys": ["app"]}
RESIZED = {"name": "main", "allocatedResources": THREE_CPUS, "resources": {"requests": {"cpu": "2"}}}
CHANGES = [
    ("metadata", "namespace", "other"),
    ("metadata", "uid", "u"),
    ("metadata", "resourceVersion", "7"),
    ("metadata", "resourceVersion", 8),
    ("metadata", "creationTimestamp", "2026-01-01T00:00:00Z"),
    ("metadata", "creationTimestamp", None),
    ("metadata", "deletionTimestamp", "2026-01-01T00:00:00Z"),
    ("metadata", "labels", {"app": "web"}),
    ("metadata", "labels", {"app": "db"}),
    ("metadata", "annotations", {"a": "b"}),
    ("metadata", "annotations", {"a": None}),
    ("metadata", "ownerReferences", [{"kind": "Job", "name": "job"}]),
    ("spec", "nodeName", ""),
    ("spec", "nodeName", "other"),
    ("spec", "hostname", "host"),
    ("spec", "resources", {"requests": {"cpu": "2"}}),
    ("spec", "topologySpreadConstraints", [{**SPREAD, "matchLabelKeys": ["app"]}]),
    ("spec", "volumes", [{"name": "token", "projected": {}}]),
    ("spec", "volumes", [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]),
    ("spec", "volumes", [{"name": "token", "projected": {"sources": [{"podCertificate": {"keyType": "MLDSA44"}}]}}]),
    ("spec", "volumes", [{"name": "token", "projected": {"unknownField": 1}}]),
    ("spec", "containers", [{"name": "main", "volumeMounts": [{"name": "token"}]}]),
    ("spec", "containers", [{"name": "main", "volumeMounts": [{"name": "token", "bindMountOptions": ["noexec"]}]}]),
    ("spec", "containers", [{"name": "main", "volumeMounts": [{"name": "token", "unknownField": 1}]}]),
    ("spec", "unknownField", 1),
    ("spec", "containers", [{"name": "main", "ports": [{"containerPort": 80, "hostPort": 80}]}]),
    ("spec", "containers", [{"name": "main", "resources": {"limits": {"a/b": "1"}, "claims": []}}]),
    ("spec", "initContainers", [{"name": "sidecar", "resources": BIG, "ports": [{"containerPort": 53}]}]),
    ("spec", "initContainers", [{**SIDECAR, "resources": BIG, "ports": [{"containerPort": 53}]}]),
    ("spec", "hostNetwork", True),
    ("spec", "priority", 5),
    ("spec", "workloadRef", {"name": "job", "podGroup": "workers"}),
    ("spec", "overhead", {"cpu": "100m"}),
    ("spec", "schedulingGroup", {"podGroupName": "job"}),
    ("spec", "resourceClaims", [{"name": "gpu", "resourceClaimName": "own"}]),
    ("spec", "affinity", {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [PEERS]}}),
    ("spec", "affinity", {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [PEERS]}}),
    ("spec", "volumes", [{"name": "disk", "gcePersistentDisk": {"pdName": "disk"}}]),
    ("status", "startTime", "2026-01-01T00:00:00Z"),
    ("status", "startTime", "2026-01-02T00:00:00Z"),
    ("status", "containerStatuses", [{**RESIZED, "name": "removed", "state": {"running": {}}}]),
    ("status", "containerStatuses", [{**RESIZED, "name": "removed", "state": {"terminated": {}}}]),
    ("status", "extraNodeAllocatableResources", [{"requests": THREE_CPUS}]),
    ("status", "phase", "Failed"),
    ("status", "conditions", [{"type": "PodResizePending", "reason": "Infeasible"}]),
    ("status", "containerStatuses", [RESIZED]),
    ("status", "containerStatuses", [{"name": "main", "containerID": "x"}]),
    ("status", "initContainerStatuses", [{**RESIZED, "name": "sidecar"}]),
    ("status", "resources", {"requests": THREE_CPUS}),
    ("status", "allocatedResources", {"cpu": "4"}),
    ("status", "nodeAllocatableResourceClaimStatuses", [{"resourceClaimName": "c", "resources": THREE_CPUS}]),
    ("status", "resourceClaimStatuses", [{"name": "gpu", "resourceClaimName": "made"}]),
    ("status", "extendedResourceClaimStatus", {"resourceClaimName": "c", "requestMappings": [{"resourceName": "a/b"}]}),
]


def pod_variants(rng, count):
    claims = [{"name": "gpu", "resourceClaimTemplateName": "t"}]
    base = a_pod("pod", nodeName="n", phase="Running", initContainers=[SIDECAR], resourceClaims=claims)
    for number in range(count):
        document = copy.deepcopy(base)
        document["metadata"]["name"] = f"pod-{number}"
        for part, field, value in rng.sample(CHANGES, rng.randrange(5)):
            document[part][field] = value
        yield document
