"""A bad workload is refused with its name, the field, the value and a fix, and a huge one before it is expanded."""

import pytest

from moorage_server.manifests import Skipped, demand, read_demand, unpack_object
from moorage_server.manifests.workloads import totals
from moorage_server.model.errors import InvalidInput
from tests.server.manifests.samples import changed
from tests.server.manifests.test_objects import paths_in
from tests.server.manifests.workloads.builders import (
    CLAIM_SPEC,
    CLAIM_TEMPLATE,
    KUEUE,
    QUEUED,
    a_job,
    a_job_set,
    a_leader_worker_set,
    a_pod_template,
    a_pytorch_job,
    a_ray_cluster,
    a_ray_job,
    a_replicated_job,
    a_runtime,
    a_task,
    a_train_job,
    a_trainer_job,
    a_volcano_job,
    a_worker_group,
    an_mpi_job,
    renamed,
)

BAD_CPU = a_pod_template("1 core")
IN_RACK = a_pod_template(annotations={KUEUE + "podset-required-topology": "rack"})
MIN_PARALLELISM = {KUEUE + "job-min-parallelism": "2"}
REFUSED = {
    r"JobSet w: spec.replicatedJobs\[0\].template.spec.template.spec.containers.*cpu: '1 core' .*; write a number": [
        a_job_set(a_replicated_job(template=BAD_CPU))
    ],
    "JobSet w: .*replicas: '2' is not an integer; .*without quotes": [a_job_set(a_replicated_job(replicas="2"))],
    "replica: .* holds 2; did you mean replicas": [changed(a_job_set(), "spec.replicatedJobs.0.replica", 2)],
    "replicatedJobs: has 'workers' twice; keep one": [a_job_set(a_replicated_job(), a_replicated_job())],
    "name: 'workers' gives its Jobs names of 70 characters; shorten": [renamed(a_job_set(), "x" * 60)],
    "v1alpha1' .*; use jobset.x-k8s.io/v1alpha2": [a_job_set() | {"apiVersion": "jobset.x-k8s.io/v1alpha1"}],
    "LeaderWorkerSet.*w: spec.leaderWorkerTemplate.size: 0 .*; use a number from 1": [a_leader_worker_set(size=0)],
    "subGroupSize: 3 divides neither 8 nor 7; change": [
        a_leader_worker_set(1, 8, {"subGroupPolicy": {"subGroupSize": 3}})
    ],
    "PyTorchJob w: spec.pytorchReplicaSpecs.Workers: .*; use Master or Worker": [
        changed(a_pytorch_job(), "spec.pytorchReplicaSpecs.Workers", {})
    ],
    "minAvailable: 4 is more than the 3 pods; lower it": [
        a_pytorch_job(runPolicy={"schedulingPolicy": {"minAvailable": 4}})
    ],
    "MPIJob w: spec.mpiReplicaSpecs.Launcher: is missing": [
        changed(an_mpi_job(), "spec.mpiReplicaSpecs.Launcher", None)
    ],
    "maxReplicas: 2 .*; use a number from 3": [a_ray_cluster(a_worker_group(minReplicas=3, maxReplicas=2))],
    "RayJob w: spec.rayClusterSpec: is missing": [a_ray_job(rayClusterSpec=None)],
    "partitionPolicy: has 2 partitions of 2 pods, .*; set replicas to 4": [
        a_volcano_job(a_task(partitionPolicy={"totalPartitions": 2, "partitionSize": 2}))
    ],
    "topologyPolicy: 'restricted' asks for NUMA .*; remove it": [a_volcano_job(a_task(topologyPolicy="restricted"))],
    "networkTopology.mode: 'strict' .*; use one of hard, soft": [a_volcano_job(networkTopology={"mode": "strict"})],
    "TrainJob w: spec.runtimeRef: .*'torch'.*kubectl get clustertrainingruntime torch -o yaml": [a_train_job()],
    "kubectl get trainingruntime torch -n default": [
        a_runtime(),
        a_train_job(runtimeRef={"name": "torch", "kind": "TrainingRuntime"}),
    ],
    "TrainJob w with ClusterTrainingRuntime torch: spec.template.spec.replicatedJobs.*'1 core'": [
        a_runtime(a_trainer_job(template=BAD_CPU)),
        a_train_job(),
    ],
    "ClusterTrainingRuntime torch: spec: .* twice": [a_runtime(), a_runtime(mlPolicy={"numNodes": 3}), a_train_job()],
    "Job w: .*group-min-member'.: 'all' is not a count; write": [
        a_job(annotations={"scheduling.volcano.sh/group-min-member": "all"})
    ],
    "segment-size'.: applies only to a PyTorchJob": [a_job_set(annotations={"kai.scheduler/segment-size": "2"})],
    "job-min-parallelism'.: cannot be evaluated .*; remove": [
        a_job(3, IN_RACK, labels=QUEUED, annotations=MIN_PARALLELISM)
    ],
    "Job w: spec.scheduling.schedulingPolicy.gang.minCount: 0": [
        a_job(scheduling={"schedulingPolicy": {"gang": {"minCount": 0}}})
    ],
}


