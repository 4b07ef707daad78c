"""A stored pod that is loaded through the cache of similar pods equals the same pod read in full."""

import random

import pytest

from moorage_server.manifests import read_object, unpack_object
from moorage_server.manifests.stored.pod_cache import unpack_pod
from tests.support.objects import a_pod
from tests.support.pod_variants import pod_variants


@pytest.mark.parametrize("seed", range(5))
def test_pods_that_differ_in_any_part_are_not_confused(seed):
    for document in pod_variants(random.Random(seed), 1000):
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
