"""Each workload expands into the pods that its controller creates."""

import pytest

from moorage_server.manifests import Skipped, read_demand, read_object
from moorage_server.manifests.workloads.leader_worker_set import follower_objects
from tests.server.manifests.samples import changed
from tests.server.manifests.workloads.builders import (
    CLAIM_SPEC,
    CLAIM_TEMPLATE,
    a_job_set,
    a_leader_worker_set,
    a_pod_template,
    a_pytorch_job,
    a_ray_cluster,
    a_ray_job,
    a_ray_service,
    a_replicated_job,
    a_runtime,
    a_task,
    a_train_job,
    a_trainer_job,
    a_volcano_job,
    a_worker_group,
    an_mpi_job,
    marks,
    pods_of,
)
from tests.support.objects import manifest

LWS = "leaderworkerset.sigs.k8s.io/"
RAY = "w-head w-gpu-worker-0 w-gpu-worker-1"
TF_REPLICAS = {"worker": {"template": a_pod_template()}, "PS": {"template": a_pod_template()}}


def an_mpi_runtime(**policy):
    jobs = a_trainer_job("launcher"), a_replicated_job("node", 1, 1)
    return a_runtime(*jobs, mlPolicy={"numNodes": 1, "mpi": policy})


NAMES = {
    "JobSet": (
        [a_job_set(a_replicated_job("driver", 1, 1), a_replicated_job(), suspend=True)],
        "w-driver-0-0 w-workers-0-0 w-workers-0-1 w-workers-1-0 w-workers-1-1",
    ),
    "JobSet with an empty Job": ([a_job_set(a_replicated_job("a", 2, 0), a_replicated_job("b", 1, 1))], "w-b-0-0"),
    "JobSet's shared claim": (
        [a_job_set(a_replicated_job("a", 1, 1), volumeClaimPolicies=[{"templates": [CLAIM_TEMPLATE]}])],
        "data-w w-a-0-0",
    ),
    "LeaderWorkerSet": ([a_leader_worker_set(2, 3)], "w-0 w-0-1 w-0-2 w-1 w-1-1 w-1-2"),
    "LeaderWorkerSet of leaders": ([a_leader_worker_set(2, 1)], "w-0 w-1"),
    "LeaderWorkerSet's claims": (
        [a_leader_worker_set(1, 2, {"volumeClaimTemplates": [CLAIM_TEMPLATE]})],
        "data-w-0 w-0 data-w-0-1 w-0-1",
    ),
    "PyTorchJob": ([a_pytorch_job()], "w-master-0 w-worker-0 w-worker-1"),
    "TFJob": ([manifest("kubeflow.org/v1", "TFJob", "w", spec={"tfReplicaSpecs": TF_REPLICAS})], "w-ps-0 w-worker-0"),
    "MPIJob": ([an_mpi_job()], "w-launcher w-worker-0 w-worker-1"),
    "MPIJob without a count of workers": ([an_mpi_job(None)], "w-launcher"),
    "RayCluster": ([a_ray_cluster()], RAY),
    "Ray's minReplicas": ([a_ray_cluster(a_worker_group(replicas=None, minReplicas=2))], RAY),
    "Ray's maxReplicas": ([a_ray_cluster(a_worker_group(replicas=9, maxReplicas=2))], RAY),
    "Ray's numOfHosts": ([a_ray_cluster(a_worker_group(replicas=1, numOfHosts=2))], RAY),
    "Ray's suspended group": ([a_ray_cluster(a_worker_group(suspend=True))], "w-head"),
    "RayJob": ([a_ray_job()], f"{RAY} w-submitter"),
    "RayJob over HTTP": ([a_ray_job(submissionMode="HTTPMode")], RAY),
    "RayJob on another cluster": ([a_ray_job(clusterSelector={"ray.io/cluster": "c"})], "w-submitter"),
    "RayService": ([a_ray_service()], RAY),
    "Volcano Job": ([a_volcano_job(a_task(None, 1), a_task())], "w-job w-default0-0 w-train-0 w-train-1"),
    "Volcano Job's claim": (
        [a_volcano_job(a_task(replicas=1), volumes=[{"mountPath": "/d", "volumeClaim": CLAIM_SPEC}])],
        "w-pvc-0 w-job w-train-0",
    ),
    "TrainJob": ([a_runtime(), a_train_job()], "w-node-0-0 w-node-0-1"),
    "TrainJob before its runtime": ([a_train_job(trainer={"numNodes": 1}), a_runtime()], "w-node-0-0"),
    "TrainJob with an initializer": (
        [a_runtime(a_replicated_job("data", 1, 1), a_trainer_job()), a_train_job()],
        "w-data-0-0 w-node-0-0 w-node-0-1",
    ),
    "TrainJob for MPI": (
        [an_mpi_runtime(), a_train_job(trainer={"numNodes": 2})],
        "w-launcher-0-0 w-node-0-0 w-node-0-1",
    ),
    "TrainJob whose launcher trains": (
        [an_mpi_runtime(runLauncherAsNode=True), a_train_job(trainer={"numNodes": 2})],
        "w-launcher-0-0 w-node-0-0",
    ),
}


