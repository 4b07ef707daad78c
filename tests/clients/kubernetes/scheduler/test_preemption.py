"""`moorage schedule --preempt`. Nothing ends a deleted pod here, so the tests stand in for the kubelet."""

import time
import urllib.request

import pytest

from moorage_kube.binding.steps import STARTING_GANG_ANNOTATION
from tests.clients.kubernetes.helpers import ONE_PLANE, Sandbox, bound, command, devices_of
from tests.support.api_proxy import FORBID, ApiProxy
from tests.support.servers import HOST, free_port, wait_until

pytestmark = [ONE_PLANE, pytest.mark.slow]

NAME = "preempting"


@pytest.fixture(scope="module")
def proxy(plane, tmp_path_factory):
    with ApiProxy(plane.kubeconfig, tmp_path_factory.mktemp("proxy")) as running:
        yield running


@pytest.fixture(scope="module")
def scheduler(plane, installation, proxy):
    address = f"{HOST}:{free_port()}"
    flags = (f"--scheduler-name={NAME}", "--preempt", "--gang-start-timeout=4s", f"--metrics-listen={address}")
    with command(plane, "schedule", installation.worker.address, *flags, kubeconfig=proxy.kubeconfig) as process:
        process.metrics_address = address
        yield process
        assert process.stop() == 0
        assert "Traceback" not in process.output()


@pytest.fixture
def sandbox(plane, scheduler):
    sandbox = Sandbox(plane)
    sandbox.scheduler = NAME
    yield sandbox
    print(scheduler.output()[-3000:])


def terminating(plane, pods):
    return [found for pod in pods if "deletionTimestamp" in (found := plane.get(pod))["metadata"]]


def test_a_victim_is_marked_and_deleted_and_its_device_is_kept_for_the_preemptor(plane, sandbox, scheduler):
    plane.create(*sandbox.node("a", 2), sandbox.template("one"))
    plane.create(*(low := [sandbox.pod(f"low-{index}", template="one") for index in range(2)]))
    bound(sandbox, *low)
    plane.create(urgent := sandbox.pod("urgent", template="one", priorityClassName=sandbox.priority_class(10)))
    (victim,) = wait_until(lambda: terminating(plane, low))
    assert plane.get(urgent)["status"]["nominatedNodeName"] == f"{sandbox.name}-a"
    marks = [each for each in victim["status"]["conditions"] if each["type"] == "DisruptionTarget"]
    assert [(each["status"], each["reason"]) for each in marks] == [("True", "PreemptionByScheduler")]
    plane.create(replacement := sandbox.pod("replacement", template="one"))
    wait_until(lambda: "waiting for preempted pods to end" in sandbox.refusal_of(urgent))
    assert sum(len(devices_of(claim)) for claim in sandbox.claims()) == 2
    plane.delete(victim)
    assert bound(sandbox, urgent) == ["a"]
    assert sorted(device for claim in sandbox.claims() for _, device in devices_of(claim)) == ["gpu-0", "gpu-1"]
    assert (sandbox.node_of(replacement), len(sandbox.events("Preempted"))) == ("", 1)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(f"http://{scheduler.metrics_address}/readyz").read() == b"ok\n"
    metrics = direct.open(f"http://{scheduler.metrics_address}/metrics").read().decode()
    assert 'moorage_scheduler_evictions_total{cause="preemption"} 1.0' in metrics


def test_a_gang_evicts_only_once_all_of_it_will_fit(plane, sandbox):
    plane.create(*sandbox.node("a", cpu="2"), *(low := [sandbox.pod(f"low-{index}") for index in range(2)]))
    bound(sandbox, *low)
    priority = sandbox.priority_class(10)
    plane.create(*(gang := [sandbox.member(f"m{index}", 3, priorityClassName=priority) for index in range(3)]))
    wait_until(lambda: all(map(sandbox.refusal_of, gang)))
    assert terminating(plane, low) == []
    plane.create(*sandbox.node("b", cpu="1"))
    wait_until(lambda: len(terminating(plane, low)) == 2)
    plane.delete(low[0])
    time.sleep(1)
    assert list(map(sandbox.node_of, gang)) == ["", "", ""]
    plane.delete(low[1])
    assert sorted(bound(sandbox, *gang)) == ["a", "a", "b"]


def test_nothing_is_evicted_for_a_pod_that_never_preempts_and_freed_room_goes_to_it(plane, sandbox):
    plane.create(*sandbox.node("a", cpu="1"), low := sandbox.pod("low"))
    bound(sandbox, low)
    plane.create(older := sandbox.pod("older"))
    priority = sandbox.priority_class(10, preemptionPolicy="Never")
    plane.create(patient := sandbox.pod("patient", priorityClassName=priority))
    wait_until(lambda: sandbox.refusal_of(patient))
    assert terminating(plane, [low]) == []
    plane.delete(low)
    plane.create(*(newer := [sandbox.pod(f"newer-{index}") for index in range(10)]))
    assert bound(sandbox, patient) == ["a"]
    assert not any(map(sandbox.node_of, [older, *newer]))


def test_without_the_flag_nothing_is_evicted(plane, sandbox, installation):
    sandbox.scheduler = sandbox.name
    plane.create(*sandbox.node("a", cpu="1"), low := sandbox.pod("low", nodeName=f"{sandbox.name}-a"))
    installation.wait_for(low)
    plane.create(urgent := sandbox.pod("urgent", priorityClassName=sandbox.priority_class(10)))
    with command(plane, "schedule", installation.worker.address, f"--scheduler-name={sandbox.name}"):
        assert wait_until(lambda: sandbox.refusal_of(urgent)).startswith("Unschedulable")
    assert terminating(plane, [low]) == []


def test_a_gang_that_stays_half_bound_is_evicted_and_one_that_has_lost_a_member_is_not(plane, sandbox, proxy):
    other = Sandbox(plane)
    other.scheduler = NAME
    plane.create(*other.node("a", cpu="2"), *(started := [other.member(f"m{index}", 2) for index in range(2)]))
    bound(other, *started)
    wait_until(lambda: STARTING_GANG_ANNOTATION not in plane.get(started[0])["metadata"]["annotations"])
    plane.delete(started[1])

    proxy.fault = lambda _, path: FORBID if path.endswith(f"{sandbox.name}/pods/m1/binding") else None
    plane.create(*sandbox.node("a", cpu="2"), *(half := [sandbox.member(f"m{index}", 2) for index in range(2)]))
    bound(sandbox, half[0])
    plane.create(sandbox.pod("intruder", nodeName=f"{sandbox.name}-a"))
    wait_until(lambda: terminating(plane, half[:1]))
    assert terminating(plane, started[:1]) == []
