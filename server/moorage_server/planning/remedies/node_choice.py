"""Chooses the existing nodes that a scale-up may copy: a few that differ, and that could take the pods if empty."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from moorage_server.model.node_health import takes_new_pods
from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.model.queues import ResourceFlavor
from moorage_server.plugins.base import Context
from moorage_server.plugins.dra.extended_resources import backing_classes
from moorage_server.plugins.dra.index.devices import DeviceIndex
from moorage_server.plugins.gangs.groups import Group
from moorage_server.plugins.node_affinity.plugin import NodeAffinity
from moorage_server.scheduler.placement import Decisions

_MAX_NODES = 12
_TYPE_LABELS = ("node.kubernetes.io/instance-type", "topology.kubernetes.io/zone")


def nodes_to_copy(pods: Sequence[Pod], gangs: Sequence[Group], refused: Decisions, context: Context) -> list[str]:
    """A copy is in its original's rack, so the nodes of the domain that came closest to holding a gang come first."""
    state, devices = context.state, context.state.index(DeviceIndex)
    near = {miss.node for decision in refused.decisions for miss in decision.near_misses}
    closest = _in_closest_domains(gangs, refused, context)
    labels = {*_TYPE_LABELS, *(key for flavor in state.objects(ResourceFlavor).values() for key in flavor.node_labels)}
    uses_claims = any(pod.claims or pod.extended for pod in pods)

    def rank(node: Node) -> tuple[bool, bool, bool, str]:
        name = node.meta.name
        return name not in closest, uses_claims != bool(devices.slices_on(name)), name not in near, name

    by_type: dict[Hashable, str] = {}
    for pod in {(pod.requests, pod.node_constraints): pod for pod in pods}.values():
        for node in sorted(_large_enough(pod, context), key=rank):
            # The nodes of one type report slightly different amounts of memory.
            sizes = frozenset((name, round(size, 2 - len(str(size)))) for name, size in node.allocatable.items())
            slices = frozenset((each.driver, len(each.devices)) for each in devices.slices_on(node.meta.name))
            is_near = node.meta.name in near and bool(pod.topology or pod.volumes or pod.claims)
            kind = pod.node_constraints, sizes, slices, tuple(map(node.meta.labels.get, labels)), is_near
            by_type.setdefault(kind, node.meta.name)
    chosen = sorted(set(by_type.values()), key=lambda name: rank(state.objects(Node)[name]))
    return chosen[:_MAX_NODES]


def _large_enough(pod: Pod, context: Context) -> list[Node]:
    state, mask = context.state, context.state.nodes.alive.copy()
    context.budget.check()
    NodeAffinity(pod, state).filter(mask)
    by_devices = backing_classes(pod, state) if pod.extended else {}
    wanted = [(resource, amount) for resource, amount in pod.requests if resource not in by_devices]
    unreadable = {record.node for record in state.unreadable.values()}
    return [
        node
        for node in (state.nodes.at(row).existing for row in mask.nonzero()[0].tolist())
        if takes_new_pods(node)
        and node.meta.name not in unreadable
        and all(node.allocatable.get(resource, 0) >= amount for resource, amount in wanted)
    ]


def _in_closest_domains(gangs: Sequence[Group], refused: Decisions, context: Context) -> set[str]:
    domains = {each.closest[0].domain if each.closest else each.domain for each in refused.gangs} - {""}
    levels = {group.required for gang in gangs for group in gang.walk() if group.required}
    return {
        context.state.nodes.at(row).name
        for level in levels
        for domain in domains.intersection(level.domains)
        for row in (level.ids == level.domains.index(domain)).nonzero()[0].tolist()
    }
