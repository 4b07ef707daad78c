"""The keys under which records are stored: a type, a slash, and a name that is unique within the type.

For example, a pod's record key is `Pod/default/web`, and its object key is `default/web`. The strings never change.
"""

from __future__ import annotations

from moorage_server.model.base import KubeObject
from moorage_server.state.records import Hold

HOLD = "Hold"
RESERVATION = "Reservation"
TOMBSTONE = "Tombstone"
SETTINGS = "Settings/"
MIRROR_STATUS = "MirrorStatus/"
IMPORTING = "Importing/"
"""Exists while `moorage import` is writing the cluster. Workers refuse to load a cluster that has it."""


def key_of(obj: KubeObject) -> str:
    """The record key of a Kubernetes object."""
    return f"{obj.kind}/{obj.meta.key}"


def observed_key(kind: str, key: str) -> str:
    """The record key of the Kubernetes object with this kind and namespace/name."""
    return f"{kind}/{key}"


def hold_key(hold: Hold) -> str:
    return f"{HOLD}/{hold.id}"


def reservation_key(reservation_id: str) -> str:
    return f"{RESERVATION}/{reservation_id}"


def tombstone_key(kind: str, key: str, uid: str) -> str:
    return f"{TOMBSTONE}/{kind}/{key}#{uid}"


def deleted_key(tombstone: str) -> str:
    """The record key of the object whose deletion a tombstone marks."""
    return tombstone[len(TOMBSTONE) + 1 :].partition("#")[0]


def split_key(key: str) -> tuple[str, str]:
    """A record's type and name."""
    kind, _, name = key.partition("/")
    return kind, name


def split_object_key(key: str) -> tuple[str, str]:
    """An object's namespace and name."""
    namespace, _, name = key.rpartition("/")
    return namespace, name


def split_hold_id(hold_id: str) -> tuple[str, str, str]:
    """The held pod's namespace, name and UID."""
    namespace, name, uid = hold_id.split("/", 2)
    return namespace, name, uid
