"""A model of small clusters, in which brute force finds the cheapest moves that make room. It shares no server code."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

from tests.support.objects import (
    DRIVER,
    HOSTNAME,
    ZONE,
    a_class,
    a_device,
    a_node,
    a_request,
    a_slice,
    a_template,
    allocated,
)
from tests.support.plans import a_budget, from_template, made_for, running
from tests.support.topology import constraint, having, term
from tests.support.volumes import bound_pair, node_affinity

SLICES = 4
"""A GPU has this many, and a partition takes 1, 2 or 4 of them, starting at a multiple of its size."""
SIZES = (1, 2, 4)


class Node(NamedTuple):
    name: str
    zone: str
    cpu: int
    gpus: int

    def partitions(self, size):
        """By device name, the slices that each takes."""
        starts = itertools.product(range(self.gpus), range(0, SLICES, size))
        return {f"gpu-{gpu}-{size}g-{at}": {(gpu, at + each) for each in range(size)} for gpu, at in starts}


class Pod(NamedTuple):
    name: str
    cpu: int
    size: int = 0
    """Of its partition. 0 for a pod without one."""
    app: str = "a"
    rule: str = ""
    """One of port, apart, near, spread, volume and protected."""
    key: str = ZONE
    subject: str = ""
    """The app that the rule selects, or the zone of the volume."""


class Place(NamedTuple):
    node: Node
    device: str = ""

    def domain(self, key):
        return self.node.zone if key == ZONE else self.node.name


class Case(NamedTuple):
    nodes: list[Node]
    placed: dict[Pod, Place]
    budget: int
    """How many pods of app a may be evicted."""
    wanted: list[Pod] | int
    """Pods, or a number of empty nodes."""
    in_one_zone: bool

    def fits(self, pod, place, placed):
        here = {other: at for other, at in placed.items() if at.node == place.node}
        taken = {each for other, at in here.items() if other.size for each in at.node.partitions(other.size)[at.device]}
        if pod.cpu + sum(other.cpu for other in here) > place.node.cpu:
            return False
        if pod.size and taken & place.node.partitions(pod.size)[place.device]:
            return False
        for other, at in placed.items():
            if other.rule == "apart" and other.subject == pod.app and at.domain(other.key) == place.domain(other.key):
                return False
        selected = Counter(at.domain(pod.key) for other, at in placed.items() if other.app == pod.subject)
        nearby = selected[place.domain(pod.key)]
        match pod.rule:
            case "port":
                return all(other.rule != "port" for other in here)
            case "apart":
                return not nearby
            case "near":
                return bool(nearby) or (not selected and pod.app == pod.subject)
            case "spread":
                return nearby == min(selected[Place(node).domain(pod.key)] for node in self.nodes)
            case "volume":
                return place.node.zone == pod.subject
        return True

    def places(self, pod, placed, nodes=None):
        for node in nodes or self.nodes:
            devices = node.partitions(pod.size) if pod.size else [""]
            yield from (Place(node, each) for each in devices if self.fits(pod, Place(node, each), placed))

    def has_room(self, placed):
        zones = [[node for node in self.nodes if node.zone == zone] for zone in {node.zone for node in self.nodes}]
        for nodes in zones if self.in_one_zone else [self.nodes]:
            if isinstance(self.wanted, int):
                if len(set(nodes) - {place.node for place in placed.values()}) >= self.wanted:
                    return True
            elif self._can_add(self.wanted, placed, nodes):
                return True
        return False

    def _can_add(self, pods, placed, nodes):
        places = self.places(pods[0], placed, nodes) if pods else ()
        return not pods or any(self._can_add(pods[1:], placed | {pods[0]: place}, nodes) for place in places)

    def may_evict(self, pods):
        return all(pod.rule != "protected" for pod in pods) and sum(pod.app == "a" for pod in pods) <= self.budget

    def cheapest(self):
        """The GPUs and pods of the cheapest plan, or None. Tries every order and place, moving a pod at most once."""
        pods, start = list(self.placed), tuple(self.placed.values())
        waiting, seen = [((0, 0), start)], {start}
        while waiting:
            cost, places = heapq.heappop(waiting)
            placed = dict(zip(pods, places, strict=True))
            if self.has_room(placed):
                return cost
            moved = [pod for pod in pods if placed[pod] != self.placed[pod]]
            for pod in (pod for pod in pods if pod not in moved and self.may_evict([*moved, pod])):
                others = {other: at for other, at in placed.items() if other != pod}
                for after in (tuple((placed | {pod: place}).values()) for place in self.places(pod, others)):
                    if after not in seen:
                        seen.add(after)
                        heapq.heappush(waiting, (cost_of([*moved, pod]), after))
        return None

    def objects(self):
        yield from (a_class(), a_budget("a", status={"disruptionsAllowed": self.budget}))
        yield from (a_template(f"{size}g", request_for(size)) for size in SIZES)
        for node in self.nodes:
            yield from node_manifests(node)
        for pod in [*self.placed, *(() if isinstance(self.wanted, int) else self.wanted)]:
            if pod.rule == "volume":
                yield from bound_pair(pod.name, nodeAffinity=node_affinity(ZONE, pod.subject))
        for pod, place in self.placed.items():
            yield from bound_manifests(pod, place)

    def question(self):
        """The arguments of `make_room`."""
        level = {"topology_key": ZONE} if self.in_one_zone else {}
        if isinstance(self.wanted, int):
            return {"whole_nodes": self.wanted, **level}
        return {"manifests": [pod_manifest(pod) for pod in self.wanted], **(level or {"gang": len(self.wanted) > 1})}


def cost_of(pods):
    return sum(pod.size for pod in pods) / SLICES, len(pods)


def request_for(size):
    return a_request("gpu", 1, f'device.attributes["{DRIVER}"].size == {size}')


def node_manifests(node):
    def draw(gpu, slices):
        return [{"counterSet": f"gpu-{gpu}", "counters": {f"slice-{each}": {"value": "1"} for _, each in slices}}]

    devices = [
        a_device(name, None, {"consumesCounters": draw(min(slices)[0], sorted(slices))}, size=size)
        for size in SIZES
        for name, slices in node.partitions(size).items()
    ]
    counters = {f"slice-{each}": {"value": "1"} for each in range(SLICES)}
    sets = [{"name": f"gpu-{gpu}", "counters": counters} for gpu in range(node.gpus)]
    made = [a_node(node.name, str(node.cpu), labels={ZONE: node.zone})]
    return [*made, a_slice(node.name, devices, sharedCounters=sets)] if devices else made


def pod_manifest(pod, node=None):
    selector, claim = having(app=pod.subject), pod.name.removesuffix("-again")
    rule = {
        "port": {"ports": [80]},
        "apart": {"apart": [term(selector, pod.key)]},
        "near": {"near": [term(selector, pod.key)]},
        "spread": {"spreads": [constraint(selector, pod.key)]},
        "volume": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]},
        "protected": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}},
    }.get(pod.rule, {})
    claims = from_template(f"{pod.size}g") if pod.size else {}
    return running(pod.name, node, str(pod.cpu), labels={"app": pod.app}, **rule, **claims)


def bound_manifests(pod, place):
    claims = [made_for(pod.name, allocated(place.node.name, place.device), request_for(pod.size))] if pod.size else []
    return [pod_manifest(pod, place.node.name), *claims]


def random_pod(rng, name, sizes, cpus):
    rule = rng.choice([*[""] * 7, "port", "apart", "near", "spread", "volume", "protected"])
    app, key = rng.choice("abc"), rng.choice([ZONE, HOSTNAME])
    subject = {"volume": rng.choice("xy"), "spread": app}.get(rule, rng.choice("abc"))
    return Pod(name, rng.choice(cpus), rng.choice(sizes), app, rule, key, subject)


def random_case(rng, nodes=3, pods=6):
    """A cluster that lacks the room that is wanted."""
    while True:
        machines = [Node(f"n{i}", "xy"[i % 2], rng.choice([6, 8]), rng.choice([0, 1, 1, 1])) for i in range(nodes)]
        member = random_pod(rng, "", [0, 2, 4, 4], [1, 3, 4, 6])
        members = [member._replace(name=f"new-{index}") for index in range(rng.choice([1, 1, 2]))]
        wanted = members if rng.random() < 0.8 else rng.choice([1, 1, 2])
        case = Case(machines, {}, rng.choice([0, 1, 2, 9]), wanted, rng.random() < 0.3)
        for pod in (random_pod(rng, f"p{index}", [0, 0, 1, 1, 2], [1, 1, 2, 3, 4]) for index in range(pods)):
            if places := list(case.places(pod, case.placed)):
                case.placed[pod] = rng.choice(places)
        if case.has_room({}) and not case.has_room(case.placed):
            return case
