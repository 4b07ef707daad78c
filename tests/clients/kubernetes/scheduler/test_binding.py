import json
import time

import pytest

from moorage_kube.api.client import KubernetesError
from moorage_kube.api.kinds import STABLE_CLAIM_API
from moorage_kube.binding.claims import FINALIZER, RESERVATION_ANNOTATION, release
from tests.clients.kubernetes.helpers import ONE_PLANE, Sandbox, bound, command, devices_of
from tests.support.control_plane import with_kubernetes
from tests.support.objects import DRIVER, HOSTNAME, a_class, a_device, a_request, allocated, manifest
from tests.support.servers import wait_until

pytestmark = ONE_PLANE


@pytest.fixture(scope="module")
def scheduler(plane, installation):
    with command(plane, "schedule", installation.worker.address) as process:
        yield process
        assert process.stop() == 0
        assert "Traceback" not in process.output()
        assert "forbidden" not in process.output()


@pytest.fixture
def sandbox(plane, scheduler):
    yield Sandbox(plane)
    print(scheduler.output()[-3000:])


def half_write(plane, claim, pod, node):
    """As a copy that is killed before it binds leaves it."""
    consumer = {"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
    plane.patch(claim, {"metadata": {"finalizers": [FINALIZER]}})
    plane.patch(
        claim, {"status": {**allocated(node["metadata"]["name"], "gpu-0"), "reservedFor": [consumer]}}, "/status"
    )


GATED = {"schedulingGates": [{"name": "example.com/wait"}]}
UNGATE = {"spec": {"schedulingGates": None}}


def test_claims_are_allocated_protected_and_reserved_and_other_pods_are_left_alone(plane, sandbox):
    plane.create(*sandbox.node("a", 3), sandbox.template("one"), sandbox.claim("shared", a_request(count=2)))
    others = [sandbox.pod("foreign", schedulerName="default-scheduler"), sandbox.pod("gated", **GATED)]
    pods = [
        sandbox.pod("made", template="one"),
        *(sandbox.pod(f"sharer-{index}", claims=["shared"]) for index in range(4)),
    ]
    plane.create(*others, *pods)
    assert bound(sandbox, *pods) == ["a"] * 5
    made, shared = sandbox.claims()
    assert sorted(device for claim in (made, shared) for _, device in devices_of(claim)) == ["gpu-0", "gpu-1", "gpu-2"]
    assert [each["name"] for each in made["status"]["reservedFor"]] == ["made"]
    assert len(shared["status"]["reservedFor"]) == 4
    assert made["metadata"]["finalizers"] == shared["metadata"]["finalizers"] == [FINALIZER]
    assert list(map(sandbox.node_of, others)) == ["", ""]
    wait_until(lambda: len(sandbox.events("Scheduled")) == 5)
    assert f"Successfully assigned {sandbox.name}/made to {sandbox.name}-a" in str(sandbox.events("Scheduled"))


def test_a_refusal_is_told_once_and_the_pod_is_bound_when_a_device_is_freed(plane, sandbox):
    plane.create(*sandbox.node("a", 1), sandbox.template("one"), first := sandbox.pod("first", template="one"))
    bound(sandbox, first)
    plane.create(second := sandbox.pod("second", template="one"))
    assert wait_until(lambda: sandbox.refusal_of(second)).startswith("Unschedulable: ")
    for index in range(4):
        plane.patch(second, {"metadata": {"labels": {"try": str(index)}}})
        time.sleep(0.2)
    (event,) = [each for each in sandbox.events() if each["involvedObject"]["name"] == "second"]
    assert sandbox.refusal_of(second).endswith(event["message"])
    plane.delete(first)
    assert bound(sandbox, second) == ["a"]


def test_pods_are_taken_by_priority(plane, sandbox, installation):
    sandbox.scheduler = sandbox.name
    plane.create(manifest("scheduling.k8s.io/v1", "PriorityClass", sandbox.name, value=10), *sandbox.node("a", cpu="1"))
    plane.create(*(sandbox.pod(f"early-{index}") for index in range(3)))
    urgent = wait_until(
        lambda: plane.create(sandbox.pod("urgent", priorityClassName=sandbox.name)), ignoring=KubernetesError
    )
    installation.wait_for(urgent, *sandbox.node("a"))
    with command(plane, "schedule", installation.worker.address, f"--scheduler-name={sandbox.name}"):
        assert bound(sandbox, urgent) == ["a"]


def test_a_gang_waits_for_its_members_and_for_room_for_all_in_one_domain(plane, sandbox):
    plane.create(*sandbox.node("a", cpu="2", labels={"rack": "1"}), *sandbox.node("b", cpu="2", labels={"rack": "2"}))
    pods = [sandbox.member(f"m{index}", 3, topology="rack") for index in range(3)]
    plane.create(*pods[:2])
    assert "too few members: it needs 3" in wait_until(lambda: sandbox.refusal_of(pods[0]))
    plane.create(pods[2])
    time.sleep(1)
    assert list(map(sandbox.node_of, pods)) == ["", "", ""]
    plane.create(*sandbox.node("c", cpu="1", labels={"rack": "2"}))
    assert sorted(bound(sandbox, *pods)) == ["b", "b", "c"]


@pytest.mark.slow
def test_a_half_bound_gang_is_completed_in_its_domain(plane, sandbox, installation):
    nodes = [
        *sandbox.node("tight", cpu="2", labels={"rack": "1"}),
        *sandbox.node("begun", cpu="8", labels={"rack": "2"}),
    ]
    plane.create(*nodes)
    installation.wait_for(*nodes)
    plane.create(sandbox.member("m0", 3, topology="rack", nodeName=f"{sandbox.name}-begun"))
    plane.create(*(rest := [sandbox.member(f"m{index}", 3, topology="rack") for index in (1, 2)]))
    assert bound(sandbox, *rest) == ["begun", "begun"]


def test_a_malformed_gang_size_is_explained_on_the_pod(plane, sandbox):
    plane.create(pod := sandbox.member("m", "many"))
    assert "moorage/gang-size: 'many' is not a number of pods" in wait_until(lambda: sandbox.refusal_of(pod))


@pytest.mark.parametrize(("cpu", "want"), [("8", "a"), ("500m", "b")], ids=["still fits", "no longer fits"])
def test_a_half_written_claim_is_used_or_freed(plane, sandbox, installation, cpu, want):
    node = plane.create(*sandbox.node("a", 1, cpu=cpu), *sandbox.node("b", 1, cpu="64"), claim := sandbox.claim("c"))
    pod = plane.create(sandbox.pod("p", claims=["c"], **GATED))
    half_write(plane, claim, pod, node)
    installation.wait_until(lambda: devices_of(installation.stored(claim) or {}))
    plane.patch(pod, UNGATE)
    assert bound(sandbox, pod) == [want]
    assert devices_of(plane.get(claim)) == [(f"{sandbox.name}-{want}", "gpu-0")]


@pytest.mark.slow
def test_binding_conditions_are_awaited_and_a_failure_is_undone(plane, sandbox):
    fields = {"bindsToNode": True, "bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]}
    plane.create(*sandbox.node("a", [a_device("gpu-0", fields=fields)]), claim := sandbox.claim("c"))
    plane.create(pod := sandbox.pod("p", claims=["c"]))

    def driver_reports(condition):
        wait_until(lambda: devices_of(found := plane.get(claim)) and "devices" not in found["status"])
        assert not sandbox.node_of(pod)
        report = {"type": condition, "status": "True", "reason": "Seen", "message": ""}
        report["lastTransitionTime"] = "2026-01-01T00:00:00Z"
        device = {"driver": DRIVER, "pool": f"{sandbox.name}-a", "device": "gpu-0", "conditions": [report]}
        return plane.patch(claim, {"status": {"devices": [device]}}, "/status")["metadata"]["annotations"]

    # Only an allocation that was taken back and written anew has no report on it.
    assert driver_reports("Broken") != driver_reports("Attached")
    assert bound(sandbox, pod) == ["a"]
    assert "allocationTimestamp" in plane.get(claim)["status"]["allocation"]


@pytest.mark.slow
def test_a_wait_is_explained_and_a_device_that_has_failed_is_avoided(plane, sandbox):
    fields = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]}
    plane.create(*sandbox.node("a", [a_device("gpu-0", fields=fields), a_device("gpu-1")]), claim := sandbox.claim("c"))
    plane.create(pod := sandbox.pod("p", claims=["c"]))
    waiting = f"Waiting: placed on {sandbox.name}-a, and waiting for devices to be ready"
    wait_until(lambda: sandbox.refusal_of(pod) == waiting)
    broken = {"type": "Broken", "status": "True", "reason": "Seen", "message": ""}
    broken["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    device = {"driver": DRIVER, "pool": f"{sandbox.name}-a", "device": "gpu-0", "conditions": [broken]}
    plane.patch(claim, {"status": {"devices": [device]}}, "/status")
    assert bound(sandbox, pod) == ["a"]
    assert devices_of(plane.get(claim)) == [(f"{sandbox.name}-a", "gpu-1")]


@pytest.mark.slow
def test_a_gang_in_another_scheduler_s_words_is_not_split(plane, sandbox):
    labels, annotations = {"kueue.x-k8s.io/pod-group-name": "g"}, {"kueue.x-k8s.io/pod-group-total-count": "3"}
    pods = [sandbox.pod(f"m{index}", labels=labels, annotations=annotations) for index in range(3)]
    plane.create(*sandbox.node("a", cpu="2"), *pods)
    wait_until(lambda: all(map(sandbox.refusal_of, pods)))
    assert list(map(sandbox.node_of, pods)) == ["", "", ""]
    plane.create(*sandbox.node("b", cpu="1"))
    assert sorted(bound(sandbox, *pods)) == ["a", "a", "b"]


@pytest.mark.slow
def test_room_is_kept_for_members_that_are_created_only_after_the_first_is_bound(plane, sandbox):
    groups = [{"name": name, "minMember": count, "minResource": {"cpu": 1}} for name, count in (("d", 1), ("e", 2))]
    for group in groups:
        group["nodeSelector"] = {"sandbox": sandbox.name}

    def member(name, group):
        annotations = {"yunikorn.apache.org/task-group-name": group}
        annotations["yunikorn.apache.org/task-groups"] = json.dumps(groups)
        return sandbox.pod(name, labels={"yunikorn.apache.org/app-id": "app"}, annotations=annotations, memory="0")

    plane.create(*sandbox.node("a", cpu="3"), driver := member("driver", "d"))
    assert bound(sandbox, driver) == ["a"]
    plane.create(other := sandbox.pod("other"))
    assert "too little cpu" in wait_until(lambda: sandbox.refusal_of(other))
    plane.create(*(executors := [member(f"executor-{index}", "e") for index in range(2)]))
    assert bound(sandbox, *executors) == ["a", "a"]


@pytest.mark.slow
def test_the_replicas_of_a_replica_set_do_not_all_take_the_emptiest_node(plane, sandbox, installation):
    nodes = [each for name in "abc" for each in sandbox.node(name, cpu="64")]
    fillers = [sandbox.pod(f"filler-{name}", cpu="16", nodeName=f"{sandbox.name}-{name}") for name in "bc"]
    plane.create(*nodes, *fillers)
    installation.wait_for(*nodes, *fillers)
    replicas = [sandbox.pod(f"web-{index}", labels={"app": "web"}) for index in range(6)]
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": True}
    for pod in replicas:
        pod["metadata"]["ownerReferences"] = [owner]
    plane.create(*replicas)
    assert set(bound(sandbox, *replicas)) == {"a", "b", "c"}


def test_a_pod_that_is_deleted_midway_leaves_no_hold(plane, sandbox, installation):
    fields = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]}
    plane.create(*sandbox.node("a", [a_device("gpu-0", fields=fields)]), claim := sandbox.claim("c"))
    plane.create(pod := sandbox.pod("p", claims=["c"]))
    wait_until(lambda: devices_of(plane.get(claim)))
    plane.delete(pod)
    wait_until(lambda: not devices_of(plane.get(claim)))
    wait_until(lambda: not any(installation.client.list_reservations(node=f"{sandbox.name}-a")))


