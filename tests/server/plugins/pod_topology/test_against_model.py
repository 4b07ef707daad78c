import random

import pytest

from moorage_server.plugins.pod_topology import index as topology_index
from tests.support.objects import a_node
from tests.support.topology import TopologyCluster, random_namespace, random_node, random_pod
from tests.support.topology_model import Model

NODES = [f"n{index}" for index in range(7)]


def change(rng, cluster):
    roll = rng.random()
    if roll < 0.55:
        cluster.put(random_pod(rng, f"p{rng.randrange(12)}", rng.choice(NODES), rules=0.2))
    elif roll < 0.65:
        cluster.put(random_node(rng, rng.choice(NODES)))
    elif roll < 0.73:
        cluster.put(random_namespace(rng))
    elif roll < 0.75:
        grow(cluster)
    else:
        kind = rng.choice(("Pod", "Pod", "Pod", "Pod", "Node", "Namespace"))
        if cluster.manifests[kind]:
            cluster.delete(kind, rng.choice(list(cluster.manifests[kind])))


def grow(cluster):
    """Enlarge the table, and leave its new rows to be used next."""
    names = [f"spare{index}" for index in range(cluster.nodes.size)]
    for name in names:
        cluster.put(a_node(name))
    for name in names:
        cluster.delete("Node", name)


@pytest.mark.parametrize("caches", ["roomy", "tiny"])
@pytest.mark.parametrize("seed", range(12))
def test_filter_explain_and_the_model_agree_through_random_changes(seed, caches, monkeypatch):
    if caches == "tiny":
        for limit in ("_MAX_SELECTORS", "_MAX_DOMAIN_COUNTS", "_MAX_TERMS_SUMMED_FROM_CACHE"):
            monkeypatch.setattr(topology_index, limit, 2)
    rng = random.Random(f"{seed} {caches}")
    cluster = TopologyCluster(*(random_node(rng, name) for name in NODES[:5]))
    repeated_pods = [random_pod(rng, "new") for _ in range(5)]
    for _ in range(50):
        change(rng, cluster)
        model = Model(cluster.manifests)
        for pod in (rng.choice(repeated_pods), random_pod(rng, "new")):
            assert cluster.feasible(pod) == model.feasible(pod)
            names = [name for name in model.nodes if rng.random() < 0.8]
            assert cluster.scores(pod, names, "pod-affinity") == model.affinity_scores(pod, names)
            assert cluster.scores(pod, names, "topology-spread") == model.spread_scores(pod, names)


@pytest.mark.parametrize("seed", range(8))
def test_explanations_do_not_depend_on_the_order_of_arrival(seed):
    rng = random.Random(seed)
    cluster, pods = TopologyCluster(), [random_pod(rng, "new", rules=0.5) for _ in range(10)]
    for _ in range(80):
        change(rng, cluster)
        for plugin in cluster.plugins(rng.choice(pods)):
            plugin.filter(cluster.nodes.alive.copy())
    manifests = [each for kind in cluster.manifests.values() for each in kind.values()]
    fresh = TopologyCluster(*rng.sample(manifests, len(manifests)))
    for pod in pods:
        for node in cluster.manifests["Node"]:
            assert cluster.reasons(pod, node) == fresh.reasons(pod, node)
