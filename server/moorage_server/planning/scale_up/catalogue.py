"""What can be had: a sample node of every design is built in a fork, and the real rules measure each shape on it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from msgspec.structs import replace

from moorage_server.model.errors import InvalidInput
from moorage_server.model.pods import HostPort
from moorage_server.model.reasons import CannotEvaluate, Unschedulable
from moorage_server.model.resources import PODS
from moorage_server.planning.scale_up.device_sizes import device_sizes
from moorage_server.planning.scale_up.new_nodes import Design, build
from moorage_server.planning.scale_up.open_labels import Wishes, keeps_minimums
from moorage_server.planning.scale_up.problem import BARRED, Problem, Reals
from moorage_server.planning.scale_up.shapes import Shape, keeps_replicas_apart, selects_pod
from moorage_server.planning.scale_up.templates import Blueprint
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.demand import DeviceDemand
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.node_ports.ports import clash
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState, NodeTable

MOST_PAIRS = 250_000
_DESIGNS = 256
_FEWEST_DESIGNS = 4
_MOST_RESOURCES = 12
_MOST_CONFLICTS = 24
_GIB = 2**30


@dataclass(frozen=True, slots=True)
class Catalogue:
    """The problem's offers are the designs, and then the groups of nodes that are on their way."""

    designs: Sequence[Design]
    standing: Sequence[Sequence[str]]
    problem: Problem
    allowed: Mask
    """By offer and shape."""
    worth: Reals
    additive_shares: bool