def test_extended_resources_get_a_claim_and_the_pod_names_it(plane, sandbox):
    resource = f"example.com/{sandbox.name}"
    plane.create(*sandbox.node("a", 4), a_class(sandbox.name, extendedResourceName=resource))
    setup = {"name": "setup", "image": "app", "resources": {"limits": {resource: "2"}}}
    plane.create(pod := sandbox.pod("p", resources={resource: "2"}, initContainers=[setup]))
    assert bound(sandbox, pod) == ["a"]
    (claim,), status = sandbox.claims(), plane.get(pod)["status"]["extendedResourceClaimStatus"]
    assert (status["resourceClaimName"], len(devices_of(claim))) == (claim["metadata"]["name"], 2)
    assert [
        (each["containerName"], each["resourceName"], each["requestName"]) for each in status["requestMappings"]
    ] == [
        ("setup", resource, "container-1-request-0"),
        ("main", resource, "container-1-request-0"),
    ]


def test_volumes_are_bound_or_provisioned_before_the_pod_is(plane, sandbox, installation):
    def volume(name, **spec):
        term = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [f"{sandbox.name}-b"]}]}
        spec |= {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/data"}}
        spec |= {
            "storageClassName": f"{sandbox.name}-{name}",
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        }
        return manifest("v1", "PersistentVolume", f"{sandbox.name}-{name}", spec=spec)

    claims = {}
    for name, provisioner in (("static", "kubernetes.io/no-provisioner"), ("dynamic", "disks.example.com")):
        settings = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}
        plane.create(manifest("storage.k8s.io/v1", "StorageClass", f"{sandbox.name}-{name}", **settings))
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        spec["storageClassName"] = f"{sandbox.name}-{name}"
        claims[name] = plane.create(manifest("v1", "PersistentVolumeClaim", name, sandbox.name, spec=spec))
    plane.create(volume("static"), *sandbox.node("a", cpu="64"), *sandbox.node("b"))
    plane.create(
        pod := sandbox.pod(
            "p", volumes=[{"name": each, "persistentVolumeClaim": {"claimName": each}} for each in claims]
        )
    )

    def selected():
        return plane.get(claims["dynamic"])["metadata"].get("annotations", {}).get("volume.kubernetes.io/selected-node")

    assert wait_until(selected) == f"{sandbox.name}-b"
    assert not sandbox.node_of(pod)
    plane.create(
        volume("dynamic", claimRef={key: claims["dynamic"]["metadata"][key] for key in ("namespace", "name", "uid")})
    )
    assert bound(sandbox, pod) == ["b"]
    assert [plane.get(each)["spec"]["volumeName"] for each in claims.values()] == [
        f"{sandbox.name}-{each}" for each in claims
    ]


