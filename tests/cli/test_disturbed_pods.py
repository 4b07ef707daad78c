"""What plans say of the pods that they evict or move, and how they are told which pods to plan for."""

from datetime import UTC, datetime, timedelta

import pytest

from moorage import Client
from moorage_cli.output.text import format_age
from tests.cli.report.clusters import load_every_gpu_state
from tests.support.objects import a_claim, a_class, a_node, a_pod, a_slice, allocated, gpus
from tests.support.plans import running, used_by

GPU = "nvidia.com/gpu"


def owned(pod, kind, name, api_version="apps/v1"):
    pod["metadata"]["ownerReferences"] = [{"apiVersion": api_version, "kind": kind, "name": name, "controller": True}]
    return pod


def evicted_gpus(client, node):
    whole_node = a_pod("all", priority=10**6, cpu="8")
    return {victim.pod.name: victim.gpus for victim in client.preempt(whole_node, nodes=node).victims}


def test_victims_use_the_gpus_that_top_shows(worker):
    with Client(worker.address, cluster="every-state") as client:
        load_every_gpu_state(client)
        counted = {
            name: gpus
            for node in ("whole", "shared", "split", "plugin")
            for name, gpus in evicted_gpus(client, node).items()
        }
    assert counted == {"trainer-1": 1, "held": 1, "chat-1": 0.375, "chat-2": 0.375, "lab-1": 0.5, "speech": 2}


@pytest.mark.parametrize(("other", "want"), [({}, 1.5), ({GPU: "1"}, 0)])
def test_a_shared_claim_is_divided_and_other_drivers_count_only_if_there_are_no_gpus(two_nodes, data, other, want):
    driver = "tpu.example.com"
    status = used_by(allocated("n", "gpu-0", "gpu-1", "gpu-2", driver=driver), "a", "b")
    devices = [a_class(driver=driver), a_slice("n", gpus(3), driver=driver), a_claim("both", status=status)]
    pods = [running(name, "n", claims=["both"]) for name in "ab"]
    two_nodes("apply -f -", objects=[a_node("n", resources=other), *devices, *pods])
    plan = data("preempt -f - --node n", objects=a_pod("all", "8", priority=1))
    assert [victim["gpus"] for victim in plan["victims"]] == [want, want]


JOB = ("Job", "train-workers-0", "batch/v1")
MPI = {"training.kubeflow.org/operator-name": "mpi-operator", "training.kubeflow.org/job-name": "train"}
OWNERS = {
    "deployment/web": (("ReplicaSet", "web-5d9f"), {"pod-template-hash": "5d9f"}),
    "replicaset/web": (("ReplicaSet", "web"), {"pod-template-hash": "5d9f"}),
    "job/train-workers-0": (JOB, {}),
    "jobset/train": (JOB, {"jobset.sigs.k8s.io/jobset-name": "train"}),
    "mpijob/train": (JOB, MPI),
    "cronjob/nightly": (("Job", "nightly-29979360", "batch/v1"), {}),
    "job/run-20261231": (("Job", "run-20261231", "batch/v1"), {}),
    "leaderworkerset/llm": (("StatefulSet", "llm-0"), {"leaderworkerset.sigs.k8s.io/name": "llm"}),
    "raycluster/ray": (("RayCluster", "ray", "ray.io/v1"), {}),
}


def test_moves_and_victims_show_gpus_owner_and_age(two_nodes, data):
    started = (datetime.now(UTC) - timedelta(days=3, hours=4, minutes=30)).strftime("%Y-%m-%dT%H:%M:%SZ")
    pods = [
        owned(running(f"p{index}", "old", "10m", labels=labels, resources={GPU: "2"}), *owner)
        | {"status": {"startTime": started}}
        for index, (owner, labels) in enumerate(OWNERS.values())
    ]
    nodes = [a_node(name, resources={GPU: "32"}) for name in ("old", "new")]
    two_nodes("apply -f -", objects=[*nodes, *pods, running("stays", "new")])
    urgent = a_pod("urgent", resources={GPU: "32"}, priority=1)

    want = [[f"default/p{index}", "2", owner, "3d4h", "old"] for index, owner in enumerate(OWNERS)]
    for text in (two_nodes("drain old").stdout, two_nodes("preempt -f - --node old", objects=urgent).stdout):
        assert [line.split()[:5] for line in text.splitlines() if line.startswith("default/p")] == want
    move = data("drain old")["moves"][0]
    assert (move["pod"]["uid"], move["gpus"], move["startTime"]) == ("uid-p0", 2, started)
    assert (move["owner"]["kind"], move["owner"]["name"]) == ("Deployment", "web")


@pytest.mark.parametrize("start", ["yesterday", "0001-01-01T00:00:00+10:00"])
def test_a_start_time_that_cannot_be_read_is_left_out(two_nodes, data, start):
    two_nodes("apply -f -", objects=[a_node("n"), running("a", "n") | {"status": {"startTime": start}}])
    assert "startTime" not in data("preempt -f - --node n", objects=a_pod("all", "8", priority=1))["victims"][0]


def test_ages_have_at_most_two_units():
    seconds = (-5, 59.9, 61, 3600, 7380, 86400, 97200, 86400 * 12.5)
    assert list(map(format_age, seconds)) == ["0s", "59s", "1m", "1h", "2h3m", "1d", "1d3h", "12d"]


@pytest.mark.parametrize("name", ["ml/w-0", "w-1 -n ml", "job/train -n ml", "job/ml/train", "gang/ml/g"])
def test_preempt_takes_a_pending_pod_with_its_gang_or_a_workload_by_name(two_nodes, data, name):
    marks = {
        "labels": {"kueue.x-k8s.io/pod-group-name": "g"},
        "annotations": {"kueue.x-k8s.io/pod-group-total-count": "2"},
    }
    members = [a_pod(f"w-{index}", "16", namespace="ml", priority=5, **marks) for index in range(2)]
    full = [each for node in "xy" for each in (a_node(node, "16"), running(f"on-{node}", node))]
    two_nodes("apply -f -", objects=[*full, *(owned(pod, "Job", "train", "batch/v1") for pod in members)])
    assert [victim["pod"]["name"] for victim in data(f"preempt {name}")["victims"]] == ["on-x", "on-y"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "Name a pending pod or workload"),
        ("-n ml", "Name a pending pod or workload"),
        ("ml/notebook-0 -f examples/urgent.yaml", "not both"),
        ("ml/notebook-0", "it is bound to gpu-a1"),
        ("ml/notebook-7", "did you mean ml/notebook-"),
        ("job/none", "| moorage preempt -f -"),
    ],
)
def test_preempt_says_what_is_wrong_with_a_name(run, words, said):
    assert said in run(f"preempt {words}", code=2).stderr