@pytest.mark.parametrize(("documents", "names"), NAMES.values(), ids=NAMES)
def test_the_objects_that_a_workload_stands_for(documents, names):
    assert [each.meta.name for each in read_demand(documents)] == names.split()


def subgroups(size, subgroup_size, policy="LeaderWorker"):
    return a_leader_worker_set(
        1, size, {"subGroupPolicy": {"subGroupSize": subgroup_size, "subGroupPolicyType": policy}}
    )


TWO_JOBS = a_job_set(a_replicated_job("driver", 1, 1), a_replicated_job())
TWO_HOSTS = a_ray_cluster(a_worker_group(numOfHosts=2))
PARTITIONED = a_volcano_job(a_task(replicas=4, partitionPolicy={"totalPartitions": 2, "partitionSize": 2}))
LABELS = [
    (TWO_JOBS, "jobset.sigs.k8s.io/job-index", "0 0 0 1 1"),
    (TWO_JOBS, "jobset.sigs.k8s.io/job-global-index", "0 1 1 2 2"),
    (TWO_JOBS, "batch.kubernetes.io/job-completion-index", "0 0 1 0 1"),
    (a_job_set(a_replicated_job(pods=1)), "batch.kubernetes.io/job-name", "w-workers-0 w-workers-1"),
    (a_leader_worker_set(), LWS + "group-index", "0 0 1 1"),
    (a_leader_worker_set(), LWS + "worker-index", "0 1 0 1"),
    (a_leader_worker_set(), LWS + "leader-name", "None w-0 None w-1"),
    (subgroups(4, 2), LWS + "subgroup-index", "0 0 1 1"),
    (subgroups(5, 2), LWS + "subgroup-index", "0 0 0 1 1"),
    (subgroups(5, 2, "LeaderExcluded"), LWS + "subgroup-index", "None 0 0 1 1"),
    (a_pytorch_job(), "training.kubeflow.org/replica-type", "master worker worker"),
    (a_pytorch_job(), "training.kubeflow.org/replica-index", "0 0 1"),
    (an_mpi_job(), "training.kubeflow.org/job-role", "launcher worker worker"),
    (an_mpi_job(), "training.kubeflow.org/replica-index", "None 0 1"),
    (an_mpi_job(runLauncherAsWorker=True), "training.kubeflow.org/replica-index", "0 1 2"),
    (TWO_HOSTS, "ray.io/group", "headgroup gpu gpu gpu gpu"),
    (TWO_HOSTS, "ray.io/worker-group-replica-index", "None 0 0 1 1"),
    (TWO_HOSTS, "ray.io/replica-host-index", "None 0 1 0 1"),
    (PARTITIONED, "volcano.sh/task-index", "0 1 2 3"),
    (PARTITIONED, "volcano.sh/partition-id", "0 0 1 1"),
]


@pytest.mark.parametrize(("workload", "key", "values"), LABELS, ids=[key for _, key, _ in LABELS])
def test_the_labels_that_controllers_add(workload, key, values):
    assert list(map(str, marks(pods_of(workload), key))) == values.split()


