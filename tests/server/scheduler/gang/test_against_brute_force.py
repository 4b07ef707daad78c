"""Small random gangs, against a model that tries every order, every node and every device."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from moorage_server.model.placement_policy import Policy
from moorage_server.scheduler.gang.flat import DomainChooser
from tests.server.scheduler.gang.builders import RACK, decide, devices_of, nodes_of, state_of, verdicts
from tests.support.objects import DRIVER, HOSTNAME, ZONE, a_claim, a_class, a_device, a_node, a_request, a_slice
from tests.support.topology import constraint, having, pod, term
from tests.support.topology_model import Model


@dataclass(frozen=True)
class Device:
    name: str
    nodes: frozenset
    model: str
    numa: int
    shares: int
    counter: str
    """Only one device of a counter can be in use."""


@dataclass(frozen=True)
class Claim:
    name: str
    count: int
    model: str
    aligned: bool

    def accepts(self, devices):
        return all(self.model in ("", each.model) for each in devices) and (
            not self.aligned or len({each.numa for each in devices}) == 1
        )

    def manifest(self):
        selectors = [f'device.attributes["{DRIVER}"].model == "{self.model}"'] * bool(self.model)
        constraints = [{"matchAttribute": f"{DRIVER}/numa"}] * self.aligned
        return a_claim(self.name, a_request("gpu", self.count, *selectors), constraints=constraints)


class Case:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.topology, self.with_devices = rng.choice(((True, False), (False, True), (True, True), (False, False)))
        self.nodes, self.devices, self.slices, self.claims, self.pods = {}, [], [], {}, []
        self._make_nodes()
        self._make_pods()
        self.existing_pods = [
            self._pod(f"old{index}", self._traits(), rng.choice(list(self.nodes))) for index in range(rng.randint(0, 2))
        ]
        self.key = rng.choice(("", "", RACK))
        self.min_count = rng.choice((0, 0, rng.randint(1, len(self.pods))))

    def cluster(self):
        return [a_class(), *self.nodes.values(), *self.slices, *self.existing_pods]

    def demand(self):
        return [*(claim.manifest() for claim in dict.fromkeys(self.claims.values())), *self.pods]

    def max_members(self):
        racks = {node["metadata"]["labels"].get(RACK) for node in self.nodes.values()} - {None}
        domains = [[name for name in self.nodes if self.rack_of(name) == rack] for rack in racks]
        names = range(len(self.pods))
        return max(
            (self.max_placed(dict.fromkeys(names, each)) for each in (domains if self.key else [self.nodes])), default=0
        )

    def rack_of(self, node):
        return self.nodes[node]["metadata"]["labels"].get(RACK)

    def max_placed(self, options):
        """The most members that can be placed one after another, each on one of its options."""
        layer, count = {frozenset()}, 0
        while True:
            steps = {placed | {step} for placed in layer for step in self._steps(placed, options)}
            if not (layer := {placed for placed in steps if self._devices_exist(placed)}):
                return count
            count += 1

    def is_sound(self, given, users):
        """Whether claims may have these devices, given the nodes of their users."""
        taken = Counter(device for devices in given.values() for device in devices)
        counters = Counter(device.counter for device in taken if device.counter)
        return (
            all(claim.accepts(devices) and len(set(devices)) == claim.count for claim, devices in given.items())
            and all(users[claim] <= device.nodes for claim, devices in given.items() for device in devices)
            and all(count <= device.shares for device, count in taken.items())
            and all(count == 1 for count in counters.values())
        )

    def users(self, placed):
        users = {}
        for index, node in placed:
            if index in self.claims:
                users.setdefault(self.claims[index], set()).add(node)
        return users

    def _steps(self, placed, options):
        pods = [
            *self.existing_pods,
            *({**self.pods[i], "spec": {**self.pods[i]["spec"], "nodeName": n}} for i, n in placed),
        ]
        model = Model({"Node": self.nodes, "Namespace": {}, "Pod": dict(enumerate(pods))})
        for index in options.keys() - dict(placed).keys():
            new = self.pods[index]
            for node in model.feasible(new).intersection(options[index]):
                there = [each["spec"]["containers"][0] for each in pods if each["spec"]["nodeName"] == node]
                own = new["spec"]["containers"][0]
                cpu = sum(int(each["resources"]["requests"]["cpu"]) for each in (*there, own))
                clash = "ports" in own and any(own["ports"] == each.get("ports") for each in there)
                if not clash and cpu <= int(self.nodes[node]["status"]["allocatable"]["cpu"]):
                    yield index, node

    def _devices_exist(self, placed, given=None):
        users, given = self.users(placed), given or {}
        claim = next((claim for claim in users if claim not in given), None)
        if claim is None:
            return True
        reached = [device for device in self.devices if users[claim] <= device.nodes]
        trials = ({**given, claim: devices} for devices in itertools.combinations(reached, claim.count))
        return any(self.is_sound(trial, users) and self._devices_exist(placed, trial) for trial in trials)

    def _make_nodes(self):
        rng, alike = self.rng, self.rng.random() < 0.4
        cpu, layout = rng.randint(3, 7), rng.random()
        for index in range(rng.randint(2, 4)):
            labels = {key: rng.choice("ab") for key in (ZONE, RACK) if rng.random() < 0.93}
            name = f"n{index}"
            self.nodes[name] = a_node(name, str(cpu if alike else rng.randint(2, 7)), labels=labels)
            if self.with_devices:
                self._make_pool(name, [name], random.Random(layout) if alike else rng)
        if self.with_devices and rng.random() < 0.5:
            for zone in rng.choice(("a", "ab")):
                near = [name for name, node in self.nodes.items() if node["metadata"]["labels"].get(ZONE) == zone]
                terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
                self._make_pool(f"fabric-{zone}", near, rng, nodeSelector={"nodeSelectorTerms": terms})

    def _make_pool(self, pool, nodes, rng, **reach):
        listed, counted = [], rng.random() < 0.25
        for index in range(rng.randint(0, 3)):
            shares, counter = rng.choice((1, 1, 1, 2)), pool * (counted and index < 2)
            device = Device(f"{pool}-{index}", frozenset(nodes), rng.choice("xy"), rng.randrange(2), shares, counter)
            fields = {"consumesCounters": [{"counterSet": "set", "counters": {"c": {"value": "1"}}}]} if counter else {}
            if shares > 1:
                slots = {"value": "2", "requestPolicy": {"default": "1"}}
                fields |= {"allowMultipleAllocations": True, "capacity": {"slots": slots}}
            self.devices.append(device)
            listed.append(a_device(device.name, None, fields, model=device.model, numa=device.numa))
        node = None if reach else pool
        self.slices.append(a_slice(node, listed, pool=pool, slices=1 + counted, **reach))
        if counted:
            sets = [{"name": "set", "counters": {"c": {"value": "1"}}}]
            self.slices.append(a_slice(node, [], name=f"{pool}-c", pool=pool, slices=2, sharedCounters=sets, **reach))

    def _make_pods(self):
        rng, size = self.rng, self.rng.randint(3, 5)
        while len(self.pods) < size:
            traits, shared = self._traits(), rng.random() < 0.3
            wants = (rng.choice((1, 1, 2)), rng.choice(("", "", "x", "y")), rng.random() < 0.3)
            claimed = self.with_devices and rng.random() < 0.8
            for index in range(len(self.pods), min(size, len(self.pods) + rng.choice((1, 1, 2, 3)))):
                if claimed:
                    earlier = list(self.claims.values())
                    self.claims[index] = earlier[-1] if shared and earlier else Claim(f"c{index}", *wants)
                self.pods.append(self._pod(f"p{index}", traits, claims=[self.claims[index].name] if claimed else ()))

    def _traits(self):
        rng = self.rng

        def sometimes(make, chance):
            return [make(having(app=rng.choice("uv")), rng.choice((ZONE, HOSTNAME)))] * (rng.random() < chance)

        traits = {"cpu": str(rng.choice((1, 1, 2, 3))), "labels": {"app": rng.choice("uuv")}}
        traits["ports"] = [80] * (rng.random() < 0.15)
        if self.topology:
            traits |= {
                "near": sometimes(term, 0.25),
                "apart": sometimes(term, 0.2),
                "spreads": sometimes(constraint, 0.3),
            }
        return traits

    def _pod(self, name, traits, node=None, **fields):
        return pod(name, node, **traits, **fields)


def check(seed):
    """Returns whether the gang was placed."""
    case = Case(seed)
    state, policy = state_of(case.cluster()), case.rng.choice((Policy.SPREAD, Policy.PACK))
    decided = decide(state, case.demand(), case.key, case.min_count, policy=policy)
    placed = [(index, node) for index, node in enumerate(nodes_of(decided)) if node]
    most = case.max_members()
    assert len(placed) == (most if most >= (case.min_count or len(case.pods)) else 0), seed
    assert set(verdicts(decided)) <= {"PLACED", "UNSCHEDULABLE"}, seed
    assert all(each.hold or each.message for each in decided.decisions), seed
    assert len(state.holds.by_id) == len(placed), seed
    assert case.max_placed({index: [node] for index, node in placed}) == len(placed), seed
    racks = {case.rack_of(node) for _, node in placed}
    assert not case.key or not placed or racks == {decided.gangs[0].domain}, seed
    named = {device.name: device for device in case.devices}
    given = {(case.claims[i], tuple(devices_of(decided.decisions[i]))) for i, _ in placed if i in case.claims}
    assert len(dict(given)) == len(given), seed
    assert case.is_sound({claim: [named[each] for each in names] for claim, names in given}, case.users(placed)), seed
    return bool(placed)


def test_a_gang_gets_as_many_members_placed_as_brute_force_and_soundly():
    assert 30 < sum(map(check, range(150))) < 120


@pytest.mark.slow
def test_the_search_matches_brute_force_without_greedy_attempts(monkeypatch):
    monkeypatch.setattr(
        DomainChooser, "_try_domain", lambda chooser, domain: (chooser._tighten_bounds(), chooser._search(domain))
    )
    assert 30 < sum(map(check, range(500, 650))) < 120


def test_the_answer_does_not_depend_on_the_order_in_which_the_cluster_was_loaded():
    for seed in range(1000, 1100):
        case = Case(seed)
        forward, backward = (
            decide(cluster, case.demand(), case.key, case.min_count)
            for cluster in (case.cluster(), case.cluster()[::-1])
        )
        assert forward.gangs == backward.gangs, seed
        assert [(d.hold, d.message) for d in forward.decisions] == [(d.hold, d.message) for d in backward.decisions]
