"""What a workload asks of its scheduler decides where its pods go, and whether any go at all."""

import uuid

import pytest

from tests.server.manifests.workloads.builders import (
    KUEUE,
    QUEUED,
    a_job,
    a_job_set,
    a_leader_worker_set,
    a_pod_template,
    a_pytorch_job,
    a_ray_cluster,
    a_replicated_job,
    a_task,
    a_volcano_job,
    a_worker_group,
    an_mpi_job,
)
from tests.support.objects import a_node, manifest


def a_hyper_node(rack):
    member = {"type": "Node", "selector": {"labelMatch": {"matchLabels": {"rack": rack}}}}
    return manifest("topology.volcano.sh/v1alpha1", "HyperNode", rack, spec={"tier": 1, "members": [member]})


def racks(*sizes):
    """Racks a, b and so on, with these numbers of nodes. A node has room for one pod."""
    named = dict(zip("abc", sizes, strict=False))
    nodes = [a_node(f"{rack}{index}", "1", labels={"rack": rack}) for rack in named for index in range(named[rack])]
    topology = manifest("kai.scheduler/v1alpha1", "Topology", "net", spec={"levels": [{"nodeLabel": "rack"}]})
    return [*nodes, topology, *map(a_hyper_node, named)]


def annotated(prefix, annotations):
    return a_pod_template(annotations={prefix + key: value for key, value in annotations.items()})


IN_RACK = annotated(KUEUE, {"podset-required-topology": "rack"})
WITH_LEADER = annotated(KUEUE, {"podset-required-topology": "rack", "podset-group-name": "all"})
SLICED = annotated(KUEUE, {"podset-slice-required-topology": "rack"})
SEGMENTED = annotated("kai.scheduler/", {"segment-size": "2", "segment-topology-required-placement": "rack"})
KAI = {"kai.scheduler/topology": "net"}
HARD = {"mode": "hard", "highestTierAllowed": 1}
PARTITIONS = {"totalPartitions": 2, "partitionSize": 2, "networkTopology": HARD}
ELASTIC = a_worker_group(replicas=3, minReplicas=1)
HALF = a_pod_template("500m")

# The workload, racks that hold it, the pods that must share a rack, and racks that do not hold it.
SHAPES = {
    "JobSet": (a_job_set(), (2, 2), [], (2, 1)),
    "Kueue's rack": (a_job(3, IN_RACK, labels=QUEUED), (2, 3), [(0, 1, 2)], (2, 2)),
    "a slice for each Job": (a_job_set(a_replicated_job(template=SLICED)), (3, 3), [(0, 1), (2, 3)], (3, 1, 1)),
    "a rack for each pod set": (
        a_job_set(a_replicated_job("x", 1, 2, IN_RACK), a_replicated_job("y", 1, 3, IN_RACK)),
        (3, 2),
        [(0, 1), (2, 3, 4)],
        (4, 1),
    ),
    "a leader in its followers' rack": (
        a_leader_worker_set(1, 3, {"leaderTemplate": WITH_LEADER, "workerTemplate": WITH_LEADER}, labels=QUEUED),
        (2, 3),
        [(0, 1, 2)],
        (2, 2),
    ),
    "MPI's workers": (an_mpi_job(2, IN_RACK, runLauncherAsWorker=True), (1, 2), [(1, 2)], (1, 1, 1)),
    "JobSet's exclusive topology": (
        a_job_set(annotations={"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}),
        (1, 4, 2),
        [(0, 1), (2, 3)],
        (5, 1),
    ),
    "LeaderWorkerSet's exclusive topology": (
        a_leader_worker_set(1, 3, annotations={"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"}),
        (2, 3, 2),
        [(0, 1, 2)],
        (2, 2),
    ),
    "KAI's rack": (
        a_pytorch_job(annotations=KAI | {"kai.scheduler/topology-required-placement": "rack"}),
        (2, 3),
        [(0, 1, 2)],
        (2, 2),
    ),
    "KAI's segments": (a_pytorch_job(4, SEGMENTED, annotations=KAI), (2, 2, 1), [(1, 2), (3, 4)], (3, 1, 1)),
    "Volcano's HyperNode": (a_volcano_job(a_task(replicas=3), networkTopology=HARD), (2, 3), [(0, 1, 2)], (2, 2)),
    "Volcano's partitions": (
        a_volcano_job(a_task(replicas=4, partitionPolicy=PARTITIONS)),
        (3, 3),
        [(0, 1), (2, 3)],
        (3, 1, 1),
    ),
    "spec.scheduling": (
        a_job(
            3, scheduling={"schedulingPolicy": {"gang": {}}, "schedulingConstraints": {"topology": [{"key": "rack"}]}}
        ),
        (2, 3),
        [(0, 1, 2)],
        (2, 2),
    ),
}


@pytest.fixture
def place(run, data, monkeypatch):
    """The rack of each of a workload's pods in a new cluster, or "" for a pod that does not fit."""

    def allocate(workload, cluster, code):
        monkeypatch.setenv("MOORAGE_CLUSTER", uuid.uuid4().hex)
        run("apply -f -", objects=cluster)
        decisions = data("allocate -f -", objects=workload, code=code)["decisions"]
        assert {each["outcome"] for each in decisions} <= {"OUTCOME_PLACED", "OUTCOME_UNSCHEDULABLE"}, decisions
        return [each.get("node", "")[:1] for each in decisions]

    return allocate


@pytest.mark.parametrize(("workload", "enough", "together", "too_small"), SHAPES.values(), ids=SHAPES)
def test_a_workload_is_placed_in_its_shape_or_not_at_all(place, workload, enough, together, too_small):
    placed = place(workload, racks(*enough), code=0)
    assert all(len({placed[index] for index in indexes}) == 1 for indexes in together), placed
    assert set(place(workload, racks(*too_small), code=1)) == {""}


def test_an_autoscaling_ray_cluster_starts_without_spare_workers_but_not_without_its_head(place):
    assert place(a_ray_cluster(ELASTIC, head=HALF, enableInTreeAutoscaling=True), racks(2), code=1) == [*"aa", "", ""]
    # With the autoscaler's container, this head is too large for any node.
    assert place(a_ray_cluster(ELASTIC, enableInTreeAutoscaling=True), racks(4), code=1) == [""] * 4