@pytest.mark.parametrize(("message", "documents"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_says_what_to_change(message, documents):
    with pytest.raises(InvalidInput, match=message):
        read_demand(documents)


MOST = 2**31 - 1
CLAIM_TEMPLATES = [changed(CLAIM_TEMPLATE, "metadata.name", f"data-{index}") for index in range(6)]
TOO_LARGE = {
    "JobSet": ([a_job_set(a_replicated_job(replicas=MOST, pods=MOST))], "10,000"),
    "LeaderWorkerSet": ([a_leader_worker_set(101, 100)], "10,000"),
    "PyTorchJob": ([a_pytorch_job(10_000)], "10,000"),
    "MPIJob": ([an_mpi_job(MOST)], "10,000"),
    "RayCluster": ([a_ray_cluster(a_worker_group(replicas=100, numOfHosts=100))], "10,000"),
    "Volcano Job": ([a_volcano_job(a_task(replicas=MOST))], "10,000"),
    "TrainJob after a large Job": ([a_job(9000), a_runtime(), a_train_job(trainer={"numNodes": 1001})], "10,000"),
    "volume claims": ([a_leader_worker_set(100, 100, {"volumeClaimTemplates": CLAIM_TEMPLATES})], "50,000"),
    "bytes": ([a_pytorch_job(9000, a_pod_template(annotations={"a": "x" * 20_000}))], "134,217,728"),
    "patches": ([a_runtime(), a_train_job(runtimePatches=[{}] * 101)], "100"),
}


@pytest.mark.parametrize(("documents", "limit"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_demand_past_a_limit_is_refused_before_any_pod_is_made(documents, limit, monkeypatch):
    monkeypatch.setattr(demand, "expand", lambda workload: pytest.fail(f"{workload.kind} was expanded"))
    with pytest.raises(InvalidInput, match=f"at most {limit}"):
        read_demand(documents)


def test_templates_without_pods_count_for_each_train_job(monkeypatch):
    monkeypatch.setattr(totals, "MAX_TEMPLATES", 5)
    runtime = a_runtime(*(a_replicated_job(name, replicas=0) for name in "abc"))
    with pytest.raises(InvalidInput, match="6 pod templates; ask for at most 5"):
        read_demand([runtime, a_train_job(), renamed(a_train_job(), "other")])


SEGMENTS = {"kai.scheduler/segment-size": "1", "kai.scheduler/topology-required-placement": "rack"}
EXCLUSIVE = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
PARTITIONS = {"totalPartitions": 2, "partitionSize": 1, "minPartitions": 1, "networkTopology": {"mode": "soft"}}
CLAIMS = {"volumeClaimPolicies": [{"templates": [CLAIM_TEMPLATE]}]}
PATCH = {"targetJobs": [{"name": "node"}], "spec": a_pod_template(mounts=["data"])["spec"]}
FULL = [
    [a_job_set(a_replicated_job(pods=1, template=a_pod_template(mounts=["data"])), annotations=EXCLUSIVE, **CLAIMS)],
    [a_leader_worker_set(1, 2, {"subGroupPolicy": {"subGroupSize": 1}}, labels=QUEUED, annotations=SEGMENTS)],
    [a_pytorch_job(annotations=SEGMENTS, elasticPolicy={"minReplicas": 1})],
    [an_mpi_job(template=IN_RACK, runLauncherAsWorker=True, runPolicy={"schedulingPolicy": {"minAvailable": 2}})],
    [a_ray_cluster(enableInTreeAutoscaling=True, autoscalerOptions={"resources": {"limits": {"cpu": 1}}})],
    [a_ray_job(submissionMode="K8sJobMode", submitterPodTemplate=a_pod_template())],
    [a_volcano_job(a_task(partitionPolicy=PARTITIONS), volumes=[{"volumeClaim": CLAIM_SPEC}], queue="q")],
    [
        a_runtime(job_set=CLAIMS, podGroupPolicy={"volcano": {}}),
        a_train_job(trainer={"numNodes": 1, "resourcesPerNode": {"limits": {"cpu": 1}}}, podTemplateOverrides=[PATCH]),
    ],
]
JUNK = [None, True, 0, -1, 1.5, 2**63, "", "x", "é/\n", [], [None], [[]], ["x"], [{}], {}, {"x": {}}, {"name": []}]


@pytest.mark.parametrize("documents", FULL, ids=[documents[-1]["kind"] for documents in FULL])
def test_a_wrong_value_anywhere_is_read_or_refused_cleanly(documents):
    outcomes = set()
    for path in paths_in(documents):
        for value in JUNK if len(path) > 1 else ():
            try:
                objects = read_demand(changed(documents, path, value))
            except InvalidInput as error:
                outcomes.add("refused" if error.subject and error.fix else f"unclear: {error}")
                continue
            outcomes.add("read")
            assert all(unpack_object(each.packed) == each for each in objects if not isinstance(each, Skipped))
    assert outcomes == {"read", "refused"}
