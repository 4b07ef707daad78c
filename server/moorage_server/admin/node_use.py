"""What pods take of nodes: room, host ports and group resources."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from moorage_server.admin.contents import Contents
from moorage_server.admin.ledger import Ledger
from moorage_server.admin.placed_pods import Tenant
from moorage_server.model.nodes import Node
from moorage_server.model.quantity import format_amount
from moorage_server.model.resources import PODS, without
from moorage_server.plugins import group_resources as groups

_EVERY_ADDRESS = "0.0.0.0"


def count_nodes(contents: Contents, tenants: Sequence[Tenant], ledger: Ledger) -> None:
    nodes = contents.objects(Node)
    for tenant in tenants:
        if node := nodes.get(tenant.node):
            _count_room(node, tenant, ledger)
            _count_groups(node, tenant, ledger)
    _count_ports(tenants, ledger)


def _count_room(node: Node, tenant: Tenant, ledger: Ledger) -> None:
    by_claim = tenant.hold.by_claim if tenant.hold and not tenant.is_bound else tenant.pod.extended_by_claim
    for resource, amount in ((PODS, 1), *without(tenant.pod.requests, by_claim)):
        limit, show = node.allocatable.get(resource, 0), partial(format_amount, resource)
        ledger.take(f"{resource} on node {tenant.node}", tenant.taker, amount, limit=limit, show=show)


def _count_groups(node: Node, tenant: Tenant, ledger: Ledger) -> None:
    annotation = groups.pod_annotation(tenant.pod) if tenant.is_bound else ""
    if tenant.hold and tenant.hold.node == tenant.node and not (annotation and groups.assignments(annotation)):
        annotation = tenant.hold.groups
    if annotation and (offered := groups.node_groups(node)):
        room = {resource.name: resource.allocatable - resource.set_aside for resource in offered.resources}
        for name, amount in groups.charge(offered, annotation):
            ledger.take(f"{name} on node {tenant.node}", tenant.taker, amount, limit=room.get(name, 0))


def _count_ports(tenants: Sequence[Tenant], ledger: Ledger) -> None:
    users: defaultdict[tuple[str, int, str], list[tuple[str, Tenant]]] = defaultdict(list)
    for tenant in tenants:
        for port in tenant.pod.ports:
            users[tenant.node, port.port, port.protocol or "TCP"].append((port.address or _EVERY_ADDRESS, tenant))
    for (node, number, protocol), bound in users.items():
        for address in {address for address, _ in bound} - {_EVERY_ADDRESS} or {_EVERY_ADDRESS}:
            for wanted, tenant in bound:
                if wanted in (address, _EVERY_ADDRESS):
                    ledger.take(f"port {address}:{number}/{protocol} on node {node}", tenant.taker)
