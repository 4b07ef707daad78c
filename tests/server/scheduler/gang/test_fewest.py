"""The fewest domains for equal pods, against a model that tries every number of pods on every node."""

import itertools
import random
from collections import Counter

import numpy as np

from moorage_server.model.search_budget import SearchBudget
from moorage_server.scheduler.gang.nested.fewest import DomainTree, Tier


def random_tiers(rng, nodes):
    """Nested domains, whose slice sizes divide each other."""
    paths, tiers, multiple = [()] * nodes, [], rng.choice((1, 2, 4))
    for depth in range(rng.randint(2, 5)):
        paths = [(*path, rng.randrange(2) if depth or rng.random() < 0.3 else 0) for path in paths]
        ids = np.array([sorted(set(paths)).index(path) for path in paths])
        multiple = rng.choice((multiple, max(multiple // 2, 1), 1))
        tiers.append(Tier(ids, multiple if depth and rng.random() < 0.6 else 1))
    if rng.random() < 0.3:
        placed = rng.randrange(nodes)
        tiers[1:] = [Tier(tier.ids, tier.multiple, frozenset({tier.ids[placed]})) for tier in tiers[1:]]
    return tiers


def cost(tiers, counts):
    """The new domains at each tier, or None if these counts break a rule."""
    totals = [Counter(np.repeat(tier.ids, counts).tolist()) for tier in tiers]
    whole = all(count % tier.multiple == 0 for tier, each in zip(tiers, totals, strict=True) for count in each.values())
    if not whole or len(totals[0]) != 1:
        return None
    return [len(each.keys() - tier.used) for tier, each in zip(tiers, totals, strict=True)]


def check(seed):
    rng = random.Random(seed)
    room = [rng.randint(0, 3) for _ in range(6)]
    tiers, best = random_tiers(rng, len(room)), {}
    for counts in itertools.product(*(range(each + 1) for each in room)):
        if found := cost(tiers, counts):
            best[sum(counts)] = min(found, best.get(sum(counts), found))
    tree = DomainTree(np.array(room), tiers, SearchBudget())
    assert max(tree.capacities().values(), default=0) == max(best, default=0), seed
    for count, least in best.items():
        taken = dict(tree.place(count))
        counts = [taken.get(position, 0) for position in range(len(room))]
        assert (sum(counts), cost(tiers, counts)) == (count, least), seed
        assert all(np.array(counts) <= room), seed
    return len(best)


def test_any_number_of_pods_takes_as_few_domains_as_brute_force():
    assert sum(map(check, range(60))) > 150


def test_a_topology_of_sixteen_levels():
    nodes = np.arange(4096)
    tiers = [Tier(nodes >> max(12 - depth, 0)) for depth in range(17)]
    room = np.ones_like(nodes)
    room[:2100:3] = 0
    positions = [position for position, _ in DomainTree(room, tiers, SearchBudget()).place(300)]
    assert [len({position >> bits for position in positions}) for bits in (9, 8, 7, 0)] == [1, 2, 3, 300]