TINY = a_pod_template("10m")
OWN_AUTOSCALER = {"resources": {"limits": {"cpu": "2"}}}
MILLICORES = {
    "a leader's own template": ([a_leader_worker_set(1, 2, {"leaderTemplate": a_pod_template("3")})], [3000, 1000]),
    "PyTorch's init container": ([a_pytorch_job(1, TINY)], [1000, 50]),
    "Ray's init container": ([a_ray_cluster(a_worker_group(replicas=1, template=TINY))], [1000, 200]),
    "Ray's autoscaler": ([a_ray_cluster(enableInTreeAutoscaling=True)], [1500, 1000, 1000]),
    "Ray's autoscaler with resources": (
        [a_ray_cluster(enableInTreeAutoscaling=True, autoscalerOptions=OWN_AUTOSCALER)],
        [3000, 1000, 1000],
    ),
    "Ray's submitter": ([a_ray_job()], [1000, 1000, 1000, 500]),
    "Ray's submitter as a sidecar": ([a_ray_job(submissionMode="SidecarMode")], [1500, 1000, 1000]),
    "resourcesPerNode is only for the trainer": (
        [
            a_runtime(a_replicated_job("data", 1, 1), a_trainer_job()),
            a_train_job(trainer={"resourcesPerNode": {"requests": {"cpu": 4}}}),
        ],
        [1000, 4000, 4000],
    ),
    "resourcesPerNode keeps other resources": (
        [a_runtime(), a_train_job(trainer={"resourcesPerNode": {"requests": {"memory": "1Gi"}}})],
        [1000, 1000],
    ),
}


@pytest.mark.parametrize(("documents", "millicores"), MILLICORES.values(), ids=MILLICORES)
def test_what_controllers_add_to_requests(documents, millicores):
    assert [dict(pod.requests)["cpu"] for pod in pods_of(*documents)] == millicores


PATCHED_POD = {
    "nodeSelector": {"pool": "a100"},
    "containers": [{"name": "node", "volumeMounts": [{"name": "cache", "mountPath": "/cache"}]}],
}
_PATCHED_JOB = {"name": "node", "template": {"spec": {"template": {"spec": PATCHED_POD}}}}
PATCHES = {
    "runtimePatches": [{"trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [_PATCHED_JOB]}}}}],
    "podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": PATCHED_POD}],
}


@pytest.mark.parametrize("field", PATCHES)
def test_a_train_jobs_patch_adds_to_its_runtime(field):
    template = a_pod_template(mounts=["data"], nodeSelector={"zone": "z"})
    claims = {"volumeClaimPolicies": [{"templates": [CLAIM_TEMPLATE]}]}
    runtime = a_runtime(a_trainer_job(template=template), job_set=claims)
    pod, _ = pods_of(runtime, a_train_job(**{field: PATCHES[field]}))
    assert pod.node_constraints.selector == (("pool", "a100"), ("zone", "z"))
    assert [volume.claim for volume in pod.volumes] == ["data-w"]
    assert pods_of(runtime, a_train_job())[0].node_constraints.selector == (("zone", "z"),)


def test_a_runtime_that_no_train_job_uses_is_skipped():
    assert read_demand([a_runtime()]) == [
        Skipped("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime", "", "torch")
    ]


def test_a_job_set_with_labelled_nodes_selects_those_of_each_job():
    alpha = "alpha.jobset.sigs.k8s.io/"
    annotations = {alpha + "exclusive-topology": "rack", alpha + "node-selector": "true"}
    pods = pods_of(a_job_set(a_replicated_job(pods=1), annotations=annotations))
    assert [pod.node_constraints.selector for pod in pods] == [
        ((alpha + "namespaced-job", f"default_w-workers-{index}"),) for index in range(2)
    ]


def test_a_volcano_jobs_priority_class_is_its_tasks_default():
    own = a_task("own", 1, a_pod_template(priorityClassName="low"))
    pods = pods_of(a_volcano_job(own, a_task(replicas=1), priorityClassName="high"))
    assert [pod.document()["spec"]["priorityClassName"] for pod in pods] == ["low", "high"]


def test_a_leaders_followers_are_those_of_its_replica():
    workload = changed(a_leader_worker_set(2, 3), "metadata.namespace", "ml")
    pods = pods_of(workload)
    assert follower_objects(read_object(workload), pods[3]) == pods[4:]
