from collections import Counter
from contextlib import ExitStack

import pytest

from tests.clients.kubernetes.helpers import ONE_PLANE, command, devices_of
from tests.support.objects import a_request

pytestmark = ONE_PLANE

NODES, GPUS, PODS, GANG = 63, 8, 500, 4


@pytest.mark.timeout(600)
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
        victim, survivor = (stack.enter_context(command(plane, "schedule", *flags)) for _ in range(2))
        victim.wait_until(lambda: victim.output().count(" bound ") >= 60, "the first copy to be at work")
        victim.kill()
        assert pods(fieldSelector="spec.nodeName=", limit=1)
        survivor.wait_until(
            lambda: (
                (victim.output() + survivor.output()).count(" bound ") > PODS - 20
                and not pods(fieldSelector="spec.nodeName=", limit=1)
            ),
            "every pod to be bound",
            seconds=400,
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
