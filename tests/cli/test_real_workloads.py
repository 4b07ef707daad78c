"""The files that the makers of workload controllers publish get the right answer from the command line."""

import json
from collections import Counter

import pytest
from click.testing import CliRunner

from moorage_cli import main
from tests.server.manifests.workloads.builders import a_runtime, renamed
from tests.support.objects import a_class, a_device, a_node, a_request, a_slice, a_template, gpus
from tests.support.shared import shared_path

pytestmark = pytest.mark.shared

RACK = "cloud.provider.com/topology-rack"
CHANNELS = "compute-domain.nvidia.com"


def racks(*cpus):
    """A rack for each number, with two nodes that share that many CPUs."""
    return [
        a_node(f"rack-{rack}-{node}", f"{count * 500}m", labels={RACK: f"rack-{rack}"})
        for rack, count in enumerate(cpus)
        for node in "ab"
    ]


def one_node(cpu):
    return [a_node("n", cpu)]


def nic_nodes(count):
    nodes = [each for index in range(count) for each in (a_node(f"n{index}"), a_slice(f"n{index}", gpus(2)))]
    return [*nodes, a_class(), a_template("1nic-aligned", a_request())]


def inference_nodes(count):
    resources = {"nvidia.com/gpu": "8", "ephemeral-storage": "1Ti"}
    return [a_node(f"n{index}", "128", "2Ti", resources=resources) for index in range(count)]


RUNTIME = renamed(a_runtime(), "torch-distributed")
MIG = [a_device(f"mig-{index}", type="mig", profile="1g.12gb") for index in range(7)]
IMEX = [
    a_node("n"),
    a_slice("n", [a_device("channel-0")], driver=CHANNELS),
    a_class("compute-domain-default-channel.nvidia.com", CHANNELS),
]
ANSWERS = [
    # The file, the cluster, and how many of its pods are placed and unschedulable.
    ("kueue/sample-job-required.yaml", racks(8, 8, 8), 0, 10),
    ("kueue/sample-job-required.yaml", racks(8, 10, 8), 10, 0),
    ("kueue/shared-quota-sample-job.yaml", one_node("3"), 1, 0),
    ("kueue/shared-quota-sample-job.yaml", one_node("2"), 0, 1),
    ("kueue/sample-jobset-tas-required.yaml", racks(2, 2, 2), 0, 4),
    ("kueue/sample-jobset-tas-required.yaml", racks(2, 4, 2), 4, 0),
    ("kueue/sample-pytorchjob.yaml", one_node("2"), 2, 0),
    ("kueue/sample-pytorchjob.yaml", one_node("1"), 0, 2),
    ("kueue/ray-cluster-sample.yaml", one_node("2"), 2, 0),
    ("kueue/ray-cluster-sample.yaml", one_node("1"), 0, 2),
    ("dranet/mpi-job.yaml", nic_nodes(2), 3, 0),
    ("dranet/mpi-job.yaml", nic_nodes(1), 0, 3),
    ("lws/lws.yaml", inference_nodes(4), 4, 0),
    ("lws/lws.yaml", inference_nodes(3), 2, 2),
    ("volcano/job.yaml", one_node("6"), 6, 0),
    ("volcano/job.yaml", one_node("3"), 3, 3),
    ("volcano/job.yaml", one_node("2"), 0, 6),
    ("trainer/01-multi-node.yaml", one_node("3"), 3, 0),
    ("trainer/01-multi-node.yaml", one_node("2"), 0, 3),
    ("nvidia/mig-1g-12gb.yaml", [a_node("n"), a_slice("n", MIG, driver="gpu.nvidia.com")], 1, 0),
    ("nvidia/channel-injection.yaml", IMEX, 1, 0),
]
NODE_POOL = "karpenter/general-purpose.yaml"


@pytest.fixture
def offline(tmp_path):
    """Runs a command on a file of the cluster's objects. `beside` is given as a second file of the demand."""

    def invoke(command, cluster, *arguments, beside=None):
        (tmp_path / "cluster.json").write_text(json.dumps(cluster))
        words = [command, "--cluster-file", tmp_path / "cluster.json", *arguments, *(["-f", "-"] if beside else [])]
        return CliRunner().invoke(main, list(map(str, words)), input=json.dumps(beside), catch_exceptions=False)

    return invoke


def real(name):
    return shared_path("real-workloads", name)


def test_every_file_is_tried():
    files = {str(path.relative_to(real("."))) for path in real(".").rglob("*.yaml")}
    assert files == {NODE_POOL, *(name for name, *_ in ANSWERS)}


@pytest.mark.parametrize(
    ("name", "cluster", "placed", "refused"), ANSWERS, ids=[f"{name} {placed}" for name, _, placed, _ in ANSWERS]
)
def test_how_many_pods_fit(offline, name, cluster, placed, refused):
    beside = RUNTIME if name.startswith("trainer") else None
    result = offline("allocate", cluster, "-f", real(name), "-o", "json", beside=beside)
    decisions = json.loads(result.stdout)["decisions"]
    outcomes = Counter(each["outcome"] for each in decisions)
    assert outcomes == Counter(OUTCOME_PLACED=placed, OUTCOME_UNSCHEDULABLE=refused)
    if "required" in name and placed:
        assert {each["node"] for each in decisions} == {"rack-1-a", "rack-1-b"}
    why = offline("why", cluster, "-f", real(name), beside=beside)
    assert why.exit_code == result.exit_code == (1 if refused else 0), why.output


def test_a_train_job_without_its_runtime_is_refused_by_name(offline):
    files = ["-f", real("trainer/01-multi-node.yaml"), "-f", real("kueue/shared-quota-sample-job.yaml")]
    result = offline("why", one_node("8"), *files)
    assert result.exit_code == 2
    assert "TrainJob multi-node-example" in result.stderr
    assert "kubectl get clustertrainingruntime torch-distributed" in result.stderr


def test_a_node_pool_is_refused_with_how_to_give_node_sizes(offline):
    result = offline("scale-up", one_node("1"), "-f", real("volcano/job.yaml"), "-t", real(NODE_POOL))
    assert result.exit_code == 2
    assert "a NodePool lacks node sizes; also give a template for each instance type" in result.stderr


def test_a_node_pool_chooses_among_the_sizes_that_it_allows(offline, tmp_path):
    sizes = tmp_path / "sizes.yaml"
    prices = {"t3.2xlarge": 1, "m7g.2xlarge": 2, "m2.2xlarge": 3, "m5.2xlarge": 4}
    sizes.write_text(
        "".join(f"- {{name: {k}, price: {v}, capacity: {{cpu: 8, memory: 32Gi}}}}\n" for k, v in prices.items())
    )
    result = offline("scale-up", one_node("1"), "-f", real("volcano/job.yaml"), "-t", real(NODE_POOL), "-t", sizes)
    assert result.stdout.startswith("Add 1 node: 1 of general-purpose-m5-2xlarge.")
