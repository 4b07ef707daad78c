from collections import Counter
from contextlib import ExitStack

import pytest

from tests.clients.kubernetes.helpers import ONE_PLANE, bound, command, devices_of
from tests.support.objects import DRIVER, a_device, a_request
from tests.support.servers import wait_until

pytestmark = ONE_PLANE

NODES, GPUS, PODS, GANG = 63, 8, 500, 4


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_two_copies_bind_500_pods_and_share_no_device_though_one_is_killed(plane, sandbox, installation):
    """The gang's members take two devices each, which makes the demand exactly the supply."""
    sandbox.scheduler = sandbox.name
    nodes = [sandbox.node(index, GPUS, cpu="64", labels={"rack": str(index % 8)}) for index in range(NODES)]
    plane.create(*(each for pair in nodes for each in pair), sandbox.template("one"))
    plane.create(sandbox.template("two", a_request(count=2)))
    plane.create(*(sandbox.member(f"member-{index}", GANG, topology="rack", template="two") for index in range(GANG)))
    plane.create(*(sandbox.pod(f"pod-{index}", template="one") for index in range(PODS - GANG)))

    def pods(**query):
        return plane.admin.get(f"/api/v1/namespaces/{sandbox.name}/pods", **query)["items"]

    with ExitStack() as stack:
        flags = (installation.worker.address, f"--scheduler-name={sandbox.name}")
        copies = [stack.enter_context(command(plane, "schedule", *flags)) for _ in range(2)]
        # The copy that starts sooner may reserve nearly every pod.
        copies[0].wait_until(
            lambda: max(each.output().count(" bound ") for each in copies) >= 60, "a copy to be at work"
        )
        survivor, victim = sorted(copies, key=lambda each: each.output().count(" bound "))
        victim.kill()
        assert pods(fieldSelector="spec.nodeName=", limit=1)
        # The count only spares the API server. It is loose, since the killed copy's last bindings were never logged.
        survivor.wait_until(
            lambda: (
                (victim.output() + survivor.output()).count(" bound ") > PODS - 100
                and not pods(fieldSelector="spec.nodeName=", limit=1)
            ),
            "every pod to be bound",
            seconds=150,
        )
        output = victim.output() + survivor.output()
    assert "is invalid" not in output
    assert "Traceback" not in output

    node_of = {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in pods()}
    claims = sandbox.claims()
    assert len(node_of) == len(claims) == PODS
    used = Counter(device for claim in claims for device in devices_of(claim))
    assert (len(used), max(used.values())) == (NODES * GPUS, 1)
    for claim in claims:
        (consumer,) = claim["status"]["reservedFor"]
        assert consumer["name"] == claim["metadata"]["ownerReferences"][0]["name"]
        assert {pool for pool, _ in devices_of(claim)} == {node_of[consumer["name"]]}
    assert len({int(node_of[f"member-{index}"].rpartition("-")[2]) % 8 for index in range(GANG)}) == 1


@pytest.mark.slow
def test_a_killed_copy_s_reservation_is_taken_over_with_its_devices_and_never_freed(plane, sandbox, installation):
    sandbox.scheduler, node = sandbox.name, f"{sandbox.name}-a"
    fields = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]}
    devices = [a_device(f"gpu-{index}", fields=fields) for index in range(2)]
    plane.create(*sandbox.node("a", devices, cpu="1"), claim := sandbox.claim("c"))
    plane.create(pod := sandbox.pod("p", claims=["c"]))
    flags = (installation.worker.address, f"--scheduler-name={sandbox.name}")
    with command(plane, "schedule", *flags) as first:
        written = wait_until(lambda: devices_of(plane.get(claim)))
        with command(plane, "schedule", *flags) as second:
            second.wait_until(lambda: "scheduling the pods" in second.output())
            first.kill()

            def taken_over():
                assert not installation.client.allocate(sandbox.pod("competitor")).decisions[0].node
                return "took over" in second.output()

            wait_until(taken_over)
            attached = {"type": "Attached", "status": "True", "reason": "Seen", "message": ""}
            attached["lastTransitionTime"] = "2026-01-01T00:00:00Z"
            device = {"driver": DRIVER, "pool": node, "device": written[0][1], "conditions": [attached]}
            plane.patch(claim, {"status": {"devices": [device]}}, "/status")
            assert bound(sandbox, pod) == ["a"]
    assert devices_of(plane.get(claim)) == written
