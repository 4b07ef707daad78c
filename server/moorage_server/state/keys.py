"""The keys of records: a type, a slash, and a name that is unique within the type."""

from __future__ import annotations

from moorage_server.model.base import KubeObject
from moorage_server.state.records import Hold

HOLD = "Hold"
RESERVATION = "Reservation"
TOMBSTONE = "Tombstone"
SETTINGS = "Settings/"
MIRROR_STATUS = "MirrorStatus/"
IMPORTING = "Importing/"
"""No record, but a marker: the cluster is refused while it stands."""


def key_of(obj: KubeObject) -> str:
    return f"{obj.kind}/{obj.meta.key}"


def observed_key(kind: str, key: str) -> str:
    return f"{kind}/{key}"


def hold_key(hold: Hold) -> str:
    return f"{HOLD}/{hold.id}"


def reservation_key(reservation_id: str) -> str:
    return f"{RESERVATION}/{reservation_id}"


def tombstone_key(kind: str, key: str, uid: str) -> str:
    return f"{TOMBSTONE}/{kind}/{key}#{uid}"


def deleted_key(tombstone: str) -> str:
    """The key of the object that a tombstone marks."""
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
