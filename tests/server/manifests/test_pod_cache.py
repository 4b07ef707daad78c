"""A stored pod that is loaded through the cache of similar pods equals the same pod read in full."""

import copy
import random

import pytest

from moorage_server.manifests import read_object, unpack_object
from moorage_server.manifests.pod_cache import unpack_pod
from tests.support.objects import a_pod

THREE_CPUS = {"cpu": "3"}
SPREAD = {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {}}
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


@pytest.mark.parametrize("seed", range(5))
def test_pods_that_differ_in_any_part_are_not_confused(seed):
    rng = random.Random(seed)
    sidecar = {"name": "sidecar", "image": "app", "restartPolicy": "Always"}
    claims = [{"name": "gpu", "resourceClaimTemplateName": "t"}]
    base = a_pod("pod", nodeName="n", phase="Running", initContainers=[sidecar], resourceClaims=claims)
    for number in range(1000):
        document = copy.deepcopy(base)
        document["metadata"]["name"] = f"pod-{number}"
        for part, field, value in rng.sample(CHANGES, rng.randrange(4)):
            document[part][field] = value
        pod = read_object(document)
        assert unpack_object(pod.packed) == pod


def test_the_running_replicas_of_a_workload_are_read_in_full_only_once():
    read_in_full = []
    for number in range(5):
        token, started = f"token-{number}", f"2026-01-01T00:00:0{number}Z"
        volumes = [{"name": token, "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}}]
        document = a_pod(f"pod-{number}", namespace="replicas", nodeName=f"n{number}", volumes=volumes)
        document["spec"]["containers"][0]["volumeMounts"] = [{"name": token, "mountPath": "/token"}]
        running = {"name": "main", "state": {"running": {"startedAt": started}}}
        document["status"] = {"startTime": started, "containerStatuses": [running]}
        pod = read_object(document)
        assert unpack_pod(pod.packed, lambda _, pod=pod: read_in_full.append(pod) or pod).start_time == started
    assert len(read_in_full) == 1
