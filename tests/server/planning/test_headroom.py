import pytest

from moorage import InvalidArgument
from moorage.v1.headroom_pb2 import COUNT_BOUND_ERROR, COUNT_BOUND_EXACT, COUNT_BOUND_LIMIT, StrandedCause
from tests.support.objects import (
    HOSTNAME,
    a_claim,
    a_device,
    a_node,
    a_pod,
    a_request,
    a_slice,
    a_template,
    allocated,
    gpus,
)
from tests.support.plans import DEVICE_SETUP, SHARED, from_template, running, used_by
from tests.support.topology import having, pod, term

NVIDIA = "nvidia.com/gpu"
TAINT = {"key": "repair", "effect": "NoSchedule"}
FOUR = a_slice("n1", gpus(4))


def causes(room):
    return {StrandedCause.Name(each.cause).removeprefix("STRANDED_CAUSE_"): each.amount for each in room.causes}


def wanting(template, cpu="1", memory="1Gi", **more):
    return a_pod("new", cpu, memory, **from_template(template), **more)


def partitions():
    def part(name, size):
        draws = {"consumesCounters": [{"counterSet": "gpu", "counters": {"memory": {"value": str(size)}}}]}
        return a_device(name, fields=draws, size=size)

    counters = [{"name": "gpu", "counters": {"memory": {"value": "4"}}}]
    sets = a_slice("n1", [], name="counters", slices=2, sharedCounters=counters)
    del sets["spec"]["devices"]
    whole = a_template("whole", a_request("gpu", 1, 'device.attributes["gpu.example.com"].size == 4'))
    held = a_claim("held", status=allocated("n1", "quarter"))
    return [sets, a_slice("n1", [part("whole", 4), part("quarter", 1)], slices=2), whole, held]


STRANDED = {
    "nothing": ([a_node("n1"), FOUR], wanting("one"), 4, {}),
    "no CPU": ([a_node("n1"), FOUR], wanting("one", "3"), 2, {"CPU": 2}),
    "no memory": ([a_node("n1"), FOUR], wanting("one", memory="30Gi"), 1, {"MEMORY": 3}),
    "the pod limit": ([a_node("n1", resources={"pods": "3"}), FOUR], wanting("one"), 3, {"OTHER_RESOURCE": 1}),
    "a port": ([a_node("n1"), FOUR], wanting("one", ports=[80]), 1, {"CONSTRAINT": 3}),
    "a selector": ([a_node("n1"), FOUR], wanting("one", nodeSelector={"a": "b"}), 0, {"CONSTRAINT": 4}),
    "another model, though it is broken into": (
        [a_node("n1"), *partitions(), a_template("other", a_request("gpu", 2, "false"))],
        wanting("other"),
        0,
        {"CONSTRAINT": 0.75},
    ),
    "a cordon": ([a_node("n1", unschedulable=True), FOUR], wanting("one"), 0, {}),
    "a node's taint": ([a_node("n1", taints=[TAINT]), FOUR], wanting("one"), 0, {"TAINT": 4}),
    "a device's taint": (
        [a_node("n1"), a_slice("n1", [*gpus(1), a_device("bad", fields={"taints": [TAINT]})])],
        wanting("one"),
        1,
        {"TAINT": 1},
    ),
    "an odd one out": ([a_node("n1"), a_slice("n1", gpus(3))], wanting("two"), 1, {"TOO_FEW": 1}),
    "a share's remainder": (
        [a_node("n1"), a_slice("n1", [a_device("gpu", {"memory": "80Gi"}, SHARED)])],
        wanting("share"),
        2,
        {"SHARE_REMAINDER": 0.25},
    ),
    "a broken partition": ([a_node("n1"), *partitions()], wanting("whole"), 0, {"BROKEN_PARTITION": 0.75}),
    "an incomplete pool": ([a_node("n1"), a_slice("n1", gpus(4), slices=2)], wanting("one"), 0, {"POOL_PROBLEM": 4}),
    "devices that all nodes reach": (
        [a_node("n1"), a_node("n2"), a_slice(None, gpus(3))],
        wanting("two"),
        1,
        {"TOO_FEW": 1},
    ),
    "an extended resource": (
        [a_node("n1", resources={NVIDIA: "8"})],
        a_pod("new", resources={NVIDIA: "3"}),
        2,
        {"TOO_FEW": 2},
    ),
    "a pod without GPUs": ([a_node("n1"), FOUR], a_pod("new", "4"), 2, {"CPU": 4}),
}


