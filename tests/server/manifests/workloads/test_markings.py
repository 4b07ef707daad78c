"""A workload's pods get the labels, annotations and PodGroups by which real pods form a gang."""

import pytest

from tests.server.manifests.samples import WORKLOADS, changed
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
    a_runtime,
    a_task,
    a_train_job,
    a_volcano_job,
    a_worker_group,
    marks,
    pod_groups_of,
    pods_of,
    renamed,
)

GANG, SIZE = "moorage/gang", "moorage/gang-size"
VOLCANO, KAI, KUBERNETES = "scheduling.volcano.sh/v1beta1", "scheduling.run.ai/v2alpha2", "scheduling.k8s.io/v1beta1"
IN_RACK = a_pod_template(annotations={KUEUE + "podset-required-topology": "rack"})
SLICED = a_pod_template(annotations={KUEUE + "podset-slice-required-topology": "rack"})
COSCHEDULED = a_pod_template(labels={"scheduling.x-k8s.io/pod-group": "mine"})
QUEUED_JOBS = a_job_set(a_replicated_job("driver", 1, 1), a_replicated_job(), labels=QUEUED)
QUEUED_DEPLOYMENT = changed(WORKLOADS["Deployment"], "metadata.labels", QUEUED)
PARTIAL = a_job(3, labels=QUEUED, annotations={KUEUE + "job-min-parallelism": "2"})
AUTOSCALED = {"enableInTreeAutoscaling": True}
SEGMENTED = a_pod_template(
    annotations={"kai.scheduler/segment-size": "2", "kai.scheduler/segment-topology-required-placement": "rack"}
)
KAI_BLOCK = {"kai.scheduler/topology": "net", "kai.scheduler/topology-required-placement": "block"}

MARKS = {
    "a plain Job is no gang": (a_job(), GANG, "None None"),
    "a JobSet is one gang": (a_job_set(), SIZE, "4 4 4 4"),
    "Kubeflow's minAvailable": (a_pytorch_job(runPolicy={"schedulingPolicy": {"minAvailable": 2}}), SIZE, "2 2 2"),
    "Ray needs all replicas without an autoscaler": (a_ray_cluster(a_worker_group(minReplicas=1)), SIZE, "3 3 3"),
    "Ray's groups are Volcano's tasks": (a_ray_cluster(**AUTOSCALED), "volcano.sh/task-spec", "headgroup gpu gpu"),
    "a template's own gang is the only one": (
        a_job_set(a_replicated_job(pods=1, template=COSCHEDULED)),
        GANG,
        "None None",
    ),
    "a queue makes a pod group": (a_job(labels=QUEUED), KUEUE + "pod-group-name", "w-job w-job"),
    "so does a podset annotation": (a_job(template=IN_RACK), KUEUE + "pod-group-total-count", "2 2"),
    "a queue replaces Moorage's label": (QUEUED_JOBS, GANG, "None None None None None"),
    "each template is a pod set": (QUEUED_JOBS, KUEUE + "role-hash", "driver workers workers workers workers"),
    "ranks run through the Jobs": (QUEUED_JOBS, KUEUE + "pod-group-pod-index", "0 0 1 2 3"),
    "a slice is one Job": (a_job_set(a_replicated_job(template=SLICED)), KUEUE + "podset-slice-size", "2 2 2 2"),
    "each replica is a pod group": (
        a_leader_worker_set(labels=QUEUED),
        KUEUE + "pod-group-name",
        "w-lws-0 w-lws-0 w-lws-1 w-lws-1",
    ),
    "a Deployment's pods get its queue": (QUEUED_DEPLOYMENT, KUEUE + "queue-name", "team team"),
    "Kueue admits them one by one": (QUEUED_DEPLOYMENT, KUEUE + "pod-group-name", "None None"),
    "partial admission": (PARTIAL, SIZE, "2 2 2"),
    "KAI's last segment is short": (
        a_pytorch_job(3, SEGMENTED),
        "kai.scheduler/subgroup-name",
        "leader segment-0 segment-0 segment-1",
    ),
}


@pytest.mark.parametrize(("workload", "key", "values"), MARKS.values(), ids=MARKS)
def test_labels_and_annotations(workload, key, values):
    assert list(map(str, marks(pods_of(workload), key))) == values.split()


