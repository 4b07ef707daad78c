"""Random histories of objects, pods and holds."""

import random

import pytest

from moorage_server.manifests import read_object
from moorage_server.model.reasons import Unschedulable
from moorage_server.plugins.volumes import supply
from moorage_server.state import keys
from moorage_server.state.records import Hold
from tests.support.objects import HOSTNAME, ZONE, a_node
from tests.support.volumes import (
    CSI_DRIVER,
    READ_WRITE_ONCE_POD,
    StorageCluster,
    a_capacity,
    a_csi_node,
    a_driver,
    a_storage_class,
    a_volume,
    a_volume_claim,
    an_attachment,
    ephemeral,
    node_affinity,
    using,
)

NODES, CLAIMS, VOLUMES = ([f"{letter}{n}" for n in range(count)] for letter, count in (("n", 5), ("c", 6), ("v", 10)))
CLASSES = ["local", "dynamic"]


def some_node(rng, name):
    return a_node(name, labels=rng.choice([{}, {ZONE: "a"}, {ZONE: "a"}, {ZONE: "b"}]))


def some_class(rng, name):
    provisioner = (
        CSI_DRIVER if name == "dynamic" else rng.choice(["kubernetes.io/no-provisioner", "kubernetes.io/aws-ebs"])
    )
    return a_storage_class(name, provisioner, default=rng.random() < 0.7, zones=rng.choice(["", "", "a"]))


def some_volume(rng, name):
    elsewhere = node_affinity(ZONE, "a")
    elsewhere["required"]["nodeSelectorTerms"][0]["matchExpressions"][0]["operator"] = "NotIn"
    zonal = {"nodeAffinity": node_affinity(ZONE, rng.choice("ab"))}
    in_tree = {"source": {"awsElasticBlockStore": {"volumeID": f"vol-{name}"}}, **zonal}
    place = rng.choice([{}, {"on": rng.choice(NODES)}, zonal, {"nodeAffinity": elsewhere}, in_tree])
    labels = rng.choice([None, {"speed": "fast"}, {ZONE: "a"}])
    claim = rng.choice(CLAIMS) if rng.random() < 0.15 else None
    return a_volume(name, rng.choice([5, 10, 20]), of=rng.choice(CLASSES), claim=claim, labels=labels, **place)


def some_claim(rng, name):
    fast = {"selector": {"matchLabels": {"speed": "fast"}}}
    more = rng.choice([{}, {}, {}, fast, {"volume": rng.choice(VOLUMES)}, {"selected_node": rng.choice(NODES)}])
    access = READ_WRITE_ONCE_POD if rng.random() < 0.2 else "ReadWriteOnce"
    return a_volume_claim(name, rng.choice([5, 10]), of=rng.choice([*CLASSES, None]), access=access, **more)


def some_pod(rng, name, on=None):
    disk = {"gcePersistentDisk": {"pdName": "disk", "readOnly": rng.random() < 0.5}}
    sources = [*CLAIMS, disk, ephemeral(size=5, of=rng.choice(CLASSES))]
    return using(*rng.sample(sources, rng.choice([1, 1, 2, 3])), name=name, on=on)


def some_object(rng):
    node, volume = rng.choice(NODES), rng.choice(VOLUMES)
    return rng.choice(
        [
            some_node(rng, node),
            some_class(rng, rng.choice(CLASSES)),
            some_volume(rng, volume),
            some_volume(rng, volume),
            some_claim(rng, rng.choice(CLAIMS)),
            some_pod(rng, f"bound-{rng.randrange(3)}", node),
            a_csi_node(node, rng.choice([None, 1, 2]), migrated=rng.choice([None, "kubernetes.io/aws-ebs"])),
            a_driver(storageCapacity=rng.random() < 0.7),
            a_capacity(f"k{rng.randrange(3)}", rng.choice([8, 15]), rng.choice([{}, {ZONE: "a"}, {HOSTNAME: node}])),
            an_attachment(volume, node, f"a{rng.randrange(3)}"),
        ]
    )


def feasible(cluster, pod):
    try:
        return cluster.feasible(pod)
    except Unschedulable:
        return []


def holds_of(cluster):
    return sorted((r for r in cluster.state.records.values() if isinstance(r, Hold)), key=lambda hold: hold.id)


def valid_holds(cluster):
    on_nodes = (hold for hold in holds_of(cluster) if cluster.state.nodes.find(hold.node))
    return [hold for hold in on_nodes if cluster.hold_problem(hold) is None]


