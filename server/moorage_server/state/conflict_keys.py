"""Conflict keys: the names by which the store tells that two commits interfere with each other.

A commit lists the keys that its decisions read, and the keys that it writes. The store rejects it if a commit that the
worker had not seen wrote one of the keys that it read. The strings are in the store's log, so none is renamed.

A worker is one of the Moorage server processes that share the store.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.state import keys

CONFIGURATION = "configuration"
"""Read by every placement, and written by a change that could invalidate any of them."""
NODES_CHANGED = "topology/nodes"
"""Written when a node is added or removed, or its labels or taints change."""


@dataclass(slots=True)
class WriteSet:
    """The conflict keys that a commit writes."""

    checked: set[str] = field(default_factory=set)
    """Keys that the commit also reads, because it takes something: a record, or a node's room, a device or a volume."""
    announced: set[str] = field(default_factory=set)
    """Keys that it only writes, so that others notice: room was given back, or there is a pod that they may select."""


def node_key(name: str) -> str:
    return keys.observed_key(Node.kind, name)


def node_label_key(label: str) -> str:
    """Written when an existing node gains, loses or changes this label, or is deleted with it."""
    return f"node-label/{label!r}"


def departure_key(node: str) -> str:
    """Written when a pod leaves the node. Few placements read it, since more room does not make them wrong."""
    return f"left/{node}"


def pod_key(key: str) -> str:
    return keys.observed_key(Pod.kind, key)


def pod_group_key(namespace: str, name: str) -> str:
    """Written when a member of a gang is placed, since the first member decides the gang's topology domain."""
    return f"members/{namespace}/{name}"


def confirmation_key(reservation_id: str) -> str:
    """Written instead of the reservation's key when a hold is confirmed, which does not concern the other holds."""
    return f"confirmed/{reservation_id}"


def request_key(owner: str, request_id: str) -> str:
    # repr keeps a caller's text on one line, and keeps the two parts apart.
    return f"request/{(owner, request_id)!r}"
