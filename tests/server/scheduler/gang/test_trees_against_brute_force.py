"""Small random trees of groups, against a model that tries every node for every member."""

import itertools
from collections import Counter

import pytest

from moorage_server.plugins.gangs.groups import Group
from moorage_server.scheduler.gang.nested import chooser
from tests.server.scheduler.gang.builders import BLOCK, LEVELS, RACK, GangRequest, state_of
from tests.server.scheduler.gang.test_against_brute_force import Case
from tests.support.objects import HOSTNAME, ZONE, a_node
from tests.support.volumes import a_storage_class, a_volume, a_volume_claim, node_affinity


class TreeCase(Case):
    """Adds a topology, zonal volumes and a tree of groups to the members of the flat model."""

    def __init__(self, seed):
        super().__init__(seed)
        self.volumes, self.zone_of = [a_storage_class()], {}
        for index, member in enumerate(self.pods):
            if self.rng.random() < 0.1:
                name, self.zone_of[index] = f"data{index}", self.rng.choice("ab")
                zonal = node_affinity(ZONE, self.zone_of[index])
                self.volumes.append(a_volume(name, claim=name, phase="Bound", nodeAffinity=zonal))
                self.volumes.append(a_volume_claim(name, volume=name))
                member["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
        self.request = GangRequest(state_of([*self.cluster(), *self.volumes]), self.demand())
        self.index_of = {pod.meta.key: index for index, pod in enumerate(self.request.pods)}
        self.levels = self.request.levels(self.rng.choice((LEVELS, LEVELS[:2])))
        self.root = self._group("gang", self.request.pods, depth=0)

    def _make_nodes(self):
        rng = self.rng
        for index in range(rng.randint(3, 4)):
            labels = {key: rng.choice("ab") for key in (ZONE, BLOCK, RACK) if rng.random() < 0.97}
            self.nodes[f"n{index}"] = a_node(f"n{index}", str(rng.randint(2, 6)), labels=labels)
            if self.with_devices:
                self._make_pool(f"n{index}", [f"n{index}"], rng)
        if self.with_devices and rng.random() < 0.5:
            near = [name for name, node in self.nodes.items() if node["metadata"]["labels"].get(ZONE) == "a"]
            terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["a"]}]}]
            self._make_pool("fabric", near, rng, nodeSelector={"nodeSelectorTerms": terms})

    def _group(self, name, pods, depth):
        rng, group = self.rng, Group(name, ranked=self.rng.random() < 0.5)
        group.required, group.preferred = (rng.choice(self.levels) if rng.random() < p else None for p in (0.4, 0.4))
        group.topology = self.levels if group.required or group.preferred else ()
        own = len(pods) if depth == 2 or len(pods) == 1 or rng.random() < 0.2 + 0.4 * depth else rng.choice((0, 0, 1))
        group.pods, rest, size = pods[:own], pods[own:], rng.randint(1, 3)
        group.subgroups = [
            self._group(f"{name}.{start}", rest[start : start + size], depth + 1) for start in range(0, len(rest), size)
        ]
        if rng.random() < 0.15:
            group.placed = {f"default/{name}": rng.choice(list(self.nodes))}
        group.succeeded = int(rng.random() < 0.1)
        everyone, lenient = len(pods) + group.already_counted, rng.random() < 0.45
        group.min_pods = rng.randint(0, everyone) if lenient else everyone
        group.min_subgroups = rng.randint(0, len(group.subgroups)) if lenient else len(group.subgroups)
        return group

    def path(self, node, level):
        labels, keys = self.nodes[node]["metadata"]["labels"], [each.name for each in self.levels]
        labels = {HOSTNAME: node, **labels}
        return tuple(labels[key] for key in keys[: keys.index(level.name) + 1]) if labels.keys() >= {*keys} else None

    def new_nodes(self, group, placed):
        return [placed[index] for pod in group.all_pods if (index := self.index_of[pod.meta.key]) in placed]

    def domains(self, group, level, placed):
        old = [node for each in group.walk() for node in each.placed.values()]
        return {self.path(node, level) for node in old + self.new_nodes(group, placed)}

    def is_met(self, group, placed):
        if group.required and (group.all_pods or group is self.root):
            domains = self.domains(group, group.required, placed)
            if len(domains) > 1 or None in domains:
                return False
        count = len(self.new_nodes(group, placed)) + group.already_counted
        met = sum(self.is_met(each, placed) for each in group.subgroups)
        return count >= group.min_pods and met >= group.min_subgroups

    def keeps_to_the_tree(self, placed):
        return all(
            self.is_met(group, placed) and all(self.path(node, level) for node in nodes for level in group.topology)
            for group in self.root.walk()
            if (nodes := self.new_nodes(group, placed))
        )

    def fits(self, placed):
        zones = {index: self.nodes[node]["metadata"]["labels"].get(ZONE) for index, node in placed.items()}
        in_zone = all(self.zone_of.get(index, zone) == zone for index, zone in zones.items())
        return (
            in_zone
            and self._devices_exist(placed.items())
            and self.max_placed({index: [node] for index, node in placed.items()}) == len(placed)
        )

    def cost(self, placed):
        counts = Counter()

        def add(group, outermost):
            if outermost and group.topology:
                for depth, level in enumerate(self.levels):
                    counts[depth, "outer"] += len(self.domains(group, level, placed) - {None})
            elif group.preferred:
                depth = self.levels.index(group.preferred)
                counts[depth, "inner"] += len(self.domains(group, group.preferred, placed) - {None})
            for subgroup in group.subgroups:
                add(subgroup, outermost and not group.topology)

        add(self.root, outermost=True)
        return -len(placed), *(counts[key] for key in itertools.product(range(3), ("inner", "outer")))

    def best_cost(self):
        options = [
            [None, *(node for node in self.nodes if self._devices_exist([(index, node)]))]
            for index in range(len(self.pods))
        ]
        every = ({index: node for index, node in enumerate(each) if node} for each in itertools.product(*options))
        valid = sorted((each for each in every if each and self.keeps_to_the_tree(each)), key=self.cost)
        return next((self.cost(each) for each in valid if self.fits(each)), None)


def check(seed):
    """Returns whether any member was placed."""
    case = TreeCase(seed)
    result = case.request.place(case.root)
    decisions = [result.decisions[pod.meta.key] for pod in case.request.pods]
    placed = {index: each.node for index, each in enumerate(decisions) if each.hold}
    assert {each.outcome.name for each in decisions} <= {"PLACED", "UNSCHEDULABLE"}, seed
    assert all(each.hold or each.message for each in decisions), seed
    assert len(case.request.context.state.holds.by_id) == len(placed), seed
    assert case.keeps_to_the_tree(placed), seed
    assert case.fits(placed), seed
    assert (case.cost(placed) if placed else None) == case.best_cost(), seed
    assert not placed or (result.outcomes[0].placed and result.outcomes[0].proven_best), seed
    return bool(placed)


def test_a_tree_gets_as_many_members_on_as_few_domains_as_brute_force():
    assert 8 < sum(map(check, range(40))) < 32


@pytest.mark.slow
@pytest.mark.parametrize("only", ["", "integer program", "backtracking"])
def test_more_trees_and_each_slower_method_by_itself(only, monkeypatch):
    if only:
        monkeypatch.setattr(chooser.NestedChooser, "_plan_one_by_one", lambda _: None)
    if only == "backtracking":
        monkeypatch.setattr(chooser, "_MAX_VARIABLES", -1)
    assert 15 < sum(map(check, range(500, 560))) < 45