@pytest.mark.parametrize(("objects", "demand", "count", "want"), STRANDED.values(), ids=STRANDED.keys())
def test_what_strands_gpus(cluster, objects, demand, count, want):
    found = cluster(*DEVICE_SETUP, *objects).headroom(demand)
    assert (found.pods[0].count, found.pods[0].bound, causes(found.gpus[0])) == (count, COUNT_BOUND_EXACT, want)


def test_nodes_with_like_devices_still_have_counts_and_limits_of_their_own(cluster):
    nodes = [each for cpu in "129" for each in (a_node(f"n{cpu}", cpu), a_slice(f"n{cpu}", gpus(3)))]
    found = cluster(*DEVICE_SETUP, *nodes).headroom(wanting("one"))
    assert [(each.node, each.count, each.limit.subject, each.gpus[0].stranded) for each in found.nodes] == [
        ("n1", 1, "cpu", 2),
        ("n2", 2, "cpu", 1),
        ("n9", 3, "", 0),
    ]


@pytest.mark.parametrize(
    ("demand", "count"),
    [(a_pod("new"), 24), (pod("new", labels={"a": "b"}, apart=[term(having(a="b"), HOSTNAME)]), 3)],
    ids=["by kind", "one by one"],
)
def test_counting_stops_at_the_limit_and_says_so(cluster, demand, count):
    api = cluster(*(a_node(f"n{index}") for index in range(3)))
    answers = [api.headroom(demand, limit=limit).pods[0] for limit in (count - 1, count)]
    assert [(each.count, each.bound) for each in answers] == [
        (count - 1, COUNT_BOUND_LIMIT),
        (count, COUNT_BOUND_EXACT),
    ]


def test_a_pod_that_can_go_nowhere_or_cannot_be_evaluated_says_why(cluster):
    api = cluster(*DEVICE_SETUP, a_node("n1"), FOUR, a_template("odd", a_request("gpu", 1, 'device.attributes["a"].b')))
    assert "default/absent does not exist" in api.headroom(wanting("absent")).pods[0].message
    assert api.headroom(wanting("odd")).pods[0].bound == COUNT_BOUND_ERROR


def test_the_mix_strands_only_what_no_shape_can_use(cluster):
    claim = a_claim("own", status=used_by(allocated("n1", "gpu-0"), "small"))
    waiting = [a_pod(f"big-{index}", "9", **from_template("two")) for index in range(2)]
    api = cluster(*DEVICE_SETUP, a_node("n1"), FOUR, running("small", "n1", "3", claims=["own"]), claim, *waiting)
    found = api.headroom()
    assert [(each.pod.name, each.pending, each.running, each.count, each.stranded_gpus) for each in found.pods] == [
        ("big-0", 2, 0, 0, 3),
        ("small", 0, 1, 1, 2),
    ]
    assert (found.gpus[0].total, found.gpus[0].free, causes(found.gpus[0])) == (4, 3, {"CPU": 2})


def test_bad_requests_are_refused(cluster):
    api = cluster(a_node("n1"))
    with pytest.raises(InvalidArgument, match="several shapes"):
        api.headroom([a_pod("a"), a_pod("b", "2")])
    with pytest.raises(InvalidArgument, match="at most 1000000"):
        api.headroom(a_pod("a"), limit=1_000_001)
