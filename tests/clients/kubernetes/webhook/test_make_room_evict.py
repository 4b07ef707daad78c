"""`moorage make-room --evict` on a real API server, with the real ReplicaSet controller and either scheduler."""

import itertools
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.clients.kubernetes.helpers import ONE_PLANE, bound, command, devices_of
from tests.clients.kubernetes.webhook.helpers import OtherScheduler, kube_scheduler
from tests.support import objects
from tests.support.servers import Process, program, wait_until

pytestmark = [ONE_PLANE, pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def replica_set_controller(plane, tmp_path_factory):
    flags = ["--controllers=replicaset-controller", "--leader-elect=false", "--secure-port=0"]
    flags += [f"--kubeconfig={plane.kubeconfig}", f"--flex-volume-plugin-dir={tmp_path_factory.mktemp('plugins')}"]
    with Process(program("kube-controller-manager"), *flags, env=plane.environment):
        yield


class Fragmented(OtherScheduler):
    """Four nodes with two GPUs each. A replica of `web` has one GPU on each, and a gang needs two whole nodes."""

    def start(self):
        nodes = [obj for index in range(4) for obj in self.node(f"n{index}", 2, cpu="64")]
        self.create(*nodes, self.template("one"), self.template("two", objects.a_request(count=2)))
        # A preference spreads the replicas, and does not keep them from sharing a node later.
        term = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": "sandbox-node"}
        apart = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]}
        pod = self.pod("web", template="one", affinity={"podAntiAffinity": apart}, terminationGracePeriodSeconds=1)
        template = {"metadata": {"labels": {"app": "web"}}, "spec": pod["spec"]}
        spec = {"replicas": 4, "selector": term["labelSelector"], "template": template}
        self.plane.create(objects.manifest("apps/v1", "ReplicaSet", "web", self.name, spec=spec))
        wait_until(lambda: self.nodes_of("web").total() == 4, "the replicas to be bound")
        assert len(self.nodes_of("web")) == 4
        self.gang = [self.member(f"train-{index}", 2, template="two") for index in range(2)]
        self.create(*self.gang)
        self.installation.wait_for(*self.claims())

    def node(self, name, gpus, **options):
        return super().node(name, gpus, labels={"sandbox-node": name}, **options)

    def claims(self):
        return [{"apiVersion": objects.DRA, "kind": "ResourceClaim", **each} for each in super().claims()]

    def pods(self, prefix=""):
        listed = self.plane.admin.get(f"/api/v1/namespaces/{self.name}/pods")["items"]
        return [{"apiVersion": "v1", "kind": "Pod", **e} for e in listed if e["metadata"]["name"].startswith(prefix)]

    def nodes_of(self, prefix):
        return Counter(pod["spec"]["nodeName"] for pod in self.pods(prefix) if "nodeName" in pod["spec"])

    def make_room(self, *flags):
        """Errors are mixed into the output, as on a terminal."""
        arguments = ["make-room", f"{self.name}/train-0", "--evict", f"--server={self.installation.worker.address}"]
        arguments += [f"--kubeconfig={self.plane.kubeconfig}", *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([sys.executable, "-m", "moorage", *arguments], text=True, **pipes)

    def refused(self, *flags, answer=""):
        """The output of a run that must change nothing."""
        before = {pod["metadata"]["uid"] for pod in self.pods("web")}
        with self.make_room(*flags) as process:
            output, _ = process.communicate(answer, timeout=60)
        assert (process.returncode, "Nothing was evicted." in output) == (4, True), output
        assert {pod["metadata"]["uid"] for pod in self.pods() if "deletionTimestamp" not in pod["metadata"]} >= before
        assert not list(self.installation.client.list_reservations(owner="make-room"))
        return output

    @contextmanager
    def kubelet_and_arrivals(self, templates):
        """Ends terminating pods, and keeps creating pods, which take turns to have each of these claim templates."""
        stop = threading.Event()

        def run():
            for index, template in enumerate(itertools.cycle(templates)):
                if stop.wait(0.4):
                    return
                self.plane.create(self.pod(f"other-{index}", cpu="10m", template=template))
                for pod in (pod for pod in self.pods("web") if "deletionTimestamp" in pod["metadata"]):
                    self.plane.delete(pod)

        (thread := threading.Thread(target=run)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def read_until(stream, ending):
    text = ""
    while not text.endswith(ending):
        text += (character := stream.read(1))
        assert character, text
    return text


def carry_out(cluster, templates, *flags, meanwhile=lambda: None):
    with cluster.make_room("--ttl=100s", *flags) as process:
        try:
            shown = read_until(process.stdout, "Evict 2 pods (2 GPUs)? [y/N] ")
            meanwhile()
            with cluster.kubelet_and_arrivals(templates):
                wait_until(lambda: cluster.nodes_of("other"), "a pod without a GPU to be bound")
                output = shown + process.communicate("y\n", timeout=240)[0]
        finally:
            process.kill()
    assert (process.returncode, output.endswith("The plan is carried out.\n")) == (0, True), output
    assert len(set(bound(cluster, *cluster.gang))) == 2
    assert sorted(cluster.nodes_of("web").values()) == [2, 2]
    assert output.count("Evicted") == output.count("replaces it on") == 2
    given = [device for claim in cluster.claims() for device in devices_of(claim)]
    assert len(given) == len(set(given)) == 8


def test_with_moorage_schedule_the_gang_starts_while_other_pods_keep_arriving(plane, installation):
    cluster = Fragmented(plane, "unguarded", installation)
    with command(plane, "schedule", installation.worker.address, name := f"--scheduler-name={cluster.scheduler}"):
        cluster.start()
        refusal = cluster.refused("--yes")
        assert "straight back, because `moorage webhook` does not guard its binding" in refusal
        assert f"give --scheduler-name {cluster.scheduler}" in refusal
        assert "the answer was not yes" in cluster.refused(name, answer="n\n")
        carry_out(cluster, ["one", None], name)
    assert {"nodeName" in pod["spec"] for pod in cluster.pods("other") if "resourceClaims" in pod["spec"]} == {False}


def test_with_kube_scheduler_and_the_webhook_it_starts_too(plane, installation, webhook, tmp_path):
    cluster = Fragmented(plane, "guarded", installation)

    def deny_a_gpu():
        """The pod must not stay. While kube-scheduler tries it on a GPU, it offers that GPU to no other pod."""
        plane.create(pod := cluster.pod("wants-a-gpu", template="one"))
        wait_until(lambda: "Moorage denies the allocation" in cluster.refusal_of(pod), "the denial")
        plane.delete(pod)

    with kube_scheduler(plane, tmp_path, cluster.scheduler):
        cluster.start()
        carry_out(cluster, [None], meanwhile=deny_a_gpu)
    assert "Traceback" not in webhook.output()
