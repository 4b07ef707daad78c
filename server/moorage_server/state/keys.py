"""The keys under which records are stored: a type, a slash, and a name that is unique within the type.

For example, a pod's record key is `Pod/default/web`, and its object key is `default/web`. The strings never change.

A type is a Kubernetes kind, or one of Moorage's own records below. An observed object is one that Apply or Sync has
reported as existing in Kubernetes.
"""

from __future__ import annotations

from moorage_server.model.base import KubeObject
from moorage_server.state.records import HeldRoom, Hold

HOLD = "Hold"
"""The node, devices and volumes that Reserve keeps for one pod. Its name, the hold id, is namespace/name/UID."""
RESERVATION = "Reservation"
"""The set of holds that one Reserve call made."""
HELD_ROOM = "HeldRoom"
"""The room that is kept for the first workload in a queue's line. Its name is that of the workload's first pod."""
PREEMPTORS = "Preemptors"
"""The pods of a ClusterQueue that got their places by evicting others. Its name is the queue's."""
TOMBSTONE = "Tombstone"
"""Remembers for a while that the object with some UID was deleted."""
VERSION = "Version"
"""An object's newest resourceVersion, if the stored object does not have it. Its name is the object's record key."""
UNREADABLE = "Unreadable"
"""Says that an object of the cluster could not be read, and what it may affect. Its name is the object's record key."""

# A cluster has at most one of each of these, so the name is empty and the constant is the whole record key.
SETTINGS = "Settings/"
MIRROR_STATUS = "MirrorStatus/"
"""The latest report of `moorage sync`, the process that copies a live Kubernetes cluster in."""
IMPORTING = "Importing/"
"""Exists while `moorage import` is writing the cluster. Servers refuse to load a cluster that has it."""


def key_of(obj: KubeObject) -> str:
    """The record key of a Kubernetes object."""
    return f"{obj.kind}/{obj.meta.key}"


def observed_key(kind: str, key: str) -> str:
    """The record key of the Kubernetes object with this kind and object key (namespace/name)."""
    return f"{kind}/{key}"


def hold_key(hold: Hold) -> str:
    return f"{HOLD}/{hold.id}"


def reservation_key(reservation_id: str) -> str:
    return f"{RESERVATION}/{reservation_id}"


def held_room_key(room: HeldRoom) -> str:
    return f"{HELD_ROOM}/{room.name}"


def preemptors_key(queue: str) -> str:
    return f"{PREEMPTORS}/{queue}"


def tombstone_key(kind: str, key: str, uid: str) -> str:
    """The record key of a tombstone, such as `Tombstone/Pod/default/web#UID`. `key` is an object key."""
    return f"{TOMBSTONE}/{kind}/{key}#{uid}"


def version_key(record_key: str) -> str:
    """Also the conflict key that orders all reports of one object, and that no placement reads or writes."""
    return f"{VERSION}/{record_key}"


def unreadable_key(record_key: str) -> str:
    return f"{UNREADABLE}/{record_key}"


def extended_resource_key(resource: str) -> str:
    """Stands for whichever DeviceClass provides an extended resource, among the keys that a pod refers to."""
    return f"ExtendedResource/{resource}"


def deleted_key(tombstone: str) -> str:
    """The record key of the object whose deletion a tombstone marks."""
    return tombstone[len(TOMBSTONE) + 1 :].rpartition("#")[0]


def split_key(key: str) -> tuple[str, str]:
    """The type and the name in a record key."""
    kind, _, name = key.partition("/")
    return kind, name


def split_object_key(key: str) -> tuple[str, str]:
    """The namespace and the name in an object key. The namespace is empty for a cluster-scoped object."""
    namespace, _, name = key.rpartition("/")
    return namespace, name


def split_hold_id(hold_id: str) -> tuple[str, str, str]:
    """The held pod's namespace, name and UID."""
    namespace, name, uid = hold_id.split("/", 2)
    return namespace, name, uid
