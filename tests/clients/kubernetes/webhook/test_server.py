"""Whole webhook processes beside real schedulers: several copies, a copy that is killed, an audit, and a cold start."""

from collections import Counter
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from moorage_kube.api.client import KubernetesError
from tests.clients.kubernetes.helpers import Installation, bound, command, devices_of
from tests.clients.kubernetes.webhook.helpers import OtherScheduler, WebhookProcess, configured, kube_scheduler
from tests.support import volumes
from tests.support.objects import DRIVER, HOSTNAME, a_class, a_device, a_pod, a_request
from tests.support.servers import HOST, free_port, wait_until

# These mostly wait, so they may run in another process than the other slow tests, with a control plane of their own.
pytestmark = [pytest.mark.xdist_group("webhook-control-plane"), pytest.mark.slow]


def test_moorage_schedule_passes_unchanged_and_the_webhook_reads_nothing_for_it(plane, installation, other, webhook):
    pods = [other.pod(f"p{index}", claims=[f"c{index}"]) for index in range(4)]
    other.create(*other.node("a", 4), *(other.claim(f"c{index}") for index in range(4)), *pods)
    with command(plane, "schedule", installation.worker.address, f"--scheduler-name={other.name}") as schedule:
        wait_until(lambda: urlopen(f"http://{HOST}:{webhook.metrics_port}/readyz").close() is None, ignoring=HTTPError)
        before = webhook.counted(code="200"), webhook.counted(write="binding", result="allowed")
        assert bound(other, *pods) == ["a"] * 4
        assert "could not bind" not in schedule.output()
    assert (webhook.counted(code="200"), webhook.counted(write="binding", result="allowed") - 4) == before
    assert other.name not in webhook.output()


def test_one_copy_finishes_what_a_killed_copy_began(plane, installation, other):
    claim, pod = other.claim("job"), other.pod("job", claims=["job"])
    other.create(*other.node("a", 2), claim, pod)
    with WebhookProcess(plane, installation.worker.address) as copy:
        assert copy.review(other.allocation_request(claim, pod, other.on("a", "gpu-1")))["allowed"]
    assert other.allocate(claim, pod, other.on("a", "gpu-0")) == ["gpu-1"]
    other.bind(pod, "a")


def test_nothing_is_given_twice_beside_kube_scheduler_when_the_webhook_is_killed(
    plane, installation, other, webhook, tmp_path
):
    ours = f"{other.name}-ours"
    other.create(*other.node("a", 9, cpu="16"), other.template("gpu"))
    other.park("a", gpus=1)
    pods = [other.pod(f"p{n}", template="gpu", schedulerName=other.name if n % 4 else ours) for n in range(8)]
    with (
        kube_scheduler(plane, tmp_path, other.name),
        command(plane, "schedule", installation.worker.address, f"--scheduler-name={ours}"),
    ):
        plane.create(*pods[:2])
        bound(other, *pods[:2])
        before = webhook.counted(write="allocation", result="swapped")
        plane.create(*pods[2:])
        wait_until(lambda: webhook.counted(write="allocation", result="swapped") > before, "a review")
        webhook.restart()
        bound(other, *pods)
        # To kube-scheduler, the reserved device looks free.
        plane.create(surplus := other.pod("surplus", template="gpu"))
        wait_until(lambda: "Moorage denies the allocation" in other.refusal_of(surplus), "the reason")
    given = Counter(name for claim in other.claims() for _, name in devices_of(claim))
    assert given == {f"gpu-{index}": 1 for index in range(1, 9)}