HARD = {"mode": "hard", "highestTierAllowed": 2}
HARD_ANNOTATIONS = {"volcano.sh/network-topology-mode": "Hard", "volcano.sh/network-topology-highest-tier": "2"}
HARD_LABELS = {"volcano.sh/network-topology-mode": "hard", "volcano.sh/network-topology-highest-tier-allowed": "2"}
PARTITIONS = {"totalPartitions": 3, "partitionSize": 2, "minPartitions": 2, "networkTopology": HARD}
SUBGROUP_POLICY = {
    "name": "train",
    "subGroupSize": 2,
    "minSubGroups": 2,
    "labelSelector": {"matchLabels": {"volcano.sh/task-spec": "train"}},
    "matchLabelKeys": ["volcano.sh/partition-id"],
    "networkTopology": HARD,
}
IN_BLOCK = {"topology": "net", "requiredTopologyLevel": "block"}
SEGMENT = {"topologyConstraint": {"topology": "net", "requiredTopologyLevel": "rack"}}
ONE_RACK = {"schedulingConstraints": {"topology": [{"key": "rack"}]}}
POD_GROUPS = {
    "Volcano adds up the tasks' minimums": (
        [a_volcano_job(a_task("ps", 1), a_task(minAvailable=1), networkTopology=HARD)],
        VOLCANO,
        {"minMember": 2, "queue": "default", "minTaskMember": {"ps": 1, "train": 1}, "networkTopology": HARD},
    ),
    "a lower minAvailable overrides them": (
        [a_volcano_job(a_task(replicas=6), minAvailable=3, queue="q")],
        VOLCANO,
        {"minMember": 3, "queue": "q"},
    ),
    "partitions": (
        [a_volcano_job(a_task(replicas=6, partitionPolicy=PARTITIONS))],
        VOLCANO,
        {"minMember": 4, "queue": "default", "minTaskMember": {"train": 4}, "subGroupPolicy": [SUBGROUP_POLICY]},
    ),
    "group-min-member": (
        [a_job(annotations={"scheduling.volcano.sh/group-min-member": "2"})],
        VOLCANO,
        {"minMember": 2},
    ),
    "Volcano's annotations on a Job": (
        [a_job(template=a_pod_template(annotations=HARD_ANNOTATIONS))],
        VOLCANO,
        {"minMember": 1, "networkTopology": HARD},
    ),
    "KubeRay's labels": ([a_ray_cluster(labels=HARD_LABELS)], VOLCANO, {"minMember": 3, "networkTopology": HARD}),
    "Ray's autoscaler needs the head and minReplicas": (
        [a_ray_cluster(a_worker_group(replicas=3, minReplicas=1, numOfHosts=2), **AUTOSCALED)],
        VOLCANO,
        {"minMember": 3, "minTaskMember": {"headgroup": 1, "gpu": 2}},
    ),
    "a runtime's podGroupPolicy": (
        [a_runtime(podGroupPolicy={"volcano": {"networkTopology": HARD}}), a_train_job()],
        VOLCANO,
        {"minMember": 2, "networkTopology": HARD},
    ),
    "KAI's topology": ([a_job_set(annotations=KAI_BLOCK)], KAI, {"minMember": 4, "topologyConstraint": IN_BLOCK}),
    "KAI's segments beyond the minimum are optional": (
        [a_pytorch_job(3, SEGMENTED, annotations=KAI_BLOCK, elasticPolicy={"minReplicas": 3})],
        KAI,
        {
            "minMember": 3,
            "topologyConstraint": IN_BLOCK,
            "subGroups": [
                {"name": "leader", "minMember": 1},
                {"name": "segment-0", "minMember": 2, **SEGMENT},
                {"name": "segment-1", "minMember": 0, **SEGMENT},
            ],
        },
    ),
    "spec.scheduling": (
        [a_job(3, scheduling={"schedulingPolicy": {"gang": {}}, **ONE_RACK})],
        KUBERNETES,
        {"schedulingPolicy": {"gang": {"minCount": 3}}, **ONE_RACK},
    ),
}


@pytest.mark.parametrize(("documents", "api_version", "spec"), POD_GROUPS.values(), ids=POD_GROUPS)
def test_the_pod_group_that_every_pod_names(documents, api_version, spec):
    ((name, group),) = pod_groups_of(*documents).items()
    assert group == (api_version, spec)
    pods = pods_of(*documents)
    named = {
        VOLCANO: marks(pods, "scheduling.k8s.io/group-name"),
        KAI: marks(pods, "pod-group-name"),
        KUBERNETES: [pod.document()["spec"].get("schedulingGroup", {}).get("podGroupName") for pod in pods],
    }
    assert set(named[api_version]) == {name}


def test_different_workloads_never_share_a_gang():
    workloads = [a_job_set(), a_ray_cluster(), *(renamed(a_pytorch_job(), "x" * 62 + end) for end in "ab")]
    assert len(set(marks(pods_of(*workloads), GANG))) == 4


def test_kais_segments_keep_a_level_that_is_written_on_the_workload():
    on_workload = a_pytorch_job(3, annotations=SEGMENTED["metadata"]["annotations"])
    assert pod_groups_of(on_workload) == pod_groups_of(a_pytorch_job(3, SEGMENTED))