def test_the_group_annotation_arrives_with_the_binding(plane, sandbox):
    name, card, wanted = "KubeDevice/DeviceInfo", "resource/group/gpu/dev0/cards", "resource/group/gpu/0/cards"
    plane.create(*sandbox.node("a", annotations={name: json.dumps({"capacity": {card: 1}, "allocatable": {card: 1}})}))
    asked = {"runningcontainer": {"main": {"requests": {wanted: 1}}}}
    plane.create(pod := sandbox.pod("p", annotations={name: json.dumps(asked)}))
    assert bound(sandbox, pod) == ["a"]
    written = json.loads(plane.get(pod)["metadata"]["annotations"][name])
    assert written["runningcontainer"]["main"]["allocatefrom"] == {wanted: card}


@pytest.mark.slow
def test_a_pod_whose_place_another_scheduler_takes_is_undone_and_placed_elsewhere(plane, sandbox):
    fields = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]}
    plane.create(*sandbox.node("a", [a_device("gpu-0", fields=fields)], cpu="1"), claim := sandbox.claim("c"))
    plane.create(pod := sandbox.pod("p", claims=["c"]))
    wait_until(lambda: devices_of(plane.get(claim)))
    plane.create(sandbox.pod("competitor", nodeName=f"{sandbox.name}-a"), *sandbox.node("b", 1))
    assert bound(sandbox, pod) == ["b"]
    assert devices_of(plane.get(claim)) == [(f"{sandbox.name}-b", "gpu-0")]


@pytest.mark.parametrize("competitor", ["holds the pod", "has bound the pod", "reserves just after the checks"])
def test_a_claim_is_not_freed_under_a_copy_that_is_binding_its_pod(plane, sandbox, competitor):
    node = plane.create(*sandbox.node("a", 1), claim := sandbox.claim("c"))
    placed = {"nodeName": node["metadata"]["name"]} if competitor == "has bound the pod" else {}
    pod = plane.create(sandbox.pod("p", claims=["c"], schedulerName="nobody", **placed))
    half_write(plane, claim, pod, node)
    looks = []

    async def held_by_another():
        looks.append(competitor == "holds the pod" or bool(looks))
        if competitor == "reserves just after the checks":
            plane.patch(claim, {"metadata": {"annotations": {RESERVATION_ANNOTATION: "theirs"}}})
        return looks[-1]

    assert not with_kubernetes(plane.kubeconfig, lambda kube: release(kube, STABLE_CLAIM_API, pod, held_by_another))
    assert devices_of(plane.get(claim))