def test_kube_scheduler_binds_pods_with_every_kind_of_claim(plane, other, webhook, tmp_path):
    capacity = {"requests": {"memory": "10Gi"}}
    shareable = a_device("shareable", {"memory": "20Gi"}, {"allowMultipleAllocations": True}, shareable=True)
    part = a_request("gpu", 1, f'"shareable" in device.attributes["{DRIVER}"]', capacity=capacity)
    volume_claim = volumes.a_volume_claim("data", of=other.name)
    volume_claim["metadata"]["namespace"] = other.name
    storage = volumes.a_storage_class(other.name), volumes.a_volume(other.name, on=f"{other.name}-a", of=other.name)
    nodes = *other.node("a", 5), *other.node("b", [shareable])
    claims = *(other.claim(name) for name in ("one", "two", "shared")), other.template("part", part)
    extended = f"example.com/{other.name}"
    other.create(*nodes, *claims, *storage, volume_claim, a_class(other.name, extendedResourceName=extended))
    other.park("a", gpus=1)
    on_a = {"nodeSelector": {HOSTNAME: f"{other.name}-a"}}
    pods = [
        other.pod("several", claims=["one", "two"], **on_a),
        *(other.pod(name, claims=["shared"], **on_a) for name in ("shares-1", "shares-2")),
        other.pod("extended", resources={extended: "1"}, **on_a),
        other.pod("volume", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]),
        *(other.pod(name, template="part") for name in ("part-1", "part-2")),
    ]
    with kube_scheduler(plane, tmp_path, other.name):
        plane.create(*pods)
        assert bound(other, *pods) == ["a"] * 5 + ["b"] * 2
    given = Counter(name for claim in other.claims() for _, name in devices_of(claim))
    assert given == {"gpu-1": 1, "gpu-2": 1, "gpu-3": 1, "gpu-4": 1, "shareable": 2}


def test_an_audit_reports_and_changes_nothing(plane, installation, manifests):
    other = OtherScheduler(plane, "audited", installation)
    claim, pod, large = other.claim("job"), other.pod("job", claims=["job"]), other.pod("large", cpu="8")
    other.create(*other.node("a", 2), claim, pod, large)
    other.park("a", gpus=1, cpu="1")
    with WebhookProcess(plane, installation.worker.address, "--audit") as audit:
        swapped = audit.review(other.allocation_request(claim, pod, other.on("a", "gpu-0")))
        denied = audit.review(other.binding_request(large, "a"))
        fitting = audit.review(other.binding_request(pod, "a"))
        assert [(each["allowed"], each["patch"]) for each in (swapped, denied, fitting)] == [(True, [])] * 3
        assert f"would put {other.name}-a/gpu-1 in place of {other.name}-a/gpu-0" in swapped["warnings"][0]
        assert "would deny" in denied["warnings"][0]
        assert denied["warnings"][0] in audit.output()
        assert (
            audit.counted(write="allocation", result="swapped"),
            audit.counted(write="binding", result="denied"),
        ) == (1, 1)
        assert audit.stop() == 0
    assert not other.reservation_of(pod)


def test_a_cluster_starts_with_everything_down_and_the_webhook_can_be_removed(plane, manifests, tmp_path):
    other, port = OtherScheduler(plane, "cold"), free_port()
    claim, waiting, last = other.claim("held"), other.pod("waiting"), other.pod("last")
    plane.create(*other.node("a", 1), claim, waiting)
    other.allocate(claim, None, other.on("a", "gpu-0"))
    placement = {"schedulerName": other.name, "nodeSelector": {"sandbox": other.name}}
    exempt = [a_pod(other.name, namespace="kube-system", **placement)]
    for (kind, name), obj in manifests.items():
        if kind in ("Deployment", "StatefulSet"):
            spec = obj["spec"]["template"]["spec"]
            empty = [{"name": each["name"], "emptyDir": {}} for each in spec["containers"][0].get("volumeMounts", ())]
            exempt.append({**a_pod(name, namespace="moorage"), "spec": {**spec, **placement, "volumes": empty}})
    with configured(plane, manifests, "cold", port):
        other.wait_until_denied(waiting, "a")
        plane.patch(claim, {"status": {"allocation": None}}, "/status")
        with kube_scheduler(plane, tmp_path, other.name):
            plane.create(*exempt)
            assert bound(other, *exempt) == ["a"] * 6
            wait_until(lambda: "failed calling webhook" in other.refusal_of(waiting))
            with Installation(plane, ready=False) as installation:
                installation.sync.kill()
                installation.worker.kill()
                with WebhookProcess(plane, installation.worker.address, port=port) as webhook:
                    with pytest.raises(HTTPError, match="503"):
                        urlopen(f"http://{HOST}:{webhook.metrics_port}/readyz")
                    with pytest.raises(KubernetesError, match="Moorage could not check"):
                        other.bind(waiting, "a")
                    installation.worker.start()
                    installation.sync.start()
                    bound(other, waiting)
            plane.create(last)
            wait_until(lambda: "failed calling webhook" in other.refusal_of(last))
            plane.kubectl("delete", "mutatingwebhookconfiguration", "cold")
            bound(other, last)
    plane.delete(*exempt)
