import random

import pytest

from moorage_server.manifests import read_object
from moorage_server.plugins.pod_topology.conflict_keys import NODE_SET, bumped_by_pod, read_by_pod
from tests.support.topology import (
    World,
    constraint,
    expression,
    having,
    pod,
    random_namespace,
    random_node,
    random_pod,
    term,
)
from tests.support.topology_model import Model

WEB, DB = {"app": "web"}, {"app": "db"}
NODES = [f"n{index}" for index in range(5)]


def bumps(document, *, arriving):
    return set(bumped_by_pod(read_object(document), arriving=arriving))


def reads(document):
    return set(read_by_pod(read_object(document)))


def random_change(rng, world):
    """Changes the world, and gives what a commit that did so would bump."""
    pods, nodes = world.manifests["Pod"], world.manifests["Node"]
    if rng.random() < 0.2:
        name = rng.choice(NODES)
        if name in nodes:
            world.delete("Node", name)
            return {NODE_SET}
        world.put(random_node(rng, name))
        # A real commit also bumps a guard that every placement reads, which would hide a missing NODE_SET.
        waiting = [each for each in pods.values() if each["spec"]["nodeName"] == name]
        return {NODE_SET}.union(*(bumps(each, arriving=True) for each in waiting))
    if rng.random() < len(pods) / 8:
        key = rng.choice(list(pods))
        bumped = bumps(pods[key], arriving=False)
        world.delete("Pod", key)
        return bumped
    new = random_pod(rng, f"p{rng.getrandbits(32)}", rng.choice(NODES), rules=0.2)
    world.put(new)
    return bumps(new, arriving=True)


@pytest.mark.parametrize("seed", range(10))
def test_a_change_that_takes_nodes_from_a_pod_bumps_a_guard_that_it_reads(seed):
    rng = random.Random(seed)
    world = World(*(random_node(rng, name) for name in NODES), random_namespace(rng), random_namespace(rng))
    waiting = [random_pod(rng, "new", rules=0.3) for _ in range(25)]
    read = [reads(each) for each in waiting]
    before = [Model(world.manifests).feasible(each) for each in waiting]
    losses = 0
    for _ in range(60):
        bumped = random_change(rng, world)
        model = Model(world.manifests)
        after = [model.feasible(each) for each in waiting]
        for index, each in enumerate(waiting):
            # The loss of the chosen node itself is for that node's own guard to catch.
            if (before[index] & model.nodes.keys()) - after[index]:
                losses += 1
                assert bumped & read[index], each
        before = after
    assert losses > 10


def strict(labels, **spec):
    peers = having(**labels)
    return pod(labels=labels, near=[term(peers)], apart=[term(peers)], spreads=[constraint(peers)], **spec)


CHART = {"app.kubernetes.io/component": "server", "app.kubernetes.io/name": "redis"}
MANY = [f"v{index}" for index in range(40)]
ARRIVES, LEAVES = {True}, {False}
CASES = {
    "plain pods of one app": (pod(labels=WEB), pod(labels=WEB), set()),
    "two apps with every rule": (strict(WEB), strict(DB), set()),
    "a plain pod beside another app's rules": (strict(WEB), pod(labels=DB), set()),
    "two releases of one chart": (
        strict({**CHART, "app.kubernetes.io/instance": "one"}),
        strict({**CHART, "app.kubernetes.io/instance": "two"}),
        set(),
    ),
    "preferences": (
        pod(labels=WEB, likes=[(-5, term({}))]),
        pod(labels=WEB, likes=[(5, term({}))], spreads=[constraint(having(**WEB), when="ScheduleAnyway")]),
        set(),
    ),
    "a selector of a key that the other pod lacks": (
        pod(labels=WEB),
        pod(apart=[term(expression("tier", "Exists"))]),
        set(),
    ),
    "a selector of all pods in another namespace": (pod(namespace="blue"), pod(apart=[term({})]), set()),
    "a selector of all pods everywhere": (pod(namespace="blue"), pod(apart=[term({}, namespaceSelector={})]), ARRIVES),
    "a selector with many values": (
        pod(labels={"app": "v39"}),
        pod(apart=[term(expression("app", "In", *MANY))]),
        ARRIVES,
    ),
    "a selector with many namespaces": (pod(namespace="v39"), pod(apart=[term({}, namespaces=MANY)]), ARRIVES),
    "anti-affinity": (pod(labels=WEB), pod(apart=[term(having(**WEB))]), ARRIVES),
    "the other pod's anti-affinity": (pod(apart=[term(having(**WEB))]), pod(labels=WEB), ARRIVES),
    "affinity to another app": (pod(labels=DB), pod(labels=WEB, near=[term(having(**DB))]), LEAVES),
    "affinity to its own app": (pod(labels=DB), pod(labels=DB, near=[term(having(**DB))]), ARRIVES | LEAVES),
    "spread": (pod(labels=WEB), pod(spreads=[constraint(having(**WEB))]), ARRIVES | LEAVES),
}


@pytest.mark.parametrize(("other", "placing", "want"), CASES.values(), ids=CASES.keys())
def test_when_another_pod_conflicts_with_a_placement(other, placing, want):
    assert {arriving for arriving in (True, False) if bumps(other, arriving=arriving) & reads(placing)} == want


def test_a_plain_pod_does_not_conflict_with_new_nodes():
    assert NODE_SET not in reads(pod(labels=WEB))
