"""Builds scale-up's bin packing model, by measuring every shape of pod on every type of node.

A *shape* is a group of equivalent pods. A *node type* is either a variant of a template (the template with values
chosen for its open labels), or a group of identical upcoming nodes, which are still starting and cost nothing more.
One sample node of each variant is built in a fork of the cluster's state, and the scheduler's plugins say which shapes
fit it. The model therefore needs no logic of its own for selectors, taints, volumes or DaemonSets.

A *template* describes nodes that can be added. Its *open labels* are those with a choice of values, such as the zone. A
*dimension* is something that pods use up, such as CPU, scaled so that an empty node has 1 of it. A *share* is the
fraction of a device that a pod takes, where several pods can use one device. A *demand* is all the device requests of
one pod. A fork is a set of tentative changes to the in-memory cluster state, which can be undone.
"""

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
from moorage_server.planning.scale_up.new_domains import NewDomains
from moorage_server.planning.scale_up.nodes.new_nodes import TemplateVariant, build_node
from moorage_server.planning.scale_up.nodes.templates import ResolvedTemplate
from moorage_server.planning.scale_up.open_labels import OpenLabels, keeps_min_values
from moorage_server.planning.scale_up.shapes import PendingShape, is_per_node_term, selects_labels_of
from moorage_server.planning.scale_up.shared_limits import SharedLimit, as_arrays, shared_limits
from moorage_server.planning.scale_up.solver.bin_packing import DOES_NOT_FIT, BinPacking, Floats, Ints
from moorage_server.plugins.base import Assignment, Context
from moorage_server.plugins.dra.allocator.build_problem import NodeDevices
from moorage_server.plugins.dra.allocator.demand import DeviceDemand
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.dra.plugin import DynamicResources
from moorage_server.plugins.node_ports.ports import ports_conflict
from moorage_server.plugins.volumes.matching import ZONE
from moorage_server.scheduler.cycle import CycleState
from moorage_server.state.columns import Mask
from moorage_server.state.node_table import NodeState, NodeTable

MAX_PAIRS = 250_000
"""The limit on the number of variants times the number of shapes."""
_TARGET_VARIANTS = 256
"""Divided among the templates. A template gets more than its part only if pods need that many."""
_MIN_VARIANTS_PER_TEMPLATE = 4
_MAX_RESOURCE_DIMENSIONS = 12
_MAX_EXCLUSION_DIMENSIONS = 24
_GIB = 2**30


@dataclass(frozen=True, slots=True)
class NodeTypes:
    """The node types and their measurements. The variants are numbered first, and then the upcoming groups."""

    variants: Sequence[TemplateVariant]
    upcoming_groups: Sequence[Sequence[str]]
    """The names of the nodes in each group."""
    problem: BinPacking
    allowed: Mask
    """[node type, shape]: whether one pod fits an empty node."""
    pod_costs: Floats
    """[shape]: roughly what one pod costs on a new node. Zero if it fits none."""
    shares_add_up: bool
    """Whether every shareable device has a single capacity. The lower bound is tighter if so."""
    shared_limits: Sequence[SharedLimit]
    """The first of `problem.limits`."""
    rank: Ints
    """[node type]: how many weights of NodePools are above its own. A lower rank goes before a lower price."""
    first_alike: Ints
    """[node type]: the first type that differs from it only in its new domains."""