def answers(cluster, pod):
    index, nodes = cluster.index, {name: node for name, node in cluster.state.nodes.by_name.items() if node.node}
    try:
        decisions = {name: cluster.decide(pod, name) for name in cluster.feasible(pod)}
        verdict = decisions, {name: cluster.reasons(pod, name) for name in nodes}
    except Unschedulable as error:
        verdict = error.cause
    attached = {name: index.attached(node.row) for name, node in nodes.items()}
    return verdict, attached, index.claims_in_use(), [cluster.hold_problem(hold) for hold in holds_of(cluster)]


def reserve(cluster, rng, name):
    pod = some_pod(rng, name)
    if nodes := feasible(cluster, pod):
        before, node = valid_holds(cluster), cluster.state.nodes.find(rng.choice(nodes))
        # A pod may join an overfull node to share a volume, and is then displaced with the hold that added it.
        overfull = any(limit and count > limit for count, limit in cluster.index.attached(node.row).values())
        hold = cluster.hold(pod, node.name)
        assert all(cluster.hold_problem(one) is None for one in (before if overfull else [*before, hold]))


def observe(cluster, rng):
    new = read_object(some_object(rng))
    key, before = keys.key_of(new), valid_holds(cluster)
    old, new = cluster.state.records.get(key), None if rng.random() < 0.15 else new
    cluster.state.put(key, new)
    displaced = {hold.pod.meta.key for hold in before if cluster.hold_problem(hold)}
    assert displaced <= set(cluster.index.holds_affected_by(old, new))


def change(cluster, rng, step):
    roll = rng.random()
    if roll < 0.3:
        reserve(cluster, rng, f"held-{step}")
    elif roll < 0.4 and holds_of(cluster):
        cluster.release(rng.choice(holds_of(cluster)))
    else:
        observe(cluster, rng)


def a_cluster(rng):
    makers = ((some_node, NODES), (some_class, CLASSES), (some_volume, VOLUMES), (some_claim, CLAIMS))
    return StorageCluster(*(make(rng, name) for make, names in makers for name in names))


@pytest.mark.parametrize("seed", range(20))
def test_an_index_that_followed_changes_answers_as_a_fresh_one(seed, monkeypatch):
    """Also checks that `filter` agrees with `explain`, nothing is given twice, and no displaced hold is missed."""
    if seed % 2:
        monkeypatch.setattr(supply, "_MAX_GROUPS_WITHOUT_CACHE", 0)
    rng = random.Random(seed)
    cluster = a_cluster(rng)
    for step in range(80):
        change(cluster, rng, step)
        taken = {binding for hold in valid_holds(cluster) for binding in hold.bindings}
        volumes = [binding.volume for binding in taken if binding.volume and is_unbound(cluster, binding)]
        claims = [binding.claim for binding in taken if is_unbound(cluster, binding)]
        assert (len(volumes), len(claims)) == (len(set(volumes)), len(set(claims)))
        if step % 10 == 9:
            fresh, records, probe = StorageCluster(), list(cluster.state.records.items()), some_pod(rng, "probe")
            for key, record in rng.sample(records, len(records)):
                fresh.state.put(key, record)
            assert answers(cluster, probe) == answers(fresh, probe)


def is_unbound(cluster, binding):
    return not cluster.index.claim(binding.claim).spec.volume


@pytest.mark.parametrize("seed", range(5))
def test_a_fork_and_deleting_everything_leave_nothing_behind(seed):
    rng = random.Random(seed)
    cluster, probe = a_cluster(rng), some_pod(rng, "probe")
    before = answers(cluster, probe)
    with cluster.state.fork():
        for step in range(60):
            change(cluster, rng, step)
    assert answers(cluster, probe) == before
    for step in range(60):
        change(cluster, rng, step)
    for key in list(cluster.state.records):
        cluster.state.put(key, None)
    parts = (cluster.index, cluster.index.limits, cluster.index.supply)
    assert [name for part in parts for name, kept in vars(part).items() if isinstance(kept, dict | set) and kept] == []


def test_the_masks_alone_rule_out_every_node_that_lacks_local_volumes():
    """Otherwise a refusal would search node by node."""
    rng = random.Random(0)
    sizes = {f"n{n}": sorted(rng.choices([5, 10, 20], k=rng.randrange(4))) for n in range(100)}
    local = [a_volume(f"{node}-{n}", size, on=node) for node in sizes for n, size in enumerate(sizes[node])]
    cluster = StorageCluster(a_storage_class(), *map(a_node, sizes), *local)
    mask = cluster.state.nodes.alive.copy()
    cluster.plugin(using(ephemeral(size=10), ephemeral(size=20))).filter(mask)
    left = {node for node in sizes if mask[cluster.state.nodes.find(node).row]}
    assert left == {node for node in sizes if sizes[node][-2:] in ([10, 20], [20, 20])} != set()
