import random

import pytest

from moorage_server.manifests import read_object
from moorage_server.plugins.pod_topology.conflict_keys import read_by_pod, written_by_pod
from moorage_server.state.conflict_keys import NODES_CHANGED
from tests.support.topology import (
    TopologyCluster,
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


def writes(document, *, arriving):
    return set(written_by_pod(read_object(document), arriving=arriving))


def reads(document):
    return set(read_by_pod(read_object(document)))


def random_change(rng, cluster):
    """Changes the cluster, and returns the conflict keys that such a commit would write."""
    pods, nodes = cluster.manifests["Pod"], cluster.manifests["Node"]
    if rng.random() < 0.2:
        name = rng.choice(NODES)
        if name in nodes:
            cluster.delete("Node", name)
            return {NODES_CHANGED}
        cluster.put(random_node(rng, name))

        waiting = [each for each in pods.values() if each["spec"]["nodeName"] == name]
        return {NODES_CHANGED}.union(*(writes(each, arriving=True) for each in waiting))
    if rng.random() < len(pods) / 8:
        key = rng.choice(list(pods))
        written = writes(pods[key], arriving=False)
        cluster.delete("Pod", key)
        return written
    new = random_pod(rng, f"p{rng.getrandbits(32)}", rng.choice(NODES), rules=0.2)
    cluster.put(new)
    return writes(new, arriving=True)


@pytest.mark.parametrize("seed", range(10))
def test_a_change_that_takes_nodes_from_a_pod_writes_a_key_that_it_reads(seed):
    rng = random.Random(seed)
    cluster = TopologyCluster(*(random_node(rng, name) for name in NODES), random_namespace(rng), random_namespace(rng))
    waiting = [random_pod(rng, "new", rules=0.3) for _ in range(25)]
    read = [reads(each) for each in waiting]
    before = [Model(cluster.manifests).feasible(each) for each in waiting]
    losses = 0
    for _ in range(60):
        written = random_change(rng, cluster)
        model = Model(cluster.manifests)
        after = [model.feasible(each) for each in waiting]
        for index, each in enumerate(waiting):
            # If the chosen node itself is deleted, that node's own conflict key detects it.
            if (before[index] & model.nodes.keys()) - after[index]:
                losses += 1
                assert written & read[index], each
        before = after
    assert losses > 10


def strict(labels, **spec):
    selector = having(**labels)
    return pod(labels=labels, near=[term(selector)], apart=[term(selector)], spreads=[constraint(selector)], **spec)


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
    assert {arriving for arriving in (True, False) if writes(other, arriving=arriving) & reads(placing)} == want


def test_a_plain_pod_does_not_conflict_with_new_nodes():
    assert NODES_CHANGED not in reads(pod(labels=WEB))
