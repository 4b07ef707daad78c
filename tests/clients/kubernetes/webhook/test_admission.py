"""Another scheduler's writes, made one at a time to a real API server that calls the webhook."""

import json
import signal
import time

import pytest

from moorage.v1.hold_pb2 import HOLD_PHASE_BOUND, HOLD_PHASE_LEASED
from moorage_kube.api.client import KubernetesError
from tests.clients.kubernetes.helpers import ONE_PLANE, SILENCE, devices_of
from tests.support import objects, volumes
from tests.support.control_plane import path_of
from tests.support.servers import wait_until

pytestmark = ONE_PLANE


def denial(write, *arguments, code=403, **query):
    with pytest.raises(KubernetesError) as raised:
        write(*arguments, **query)
    assert raised.value.code == code, raised.value
    return str(raised.value)


def held_devices(reservation):
    allocations = (json.loads(claim.allocation_json) for claim in reservation.holds[0].claims)
    return [name for each in allocations for _, name in devices_of({"status": {"allocation": each}})]


def a_job(other, name="job", **options):
    return other.claim(name), other.pod(name, claims=[name], **options)


def test_free_devices_are_held_as_chosen_until_the_mirror_reports_the_pod(other):
    claim, pod = a_job(other)
    other.create(*other.node("a", 3), claim, pod)
    assert other.allocate(claim, pod, other.on("a", "gpu-2")) == ["gpu-2"]
    held = other.reservation_of(pod)
    assert (held_devices(held), held.holds[0].phase) == (["gpu-2"], HOLD_PHASE_LEASED)
    assert held.expire_time.seconds > time.time() + 30 + 2 * SILENCE - 10
    other.bind(pod, "a")
    assert other.node_of(pod) == "a"
    wait_until(lambda: other.reservation_of(pod).holds[0].phase == HOLD_PHASE_BOUND, "the mirror")


def test_a_taken_device_is_swapped_and_a_full_node_is_denied_with_the_reason(other):
    (claim, pod), (late_claim, late) = a_job(other), a_job(other, "late")
    other.create(*other.node("a", 2), claim, pod, late_claim, late)
    other.park("a", gpus=1)
    assert other.allocate(claim, pod, other.on("a", "gpu-0")) == ["gpu-1"]
    message = denial(other.allocate, late_claim, late, other.on("a", "gpu-0"))
    assert (
        f"Moorage denies the allocation of claim {other.name}/late: the pod does not fit on {other.name}-a" in message
    )
    assert not other.reservation_of(late)


@pytest.mark.parametrize("resource", ["pods/job/binding", "bindings"])
def test_a_binding_is_denied_the_cpu_that_is_reserved(other, resource):
    other.create(*other.node("a"), *other.node("b"), pod := other.pod("job", cpu="2"))
    other.park("a", cpu="7")
    send, path = other.plane.admin.send, f"/api/v1/namespaces/{other.name}/{resource}"
    assert "cpu: wants 2" in denial(send, "POST", path, other.binding(pod, "a"))
    send("POST", path, other.binding(pod, "b"))
    assert other.node_of(pod) == "b"
    assert "bound already" in denial(send, "POST", path, other.binding(pod, "b"), code=409)


def test_each_of_several_claims_keeps_its_choice_and_the_earlier_ones_stay_held(other):
    entries = [{"name": "one", "resourceClaimName": "one"}, {"name": "two", "resourceClaimTemplateName": "gpu"}]
    first, pod = other.claim("one"), other.pod("job", resourceClaims=entries)
    other.create(*other.node("a", 4), other.template("gpu"), first, pod)
    (status,) = wait_until(lambda: other.plane.get(pod)["status"].get("resourceClaimStatuses"))
    assert other.allocate(first, pod, other.on("a", "gpu-2")) == ["gpu-2"]
    assert other.allocate(other.claim(status["resourceClaimName"]), pod, other.on("a", "gpu-3")) == ["gpu-3"]
    assert held_devices(other.reservation_of(pod)) == ["gpu-2", "gpu-3"]
    other.bind(pod, "a")


def test_pods_that_share_a_claim_get_one_allocation(other, webhook):
    claim, pods = other.claim("shared"), [other.pod(name, claims=["shared"]) for name in ("p1", "p2")]
    other.create(*other.node("a", 2), *other.node("b", 2), claim, *pods)
    assert webhook.review(other.allocation_request(claim, pods[0], other.on("a", "gpu-1")))["allowed"]
    assert other.allocate(claim, pods[1], other.on("a", "gpu-0")) == ["gpu-1"]
    assert "cannot reach" in denial(other.bind, pods[0], "b")
    for pod in pods:
        other.bind(pod, "a")