def measure_node_types(
    templates: Sequence[ResolvedTemplate],
    upcoming_groups: Sequence[Sequence[str]],
    shapes: Sequence[PendingShape],
    open_labels: OpenLabels,
    new_domains: NewDomains,
    context: Context,
) -> NodeTypes:
    """Build the model, and leave the state as it was. Raises InvalidInput if there is too much to measure."""
    max_variants = max(_TARGET_VARIANTS // len(templates), _MIN_VARIANTS_PER_TEMPLATE)
    variants = [
        TemplateVariant(template, choice, open_labels.node_labels(template, choice))
        for template in templates
        for choice in open_labels.choices(template, max_variants)
    ]
    variants = new_domains.expand(variants, MAX_PAIRS // len(shapes))
    if len(variants) * len(shapes) > MAX_PAIRS:
        excess = f"{len(shapes):,} kinds of pod on {len(variants):,} kinds of node are too many to compare"
        raise InvalidInput("templates", excess, f"plan in parts, of up to {MAX_PAIRS:,} pairs")
    with context.state.fork():
        samples = build_samples(variants, context)
        samples += [context.state.nodes.by_name[names[0]] for names in upcoming_groups]
        measured = _Measurements(samples, shapes, context)
        for shape in shapes:
            measured.try_shape(shape)
        for node_type, variant in enumerate(variants):
            if any(requirement.min_values > 1 for requirement in variant.choice):
                measured.allowed[node_type] &= [
                    keeps_min_values(shape, variant.template, variant.choice) for shape in shapes
                ]
            if ZONE in variant.template.unmentioned and ZONE not in variant.labels:
                # A node without a zone passes a volume's zone labels, but the real node will be in some zone.
                measured.allowed[node_type] &= [not shape.has_zonal_volume for shape in shapes]
        need = np.concatenate([measured.resource_need(), _exclusion_need(shapes, len(samples)), measured.device_need()])

    # Each template is a node group with its own limit, and so is each group of upcoming nodes.
    node_groups = [templates.index(variant.template) for variant in variants]
    node_groups += range(len(templates), len(templates) + len(upcoming_groups))
    limits = [np.inf if template.spec.max_count is None else template.spec.max_count for template in templates]
    limits += [len(names) for names in upcoming_groups]
    shared = shared_limits(variants, context.state)
    shared_use, available = as_arrays(shared, len(samples))
    weights = sorted({template.spec.weight for template in templates}, reverse=True)
    ranks = [weights.index(variant.template.spec.weight) for variant in variants] + [0] * len(upcoming_groups)
    firsts: dict[TemplateVariant, int] = {}
    first_alike = [firsts.setdefault(each.without_domains or each, index) for index, each in enumerate(variants)]
    problem = BinPacking(
        need=np.where(measured.allowed, need, DOES_NOT_FIT),
        share_count=measured.share_count,
        share_size=measured.share_size,
        device_count=measured.device_count,
        price=np.array([_price(variant.template) for variant in variants] + [0] * len(upcoming_groups), np.float64),
        node_group=np.array(node_groups, np.int64) + len(shared),
        limits=np.append(available, limits),
        shared_use=shared_use,
        priority=np.array([shape.pod.priority or 0 for shape in shapes], np.int64),
    )
    return NodeTypes(
        variants=variants,
        upcoming_groups=upcoming_groups,
        problem=problem,
        allowed=measured.allowed,
        pod_costs=problem.estimate_pod_costs(),
        shares_add_up=measured.shares_add_up,
        shared_limits=shared,
        rank=np.array(ranks, np.int64),
        first_alike=np.array([*first_alike, *range(len(variants), len(samples))], np.int64),
    )


def build_samples(variants: Sequence[TemplateVariant], context: Context) -> list[NodeState]:
    """Put one node of each variant into the state. The caller undoes that with a fork."""
    nodes, samples = context.state.nodes, []
    names = {variant.template: unused_names(variant.template, nodes) for variant in variants}
    for variant in variants:
        context.budget.next_search()
        name = next(names[variant.template])
        build_node(variant, name, context)
        samples.append(nodes.by_name[name])
    return samples


def unused_names(template: ResolvedTemplate, nodes: NodeTable) -> Iterator[str]:
    """Names for new nodes: TEMPLATE-1, TEMPLATE-2 and so on, without those that are taken."""
    for number in count(1):
        if (name := f"{template.spec.name}-{number}") not in nodes.by_name:
            yield name


def _price(template: ResolvedTemplate) -> float:
    """The template's price. Without one, its size is used instead, so that the plan wastes the least.

    A core counts as 1, 8 GiB of memory as 1, and a device as 8.
    """
    if template.spec.price is not None:
        return template.spec.price
    allocatable, devices = template.node.allocatable, 0
    for resource_slice in template.slices:
        if resource_slice.counter_sets:
            # The devices are overlapping partitions, and each counter set stands for one physical device.
            devices += len(resource_slice.counter_sets)
        else:
            devices += len([device for device in resource_slice.devices if not device.consumes])
    # An extended resource counts as at most 16 devices, since its unit may be far smaller than a device.
    devices += sum(min(amount, 16) for name, amount in allocatable.items() if "/" in name)
    return 1 + allocatable.get("cpu", 0) / 1000 + allocatable.get("memory", 0) / (8 * _GIB) + 8 * devices


class _Measurements:
    """Fills in the arrays of `BinPacking` from a sample node of each type. Call `try_shape` for every shape first."""

    def __init__(self, samples: Sequence[NodeState], shapes: Sequence[PendingShape], context: Context) -> None:
        self._samples, self._shapes, self._context = samples, shapes, context
        self._rows = np.array([sample.row for sample in samples])
        # For each node type: the device demands that fit it, and the shapes that have each demand.
        self._demands: list[dict[DeviceDemand, NodeDevices]] = [{} for _ in samples]
        self._shapes_by_demand: list[dict[DeviceDemand, list[int]]] = [defaultdict(list) for _ in samples]
        self.allowed = np.zeros((len(samples), len(shapes)), np.bool_)
        self.share_count = np.zeros(self.allowed.shape, np.int64)
        self.share_size = np.zeros(self.allowed.shape)
        self.device_count = np.zeros(len(samples), np.int64)
        self.shares_add_up = True

    def try_shape(self, shape: PendingShape) -> None:
        """Find the node types that one pod fits. Its pod affinity and spread are ignored, as they depend on others."""
        self._context.budget.next_search()
        if not shape.may_fit:
            return
        try:
            cycle = CycleState(replace(shape.pod, topology=None), self._context)
            mask = cycle.feasible()
        except (Unschedulable, CannotEvaluate):
            return
        for plugin in cycle.searching:
            for _, passes in plugin.checks():
                mask &= passes
        for node_type in mask[self._rows].nonzero()[0].tolist():
            self.allowed[node_type, shape.index] = self._can_allocate(cycle, shape, node_type)

    def _can_allocate(self, cycle: CycleState, shape: PendingShape, node_type: int) -> bool:
        """Run the plugins that search a node, and remember the pod's device demand for `device_need`."""
        sample, known_to_fit = self._samples[node_type], self._demands[node_type]
        demand = None
        for plugin in cycle.searching:
            if isinstance(plugin, DynamicResources) and not (claims := plugin.variant_on(sample.row)).preselected:
                demand = claims.demand
                if demand in known_to_fit:
                    continue
            try:
                if plugin.why_not_allocated(Assignment(sample)) is not None:
                    return False
            except CannotEvaluate:
                return False
        # The devices of a claim that several pods share would be counted once for each pod, so they are left out.
        if demand is not None and not shape.shares_claims:
            if demand not in known_to_fit:
                known_to_fit[demand] = self._context.state.index(DeviceIndex).node_devices(demand, sample.row)
            self._shapes_by_demand[node_type][demand].append(shape.index)
        return True

    def resource_need(self) -> Floats:
        """[dimension, node type, shape] for the resources that most shapes request, such as CPU and memory."""
        requests = [{PODS: 1, **dict(shape.pod.requests)} for shape in self._shapes]
        popularity = Counter(name for request in requests for name in request)
        names = [name for name, _ in popularity.most_common(_MAX_RESOURCE_DIMENSIONS)]
        requested = np.array([[request.get(name, 0) for request in requests] for name in names], np.float64)
        free = np.array([self._context.state.resources.free(name)[self._rows] for name in names], np.float64)
        requested, free = requested[:, None, :], free[:, :, None]
        # If a pod fits a node that has none of a resource, a DeviceClass provides that resource.
        need: Floats = np.where(free > 0, requested / np.maximum(free, 1), 0)
        return need

    def device_need(self) -> Floats:
        """[dimension, node type, shape] for DRA devices. Also fills in the attributes about shareable devices."""
        sizes_by_type = [device_sizes(demands) for demands in self._demands]
        dimensions = max((len(own) for sizes in sizes_by_type for own in sizes.need.values()), default=0)
        need = np.zeros((dimensions, *self.allowed.shape))
        for node_type, sizes in enumerate(sizes_by_type):
            self.device_count[node_type] = sizes.shared_devices
            self.shares_add_up &= sizes.shares_add_up
            for demand, shapes in self._shapes_by_demand[node_type].items():
                need[: len(sizes.need[demand]), node_type, shapes] = np.array(sizes.need[demand])[:, None]
                share_count, share_size = sizes.shares.get(demand, (0, 0))
                self.share_count[node_type, shapes] = share_count
                self.share_size[node_type, shapes] = share_size
        return need


def _exclusion_need(shapes: Sequence[PendingShape], node_type_count: int) -> Floats:
    """[dimension, node type, shape] for what only one pod on a node can have, so that each such pod needs all of it.

    That is a host port, or being a replica with anti-affinity to the other replicas. If there are too many of these,
    the remaining shapes are marked to be placed one by one instead.
    """
    users: dict[Hashable, list[int]] = defaultdict(list)
    ports_by_number: dict[int, set[HostPort]] = defaultdict(set)
    for shape in shapes:
        for port in shape.pod.ports:
            ports_by_number[port.port].add(port)
    for shape in shapes:
        pod = shape.pod
        for port in pod.ports:
            # A port on the wildcard address also uses that port on each specific address. Only a wildcard clashes
            # with a made-up address.
            is_wildcard = ports_conflict(port, replace(port, address="-"))
            for other in sorted(ports_by_number[port.port], key=str):
                if other == port or (is_wildcard and ports_conflict(port, other)):
                    users[other].append(shape.index)
        for term in pod.topology.anti_affinity if pod.topology else ():
            if is_per_node_term(term) and selects_labels_of(term, pod) and pod.meta.namespace in term.namespaces:
                users[term].append(shape.index)
    need = np.zeros((min(len(users), _MAX_EXCLUSION_DIMENSIONS), node_type_count, len(shapes)))
    for dimension, indexes in enumerate(users.values()):
        if dimension < _MAX_EXCLUSION_DIMENSIONS:
            need[dimension, :, indexes] = 1
        else:
            for index in indexes:
                shapes[index].depends_on_others = True
    return need
