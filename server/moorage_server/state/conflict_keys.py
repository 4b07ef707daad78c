"""Conflict keys: the names by which the store tells that two commits interfere with each other.

A commit lists the keys that its decisions read, and the keys that it writes. The store rejects it if a commit that the
worker had not seen wrote one of the keys that it read. The strings are in the store's log, so they never change.

A worker is one of the Moorage server processes that share the store.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from moorage_server.model.nodes import Node
from moorage_server.model.pods import Pod
from moorage_server.state import keys

CONFIGURATION = "configuration"
"""Read by every placement, and written by a change that could invalidate any of them."""


@dataclass(slots=True)
class WriteSet:
    """The conflict keys that a commit writes."""

    checked: set[str] = field(default_factory=set)
    """Keys that the commit also reads, because it takes something: a record, or a node's room, a device or a volume."""
    announced: set[str] = field(default_factory=set)
    """Keys that it only writes, so that others notice: room was given back, or there is a pod that they may select."""


def node_key(name: str) -> str:
    return keys.observed_key(Node.kind, name)


def pod_key(key: str) -> str:
    return keys.observed_key(Pod.kind, key)


def pod_group_key(namespace: str, name: str) -> str:
    """Written when a member of a PodGroup is placed, since the first member decides the group's topology domain."""
    return f"members/{namespace}/{name}"


def request_key(owner: str, request_id: str) -> str:
    # repr keeps a caller's text on one line, and keeps the two parts apart.
    return f"request/{(owner, request_id)!r}"