def test_devices_that_many_nodes_reach_are_swapped_within_reach_and_follow_the_binding(other):
    def pool(zone):
        name = f"{other.name}-{zone}"
        selector = volumes.node_affinity("rack", name)["required"]
        result = {"request": "gpu", "driver": objects.DRIVER, "pool": name, "device": "gpu-0"}
        fabric = objects.a_slice(None, objects.gpus(2), pool=name, nodeSelector=selector)
        return fabric, {"devices": {"results": [result]}, "nodeSelector": selector}

    (near, chosen), (far, _) = pool("near"), pool("far")
    racks = {"a": "near", "b": "near", "c": "far"}
    nodes = [other.node(name, labels={"rack": f"{other.name}-{rack}"})[0] for name, rack in racks.items()]
    claim, pod = a_job(other)
    other.create(*nodes, near, far, claim, pod)
    other.park("a", gpus=1, cpu="1")
    other.park("b", cpu="1")
    other.allocate(claim, pod, chosen)
    assert devices_of(other.plane.get(claim)) == [(f"{other.name}-near", "gpu-1")]
    assert "cannot reach" in denial(other.bind, pod, "c")
    not_guessed = "a" if other.reservation_of(pod).holds[0].node.endswith("b") else "b"
    other.bind(pod, not_guessed)
    assert other.node_of(pod) == not_guessed


def test_admin_access_is_given_to_a_device_that_is_taken(other):
    claim, pod = other.claim("job", objects.a_request(adminAccess=True)), other.pod("job", claims=["job"])
    other.create(*other.node("a", 1), claim, pod)
    other.park("a", gpus=1)
    allocation = other.on("a", "gpu-0")
    allocation["devices"]["results"][0]["adminAccess"] = True
    assert other.allocate(claim, pod, allocation) == ["gpu-0"]
    other.bind(pod, "a")


def test_a_claim_that_is_in_no_pods_spec_is_held_too(other):
    claims, pod = [other.claim(name) for name in ("for-no-pod", "extended", "late")], other.pod("job")
    other.create(*other.node("a", 3), *claims, pod)
    other.park("a", gpus=1)
    assert other.allocate(claims[0], None, other.on("a", "gpu-0")) == ["gpu-1"]
    assert other.allocate(claims[1], pod, other.on("a", "gpu-1")) == ["gpu-2"]
    assert "does not fit" in denial(other.allocate, claims[2], None, other.on("a", "gpu-2"))


def test_a_volume_that_a_reserved_pod_has_to_itself_is_denied(other):
    access = volumes.READ_WRITE_ONCE_POD
    volume = volumes.a_volume(other.name, of=other.name, accessModes=[access])
    claim = volumes.a_volume_claim("data", of=other.name, access=access, volumeName=other.name)
    claim["metadata"]["namespace"] = other.name
    mounts = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    first, second = (other.pod(name, volumes=mounts) for name in ("first", "second"))
    other.create(*other.node("a"), volume, claim, first, second)
    other.installation.wait_until(lambda: other.installation.stored(claim)["status"]["phase"] == "Bound")
    reserved = wait_until(lambda: other.installation.client.reserve(other.plane.get(first)).reservation_id)
    assert "ReadWriteOncePod" in denial(other.bind, second, "a")
    other.installation.client.release(reserved)
    other.bind(second, "a")


def test_a_member_of_another_schedulers_gang_is_judged_alone(other):
    other.create(*other.node("a"), member := other.member("m0", 8))
    other.bind(member, "a")


def test_a_dry_run_gets_the_same_answer_and_holds_nothing(other):
    (claim, pod), large = a_job(other), other.pod("large", cpu="8")
    other.create(*other.node("a", 2), claim, pod, large)
    other.park("a", gpus=1, cpu="1")
    assert other.allocate(claim, pod, other.on("a", "gpu-0"), dryRun="All") == ["gpu-1"]
    other.bind(pod, "a", dryRun="All")
    assert "cpu: wants 8" in denial(other.bind, large, "a", dryRun="All")
    assert not other.reservation_of(pod)


def test_a_pod_and_a_claim_that_the_mirror_has_not_seen_are_held(other):
    (claim, pod), (late_claim, late) = a_job(other), a_job(other, "late")
    other.create(*other.node("a", 2))
    client, mirror = other.installation.client, other.installation.sync.popen
    mirror.send_signal(signal.SIGSTOP)
    try:
        other.plane.create(claim, pod, late_claim, late)
        for each, its_pod, device in ((claim, pod, "gpu-0"), (late_claim, late, "gpu-1")):
            client.heartbeat()
            assert other.allocate(each, its_pod, other.on("a", "gpu-0")) == [device]
            client.heartbeat()
            other.bind(its_pod, "a")
        assert not other.installation.stored(pod)
        assert held_devices(other.reservation_of(pod)) == ["gpu-0"]
    finally:
        mirror.send_signal(signal.SIGCONT)


