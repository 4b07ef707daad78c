"""Teams share a real control plane through Kueue's kinds. The tests stand in for the kubelet and the Job controller."""

import json
from contextlib import ExitStack

import pytest
import yaml
from click.testing import CliRunner

from moorage_cli import main
from moorage_kube.api.client import KubernetesError
from tests.clients.kubernetes.helpers import ONE_PLANE, ROOT, Installation, Sandbox, bound, command
from tests.support.queues import KUEUE, group, kueue
from tests.support.servers import wait_until

pytestmark = [ONE_PLANE, pytest.mark.slow]

NAME, GPU = "sharing", "nvidia.com/gpu"


@pytest.fixture(scope="module")
def kinds(plane):
    plane.create(*(shipped := yaml.safe_load((ROOT / "deploy/queue-kinds.yaml").read_text())["items"]))
    for kind in shipped:
        wait_until(lambda kind=kind: plane.admin.find(f"/apis/{KUEUE}v1beta2/{kind['spec']['names']['plural']}"))
    yield
    plane.delete(*shipped)
    wait_until(lambda: not any(map(plane.get, shipped)))


@pytest.fixture(scope="module")
def enforcing(plane, kinds):
    """The mirror runs under its shipped role. The scheduler's role for evictions is tested with the manifests."""
    with ExitStack() as stack:
        own = stack.enter_context(Installation(plane, flags=["--enforce-queues"]))
        flags = (f"--scheduler-name={NAME}", "--preempt")
        scheduler = stack.enter_context(
            command(plane, "schedule", own.worker.address, *flags, kubeconfig=plane.kubeconfig)
        )
        yield own
        print(scheduler.output()[-5000:])
        assert scheduler.stop() == 0
        assert "Traceback" not in scheduler.output()


class Team(Sandbox):
    """A namespace whose default queue has this many GPUs, on the nodes of the `host` team."""

    def __init__(self, plane, enforcing, gpus, *, nodes=0, host=None, **spec):
        super().__init__(plane)
        self.scheduler, self.host = NAME, host or self
        flavor = self.host.name
        spec |= {"cohortName": flavor, "namespaceSelector": {}, "resourceGroups": [group(GPU, **{flavor: gpus})]}
        objects = [
            kueue("ClusterQueue", self.name, **spec),
            kueue("LocalQueue", "default", self.name, clusterQueue=self.name),
            *(self.node(f"n{index}", resources={GPU: "8"})[0] for index in range(nodes)),
        ]
        if not host:
            objects.append(kueue("ResourceFlavor", flavor, nodeLabels={"sandbox": flavor}))
            objects.append(kueue("Cohort", flavor))
        plane.create(*objects)
        enforcing.wait_for(*objects)

    def job(self, name, gpus, **options):
        return self.pod(name, cpu="0", memory="0", resources={GPU: str(gpus)}, nodeSelector={}, **options)

    def gang(self, name, size):
        """Each member takes a whole node."""
        marks = {
            "labels": {KUEUE + "pod-group-name": name},
            "annotations": {KUEUE + "pod-group-total-count": str(size)},
        }
        return [self.job(f"{name}-{index}", 8, **marks) for index in range(size)]

    def node_of(self, pod):
        return super().node_of(pod).removeprefix(f"{self.host.name}-")


def run(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), prog_name="moorage", catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_one_team_borrows_the_other_reclaims_and_both_gangs_run(plane, enforcing, installation):
    reclaims = {"preemption": {"reclaimWithinCohort": "Any"}}
    research = Team(plane, enforcing, 16, nodes=4, **reclaims)
    speech = Team(plane, enforcing, 16, host=research, **reclaims)
    plane.create(*(own := research.gang("own", 2)))
    kept = bound(research, *own)
    plane.create(*(borrowed := research.gang("borrowed", 2)))
    lent = bound(research, *borrowed)
    assert sorted(kept + lent) == ["n0", "n1", "n2", "n3"]

    plane.create(*(tune := speech.gang("tune", 2)))

    def evicted():
        return [pod for pod in own + borrowed if "deletionTimestamp" in plane.get(pod)["metadata"]]

    wait_until(lambda: len(evicted()) == 2)
    assert evicted() == borrowed
    # The victims come back before the last of them has ended, and must not get the freed node.
    plane.delete(borrowed[0])
    plane.create(*(again := research.gang("again", 2)), single := research.job("single", 8))
    assert wait_until(lambda: research.refusal_of(single)).startswith("Queued: ")
    assert list(map(speech.node_of, tune)) == ["", ""]
    plane.delete(borrowed[1], single)
    assert sorted(bound(speech, *tune)) == sorted(lent)
    wait_until(lambda: "too little quota of nvidia.com/gpu" in research.refusal_of(again[0]))
    assert (list(map(research.node_of, own)), len(research.events("Preempted"))) == (kept, 2)

    for source in (["--server", enforcing.worker.address], ["--kubeconfig", plane.kubeconfig]):
        shown = json.loads(run("queues", research.name, "-o", "json", *source).stdout)
        assert [(each["name"], each["resources"][0]["used"]) for each in shown["queues"]][1] == (research.name, 16)
        assert [(len(each["pods"]), each["reason"]) for each in shown["workloads"]] == [(2, "WAIT_REASON_LACKS_QUOTA")]
    assert "leaves the queues to Kueue" in run("queues", "--server", installation.worker.address).stdout
    question = ("why", f"{research.name}/again-0", "--kubeconfig", plane.kubeconfig)
    assert "give --enforce-queues" in run(*question, code=1).stderr
    assert "too little quota" in run(*question, "--enforce-queues", code=1).stdout

    plane.delete(*tune)
    assert sorted(bound(research, *again)) == sorted(lent)


def test_a_gang_of_four_nodes_starts_although_each_small_pod_that_ends_is_replaced(plane, enforcing):
    team = Team(plane, enforcing, 99, nodes=4)
    plane.create(*(small := [team.job(f"small-{index}", 1) for index in range(4)]))
    assert sorted(bound(team, *small)) == ["n0", "n1", "n2", "n3"]
    plane.create(*(gang := team.gang("large", 4)))
    wait_until(lambda: any(each.held_room.nodes for each in enforcing.client.list_queues().workloads))
    later = [team.job(f"later-{index}", 1) for index in range(4)]
    for ending, new in zip(small, later, strict=True):
        plane.create(new)
        enforcing.wait_for(new)
        plane.delete(ending)
    assert sorted(bound(team, *gang)) == ["n0", "n1", "n2", "n3"]
    plane.delete(*gang)
    bound(team, *later)


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"resourceGroups": [group(a="8GB")]}, "nominalQuota"),
        ({"resourceGroups": [group(a=1) | {"coveredResources": ["cpu", GPU]}]}, "coveredResources"),
        ({"queueingStrategy": "FIFO"}, "StrictFIFO"),
    ],
)
def test_the_shipped_kinds_refuse_a_queue_that_moorage_could_not_read(plane, kinds, spec, named):
    with pytest.raises(KubernetesError, match=named):
        plane.create(kueue("ClusterQueue", "typo", **spec))