def survey(
    blueprints: Sequence[Blueprint],
    standing: Sequence[Sequence[str]],
    shapes: Sequence[Shape],
    wishes: Wishes,
    context: Context,
) -> Catalogue:
    """`standing` are groups of like nodes that cost nothing more."""
    most = max(_DESIGNS // len(blueprints), _FEWEST_DESIGNS)
    designs = [
        Design(blueprint, choice, wishes.labels(blueprint, choice))
        for blueprint in blueprints
        for choice in wishes.choices(blueprint, most)
    ]
    if len(designs) * len(shapes) > MOST_PAIRS:
        excess = f"{len(shapes):,} kinds of pod on {len(designs):,} kinds of node are too many to compare"
        raise InvalidInput("templates", excess, f"plan in parts, of up to {MOST_PAIRS:,} pairs")
    with context.state.fork():
        samples = build_samples(designs, context) + [context.state.nodes.by_name[names[0]] for names in standing]
        probe = _Probe(samples, shapes, context)
        for shape in shapes:
            probe.try_out(shape)
        for offer, design in enumerate(designs):
            if any(item.min_values > 1 for item in design.choice):
                probe.allowed[offer] &= [keeps_minimums(shape, design.blueprint, design.choice) for shape in shapes]
        need = np.concatenate([probe.resources(), _conflicts(shapes, len(samples)), probe.devices()])
        prices = [_price(design.blueprint) for design in designs]
    templates = [blueprint.template for blueprint in blueprints]
    family = [blueprints.index(design.blueprint) for design in designs]
    problem = Problem(
        np.where(probe.allowed, need, BARRED),
        probe.takes,
        probe.share,
        probe.shareable,
        np.array(prices + [0] * len(standing), np.float64),
        np.array(family + list(range(len(templates), len(templates) + len(standing))), np.int64),
        np.array([np.inf if each.max_count is None else each.max_count for each in templates] + [*map(len, standing)]),
        np.array([shape.pod.priority or 0 for shape in shapes], np.int64),
    )
    return Catalogue(designs, standing, problem, probe.allowed, problem.worth(), probe.additive)


def build_samples(designs: Sequence[Design], context: Context) -> list[NodeState]:
    nodes, samples = context.state.nodes, []
    names = {design.blueprint: unused_names(design.blueprint, nodes) for design in designs}
    for design in designs:
        context.budget.next_search()
        build(design, name := next(names[design.blueprint]), context)
        samples.append(nodes.by_name[name])
    return samples


def unused_names(blueprint: Blueprint, nodes: NodeTable) -> Iterator[str]:
    return (name for number in count(1) if (name := f"{blueprint.template.name}-{number}") not in nodes.by_name)


def _price(blueprint: Blueprint) -> float:
    """Without prices a node counts for its size, with a device as eight cores, so that the plan wastes the least."""
    if blueprint.template.price is not None:
        return blueprint.template.price
    room = blueprint.node.allocatable
    devices = sum(len(each.counter_sets) or sum(not d.consumes for d in each.devices) for each in blueprint.slices)
    devices += sum(min(amount, 16) for name, amount in room.items() if "/" in name)
    return 1 + room.get("cpu", 0) / 1000 + room.get("memory", 0) / (8 * _GIB) + 8 * devices


class _Probe:
    def __init__(self, samples: Sequence[NodeState], shapes: Sequence[Shape], context: Context) -> None:
        self._samples, self._shapes, self._context = samples, shapes, context
        self._rows = np.array([sample.row for sample in samples])
        self._users: list[dict[DeviceDemand, list[int]]] = [defaultdict(list) for _ in samples]
        self._scenes: list[dict[DeviceDemand, NodeDevices]] = [{} for _ in samples]
        self.allowed = np.zeros((len(samples), len(shapes)), np.bool_)
        self.takes, self.share = np.zeros(self.allowed.shape, np.int64), np.zeros(self.allowed.shape)
        self.shareable, self.additive = np.zeros(len(samples), np.int64), True

    def try_out(self, shape: Shape) -> None:
        """Its own topology rules are left out: they depend on where the other pods go."""
        self._context.budget.next_search()
        if not shape.judgeable:
            return
        try:
            fitting = CycleState(replace(shape.pod, topology=None), self._context)
            mask = fitting.feasible()
        except (Unschedulable, CannotEvaluate):
            return
        for rule in fitting.searching:
            for _, passes in rule.checks():
                mask &= passes
        for offer in mask[self._rows].nonzero()[0].tolist():
            self.allowed[offer, shape.index] = self._fits(fitting, shape, offer)

    def _fits(self, fitting: CycleState, shape: Shape, offer: int) -> bool:
        sample, demand = self._samples[offer], None
        for rule in fitting.searching:
            if isinstance(rule, DynamicResources) and not (variant := rule.variant_on(sample.row)).chosen:
                demand = variant.demand
                if demand in self._scenes[offer]:
                    continue
            try:
                if rule.why_not_allocated(Assignment(sample)) is not None:
                    return False
            except CannotEvaluate:
                return False
        if demand is not None and not shape.shares_claims:
            if demand not in self._scenes[offer]:
                self._scenes[offer][demand] = self._context.state.index(DeviceIndex).node_devices(demand, sample.row)
            self._users[offer][demand].append(shape.index)
        return True

    def resources(self) -> Reals:
        asked = [{PODS: 1, **dict(shape.pod.requests)} for shape in self._shapes]
        names = [name for name, _ in Counter(name for each in asked for name in each).most_common(_MOST_RESOURCES)]
        requests = np.array([[each.get(name, 0) for each in asked] for name in names], np.float64)[:, None, :]
        free = np.array([self._context.state.resources.free(name)[self._rows] for name in names], np.float64)[
            :, :, None
        ]
        # A pod that fits a node without any of a resource gets it from a device class.
        parts: Reals = np.where(free > 0, requests / np.maximum(free, 1), 0)
        return parts

    def devices(self) -> Reals:
        sizes = [device_sizes(scenes) for scenes in self._scenes]
        depth = max((len(parts) for each in sizes for parts in each.parts.values()), default=0)
        need = np.zeros((depth, *self.allowed.shape))
        for offer, each in enumerate(sizes):
            self.shareable[offer], self.additive = each.devices, self.additive and each.additive
            for demand, shapes in self._users[offer].items():
                need[: len(each.parts[demand]), offer, shapes] = np.array(each.parts[demand])[:, None]
                self.takes[offer, shapes], self.share[offer, shapes] = each.shares.get(demand, (0, 0))
        return need


def _conflicts(shapes: Sequence[Shape], offers: int) -> Reals:
    """A dimension for each host port, and each set of replicas, of which a node has room for one."""
    users: dict[Hashable, list[int]] = defaultdict(list)
    ports: dict[int, set[HostPort]] = defaultdict(set)
    for shape in shapes:
        for port in shape.pod.ports:
            ports[port.port].add(port)
    for shape in shapes:
        pod = shape.pod
        for port in pod.ports:
            # Those who use an address and those who use every address all clash with each other.
            for other in sorted(ports[port.port], key=str):
                if other == port or (clash(port, other) and clash(port, replace(port, address="-"))):
                    users[other].append(shape.index)
        for term in pod.topology.anti_affinity if pod.topology else ():
            if keeps_replicas_apart(term) and selects_pod(term, pod) and pod.meta.namespace in term.namespaces:
                users[term].append(shape.index)
    need = np.zeros((min(len(users), _MOST_CONFLICTS), offers, len(shapes)))
    for dimension, indexes in enumerate(users.values()):
        if dimension < _MOST_CONFLICTS:
            need[dimension, :, indexes] = 1
        else:
            for index in indexes:
                shapes[index].tangled = True
    return need