def test_room_is_kept_for_an_allowed_binding_until_it_can_no_longer_be_written(other, webhook):
    other.create(*other.node("a"), *other.node("b"), pod := other.pod("job"))
    (change,) = webhook.review(other.binding_request(pod, "a"))["patch"]
    assert "an earlier binding" in denial(other.bind, pod, "b")
    assert other.reservation_of(pod).holds[0].node == f"{other.name}-a"
    # kube-scheduler reports each failed attempt like this.
    other.plane.patch(pod, {"status": {"conditions": [{"type": "PodScheduled", "status": "False"}]}}, "/status")
    assert webhook.review(other.binding_request(pod, "b"))["allowed"]
    assert other.reservation_of(pod).holds[0].node == f"{other.name}-b"
    assert change["path"] == "/metadata/resourceVersion"


@pytest.mark.parametrize("resource", ["pods/job/binding", "bindings"])
def test_the_api_server_rejects_a_binding_for_an_earlier_version_of_its_pod(plane, sandbox, resource):
    """The webhook relies on this when it moves a hold. No webhook is called for this namespace."""
    version = plane.create(pod := sandbox.pod("job", schedulerName="none"))["metadata"]["resourceVersion"]
    plane.patch(pod, {"metadata": {"labels": {"changed": "yes"}}})
    binding = {"metadata": {"name": "job", "resourceVersion": version}, "target": {"name": "a"}}
    path = f"/api/v1/namespaces/{sandbox.name}/{resource}"
    assert "ResourceVersion" in denial(plane.admin.send, "POST", path, binding, code=409)


def test_devices_are_kept_for_an_allowed_allocation_until_it_can_no_longer_be_written(other, webhook):
    claim, pod = a_job(other)
    other.create(*other.node("a", 2), *other.node("b", 2), claim, pod)
    assert webhook.review(other.allocation_request(claim, pod, other.on("a", "gpu-1")))["allowed"]
    assert "may still be written" in denial(other.allocate, claim, pod, other.on("b", "gpu-0"))
    assert other.allocate(claim, pod, other.on("a", "gpu-0")) == ["gpu-1"]
    other.installation.wait_until(lambda: devices_of(other.installation.stored(claim)))
    other.plane.patch(claim, {"status": {"allocation": None, "reservedFor": None}}, "/status")
    other.installation.wait_until(lambda: not devices_of(other.installation.stored(claim)))
    assert other.allocate(claim, pod, other.on("b", "gpu-0")) == ["gpu-0"]
    other.bind(pod, "b")


def test_a_write_from_a_stale_copy_of_a_claim_gets_a_conflict_and_holds_nothing(other):
    claim, pod = a_job(other)
    other.create(*other.node("a", 1), claim, pod)
    stale = other.allocation_request(claim, pod, other.on("a", "gpu-0"))["object"]
    other.plane.patch(claim, {"metadata": {"labels": {"changed": "yes"}}})
    denial(other.plane.admin.send, "PUT", f"{path_of(claim)}/status", stale, code=409)
    assert not other.reservation_of(pod)


def test_a_pod_that_another_caller_reserved_gets_only_what_is_held_and_its_lease_is_extended(other):
    claim, pod = a_job(other)
    other.create(*other.node("a", 2), *other.node("b", 2), claim, pod)
    client = other.installation.client
    reserved = client.reserve(other.plane.get(pod), nodes=f"{other.name}-a", owner="me", ttl=25)
    assert "me has reserved the pod" in denial(other.allocate, claim, pod, other.on("b", "gpu-0"))
    assert "me has reserved the pod" in denial(other.bind, pod, "b", fieldManager="moorage")
    assert other.allocate(claim, pod, other.on("a", "gpu-1")) == ["gpu-0"]
    held = other.reservation_of(pod)
    assert held.id == reserved.reservation_id
    assert held.expire_time.seconds > reserved.expire_time.seconds + 15


def test_naming_moorage_as_the_scheduler_and_the_writer_does_not_get_a_pod_past_the_webhook(other):
    other.create(*other.node("a"), pod := other.pod("job", schedulerName="moorage", nodeSelector={"no": "node"}))
    assert "wants no=node" in denial(other.bind, pod, "a", fieldManager="moorage")
    other.plane.delete(pod)


MALFORMED = {
    "not JSON": b"\xff{",
    "no request": b"{}",
    "no object": b'{"request": {"uid": "1", "resource": {"resource": "bindings"}}}',
    "a slash in a name": json.dumps(
        {
            "request": {
                "uid": "1",
                "resource": {"resource": "bindings"},
                "namespace": "default",
                "object": {"metadata": {"name": "a/b"}, "target": {"name": "a"}},
            }
        }
    ),
}


@pytest.mark.parametrize("body", MALFORMED.values(), ids=MALFORMED.keys())
def test_a_malformed_review_is_a_bad_request(webhook, body):
    status, text = webhook.post(body)
    assert (status, text.partition(":")[0]) == (400, "this is not a valid AdmissionReview")


def test_a_write_that_gives_nothing_out_is_allowed(webhook):
    assert webhook.review({"resource": {"resource": "configmaps"}}) == {"uid": "1", "allowed": True, "patch": []}
