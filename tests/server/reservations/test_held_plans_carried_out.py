"""MakeRoom's plans for random clusters are held and carried out through two workers, while other pods try to get in.

Every pod that gets a place must fit there in a model that shares no code with the server.
"""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage_server.admin.audit import audit
from moorage_store import open_store
from tests.support.answers import devices, phases
from tests.support.held_plans import terminating
from tests.support.plans import remove, verdict
from tests.support.room_model import Place, Pod, bound_manifests, pod_manifest, random_case


class Run:
    def __init__(self, client, case, rng):
        self.client, self.case, self.rng, self.placed = client, case, rng, dict(case.placed)
        self.shown, self._nodes = Counter(), {node.name: node for node in case.nodes}

    def arrive(self, *pods):
        """Reserves these pods together, while two others race with them. Binds all that fit, and gives the answer."""
        self.shown["rounds"] += 1
        others = [
            Pod(f"other-{self.shown['rounds']}-{index}", self.rng.randint(1, 3), self.rng.choice([0, 1, 2]), "z", rule)
            for index, rule in enumerate(["", self.rng.choice(["", "port"])])
        ]
        groups = [group for group in (pods, *([other] for other in others)) if group]
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda group: self.client.reserve(list(map(pod_manifest, group))), groups))
        for group, answer in zip(groups, answers, strict=True):
            for pod, decision in zip(group, answer.decisions, strict=True):
                self.shown["placed" if decision.node else "refused"] += pod in others
                if decision.node:
                    place = Place(self._nodes[decision.node], *devices(decision))
                    assert self.case.fits(pod, place, self.placed), (pod, place)
                    self.placed[pod] = place
                    self.client.apply(bound_manifests(pod, place))
        return answers[0].decisions

    def move(self, move):
        old = next(pod for pod in self.placed if pod.name == move.pod.name)
        self.client.apply(terminating(pod_manifest(old, move.from_node)))
        self.arrive()
        remove(self.client, [old.name])
        del self.placed[old]
        self.arrive()
        new = old._replace(name=f"{old.name}-again")
        assert places(self.arrive(new)) == places([move.decision])
        self.shown.update([old.rule, "repacked" if move.from_node == move.decision.node else "moved"])


def places(decisions):
    return [(each.node, devices(each), each.message) for each in decisions]


def check(client, seed):
    """Gives what the case has shown."""
    case = random_case(rng := random.Random(seed))
    client.apply(list(case.objects()))
    plan = client.make_room(**(question := case.question()))
    if verdict(plan) != "POSSIBLE":
        return Counter()
    whole_nodes, run = isinstance(case.wanted, int), Run(client, case, rng)
    held = client.reserve(**({"manifests": []} if whole_nodes else question), plan=plan)
    for move in plan.moves:
        run.arrive()
        client.renew(held.reservation_id)
        run.move(move)
    run.arrive()
    if whole_nodes:
        assert {place.node.name for place in run.placed.values()}.isdisjoint(plan.empty_nodes)
        client.release(held.reservation_id)
    else:
        assert places(run.arrive(*case.wanted)) == places(plan.decisions)
    assert set(phases(client).values()) <= {"BOUND"}
    return run.shown + Counter(["nodes" if whole_nodes else "pods"])


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 50), marks=pytest.mark.slow)], ids=str)
def test_each_pod_gets_its_planned_place_and_no_other_pod_does(api, cluster_name, redis_url, seeds):
    shown, store = Counter(), open_store(redis_url)
    try:
        for seed in seeds:
            print("seed", seed)
            shown += check(api.using(cluster=f"{cluster_name}-{seed}"), seed)
            assert audit(store, f"{cluster_name}-{seed}").faults == []
    finally:
        store.close()
    assert shown.keys() >= {"pods", "moved", "placed", "refused"}
