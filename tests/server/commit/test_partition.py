"""Workers that race come to prefer different nodes, or take turns if that does not help."""

from collections import Counter

import numpy as np

from moorage_server.commit.partition import Partition
from moorage_server.model.placement_policy import Policy
from moorage_store import LogEntry, Position
from tests.server.commit.helpers import Rivals, applying, nodes_of, read, reserving, write
from tests.support.objects import ZONE, a_node, a_pod

NODES = [a_node(f"n{index}") for index in range(200)]


def contending(store, *manifests):
    """Two workers that have raced, and the names of the nodes that are our own."""
    rivals = Rivals(store, *manifests)
    rivals.race(reserving(a_pod("first", "0", "0")), lambda _: reserving(a_pod("rival", "0", "0")))
    nodes = rivals.ours.queue.replica.state.nodes
    own = rivals.ours.queue._loop.follower.partition.own_nodes(nodes) & nodes.alive
    return rivals, sorted(nodes.at(row).name for row in own.nonzero()[0])


def test_workers_that_have_seen_each_other_divide_the_nodes_among_them(store):
    nodes = read(Rivals(store, *NODES).ours, lambda state: state.nodes)
    workers = [Partition() for _ in range(4)]
    entries = [LogEntry(Position(1, worker.new_identity()), {"Reservation/r": b""}) for worker in workers]
    for worker in workers:
        worker.observe(entries, raced=False)
        assert worker.own_nodes(nodes) is None
        worker.observe(entries, raced=True)
    shares = np.array([worker.own_nodes(nodes)[nodes.alive] for worker in workers])
    assert set(shares.sum(axis=0)) == {1}
    assert shares.sum(axis=1).min() > 15


def test_a_worker_prefers_its_own_nodes_but_uses_all_before_it_refuses(store):
    rivals, own = contending(store, *NODES)
    placed = list(nodes_of(write(rivals.ours, reserving(*(a_pod(f"p{n}", "8") for n in range(201))))).values())
    assert sorted(placed[: len(own)]) == own
    assert (len(set(placed[:-1]) - {""}), placed[-1]) == (200, "")


def test_a_worker_leaves_its_own_nodes_for_a_clearly_better_one(store):
    rivals, own = contending(store, *NODES)
    mine, other = own[0], min({f"n{index}" for index in range(200)} - set(own))
    write(
        rivals.theirs, applying(a_node(mine, labels={"a": "1", "b": "1"}), a_node(other, labels={"a": "1", "c": "1"}))
    )

    def choice(name, policy=Policy.SPREAD, **spec):
        reserved = write(rivals.ours, reserving(a_pod(name, "0", "0", **spec), nodes=(mine, other), policy=policy))
        return nodes_of(reserved)[name]

    terms = [
        {"weight": weight, "preference": {"matchExpressions": [{"key": key, "operator": "Exists"}]}}
        for key, weight in {"a": 100, "c": 1}.items()
    ]
    assert (
        choice("picky", affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}) == other
    )
    write(rivals.theirs, applying(a_pod("small", "100m", nodeName=mine)))
    assert choice("near-equal") == mine
    write(rivals.theirs, applying(a_pod("larger", "200m", nodeName=other)))
    assert choice("packed", Policy.PACK) == other
    write(rivals.theirs, applying(a_pod("large", "4", nodeName=mine)))
    assert choice("much-fuller") == other


def test_a_worker_takes_turns_once_its_pods_prove_to_depend_on_those_of_others(store):
    rivals, _ = contending(store, *(a_node(f"n{index}", labels={ZONE: f"z{index % 3}"}) for index in range(30)))
    rule = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    spec = {
        "labels": {"app": "a"},
        "topologySpreadConstraints": [rule | {"labelSelector": {"matchLabels": {"app": "a"}}}],
    }

    def others_may_commit(_):
        return store.take_priority("default", "other", 0)

    assert write(rivals.ours, others_may_commit)
    rivals.race(reserving(*(a_pod(f"p{n}", **spec) for n in range(11))), lambda _: reserving(a_pod("theirs", **spec)))
    zones = read(
        rivals.ours, lambda state: [int(hold.node[1:]) % 3 for hold in state.holds.by_id.values() if hold.pod.topology]
    )
    assert Counter(zones) == {0: 4, 1: 4, 2: 4}
    assert Counter(write(rivals.ours, others_may_commit) for _ in range(20)) == {False: 16, True: 4}
    assert others_may_commit(None)
