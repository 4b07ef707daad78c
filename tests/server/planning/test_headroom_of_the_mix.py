"""What the pending pods can use together, and the shortcut for pods that take a single device."""

import random

import pytest

from moorage.v1.headroom_pb2 import COUNT_BOUND_EXACT, COUNT_BOUND_LIMIT
from moorage_server.planning.headroom import fill, pending_pods
from tests.support.objects import a_claim, a_device, a_node, a_pod, a_request, a_slice, a_template, allocated, gpus
from tests.support.plans import DEVICE_SETUP, SHARED, from_template, running
from tests.support.queues import pod_group

NVIDIA = "nvidia.com/gpu"
DRIVER = "gpu.example.com"


def wanting(name, count, **more):
    return a_pod(name, resources={NVIDIA: str(count)}, **more)


PENDING = {
    "nothing": ([], 0, {}),
    "each fits alone, and the higher priority wins": ([wanting("a", 3), wanting("b", 2, priority=1)], 1, {NVIDIA: 2}),
    "a small pod passes a large one": ([wanting("a", 5), wanting("b", 1)], 1, {NVIDIA: 1}),
    "part of a gang takes nothing": (pod_group("g", "1", "1", resources={NVIDIA: "3"}), 0, {}),
    "a whole gang": (pod_group("g", "1", "1", resources={NVIDIA: "2"}), 2, {NVIDIA: 4}),
    "shares": ([running(f"p{index}", None, **from_template("share")) for index in range(3)], 2, {DRIVER: 0.75}),
    "a claim that has its device": (
        [a_claim("old", status=allocated("n", "gpu-0")), a_pod("a", claims=["old"])],
        1,
        {},
    ),
}


@pytest.mark.parametrize(("objects", "pods", "taken"), PENDING.values(), ids=PENDING)
def test_what_the_pending_pods_take_together(cluster, objects, pods, taken):
    shared = a_slice("n", [a_device("gpu-0", {"memory": "80Gi"}, SHARED)])
    api = cluster(*DEVICE_SETUP, a_node("n", resources={NVIDIA: "4"}), shared, *objects)
    for found in (api.headroom().pending, api.headroom().pending):
        assert (found.pods, dict(found.taken), found.bound) == (pods, taken, COUNT_BOUND_EXACT)


def test_a_long_line_of_pods_is_cut_short_and_says_so(cluster, monkeypatch):
    monkeypatch.setattr(pending_pods, "MAX_PLACED", 2)
    found = cluster(a_node("n", resources={NVIDIA: "4"}), *(wanting(name, 1) for name in "abc")).headroom().pending
    assert (found.pods, found.bound) == (2, COUNT_BOUND_LIMIT)


def random_pools(rng, node):
    def device(name):
        fields = dict(rng.choice([{}, SHARED]))
        if rng.random() < 0.5:
            drawn = {counter: {"value": str(rng.randint(1, 3))} for counter in rng.sample("xy", rng.randint(1, 2))}
            fields["consumesCounters"] = [{"counterSet": rng.choice("ab"), "counters": drawn}]
        if rng.random() < 0.1:
            fields["taints"] = [{"key": "repair", "effect": "NoSchedule"}]
        return a_device(name, {"memory": rng.choice(["20Gi", "40Gi", "80Gi"])}, fields)

    sets = [{"name": name, "counters": {"x": {"value": "4"}, "y": {"value": "5"}}} for name in "ab"]
    counters = a_slice(node, [], name=f"{node}-counters", slices=2, sharedCounters=sets)
    del counters["spec"]["devices"]
    yield from (counters, a_slice(node, [device(f"gpu-{index}") for index in range(rng.randint(1, 6))], slices=2))
    if rng.random() < 0.4:
        yield a_slice(node, gpus(2), name=f"{node}-more", pool=f"{node}-more", slices=rng.randint(1, 2))


@pytest.mark.parametrize("seed", range(12))
def test_counting_single_devices_gives_what_allocating_them_does(cluster, monkeypatch, seed):
    rng, names = random.Random(seed), ["one", "share", "small"]
    small = a_template("small", a_request(capacity={"requests": {"memory": "7Gi"}}))
    nodes = [a_node(f"n{index}", cpu=str(rng.choice([2, 5, 64]))) for index in range(6)]
    api = cluster(*DEVICE_SETUP, small, *nodes, *(each for n in range(6) for each in random_pools(rng, f"n{n}")))
    api.reserve([a_pod(f"held-{index}", **from_template(rng.choice(names))) for index in range(6)])
    questions = [None, *(a_pod("new", **from_template(name)) for name in names)]
    counted = list(map(api.headroom, questions))
    monkeypatch.setattr(fill, "takes_single_devices", lambda devices: False)
    assert counted == list(map(api.headroom, questions))
    assert any(each.pods[0].count for each in counted)
