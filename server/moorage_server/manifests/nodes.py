"""Reads a Node manifest. As in the API server, allocatable defaults to capacity."""

from __future__ import annotations

from collections.abc import Mapping

from moorage_server.manifests.fields import Fields, interned, memoised
from moorage_server.manifests.resources import in_units
from moorage_server.manifests.selectors import NODE_EFFECTS, taint
from moorage_server.model.base import Meta
from moorage_server.model.features import minor_of
from moorage_server.model.nodes import Node

_SPEC_FIELDS = frozenset({
    "taints", "unschedulable", "podCIDR", "podCIDRs", "providerID", "configSource", "externalID", "podPreemptionPolicy",
})  # fmt: skip
_STATUS_FIELDS = frozenset({
    "capacity", "allocatable", "phase", "conditions", "addresses", "daemonEndpoints", "nodeInfo", "images",
    "volumesInUse", "volumesAttached", "config", "runtimeHandlers", "features", "declaredFeatures",
})  # fmt: skip


def read_node(root: Fields, meta: Meta, packed: bytes) -> Node:
    spec, status = root.child("spec"), root.child("status")
    spec.refuse_typos(_SPEC_FIELDS)
    status.refuse_typos(_STATUS_FIELDS)
    capacity = _resource_amounts(status.child("capacity"))
    allocatable = _resource_amounts(status.child("allocatable")) if status.has("allocatable") else capacity
    taints = tuple([taint(each, NODE_EFFECTS) for each in spec.children("taints")])
    spec.require_unique("taints", [f"{each.key}:{each.effect}" for each in taints])
    ready = [each.text("status") == "True" for each in status.children("conditions") if each.text("type") == "Ready"]
    return Node(
        meta,
        packed,
        allocatable,
        capacity,
        taints,
        unschedulable=spec.boolean("unschedulable"),
        ready=ready[0] if ready else None,
        kubelet_minor=_kubelet_minor(status),
        declared_features=interned(frozenset(status.texts("declaredFeatures"))),
    )


def _kubelet_minor(status: Fields) -> int:
    """Earlier releases stored nodeInfo without reading it, so it may have any form."""
    node_info = status.values.get("nodeInfo")
    return minor_of(str(node_info.get("kubeletVersion"))) if type(node_info) is dict else 0


@memoised
def _resource_amounts(fields: Fields) -> Mapping[str, int]:
    return {str(name): in_units(name, fields.quantity(name).millis) for name in fields.values}
