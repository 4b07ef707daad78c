"""The mirror and two schedulers behind an API server that refuses and drops requests, while all three are restarted."""

import random
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.clients.kubernetes.helpers import ONE_PLANE, Installation, command, devices_of
from tests.support.api_proxy import BUSY, DROP, DROP_ANSWER, ApiProxy

pytestmark = ONE_PLANE

NODES, GPUS, GANGS, SIZE, SINGLES = 12, 8, 16, 4, 60


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_no_device_is_given_twice_and_no_gang_stays_half_bound(plane, sandbox, tmp_path):
    """More is asked for than there is, so a member that lost its room would not get it back."""
    sandbox.scheduler, rng = sandbox.name, random.Random(1)
    plane.create(*(each for index in range(NODES) for each in sandbox.node(index, GPUS, cpu="64")))
    plane.create(sandbox.template("one"))
    jobs = [[sandbox.pod(f"single-{index}", template="one")] for index in range(SINGLES)]
    for gang in range(GANGS):
        markings = {"labels": {"moorage/gang": f"g{gang}"}, "annotations": {"moorage/gang-size": str(SIZE)}}
        jobs.append([sandbox.pod(f"g{gang}-{index}", template="one", **markings) for index in range(SIZE)])
    rng.shuffle(jobs)

    def fault(method, path):
        chance = 0.01 if method == "GET" else 0.25
        return rng.choice([BUSY, DROP, DROP_ANSWER]) if rng.random() < chance else None

    def bound_by_gang():
        pods = plane.admin.get(f"/api/v1/namespaces/{sandbox.name}/pods", fieldSelector="spec.nodeName!=")["items"]
        return Counter(pod["metadata"].get("labels", {}).get("moorage/gang") for pod in pods)

    with ExitStack() as stack:
        proxy = stack.enter_context(ApiProxy(plane.kubeconfig, tmp_path))
        own = stack.enter_context(Installation(plane, kubeconfig=proxy.kubeconfig))
        flags = (own.worker.address, f"--scheduler-name={sandbox.name}")
        copies = [stack.enter_context(command(plane, "schedule", *flags, kubeconfig=proxy.kubeconfig)) for _ in "ab"]
        for copy in copies:
            copy.wait_until(lambda copy=copy: "scheduling the pods" in copy.output())
        proxy.fault = fault
        for turn, process in enumerate([*copies, own.sync, copies[0]]):
            plane.create(*(pod for job in jobs[turn::4] for pod in job))
            time.sleep(rng.uniform(0.5, 1.5))
            process.restart()
            time.sleep(2)
        copies[1].wait_until(lambda: bound_by_gang().total() == NODES * GPUS, "every device to be used", seconds=300)
        output = "".join(each.output() for each in (*copies, own.sync))
    assert set(proxy.faults_made) == {BUSY, DROP, DROP_ANSWER}
    assert "Traceback" not in output
    assert {count for gang, count in bound_by_gang().items() if gang} == {SIZE}
    used = Counter(device for claim in sandbox.claims() for device in devices_of(claim))
    assert (len(used), max(used.values())) == (NODES * GPUS, 1)
