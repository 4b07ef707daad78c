"""Counts, for `moorage check`, what pods use of their nodes: allocatable resources, host ports and group resources.

Group resources are KubeDevice's hierarchical resources, which nodes and pods describe in annotations. A pod's *hold* is
Moorage's record of what it has reserved for the pod.

Each use is added to `UsageTotals` under its user, the pod or hold that is named if a limit is exceeded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from moorage_server.admin.cluster_records import ClusterRecords
from moorage_server.admin.placed_pods import PodOnNode
from moorage_server.admin.usage import ResourceUser, UsageTotals
from moorage_server.model.nodes import Node
from moorage_server.model.quantity import format_amount
from moorage_server.model.resources import PODS, without
from moorage_server.plugins import group_resources

_WILDCARD_ADDRESS = "0.0.0.0"


def count_node_use(records: ClusterRecords, pods: Sequence[PodOnNode], usage: UsageTotals) -> None:
    nodes, minor = records.objects(Node), records.kubernetes_minor()
    for placed in pods:
        if node := nodes.get(placed.node):
            _count_requests(node, placed, minor, usage)
            _count_group_resources(node, placed, usage)
    _count_host_ports(pods, usage)


def _count_requests(node: Node, placed: PodOnNode, minor: int, usage: UsageTotals) -> None:
    if placed.hold and not placed.is_bound:
        requests = placed.hold.requests
    else:
        # An extended resource that a DRA claim provides does not come out of the node's allocatable.
        requests = without(placed.pod.requests_in(minor), placed.pod.extended_by_claim)
    for resource, amount in ((PODS, 1), *requests):
        subject, limit = f"{resource} on node {placed.node}", node.allocatable.get(resource, 0)
        usage.add(subject, placed.user, amount, limit=limit, format_amount=partial(format_amount, resource))


def _count_group_resources(node: Node, placed: PodOnNode, usage: UsageTotals) -> None:
    annotation = group_resources.pod_annotation(placed.pod) if placed.is_bound else ""
    # Until a bound pod's own annotation says what it was assigned, its hold does.
    has_assignments = bool(annotation and group_resources.assignments(annotation))
    if not has_assignments and placed.hold and placed.hold.node == placed.node:
        annotation = placed.hold.groups
    if annotation and (offered := group_resources.node_groups(node)):
        limits = {resource.name: resource.allocatable - resource.used_externally for resource in offered.resources}
        for name, amount in group_resources.pod_usage(offered, annotation):
            usage.add(f"{name} on node {placed.node}", placed.user, amount, limit=limits.get(name, 0))


def _count_host_ports(pods: Sequence[PodOnNode], usage: UsageTotals) -> None:
    listeners: defaultdict[tuple[str, int, str], list[tuple[str, ResourceUser]]] = defaultdict(list)
    for placed in pods:
        for port in placed.pod.ports:
            address = port.address or _WILDCARD_ADDRESS
            listeners[placed.node, port.port, port.protocol or "TCP"].append((address, placed.user))
    for (node, number, protocol), users in listeners.items():
        # A pod on the wildcard address uses the port on each specific address as well.
        specific = {address for address, _ in users if address != _WILDCARD_ADDRESS}
        for address in specific or {_WILDCARD_ADDRESS}:
            for own_address, user in users:
                if own_address in (address, _WILDCARD_ADDRESS):
                    usage.add(f"port {address}:{number}/{protocol} on node {node}", user)
