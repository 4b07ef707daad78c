"""`moorage why` for a workload that is named: by its pods if it has any, and otherwise by its manifest."""

import json
import re

import pytest

from moorage_cli.why.subjects import WORKLOADS
from moorage_server.manifests.workloads.kinds import WORKLOAD_KINDS
from tests.cli.helpers import NODES, a_job, owned_pod
from tests.support.markings import leader_worker_set, replica
from tests.support.objects import a_pod, manifest


@pytest.mark.parametrize("name", ["job/train -n ml", "job/ml/train", "Jobs.v1.batch/ml/train", "ml/train"])
def test_a_workload_without_pods_is_judged_from_the_dump(run, name):
    dump = [*NODES, a_job("train", 3, suspend=True), a_job("other", 1), a_job("train", 1, namespace="elsewhere")]
    result = run(f"why {name} --cluster-file -", objects=dump, code=1)
    rows = [re.split("  +", row)[:2] for row in result.stdout.splitlines()[1:4]]
    assert rows == [["ml/train-job-0", "placed"], ["ml/train-job-1", "placed"], ["ml/train-job-2", "does not fit"]]
    assert "ml/other" in result.stderr
    assert "ml/train" not in result.stderr


@pytest.mark.parametrize(
    ("name", "owner", "labels"),
    [
        ("job/train", ("batch/v1", "Job", "train"), {}),
        ("vcjob/train", ("batch.volcano.sh/v1alpha1", "Job", "train"), {}),
        ("jobset/train", ("batch/v1", "Job", "train-w-0"), {"jobset.sigs.k8s.io/jobset-name": "train"}),
        ("deploy/train", ("apps/v1", "ReplicaSet", "train-5d9"), {"pod-template-hash": "5d9"}),
        ("cj/train", ("batch/v1", "Job", "train-29000000"), {"batch.kubernetes.io/job-name": "train-29000000"}),
        ("train", ("apps/v1", "StatefulSet", "train"), {}),
        ("rayjob/train", ("ray.io/v1", "RayCluster", "train-x7k2p"), {"ray.io/cluster": "train-x7k2p"}),
    ],
)
def test_a_workload_is_judged_by_its_pending_pods(two_nodes, name, owner, labels):
    pods = [owned_pod(f"w{index}", *owner, cpu="8", labels=labels) for index in range(3)]
    two_nodes("apply -f -", objects=[*pods, owned_pod("stranger", "batch/v1", "Job", "train-2")])
    answer = json.loads(two_nodes(f"why {name} -n ml -o json", code=1).stdout)
    assert [(each["pod"]["name"], bool(each["node"])) for each in answer["decisions"]] == [
        ("w0", True),
        ("w1", True),
        ("w2", False),
    ]


def test_a_workload_in_another_namespace_is_suggested(two_nodes):
    two_nodes("apply -f -", objects=owned_pod("train-x7k2p", "batch/v1", "Job", "train"))
    assert "did you mean job/ml/train?" in two_nodes("why job/train", code=2).stderr
    assert "did you mean" not in two_nodes("why sts/train", code=2).stderr


def test_a_leader_is_judged_with_the_followers_that_it_will_have(two_nodes):
    two_nodes("apply -f -", objects=leader_worker_set(17, startupPolicy="LeaderReady"))
    assert "16 of 17 members" in two_nodes("why lws/serve", code=1).stdout
    two_nodes("apply -f -", objects=replica(17)[0])
    for name in ("lws/serve", "p0"):
        assert "16 of 17 members" in two_nodes("why", name, code=1).stdout


def test_a_running_workload_is_not_judged_again_from_its_manifest(run):
    running = [owned_pod(f"w{index}", "batch/v1", "Job", "train", cpu="8", nodeName=f"n{index}") for index in range(2)]
    text = run("why job/ml/train --cluster-file -", objects=[*NODES, a_job("train", 2), *running]).stdout
    assert text.count("already placed") == 2


def test_a_namespace_that_is_named_like_a_kind_still_names_pods(two_nodes):
    two_nodes("apply -f -", objects=a_pod("train", namespace="jobs"))
    assert two_nodes("why jobs/train").stdout.startswith("jobs/train fits now")
    assert two_nodes("why pod/jobs/train").stdout.startswith("jobs/train fits now")


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("job/other", "kubectl get jobs.batch other -n default -o yaml | moorage why -f -"),
        ("job/other --cluster-file examples/racks.yaml", "there is no Job 'default/other'"),
        ("podgroup/other", "no pod belongs to a gang 'default/other'"),
        ("widget/ml/train", "KIND/NAMESPACE/NAME"),
        ("job/ml/train -n web", "different namespaces"),
    ],
)
def test_a_workload_that_is_not_found_is_an_error(run, words, error):
    assert error in run(f"why {words}", code=2).stderr


@pytest.mark.parametrize(("kind", "namespace"), [("ClusterTrainingRuntime", None), ("TrainingRuntime", "ml")])
def test_a_train_job_is_judged_with_its_runtime(run, kind, namespace):
    version, step = "trainer.kubeflow.org/v1alpha1", {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
    job = {"metadata": {"labels": step}, "spec": a_job("any", 1)["spec"]}
    job["spec"]["template"]["spec"]["containers"][0]["name"] = "node"
    template = {"spec": {"replicatedJobs": [{"name": "node", "template": job}]}}
    runtime = manifest(version, kind, "torch", namespace, spec={"mlPolicy": {"numNodes": 1}, "template": template})
    spec = {"runtimeRef": {"name": "torch", "kind": kind}, "trainer": {"numNodes": 2}}
    dump = [*NODES, manifest(version, "TrainJob", "train", "ml", spec=spec), runtime]
    answer = json.loads(run("why trainjob/ml/train -o json --cluster-file -", objects=dump).stdout)
    assert sorted(each["node"] for each in answer["decisions"]) == ["n0", "n1"]
    assert "'torch', which was not given" in run("why ml/train --cluster-file -", objects=dump[:-1], code=2).stderr


def test_every_kind_of_workload_can_be_named():
    assert set(WORKLOAD_KINDS) == {(each.api_version, each.kind) for each in WORKLOADS}
